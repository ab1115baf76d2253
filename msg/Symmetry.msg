# The motions that leave an object as it was, in the mesh file's frame.
geometry_msgs/Pose[] turns      # the identity first
geometry_msgs/Vector3[] axes    # about which any rotation is equivalent: none, one, or three for a ball
geometry_msgs/Point pivot       # a point on them
