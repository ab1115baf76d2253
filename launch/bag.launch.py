from pathlib import Path

from launch.actions import DeclareLaunchArgument, ExecuteProcess, IncludeLaunchDescription, RegisterEventHandler
from launch.conditions import IfCondition, UnlessCondition
from launch.launch_description_sources import PythonLaunchDescriptionSource
from launch.substitutions import LaunchConfiguration
from launch_ros.events.lifecycle import StateTransition

from launch import EventHandler, LaunchDescription


def generate_launch_description() -> LaunchDescription:
    play = ["ros2", "bag", "play", LaunchConfiguration("bag"), "--rate", LaunchConfiguration("rate"), "--clock"]
    # A short bag would be over before the node had loaded its models.
    play_when_active = EventHandler(
        matcher=lambda event: isinstance(event, StateTransition) and event.goal_state == "active",
        entities=[
            ExecuteProcess(cmd=[*play, "--loop"], output="screen", condition=IfCondition(LaunchConfiguration("loop"))),
            ExecuteProcess(cmd=play, output="screen", condition=UnlessCondition(LaunchConfiguration("loop"))),
        ],
        handle_once=True,
    )
    waldo = PythonLaunchDescriptionSource(str(Path(__file__).with_name("waldo.launch.py")))
    return LaunchDescription(
        [
            DeclareLaunchArgument("bag", description="The bag to play. The arguments of waldo.launch.py apply too."),
            DeclareLaunchArgument("loop", default_value="false"),
            DeclareLaunchArgument("rate", default_value="1.0"),
            DeclareLaunchArgument("use_sim_time", default_value="true"),
            RegisterEventHandler(play_when_active),
            IncludeLaunchDescription(waldo),
        ]
    )
