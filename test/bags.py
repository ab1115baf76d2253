"""Helpers that write camera messages to a bag."""

from camera_forms import STORE
from rosbags.rosbag2 import StoragePlugin, Writer

START, PERIOD = 1_700_000_000 * 10**9, 33_000_000
TOPICS = "/cam/color/image_raw", "/cam/depth/image_raw", "/cam/color/camera_info", None, "/cam/depth/camera_info", None


def write_bag(path, entries, storage=StoragePlugin.MCAP):
    with Writer(path, version=8, storage_plugin=storage) as writer:
        connections = {}
        for topic, record_time, message in entries:
            if topic not in connections:
                connections[topic] = writer.add_connection(topic, message.__msgtype__, typestore=STORE)
            writer.write(connections[topic], record_time, STORE.serialize_cdr(message, message.__msgtype__))
    return path


def create_bag_entries(camera_messages, record_time=START):
    return [(topic, record_time, message) for topic, message in zip(TOPICS, camera_messages, strict=True) if message]
