# Something in the workspace that no instance explains.
geometry_msgs/Point center
geometry_msgs/Vector3 size      # of its visible surface, along the axes of the header's frame
bool has_depth                  # if not, it is a hole in the support's depth, as a black or shiny part makes
