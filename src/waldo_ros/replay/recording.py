"""A replay's output files: the pose table, a bag of TF and poses, and the overlay video."""

import csv
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import cv2
import numpy as np
from rosbags.rosbag2 import Writer
from rosbags.typesys import Stores, get_typestore

from waldo_ros.errors import InputError, WaldoError
from waldo_ros.geometry.arrays import Array
from waldo_ros.replay.bag import open_bag
from waldo_ros.replay.table import COLUMNS, format_rows
from waldo_ros.storage import check_replaceable
from waldo_ros.streams.transforms import flatten_poses
from waldo_ros.tracking.results import TrackingResult
from waldo_ros.visualization import draw_tracking_result

TABLE, BAG, VIDEO = OUTPUT_NAMES = "poses.csv", "poses_bag", "overlay.mp4"
_BAG_FILES = f"{BAG}/metadata.yaml", f"{BAG}/{BAG}.db3"
_TOPIC_TYPES = {"/tf": "tf2_msgs/msg/TFMessage", "/waldo/poses": "geometry_msgs/msg/PoseArray"}


def check_output_directory(directory: Path) -> None:
    """Refuse to replace any file that an earlier replay did not write."""
    has_own_table, has_own_bag = _is_own_table(directory / TABLE), _is_own_bag(directory / BAG)
    check_replaceable([directory / TABLE], has_own_table)
    check_replaceable([directory / name for name in _BAG_FILES], has_own_bag)
    check_replaceable([directory / VIDEO], has_own_table or has_own_bag)


@contextmanager
def record_results(directory: Path, frame_rate: float) -> Iterator[Callable[[int, TrackingResult], None]]:
    """Yield a function that writes one frame. An earlier replay's files are replaced only if this one succeeds."""
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
        staging = Path(temporary_directory)
        with (
            (staging / TABLE).open("w", newline="", encoding="utf-8") as file,
            Writer(staging / BAG, version=8) as writer,  # sqlite3, which Humble plays with no plug-in
            closing(_VideoWriter(staging / VIDEO, frame_rate)) as video,
        ):
            table, bag = csv.writer(file, lineterminator="\n"), _PoseBagWriter(writer)
            table.writerow(COLUMNS)

            def write_frame(frame_index: int, result: TrackingResult) -> None:
                table.writerows(format_rows(frame_index, result))
                bag.write_result(result)
                video.write_image(draw_tracking_result(result, f"frame {frame_index}"))

            yield write_frame
        (directory / BAG).mkdir(exist_ok=True)
        for name in (TABLE, *_BAG_FILES, VIDEO):
            (staging / name).replace(directory / name)


def _is_own_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(1000).strip() == ",".join(COLUMNS).encode()


def _is_own_bag(path: Path) -> bool:
    try:
        with open_bag(path) as reader:
            return reader.topics.keys() == _TOPIC_TYPES.keys() and (path.parent / _BAG_FILES[1]).exists()
    except InputError:
        return False


class _PoseBagWriter:
    def __init__(self, writer: Writer) -> None:
        self._writer, self._store = writer, get_typestore(Stores.ROS2_HUMBLE)
        self._connections = [writer.add_connection(*pair, typestore=self._store) for pair in _TOPIC_TYPES.items()]

    def write_result(self, result: TrackingResult) -> None:
        types, stamp = self._store.types, result.stamped_frame.nanoseconds
        names = "Point", "Vector3", "Quaternion", "Pose", "PoseArray", "Transform", "TransformStamped"
        point, vector, quaternion, pose, pose_array, transform, stamped = (
            types[f"geometry_msgs/msg/{name}"] for name in names
        )
        time = types["builtin_interfaces/msg/Time"](*divmod(stamp, 10**9))
        header = types["std_msgs/msg/Header"](time, result.stamped_frame.world_frame_id)
        rows = flatten_poses([instance.world_from_object for instance in result.objects])
        transforms = [
            stamped(header, instance.frame_id, transform(vector(*row[:3]), quaternion(*row[3:])))
            for instance, row in zip(result.objects, rows, strict=True)
        ]
        poses = pose_array(header, [pose(point(*row[:3]), quaternion(*row[3:])) for row in rows])
        messages = types["tf2_msgs/msg/TFMessage"](transforms), poses
        for connection, message in zip(self._connections, messages, strict=True):
            self._writer.write(connection, stamp, self._store.serialize_cdr(message, connection.msgtype))


class _VideoWriter:
    def __init__(self, path: Path, frame_rate: float) -> None:
        self._path, self._frame_rate, self._size = path, float(np.clip(round(frame_rate), 1, 120)), (0, 0)
        self._writer = cv2.VideoWriter()

    def write_image(self, rgb: Array) -> None:
        if not self._writer.isOpened():
            self._size = rgb.shape[1] // 2 * 2, rgb.shape[0] // 2 * 2
            if not self._writer.open(str(self._path), cv2.VideoWriter.fourcc(*"mp4v"), self._frame_rate, self._size):
                raise WaldoError("this build of OpenCV cannot write MPEG-4 video")
        self._writer.write(cv2.cvtColor(cv2.resize(rgb, self._size), cv2.COLOR_RGB2BGR))

    def close(self) -> None:
        self._writer.release()
