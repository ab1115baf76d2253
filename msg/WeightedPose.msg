# One pose that the image cannot rule out. An instance's weights sum to 1.
geometry_msgs/Pose pose
float64 weight
