# Parameters of the waldo node. Any in docs/ros.md or docs/configuration.md may be added here.
/**/waldo:
  ros__parameters:
    rectified: false
    assume_aligned: false
