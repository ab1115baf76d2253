<?xml version="1.0"?>
<package format="3">
  <name>octomap_msgs</name>
  <version>0.0.0</version>
  <description>Stand-in with only the messages in use, for machines without a ROS install</description>
  <maintainer email="maintainers@waldo-ros.example">waldo_ros maintainers</maintainer>
  <license>Apache-2.0</license>
  <member_of_group>rosidl_interface_packages</member_of_group>
  <export><build_type>ament_cmake</build_type></export>
</package>
