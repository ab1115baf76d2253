cmake_minimum_required(VERSION 3.20)
project(tf2_msgs)
set(needs geometry_msgs)
include(../messages.cmake)
