# One image's answer, with the color image's stamp.
std_msgs/Header header
ObjectPose[] objects        # those confirmed in it: uncovered first, and then the most visible
ObjectPose[] lost           # all others, each at its last confirmed pose
