# Each driver as it starts by default, for `ros2 launch waldo_ros waldo.launch.py camera:=NAME`.
# Depth that is not aligned to color is registered through its own camera_info and the driver's TF.
# `fallback` has the topics of other versions of the driver, and `frame` is RViz's fixed frame.
generic:
  color: color/image
  camera_info: color/camera_info
  depth: depth/image
  depth_info: depth/camera_info
  frame: camera_link
realsense:
  color: /camera/camera/color/image_raw
  camera_info: /camera/camera/color/camera_info
  depth: /camera/camera/depth/image_rect_raw
  depth_info: /camera/camera/depth/camera_info
  fallback:  # the D405
    color: /camera/camera/color/image_rect_raw
  frame: camera_link
orbbec:
  color: /camera/color/image_raw
  camera_info: /camera/color/camera_info
  depth: /camera/depth/image_raw
  depth_info: /camera/depth/camera_info
  frame: camera_link
azure_kinect:
  color: /rgb/image_raw
  camera_info: /rgb/camera_info
  depth: /depth_to_rgb/image_raw
  depth_info: /depth_to_rgb/camera_info
  frame: camera_base
zed:
  color: /zed/zed_node/rgb/color/rect/image
  camera_info: /zed/zed_node/rgb/color/rect/camera_info
  depth: /zed/zed_node/depth/depth_registered
  depth_info: /zed/zed_node/depth/camera_info
  fallback:  # before 5.1
    color: /zed/zed_node/rgb/image_rect_color
    camera_info: /zed/zed_node/rgb/camera_info
  frame: zed_camera_link
oak:
  color: /oak/rgb/image_raw
  camera_info: /oak/rgb/camera_info
  depth: /oak/stereo/image_raw
  depth_info: /oak/stereo/camera_info
  frame: oak-d-base-frame
zivid:
  color: /color/image_color
  camera_info: /color/camera_info
  depth: /depth/image
  depth_info: /depth/camera_info
  frame: zivid_optical_frame
  parameters:
    single_shot: true
    linear_color: true  # the driver's color_space is linear_rgb by default
