"""Stand-in for sensor_msgs_py, where there is no ROS install."""
