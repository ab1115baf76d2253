"""The node's parameters: its own few, and every setting of the stream and of the estimator."""

import difflib
import logging
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import yaml
from pydantic import BaseModel, ConfigDict, Field, field_validator
from rcl_interfaces.msg import ParameterDescriptor
from rclpy.node import Node

from waldo_ros.config import Config, load_config, reject_unknown_settings, validate_settings
from waldo_ros.errors import ConfigError
from waldo_ros.io.mesh_files import expand_mesh_directories
from waldo_ros.streams.settings import LIST_FROM_TEXT, StreamSettings
from waldo_ros.tracking.multi_camera import MAX_CAMERAS

_STREAM_POSE_AGE, _SINGLE_SHOT_POSE_AGE = 3.0, 60.0  # seconds
_RCLPY_PARAMETERS = "use_sim_time", "start_type_description_service"
_NAMESPACE_PATTERN = r"(?a)/?[^\W\d]\w*(/[^\W\d]\w*)*/?"

log = logging.getLogger(__name__)


class NodeSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    preset: str = Field("default", description="The estimator's preset, which the other parameters override.")
    autostart: bool = Field(True, description="Configure and activate without a lifecycle manager.")
    single_shot: bool = Field(False, description="Search every frame in full and in turn, for a triggered camera.")
    search_threads: int = Field(0, ge=0, le=1024, description="Of the search process; 0 leaves tracking a core.")
    gripper: str = Field("", description="Mesh or YAML file of the gripper, whose grasps are then tested.")
    cameras: Annotated[tuple[str, ...], LIST_FROM_TEXT] = Field(
        (), max_length=MAX_CAMERAS, description="Namespaces of several cameras' topics."
    )
    fused_shots: int = Field(1, ge=1, le=MAX_CAMERAS, description="Successive single shots of a static scene to fuse.")
    max_pose_age: float = Field(0.0, ge=0, description="Seconds until poses are stale; 0 is 3, or 60 with single_shot.")

    @field_validator("cameras")
    @classmethod
    def _validate_namespaces(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if len({*names}) < len(names) or not all(re.fullmatch(_NAMESPACE_PATTERN, name) for name in names):
            raise ValueError("give distinct ROS namespaces, such as /left/camera")
        return names

    def get_max_pose_age(self) -> float:
        return self.max_pose_age or (_SINGLE_SHOT_POSE_AGE if self.single_shot else _STREAM_POSE_AGE)


class Parameters(NamedTuple):
    meshes: list[Path]
    node: NodeSettings
    stream: StreamSettings
    config: Config


def read_parameters(node: Node, arguments: Sequence[str]) -> Parameters:
    """`node` must have declared its overrides, which is rclpy's one public way to list them."""
    overrides = [name for name in node.get_parameters_by_prefix("") if name not in _RCLPY_PARAMETERS]
    for name in overrides:
        node.undeclare_parameter(name)

    def declare_parameter(name: str, default: Any, description: str | None) -> Any:
        # Dynamic typing lets 1 stand for 1.0, and one mesh for a list; pydantic checks the types instead.
        descriptor = ParameterDescriptor(description=description or "", read_only=True, dynamic_typing=True)
        return node.declare_parameter(name, "" if default == () else default, descriptor).value

    def declare_fields(defaults: BaseModel) -> dict[str, Any]:
        fields = type(defaults).model_fields
        return {name: declare_parameter(name, value, fields[name].description) for name, value in defaults}

    meshes = declare_parameter("meshes", "", "Mesh files, or directories of them.")
    node_settings = validate_settings(NodeSettings, declare_fields(NodeSettings.model_construct()))
    stream = validate_settings(StreamSettings, declare_fields(StreamSettings.model_construct()))
    if len(node_settings.cameras) > 1 and not stream.target_frame:
        raise ConfigError("several cameras need a target_frame, in which their poses are fused")
    is_moving_camera = node_settings.single_shot and stream.target_frame and len(node_settings.cameras) < 2
    if node_settings.fused_shots > 1 and not is_moving_camera:
        raise ConfigError("fused_shots needs one camera, single_shot and a target_frame")
    values = declare_fields(load_config(node_settings.preset))
    _check_override_names(overrides, [*node.get_parameters_by_prefix("")], arguments)
    config = load_config(node_settings.preset, **{name: values[name] for name in overrides if name in values})
    meshes = [meshes] if isinstance(meshes, str) else meshes
    if not isinstance(meshes, list) or not all(isinstance(entry, str) and entry for entry in meshes):
        raise ConfigError("set the parameter meshes to a mesh file, a directory of them, or a list of either")
    return Parameters(expand_mesh_directories(map(Path, meshes)), node_settings, stream, config)


def _check_override_names(overrides: list[str], declared: list[str], arguments: Sequence[str]) -> None:
    """An unknown name is an error, unless a parameter file gives it to other nodes as well."""
    shared_names = {"qos_overrides"}
    for option, path in pairwise(arguments):
        if option == "--params-file":
            # launch_ros writes tags that the safe loader refuses. This loader reads every value as text.
            shared_names.update(_list_wildcard_parameters(yaml.load(Path(path).read_bytes(), yaml.BaseLoader)))
    shared = [name for name in overrides if {name, name.partition(".")[0]} & shared_names]
    reject_unknown_settings([name for name in overrides if name not in shared], declared)
    for name in set(shared) - set(declared):
        for nearest in difflib.get_close_matches(name, declared, n=1, cutoff=0.8):
            log.warning("the parameter %r is ignored as another node's; did you mean %r?", name, nearest)


def _list_wildcard_parameters(section: Any, is_wildcard: bool = False) -> Iterator[str]:
    for key, value in section.items() if isinstance(section, dict) else ():
        if key != "ros__parameters":
            # A wildcard namespace that ends in this node's name is still for this node alone.
            yield from _list_wildcard_parameters(value, key.endswith("*"))
        elif is_wildcard:
            yield from value
