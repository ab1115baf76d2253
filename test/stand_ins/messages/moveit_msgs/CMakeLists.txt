cmake_minimum_required(VERSION 3.20)
project(moveit_msgs)
set(needs geometry_msgs object_recognition_msgs octomap_msgs sensor_msgs shape_msgs std_msgs trajectory_msgs)
include(../messages.cmake)
