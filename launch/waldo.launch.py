"""A parameter has the value of its launch argument, or else of `params_file`, or else of the camera's preset."""

import os
from pathlib import Path

import yaml
from ament_index_python.packages import get_package_share_directory
from launch.actions import DeclareLaunchArgument, OpaqueFunction
from launch.conditions import IfCondition
from launch.substitutions import LaunchConfiguration
from launch_ros.actions import LifecycleNode, Node
from launch_ros.parameter_descriptions import ParameterValue

from launch import LaunchContext, LaunchDescription

CONFIG_DIRECTORY = Path(get_package_share_directory("waldo_ros")) / "config"
CAMERAS = yaml.safe_load((CONFIG_DIRECTORY / "cameras.yaml").read_text())
TOPICS = {
    "color": "color/image",
    "camera_info": "color/camera_info",
    "depth": "depth/image",
    "depth_info": "depth/camera_info",
    "points": "points",
    "mask": "mask",
    "boxes": "boxes",
    "ignore_mask": "ignore_mask",
}
FALLBACK_TOPICS = {"color": "color/fallback_image", "camera_info": "color/fallback_camera_info"}
PARAMETER_TYPES = {
    "meshes": None,
    "cameras": str,
    "target_frame": str,
    "preset": str,
    "single_shot": bool,
    "linear_color": bool,
    "depth_only": bool,
    "gripper": str,
    "use_sim_time": bool,
}


def read_node_parameters(section: object, node_name: str = "") -> dict:
    """Return the parameters that a section of a parameter file gives to the waldo node."""
    parameters = {}
    for key, value in section.items() if isinstance(section, dict) else ():
        if key != "ros__parameters":
            parameters |= read_node_parameters(value, str(key).rpartition("/")[2])
        elif node_name in ("waldo", "*", "**"):
            parameters |= value or {}
    return parameters


def repeat_remappings(remappings: list, default_namespace: str, namespaces: str | list[str]) -> list:
    """Return `remappings` for each of `namespaces`, which takes the place of the driver's `default_namespace`."""
    names = namespaces.strip("[]").replace(",", " ").split() if isinstance(namespaces, str) else namespaces
    return [
        (str(Path(name, topic)), str(Path(name, target.removeprefix(default_namespace).lstrip("/"))))
        for name in names
        for topic, target in remappings
    ]


def create_nodes(context: LaunchContext) -> list[Node]:
    arguments = {name: value for name, value in context.launch_configurations.items() if value}
    camera, params_file = CAMERAS[arguments["camera"]], Path(arguments["params_file"]).expanduser()
    from_file = read_node_parameters(yaml.safe_load(params_file.read_bytes()))
    defaults = {name: value for name, value in camera.get("parameters", {}).items() if name not in from_file}
    explicit = {
        name: ParameterValue(LaunchConfiguration(name), value_type=value_type)
        for name, value_type in PARAMETER_TYPES.items()
        if name in arguments
    }
    remappings = [(topic, arguments.get(role, camera.get(role, topic))) for role, topic in TOPICS.items()]
    remappings += [
        (FALLBACK_TOPICS[role], topic) for role, topic in camera.get("fallback", {}).items() if role not in arguments
    ]
    if namespaces := arguments.get("cameras") or from_file.get("cameras"):
        remappings = repeat_remappings(remappings, os.path.commonpath([camera["color"], camera["depth"]]), namespaces)
    values = from_file | explicit
    clock = [{"use_sim_time": values.get("use_sim_time", False)}]
    fixed_frame = arguments.get("target_frame") or from_file.get("target_frame") or camera["frame"]
    return [
        LifecycleNode(
            package="waldo_ros",
            executable="waldo",
            name="waldo",
            namespace="",
            output="screen",
            parameters=[str(params_file), defaults | explicit],
            remappings=remappings,
        ),
        Node(
            package="waldo_ros",
            executable="planning_scene",
            output="screen",
            parameters=clock,
            condition=IfCondition(LaunchConfiguration("planning_scene")),
        ),
        Node(
            package="rviz2",
            executable="rviz2",
            arguments=["-d", str(CONFIG_DIRECTORY / "waldo.rviz"), "-f", fixed_frame],
            parameters=clock,
            condition=IfCondition(LaunchConfiguration("rviz")),
        ),
    ]


def generate_launch_description() -> LaunchDescription:
    return LaunchDescription(
        [
            DeclareLaunchArgument("camera", default_value="generic", choices=list(CAMERAS)),
            DeclareLaunchArgument("params_file", default_value=str(CONFIG_DIRECTORY / "waldo.yaml")),
            *(
                DeclareLaunchArgument(name, default_value="", description="Topic, in place of the camera's")
                for name in TOPICS
            ),
            *(
                DeclareLaunchArgument(name, default_value="", description="Parameter, in place of the file's")
                for name in PARAMETER_TYPES
            ),
            DeclareLaunchArgument("planning_scene", default_value="false", description="Feed MoveIt's scene"),
            DeclareLaunchArgument("rviz", default_value="false"),
            OpaqueFunction(function=create_nodes),
        ]
    )
