# One instance of an object.

uint8 TRACKED=0             # seen in this image, at or over min_confidence
uint8 HIDDEN=1              # lost, unconfirmed or stale; it may still be at its last confirmed pose
uint8 GONE=2                # lost, and that space was seen to be empty or holds another instance

string name                 # the mesh file's stem
uint32 id                   # unique among this object's instances
string child_frame_id       # its TF frame, and its id wherever one string names an instance
geometry_msgs/Pose pose     # of the mesh file's own frame, in meters
float64 confidence          # 0 to 1: that the pose is right
float64 visible_fraction    # the fraction of its silhouette that is in view and not hidden
WeightedPose[] hypotheses   # the pose above first
uint8 state
float64 presence            # 0 to 1: that the object is at this place, whichever way it is turned
float64[36] covariance      # as in geometry_msgs/PoseWithCovariance
Symmetry symmetry
string[] covered_by         # the child_frame_ids of the instances that lie on it
