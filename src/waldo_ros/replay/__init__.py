"""Bags through the tracker, with no ROS install."""
