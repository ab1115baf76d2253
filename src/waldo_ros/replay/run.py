"""Every frame of a bag through a tracker or a scan."""

import logging
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import track

from waldo_ros.errors import InputError
from waldo_ros.replay.bag import Bag
from waldo_ros.streams.processor import FrameProcessor, Result
from waldo_ros.streams.settings import StreamSettings
from waldo_ros.tracking.stamped_frame import StampedFrame

_MAX_LOGGED_ERRORS = 5

log = logging.getLogger(__name__)


def replay_frames(
    bag: Bag, process_frame: Callable[[StampedFrame], Result], settings: StreamSettings
) -> Iterator[tuple[int, Result]]:
    """Yield each frame's index and result. Indices count from 0, and include the frames that are skipped."""
    processor = FrameProcessor(settings, bag.lookup_transform, process_frame)
    frames = track(bag.read_frames(settings.max_stamp_gap), "Replaying", bag.frame_count, console=Console(stderr=True))
    replayed_count, logged = 0, set[str]()
    for index, messages in enumerate(frames):
        if result := processor.process_messages(messages):
            replayed_count += 1
            yield index, result
        warning = processor.error_message or processor.describe_frozen_images()
        if warning and warning not in logged and len(logged) < _MAX_LOGGED_ERRORS:
            logged.add(warning)
            log.warning("frame %d%s: %s", index, "" if result else " skipped", warning)
    if not replayed_count:
        raise InputError(f"no frame could be used: {processor.error_message or bag.mismatch_message}")
    unpaired_count = bag.frame_count - replayed_count - processor.skipped_count
    log.info("%d frames replayed, %d skipped, %d unpaired", replayed_count, processor.skipped_count, unpaired_count)
