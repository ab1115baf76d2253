geometry_msgs/Pose pose     # of the gripper
float64 score               # the weight of the hypotheses under which this is a given grasp; 0 if it is blocked
uint32 index                # of the given grasp that it is a copy of
