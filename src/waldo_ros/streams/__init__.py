"""Camera messages to frames. It needs no ROS, so that the node and bag replay share it."""
