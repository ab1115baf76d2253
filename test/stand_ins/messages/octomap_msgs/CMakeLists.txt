cmake_minimum_required(VERSION 3.20)
project(octomap_msgs)
set(needs geometry_msgs std_msgs)
include(../messages.cmake)
