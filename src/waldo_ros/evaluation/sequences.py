"""The tracker on the scenes of a BOP data set, as videos, without initial poses or instance counts."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import groupby

from rich.console import Console
from rich.progress import track

from waldo_ros.estimator import Estimator
from waldo_ros.io.bop import Image, Result
from waldo_ros.tracking.tracker import Tracker


def track_scenes(images: Sequence[Image], estimator: Estimator, search_frames: int, every: int) -> Iterator[Result]:
    estimator.warm_up()
    for scene, frames in groupby(images, lambda image: image.scene):
        with closing(Tracker(estimator, search_frames)) as tracker:
            for image in track([*frames][::every], f"Tracking scene {scene}", console=Console(stderr=True)):
                frame, start = image.read_frame(), time.perf_counter()
                instances = tracker.track(frame, image.seconds).objects
                seconds = time.perf_counter() - start
                for instance in instances:
                    yield Result(
                        scene, image.id, int(instance.object), instance.confidence, instance.world_from_object, seconds
                    )
