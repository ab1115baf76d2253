cmake_minimum_required(VERSION 3.20)
project(waldo_ros)

option(WALDO_INSTALL_SOURCES "Install the Python sources; turn off beside an editable pip install" ON)

find_package(ament_cmake REQUIRED)
find_package(rosidl_default_generators REQUIRED)
find_package(builtin_interfaces REQUIRED)
find_package(geometry_msgs REQUIRED)
find_package(shape_msgs REQUIRED)
find_package(std_msgs REQUIRED)
find_package(Python3 REQUIRED COMPONENTS Interpreter)

rosidl_generate_interfaces(${PROJECT_NAME}
  action/Locate.action
  msg/ObjectLibrary.msg
  msg/ObjectPose.msg
  msg/ObjectPoseArray.msg
  msg/ObjectShape.msg
  msg/RankedGrasp.msg
  msg/Symmetry.msg
  msg/UnknownRegion.msg
  msg/WeightedPose.msg
  srv/AddObject.srv
  srv/InspectWorkspace.srv
  srv/NameInstance.srv
  srv/RankGrasps.srv
  srv/RemoveObject.srv
  srv/ScanObject.srv
  DEPENDENCIES builtin_interfaces geometry_msgs shape_msgs std_msgs
)

# The messages already made this Python package, so ament_python_install_package cannot. The sources join them, and
# their __init__.py replaces the generated, empty one.
set(python_package "${PYTHON_INSTALL_DIR}/${PROJECT_NAME}")
install(CODE "file(REMOVE \"\$ENV{DESTDIR}\${CMAKE_INSTALL_PREFIX}/${python_package}/__init__.py\")")
if(WALDO_INSTALL_SOURCES)
  install(DIRECTORY src/waldo_ros/ DESTINATION ${python_package} PATTERN __pycache__ EXCLUDE)
endif()

# Each starts on the Python that built it, which is the one with torch.
foreach(program waldo planning_scene upgrade_bag)
  string(REGEX REPLACE "^waldo$" node module ${program})
  configure_file(scripts/program.in scripts/${program} @ONLY)
  install(PROGRAMS ${CMAKE_CURRENT_BINARY_DIR}/scripts/${program} DESTINATION lib/${PROJECT_NAME})
endforeach()
install(DIRECTORY launch config DESTINATION share/${PROJECT_NAME} PATTERN __pycache__ EXCLUDE)

ament_export_dependencies(rosidl_default_runtime)
ament_package()
