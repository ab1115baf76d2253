"""Checks of a bag's camera topics and first frames."""

from itertools import islice

from waldo_ros.doctor.check_result import CheckResult
from waldo_ros.errors import InputError
from waldo_ros.geometry.frame import Frame
from waldo_ros.replay.bag import Bag
from waldo_ros.streams.frames import decode_frame
from waldo_ros.streams.settings import StreamSettings

_CHECKED_FRAME_COUNT = 30  # a camera's first frames are underexposed, so the last of these is returned


def check_bag(bag: Bag, settings: StreamSettings) -> tuple[Frame | None, list[CheckResult]]:
    results = [CheckResult("bag", f"{bag.frame_count} frames at {bag.frame_rate:.1f} Hz; {bag.topics}")]
    frame, error_messages, frame_count = None, [], 0
    for camera_messages in islice(bag.read_frames(settings.max_stamp_gap), _CHECKED_FRAME_COUNT):
        frame_count += 1
        try:
            frame = decode_frame(camera_messages, settings, bag.lookup_transform).frame
        except InputError as error:
            error_messages.append(str(error))
    suggested_fix = "Have the driver synchronize color and depth, or raise max_stamp_gap."
    if frame_count:
        results.append(CheckResult("stamps", "color and depth pair up"))
    else:
        results.append(CheckResult("stamps", bag.mismatch_message, suggested_fix))
    if error_messages:
        results.append(
            CheckResult(
                "frames", f"{len(error_messages)} of the first {frame_count} cannot be used", error_messages[-1]
            )
        )
    return frame, results
