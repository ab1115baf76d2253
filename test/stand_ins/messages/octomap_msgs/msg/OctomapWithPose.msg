std_msgs/Header header
geometry_msgs/Pose origin
Octomap octomap
