"""The command and the node behind one interface, so that a test can run against both."""

import csv
import itertools
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from bags import PERIOD, START, create_bag_entries, write_bag
from camera_forms import create_camera_messages
from conftest import run_waldo_in_process, save_frame_files
from scipy.spatial.transform import Rotation

from waldo_ros import WaldoError
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.streams.transforms import decode_pose


class ReportedInstance(NamedTuple):
    object: str
    pose: np.ndarray | None
    confidence: float
    visible_fraction: float
    id: int = 0
    state: str = "tracked"


class Command:
    """Runs the `waldo` command in process. `log` accumulates its stderr."""

    def __init__(self, directory):
        self.directory, self.log = directory, ""

    def assert_logged(self, pattern):
        assert re.search(pattern, self.log), self.log

    def estimate_poses(self, meshes, frame):
        self._run("estimate", meshes, *save_frame_files(frame, self.directory))
        return [
            ReportedInstance(
                detection["object"],
                np.array(detection["camera_from_object"]),
                detection["confidence"],
                detection["visible_fraction"],
            )
            for detection in json.loads((self.directory / "poses.json").read_text())
        ]

    def track_phases(self, meshes, phases):
        """Return the instances in each frame of each of `phases`: (frames, frames dropped before, completion test)."""
        stamped_frames, phase_indices, frame_index = [], [], 0
        for k, (frames, dropped_count, _) in enumerate(phases):
            stamped_frames += [
                (frame, START + (frame_index + dropped_count + n) * PERIOD) for n, frame in enumerate(frames)
            ]
            phase_indices, frame_index = phase_indices + [k] * len(frames), frame_index + dropped_count + len(frames)
        entries = (
            entry
            for frame, stamp in stamped_frames
            for entry in create_bag_entries(create_camera_messages(frame, stamp), stamp)
        )
        self._run("replay", meshes, write_bag(self.directory / "bag", entries), "--search-frames", 4)
        results = [[] for _ in phases]
        with (self.directory / "poses.csv").open() as table:
            for frame, rows in itertools.groupby(csv.DictReader(table), lambda row: int(row["frame"])):
                results[phase_indices[frame]].append([_parse_row(row) for row in rows if row["object"]])
        return results

    def _run(self, command, meshes, *arguments):
        result = run_waldo_in_process(
            command, *arguments, *(f"--mesh={path}" for path in meshes), "--out", self.directory
        )
        self.log += result.stderr
        if result.returncode:
            raise WaldoError(result.stderr)


def _parse_row(row):
    numbers = [float(row[name] or 0) for name in ("x", "y", "z", "qx", "qy", "qz", "qw")]
    pose = make_transform(Rotation.from_quat(numbers[3:]).as_matrix(), numbers[:3]) if row["x"] else None
    fractions = (float(row[name] or 0) for name in ("confidence", "visible_fraction"))
    return ReportedInstance(row["object"], pose, *fractions, int(row["id"]), row["state"])


class Node:
    """One running node, whose objects are replaced for each call."""

    def __init__(self, harness, initial_object):
        from waldo_ros.ros.client import Client

        self.harness, self._client, self._names, self._stamp = (
            harness,
            Client(),
            [initial_object],
            time.time_ns() + 10**13,
        )

    @property
    def log(self):
        return self.harness.read_log()

    def assert_logged(self, pattern):
        """The search process's records reach the log after its result does."""
        self.harness.wait_until(lambda: re.search(pattern, self.log))

    def estimate_poses(self, meshes, frame):
        self._set_objects(meshes, frame)
        return [
            *map(_parse_message, self._run_in_background(self._client.locate, lambda: self._publish_and_wait(frame)))
        ]

    def track_phases(self, meshes, phases):
        """Searches are asynchronous here, so repeat each phase's last frame until its completion test passes."""
        self._set_objects(meshes, phases[0][0][0])
        results = []
        for frames, dropped_count, is_complete in phases:
            self._stamp += dropped_count * PERIOD
            results.append([*map(self._publish_and_wait, frames)])
            while not is_complete(results[-1][-1]) and len(results[-1]) < 2000:
                results[-1].append(self._publish_and_wait(frames[-1]))
        return results

    def _set_objects(self, meshes, frame):
        def replace_objects():
            while self._names:
                self._client.remove_object(self._names.pop())
            for path in meshes:
                self._client.add_object(path)
                self._names.append(path.stem)

        self._stamp += 10**9
        if not self.harness.camera_publishers:
            self.harness.connect_camera(self.harness.create_messages(frame))
        self._run_in_background(replace_objects, lambda: None)

    def _run_in_background(self, function, on_poll):
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(function)
            self.harness.wait_until(future.done, on_poll, period=0.3)
            return future.result()

    def _publish_and_wait(self, frame):
        self._stamp += PERIOD
        result = self.harness.publish_and_wait(self.harness.create_messages(frame, self._stamp))[0]
        return [*map(_parse_message, (*result.objects, *result.lost))]


def _parse_message(message):
    state = ("tracked", "hidden", "gone")[message.state]
    return ReportedInstance(
        message.name, decode_pose(message.pose), message.confidence, message.visible_fraction, message.id, state
    )
