cmake_minimum_required(VERSION 3.20)
project(vision_msgs)
set(needs geometry_msgs std_msgs)
include(../messages.cmake)
