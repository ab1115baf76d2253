"""A bag's frames and transforms, streamed."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rosbags.highlevel import AnyReader, AnyReaderError
from rosbags.typesys import Stores, get_typestore

from waldo_ros.errors import InputError, WaldoError, first_line
from waldo_ros.geometry.arrays import Array
from waldo_ros.replay.realsense_sdk import read_sdk_recording
from waldo_ros.replay.topics import CAMERA_TYPES, Topics, find_topics
from waldo_ros.replay.transform_tree import TransformTree
from waldo_ros.streams.messages import CameraMessages
from waldo_ros.streams.synchronizer import PAIRED_ROLES, Synchronizer

_TF_LOOKAHEAD = 10**9  # nanoseconds
_BOXES_TYPE = "vision_msgs/msg/Detection2DArray"

log = logging.getLogger(__name__)


class Bag:
    """MCAP, sqlite3 or ROS 1: a bag's directory, or one of its files."""

    def __init__(self, path: Path, requested_topics: Topics, depth_only: bool = False) -> None:
        self._path = path.parent if path.name == "metadata.yaml" else path
        with open_bag(self._path) as reader:
            types = {connection.topic: connection.msgtype for connection in reader.connections}
            counts, seconds = {topic: info.msgcount for topic, info in reader.topics.items()}, reader.duration / 1e9
            self._sdk_recording = read_sdk_recording(reader)
            camera_topics = [topic for topic, name in types.items() if name in CAMERA_TYPES and counts[topic]]
            # The definition of a detector's boxes may be missing from the bag, so they are read only on request.
            camera_topics += [
                topic
                for topic, name in types.items()
                if name == _BOXES_TYPE and topic.lstrip("/") == (requested_topics.mask or "").lstrip("/")
            ]
            self._first_messages = {
                topic: first[2]
                for topic in camera_topics
                if (first := next(self._deserialize_messages(reader, [topic]), None))
            }
        self.topics = find_topics(self._first_messages, requested_topics, depth_only)
        self.frame_count = counts[str(self.topics.color or self.topics.depth)]
        self.frame_rate = max(self.frame_count - 1, 1) / max(seconds, 1e-3)
        self.mismatch_message = ""  # why `read_frames` gave no frame, if it gave none
        tf_topics = [topic for topic, name in types.items() if name.endswith(("/TFMessage", "/tfMessage"))]
        self._static_topics = [topic for topic in tf_topics if topic.endswith("tf_static")]
        self._tf_messages = self._read_messages([topic for topic in tf_topics if topic not in self._static_topics])
        self._tree: TransformTree | None = None
        self._tf_record_time, self._record_time = -1, 0

    def read_frames(self, max_stamp_gap: float) -> Iterator[CameraMessages]:
        topics = {role: topic for role, topic in self.topics._asdict().items() if topic}
        # A recorder may subscribe to a latched topic after the images, which a running node would not have done.
        latched_messages = {
            role: self._first_messages[topic] for role, topic in topics.items() if role not in PAIRED_ROLES
        }
        synchronizer = Synchronizer([*topics], max_stamp_gap, latched_messages)
        for topic, record_time, message in self._read_messages([*topics.values()]):
            self._record_time = record_time
            for role in (role for role in topics if topics[role] == topic):
                yield from synchronizer.add_message(role, message)
        yield from synchronizer.flush()
        self.mismatch_message = synchronizer.describe_mismatch()

    def lookup_transform(self, target: str, source: str, stamp: int) -> Array:
        """`stamp` is that of the frame that was read last."""
        if self._sdk_recording:
            return self._sdk_recording.lookup_transform(target, source)
        if self._tree is None:
            self._tree = TransformTree()
            for _, _, message in self._read_messages(self._static_topics):
                self._tree.add_transforms(message.transforms, static=True)
        # A stamp of 0 means the latest transform, so later ones must not be read yet.
        end_time = self._record_time + (_TF_LOOKAHEAD if stamp else 0)
        while self._tf_record_time < end_time and (entry := next(self._tf_messages, None)):
            _, self._tf_record_time, message = entry
            self._tree.add_transforms(message.transforms, static=False)
        return self._tree.lookup_transform(target, source, stamp)

    def _read_messages(self, topics: Collection[str]) -> Iterator[tuple[str, int, Any]]:
        if topics:
            with open_bag(self._path) as reader:
                yield from self._deserialize_messages(reader, topics)

    def _deserialize_messages(self, reader: AnyReader, topics: Collection[str]) -> Iterator[tuple[str, int, Any]]:
        """Yield the topic, the record time in nanoseconds and the message."""
        connections = [connection for connection in reader.connections if connection.topic in topics]
        for connection, record_time, data in reader.messages(connections):
            try:
                message = reader.deserialize(data, connection.msgtype)
            except AnyReaderError as error:
                log.warning("a message on %s is damaged: %s", connection.topic, first_line(error))
                continue
            if self._sdk_recording:
                self._sdk_recording.convert_message(connection.topic, message)
            yield connection.topic, record_time, message


@contextmanager
def open_bag(path: Path) -> Iterator[AnyReader]:
    if not path.exists():
        raise InputError(f"the bag {path} does not exist")
    try:
        # Humble's bags do not carry their message definitions.
        with AnyReader([path], default_typestore=get_typestore(Stores.ROS2_HUMBLE)) as reader:
            yield reader
    except WaldoError:
        raise
    except Exception as error:  # each kind of storage and of compression raises its own
        raise InputError(f"cannot read the bag {path}: {first_line(error)}") from error
