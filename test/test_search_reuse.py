"""A scene that has not changed is not searched again, and any other is."""

from contextlib import closing
from dataclasses import replace
from itertools import cycle
from unittest import mock

import numpy as np
import pytest
from conftest import require_shared_path
from table_top import SMALL_IMAGE_SIZE, place_on_table

from waldo_ros import Estimator, Tracker, load_config
from waldo_ros.io.bop import list_images
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise
from waldo_ros.tracking.scene_change import ReferenceFrame
from waldo_ros.tracking.search_reuse import MAX_REPEAT_COUNT, MAX_REUSE_SECONDS
from waldo_ros.tracking.track import Track

RATE, SEARCH_FRAMES = 5, 2  # Hz, frames
SETTLED_FRAME_COUNT = 6  # by when a second search has confirmed the first


@pytest.fixture(scope="module")
def frames():
    """A table with one casting, and the same with two."""
    renderer, castings = SequenceRenderer(2, SMALL_IMAGE_SIZE), [place_on_table("casting", x, 0) for x in (-0.08, 0.09)]
    return [renderer.render_frame(castings[:count])[0] for count in (1, 2)]


@pytest.fixture(scope="module")
def casting_estimator(parts, cache):
    return Estimator([parts["casting"]], load_config("fast"))


def track_frames(estimator, frames, rate=RATE):
    """Return the result of each frame, and the number of searches."""
    rng = np.random.default_rng(0)
    with (
        mock.patch.object(estimator, "estimate_with_priors", wraps=estimator.estimate_with_priors) as search,
        closing(Tracker(estimator, SEARCH_FRAMES)) as tracker,
    ):
        results = [tracker.track(add_temporal_noise(frame, rng), k / rate) for k, frame in enumerate(frames)]
    return results, search.call_count


def test_a_static_scene_stays_verified_and_is_searched_only_at_intervals(casting_estimator, frames):
    frame_count = SETTLED_FRAME_COUNT + round(MAX_REUSE_SECONDS * RATE) + 5
    results, search_count = track_frames(casting_estimator, frames[:1] * frame_count)
    assert search_count == 3
    assert all(len(result.objects) == 1 for result in results)
    for result in results[SETTLED_FRAME_COUNT], results[-1]:
        assert result.objects[0].verified_at == result.searched_at == result.stamped_frame.nanoseconds


def test_a_confidence_that_never_converges_delays_reuse_by_a_fixed_number_of_searches(casting_estimator, frames):
    detections = casting_estimator.estimate(frames[0])
    results = cycle([[replace(detection, confidence=value) for detection in detections] for value in (0.99, 0.91)])
    with mock.patch.object(casting_estimator, "estimate_with_priors", side_effect=lambda *_: next(results)):
        _, search_count = track_frames(casting_estimator, frames[:1] * 30)
    assert search_count == 1 + MAX_REPEAT_COUNT


def test_a_new_object_is_searched_for_at_once(casting_estimator, frames):
    results, _ = track_frames(casting_estimator, frames[:1] * SETTLED_FRAME_COUNT + frames[1:] * (SEARCH_FRAMES + 1))
    before, changed = results[SETTLED_FRAME_COUNT - 1 : SETTLED_FRAME_COUNT + 1]
    assert changed.searched_at == before.searched_at == before.stamped_frame.nanoseconds
    assert len(results[-1].objects) == 2


def test_every_single_shot_is_searched(casting_estimator, frames):
    assert track_frames(casting_estimator, frames[:1] * 4, rate=1)[1] == 4


@pytest.mark.parametrize("seed", range(8))
def test_noise_is_no_change_but_a_small_patch_is(frames, seed):
    rng = np.random.default_rng(seed)
    reference, frame = ReferenceFrame(add_temporal_noise(frames[0], rng), 1.0), add_temporal_noise(frames[0], rng)
    assert not reference.detect_change(frame)
    top, left = rng.integers(0, np.array(frame.depth.shape) - 16)
    patch = np.zeros(frame.depth.shape, bool)
    patch[top : top + 14, left : left + 14] = True
    assert reference.detect_change(replace(frame, rgb=np.where(patch[..., None], frame.rgb ^ 64, frame.rgb)))
    assert reference.detect_change(replace(frame, depth=np.where(patch, 0.2, frame.depth)))
    assert reference.detect_change(replace(frame, ignored=patch))
    assert reference.detect_change(frame.downscale(160 * 120))


def test_edge_noise_at_thin_parts_is_no_change(frames):
    depth = frames[0].depth.copy()
    for left in range(20, 300, 19):
        depth[:, left : left + 5] *= 0.8
    rng, frame = np.random.default_rng(0), replace(frames[0], depth=depth)
    reference = ReferenceFrame(add_temporal_noise(frame, rng), 1.0)
    assert not any(reference.detect_change(add_temporal_noise(frame, rng)) for _ in range(10))


def test_a_real_cameras_noise_is_no_change_but_motion_is():
    images = list_images(require_shared_path("data/mustard"))
    first, *static = (image.read_frame() for image in images[:8])
    reference = ReferenceFrame(first, 1.0)
    assert not any(map(reference.detect_change, static))
    assert ReferenceFrame(images[80].read_frame(), 1.0).detect_change(images[81].read_frame())


def test_tracks_of_a_static_scene_are_updated_round_robin_until_it_changes(casting_estimator, frames):
    with mock.patch.object(Track, "update", autospec=True, side_effect=Track.update) as update:
        results, _ = track_frames(casting_estimator, frames[1:] * 20 + frames[:1], rate=30)
    stamps = [call.args[1].nanoseconds for call in update.call_args_list]
    assert [stamps.count(result.stamped_frame.nanoseconds) for result in results[-3:]] == [1, 1, 2]
    assert len({call.args[0] for call in update.call_args_list[-4:-2]}) == 2
    assert [len(result.objects) for result in results] == [2] * 20 + [1]
