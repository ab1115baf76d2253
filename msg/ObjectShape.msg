string name
shape_msgs/Mesh mesh    # a light copy, in the mesh file's frame, in meters
