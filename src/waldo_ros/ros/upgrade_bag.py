"""Rewrites a bag whose `~/objects` were recorded before 0.3, so that today's messages can read it."""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from ament_index_python.packages import get_package_share_directory
from rosbags.rosbag2 import Writer, WriterError
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from waldo_ros.errors import WaldoError
from waldo_ros.replay.bag import open_bag

_ARRAY, _INSTANCE = "waldo_ros/msg/ObjectPoseArray", "waldo_ros/msg/ObjectPose"
_OLD_FIELD_COUNTS = {_ARRAY: 2, _INSTANCE: 7}  # the later ones were appended


def upgrade_bag(source: Path, target: Path) -> None:
    old, new = _create_typestore(_OLD_FIELD_COUNTS), _create_typestore({})
    with open_bag(source) as reader, Writer(target, version=8) as writer:
        connections = {}
        for connection in reader.connections:
            # Humble records no definitions; a player needs none.
            definition = {"msgdef": connection.msgdef.data, "rihs01": connection.digest or "RIHS01_" + "0" * 64}
            types: Any = (
                {"typestore": new}
                if connection.msgtype == _ARRAY or (not connection.digest and connection.msgtype in new.types)
                else definition
            )
            qos = connection.ext.offered_qos_profiles  # type: ignore[union-attr]
            connections[connection.id] = writer.add_connection(
                connection.topic, connection.msgtype, offered_qos_profiles=qos, **types
            )
        for connection, record_time, data in reader.messages():
            if connection.msgtype == _ARRAY and connection.digest != new.hash_rihs01(_ARRAY):
                data = bytes(new.serialize_cdr(_upgrade_message(old.deserialize_cdr(data, _ARRAY), new.types), _ARRAY))
            writer.write(connections[connection.id], record_time, data)


def _upgrade_message(message: Any, types: Any) -> Any:
    point, quaternion, pose = (types[f"geometry_msgs/msg/{name}"] for name in ("Point", "Quaternion", "Pose"))
    symmetry = types["waldo_ros/msg/Symmetry"](
        [pose(point(0.0, 0.0, 0.0), quaternion(0.0, 0.0, 0.0, 1.0))], [], point(0.0, 0.0, 0.0)
    )
    objects = [
        types[_INSTANCE](
            *(
                instance.name,
                instance.id,
                instance.child_frame_id,
                instance.pose,
                instance.confidence,
                instance.visible_fraction,
                instance.hypotheses,
            ),
            state=0,
            presence=instance.confidence,
            covariance=np.zeros(36),
            symmetry=symmetry,
            covered_by=[],
        )
        for instance in message.objects
    ]
    return types[_ARRAY](message.header, objects, [])


def _create_typestore(field_counts: dict[str, int]) -> Typestore:
    definitions = {}
    for path in (Path(get_package_share_directory("waldo_ros")) / "msg").glob("*.msg"):
        for name, (constants, fields) in get_types_from_msg(path.read_text(), f"waldo_ros/msg/{path.stem}").items():
            definitions[name] = constants, fields[: field_counts.get(name)]
    store = get_typestore(Stores.ROS2_HUMBLE)
    store.register(definitions)
    return store


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("usage: upgrade_bag OLD_BAG NEW_BAG")
    try:
        upgrade_bag(Path(sys.argv[1]), Path(sys.argv[2]))
    except (WaldoError, WriterError) as error:
        sys.exit(f"error: {error}")
