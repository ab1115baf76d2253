"""The pose of one instance, from frame to frame."""

import math
from typing import NamedTuple

import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import apply_motion, compute_motion
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.launch import CPU
from waldo_ros.kernels.structs import MEASURED
from waldo_ros.kernels.visibility import update_visibility
from waldo_ros.objects.library import ObjectLibrary
from waldo_ros.objects.views import ViewBuffer
from waldo_ros.tracking.depth_consistency import DepthConsistency, check_depth_consistency
from waldo_ros.tracking.orientation import check_orientation
from waldo_ros.tracking.region_of_interest import FAR_STAGE, FINE_STAGE, NEAR_STAGE, SCORE_STAGE, RegionOfInterest
from waldo_ros.tracking.results import State
from waldo_ros.tracking.stamped_frame import StampedFrame
from waldo_ros.verification.cascade import CascadeStage
from waldo_ros.verification.scorers import DeviceScorers

MAX_PREDICTION_SECONDS = 1.0  # for which a lost instance is searched for along its trajectory
MIN_JUMP = 0.04  # diameters from the prediction, beyond which a track may have moved to another instance
_MAX_FRAME_GAP = 0.5  # seconds; any more between two frames is time unseen
_MIN_VIEW_COSINE = np.cos(np.radians(3))
_STATIC_RESIDUAL = 1.0  # a motion that changes the residuals by less, in thirds of the tolerance, is noise
_STATIC_GAIN = 0.06
_STATIC_FRAME_COUNT = 4
_NEW_VIEW_DISTANCE = 0.07  # diameters of motion, after which logits are no longer comparable
# Fractions of the silhouette.
_MIN_VISIBLE_TO_HOLD, _MIN_VISIBLE_TO_MOVE, _MIN_VISIBLE_TO_RETURN = 0.05, 0.1, 0.15
_EMPTY_FRACTION, _OCCLUDED_BELOW, _MIN_VISIBILITY_CHANGE = 0.3, 0.35, 0.08
# Logits. A pose that continues the trajectory needs less evidence than a new detection.
_MIN_LOGIT, _BASELINE_MARGIN, _OCCLUSION_MARGIN, _JUMP_PENALTY = -2.0, 3.0, 6.0, 10.0  # the last is per diameter
_MAX_LOGIT_DROP = 16.0
_DISCONTINUITY_LOGIT = 2.5  # a decrease from one frame to the next
_PERTURBATIONS = np.vstack([np.eye(6)[:3] * 0.2, np.eye(6)[3:] * 0.35])  # diameters and radians


class Measurement(NamedTuple):
    pose: Array  # (4, 4) camera_from_centered
    logit: float
    consistency: DepthConsistency
    information: Array  # (6, 6)


class BlindSpots(NamedTuple):
    """Running totals of the opportunities that an instance has had to be rotated or replaced unobserved."""

    interruption_count: float = 0.0
    unseen_seconds: float = 0.0
    occluded_seconds: float = 0.0  # weighted by how little of it was visible
    discontinuity_count: float = 0.0  # sudden decreases of its logit


class CheckEvidence(NamedTuple):
    """An orientation check, and how the instance looked in its frame."""

    logit: float
    margin: float
    logit_drop: float
    visible_logit_drop: float
    visible_fraction: float


class Track:
    mode = MEASURED

    def __init__(
        self, library: ObjectLibrary, scorers: DeviceScorers, stamped: StampedFrame, camera_from_centered: Array
    ) -> None:
        """`library` holds this instance's object alone."""
        self.library, self.model, self._scorers = library, library.models[0], scorers
        # Logits are compared from frame to frame, so the tolerances stay as they were in the first.
        self.noise_scale, self.intrinsics = stamped.noise_scale, stamped.frame.camera.intrinsics
        self.initial_pose = stamped.world_from_camera @ camera_from_centered
        self.pose = self._previous_pose = self.initial_pose  # world_from_centered
        self.state, self.jump = State.TRACKED, 0.0  # the distance from the prediction, in diameters
        self.refuted = False  # only a search can recover it
        self._velocity, self._static_count, self._seen_at = np.zeros(6), _STATIC_FRAME_COUNT, stamped.seconds
        self._view, self._view_direction = ViewBuffer(1, 400, 80, CPU), np.zeros(3)
        self.last = self._measure_pose(stamped, camera_from_centered, SCORE_STAGE)
        self.baseline = self.last  # in the last frame in which a search confirmed it
        self.expected_logit = self.last.logit  # the baseline's, or that of the last view to which it was followed
        self.blind_spots = self.baseline_blind_spots = BlindSpots()
        self.check: CheckEvidence | None = None  # if there was a blind spot since the baseline
        self.switch_count = 0  # of the checks that changed its orientation
        self._checked, self._checked_blind_spots, self._retry_fraction = self.last, self.blind_spots, 0.0

    @property
    def is_moving(self) -> bool:
        return self._static_count < _STATIC_FRAME_COUNT

    def predict_pose(self, seconds: float) -> Array:
        return apply_motion(self.pose, self._velocity * min(max(seconds - self._seen_at, 0), MAX_PREDICTION_SECONDS))

    def update(self, stamped: StampedFrame) -> None:
        previous, predicted = stamped.camera_from_world @ np.stack([self.pose, self.predict_pose(stamped.seconds)])
        self._previous_pose, self.jump, last_logit = self.pose, 0.0, self.last.logit
        if self.state == State.TRACKED:
            is_measured = self._refine_pose(stamped, previous, predicted, 0) or self._hold_pose(stamped, previous)
        else:
            is_measured = not self.refuted and self._recover_pose(stamped, previous, predicted)
        if is_measured and stamped.is_in_workspace(self.last.pose):
            self._count_blind_spots(abs(stamped.seconds - self._seen_at), last_logit)
            self.state, self._seen_at, self._retry_fraction = State.TRACKED, stamped.seconds, 0.0
            if self._needs_check():
                self._check_orientation(stamped)
        else:
            self.mark_lost(empty=is_measured or self._is_empty(self._check_depth(stamped, previous)))

    def skip_frames(self, frames: list[StampedFrame]) -> bool:
        """Advance to the last of `frames` if the instance is static and in view in all of them, which is cheap."""
        poses = [stamped.camera_from_world @ self.pose for stamped in frames]
        min_consistent = max(0.7 * self.last.consistency.consistent, _MIN_VISIBLE_TO_RETURN)
        if any(self._check_depth(*pair).consistent < min_consistent for pair in zip(frames, poses, strict=True)):
            return False
        measurement = self._measure_pose(frames[-1], poses[-1], NEAR_STAGE)
        if self._compute_distances(measurement.pose, poses[-1]) >= 0.03 or self._is_degraded(measurement):
            return False
        intervals = np.diff([self._seen_at, *(stamped.seconds for stamped in frames)])
        self._seen_at = frames[-1].seconds - float(np.median(intervals))
        self.update(frames[-1])
        return True

    def set_baseline(self, measurement: Measurement, blind_spots: BlindSpots) -> None:
        """A search has confirmed the frame of `measurement`, which settles all the `blind_spots` before it."""
        self.baseline, self.baseline_blind_spots = measurement, blind_spots
        if self._compute_distances(measurement.pose, self.last.pose) < _NEW_VIEW_DISTANCE:
            self.expected_logit = measurement.logit
        if blind_spots == self.blind_spots:
            self.check, self._checked_blind_spots = None, blind_spots

    def mark_lost(self, *, empty: bool = False, refuted: bool = False) -> None:
        self.state, self.refuted = max(self.state, State.GONE if empty else State.HIDDEN), self.refuted or refuted

    def revert_update(self, stamped: StampedFrame) -> None:
        """Undo a jump to another instance."""
        self.pose, self._velocity, self._static_count = self._previous_pose, np.zeros(6), _STATIC_FRAME_COUNT
        consistency = self._check_depth(stamped, stamped.camera_from_world @ self.pose)
        self._retry_fraction = consistency.consistent
        self.mark_lost(empty=self._is_empty(consistency))

    def compute_relative_visibility(self, consistency: DepthConsistency) -> float:
        return min(consistency.visible / max(self.baseline.consistency.visible, 0.01), 1.0)

    def compute_logit_drops(self) -> tuple[float, float]:
        """Return how far the logit is under the expected one, and that times the relative visibility."""
        drop = min(max(self.expected_logit - self.last.logit, 0), _MAX_LOGIT_DROP)
        return drop, drop * self.compute_relative_visibility(self.last.consistency)

    def _refine_pose(self, stamped: StampedFrame, previous: Array, predicted: Array, extra_logit: float) -> bool:
        """Run ICP from the prediction and, if the fit has degraded, with wider gates from perturbed poses."""
        if min(previous[2, 3], predicted[2, 3]) < 0.3 * self.model.diameter:
            return False
        starts, best = np.stack([predicted, previous]), self._measure_pose(stamped, predicted, NEAR_STAGE)
        if self._is_degraded(best) or self._compute_distances(predicted, best.pose) > 0.05:
            perturbations = np.vstack([_PERTURBATIONS, -_PERTURBATIONS]) * ([self.model.diameter] * 3 + [1] * 3)
            region = RegionOfInterest(stamped.frame, self.noise_scale, self.library, starts, 0.45)
            for poses in (starts, np.stack([apply_motion(predicted, motion) for motion in perturbations])):
                candidates = best, self._fit_best_pose(region, poses, FAR_STAGE, predicted)
                best = max(candidates, key=lambda fit: float(self._penalize_jump(fit.logit, fit.pose, predicted)))
                if not self._is_degraded(best):
                    break
            # Its contour was still that of the predicted pose.
            best = self._fit_best_pose(region, best.pose[None], FINE_STAGE, best.pose)
        jump = float(self._compute_distances(starts, best.pose).min())
        if not self._is_acceptable(best, extra_logit + _JUMP_PENALTY * jump, _MIN_VISIBLE_TO_MOVE):
            return False
        self.jump, last = jump, self.last
        self._filter_pose(stamped, previous, best)
        if self.state == State.TRACKED:
            # Views differ in their texture and shape, so a lower logit in steady motion is no sign of another object.
            motion = float(self._compute_distances(np.stack([predicted, self.last.pose]), last.pose).min())
            gain = min(motion / _NEW_VIEW_DISTANCE, 1) * self.compute_relative_visibility(best.consistency)
            self.expected_logit += gain * (best.logit - self.expected_logit)
        return True

    def _filter_pose(self, stamped: StampedFrame, previous: Array, measurement: Measurement) -> None:
        """A moving instance is where it was measured. A static one is at the running mean of its measurements."""
        pose, symmetries = measurement.pose, self.model.symmetries
        if len(symmetries.axes):
            pose = symmetries.find_nearest_equivalent(pose, previous)
        motion = compute_motion(previous, pose)
        # A motion that the image does not constrain, such as a slide along the one visible face, does not count.
        squared_residual = motion @ measurement.information @ motion / max(measurement.consistency.consistent, 0.5)
        self._static_count = self._static_count + 1 if squared_residual < _STATIC_RESIDUAL**2 else 0
        if self.is_moving:
            elapsed, velocity = stamped.seconds - self._seen_at, np.zeros(6)
            if 0 < elapsed < MAX_PREDICTION_SECONDS:
                velocity = compute_motion(self.pose, stamped.world_from_camera @ pose) / elapsed
            self._velocity += (0.5 if elapsed < 0.1 else 0.8) * (velocity - self._velocity)
        else:
            gain, self._velocity = self.compute_relative_visibility(measurement.consistency) ** 3, np.zeros(6)
            pose = apply_motion(previous, _STATIC_GAIN * gain * motion)
        self.pose, self.last = stamped.world_from_camera @ pose, measurement._replace(pose=pose)

    def _hold_pose(self, stamped: StampedFrame, previous: Array) -> bool:
        """Keep the previous pose: too little is visible to refine it, but nothing contradicts it."""
        # A moving instance cannot be assumed to have stopped just as it became occluded.
        if self.is_moving and self._compute_distances(self.predict_pose(stamped.seconds), self.pose) > 0.02:
            return False
        is_tracked, consistency = self.state == State.TRACKED, self._check_depth(stamped, previous)
        min_consistent = _MIN_VISIBLE_TO_HOLD if is_tracked else _MIN_VISIBLE_TO_RETURN
        if consistency.consistent < min_consistent or self._violates_free_space(consistency):
            return False
        measurement = self._measure_pose(stamped, previous, SCORE_STAGE)
        if not self._is_acceptable(measurement, -_BASELINE_MARGIN * is_tracked, min_consistent):
            return False
        self.last, self._velocity, self._static_count = measurement, np.zeros(6), _STATIC_FRAME_COUNT
        return True

    def _recover_pose(self, stamped: StampedFrame, previous: Array, predicted: Array) -> bool:
        """Search for a lost instance along its trajectory, then at its last pose, and then in other orientations."""
        is_predictable = self.is_moving and 0 < stamped.seconds - self._seen_at < MAX_PREDICTION_SECONDS
        if is_predictable and self._refine_pose(stamped, previous, predicted, _BASELINE_MARGIN):
            return True
        if self.state == State.GONE:
            return False
        if self._hold_pose(stamped, previous):
            return True
        consistent = self._check_depth(stamped, previous).consistent
        if consistent < _MIN_VISIBLE_TO_RETURN or abs(consistent - self._retry_fraction) < _MIN_VISIBILITY_CHANGE:
            return False
        self._retry_fraction, check = (
            consistent,
            check_orientation(stamped.frame, self.noise_scale, self.library, self._scorers, previous),
        )
        measurement = self._measure_pose(stamped, check.pose, FINE_STAGE)
        if not self._is_acceptable(measurement, _BASELINE_MARGIN, _MIN_VISIBLE_TO_RETURN):
            return False
        self._reset_pose(stamped, measurement, check.switched)
        return True

    def _count_blind_spots(self, elapsed: float, last_logit: float) -> None:
        was_lost = self.state != State.TRACKED
        unseen_seconds = elapsed if was_lost else max(elapsed - _MAX_FRAME_GAP, 0)
        increments = (
            was_lost or unseen_seconds > 0,
            unseen_seconds,
            (elapsed - unseen_seconds) * max(1 - self.last.consistency.visible / _OCCLUDED_BELOW, 0),
            not was_lost and self.last.logit < last_logit - _DISCONTINUITY_LOGIT,
        )
        self.blind_spots = BlindSpots(*(total + step for total, step in zip(self.blind_spots, increments, strict=True)))

    def _needs_check(self) -> bool:
        """A check stands for as long as the instance looks as it did then."""
        now, then = self.blind_spots, self._checked_blind_spots
        if self.check is None:
            return now != then
        return (
            now._replace(occluded_seconds=0) != then._replace(occluded_seconds=0)
            or abs(self.last.consistency.visible - self._checked.consistency.visible) > _MIN_VISIBILITY_CHANGE
            or self.last.logit < self._checked.logit - _DISCONTINUITY_LOGIT
        )

    def _check_orientation(self, stamped: StampedFrame) -> None:
        check = check_orientation(stamped.frame, self.noise_scale, self.library, self._scorers, self.last.pose)
        if check.switched:
            self._reset_pose(stamped, self._measure_pose(stamped, check.pose, FINE_STAGE), switched=True)
        # Unless the instance has been out of sight since, a view that is less distinctive does not undo a check.
        was_in_sight = self.blind_spots[:3] == self._checked_blind_spots[:3]
        if not (self.check and was_in_sight and not check.switched and check.margin < self.check.margin):
            self.check = CheckEvidence(
                check.logit, check.margin, *self.compute_logit_drops(), self.last.consistency.visible
            )
        self._checked, self._checked_blind_spots = self.last, self.blind_spots

    def _reset_pose(self, stamped: StampedFrame, measurement: Measurement, switched: bool) -> None:
        self.pose, self.last, self.jump = stamped.world_from_camera @ measurement.pose, measurement, MIN_JUMP
        self._velocity, self._static_count = np.zeros(6), 0
        self.switch_count += switched

    def _measure_pose(self, stamped: StampedFrame, pose: Array, stage: CascadeStage) -> Measurement:
        region = RegionOfInterest(stamped.frame, self.noise_scale, self.library, pose[None], 0.15)
        return self._fit_best_pose(region, pose[None], stage, pose)

    def _fit_best_pose(self, region: RegionOfInterest, poses: Array, stage: CascadeStage, prior: Array) -> Measurement:
        view = self._get_view(prior)
        fits = region.fit_poses(poses, view.data, self._scorers, stage, self.mode)
        index = int(np.argmax(self._penalize_jump(fits.logits, fits.poses, prior))) if len(poses) > 1 else 0
        consistency = region.check_depth(fits, index, view)
        return Measurement(fits.poses[index], float(fits.logits[index]), consistency, fits.information[index])

    def _penalize_jump(self, logits: Array | float, poses: Array, prior: Array) -> Array:
        return np.asarray(logits - _JUMP_PENALTY * self._compute_distances(poses, prior))

    def _is_degraded(self, measurement: Measurement) -> bool:
        has_more_free_space = measurement.consistency.free_space > self.last.consistency.free_space + 0.04
        return measurement.logit < self.last.logit - 2 or has_more_free_space

    def _is_acceptable(self, measurement: Measurement, extra_logit: float, min_consistent: float) -> bool:
        consistency = measurement.consistency
        min_logit = min(_MIN_LOGIT, self.expected_logit - _BASELINE_MARGIN) + extra_logit
        min_logit -= _OCCLUSION_MARGIN * (1 - self.compute_relative_visibility(consistency))
        is_supported = measurement.logit >= min_logit and consistency.consistent >= min_consistent
        return is_supported and not self._violates_free_space(consistency)

    def _violates_free_space(self, consistency: DepthConsistency) -> bool:
        return consistency.free_space > self.baseline.consistency.free_space + 0.03 + 0.15 * consistency.consistent

    def _is_empty(self, consistency: DepthConsistency) -> bool:
        min_free_space = max(_EMPTY_FRACTION * self.baseline.consistency.visible, consistency.consistent / 2, 0.1)
        return consistency.free_space > min_free_space

    def _check_depth(self, stamped: StampedFrame, pose: Array) -> DepthConsistency:
        return check_depth_consistency(
            stamped.get_depth_data(self.noise_scale), self.library, self._get_view(pose), pose, self.mode
        )

    def _compute_distances(self, poses: Array, other: Array) -> Array:
        """Return the largest displacement of a control point, in diameters."""
        difference = (poses - other)[..., :3, :]
        displacements = difference[..., :3] @ self.model.control_points.T + difference[..., 3:]
        return np.sqrt((displacements**2).sum(axis=-2).max(axis=-1)) / self.model.diameter

    def _get_view(self, pose: Array) -> ViewBuffer:
        direction = _compute_view_direction(pose)
        is_outdated = direction @ self._view_direction < _MIN_VIEW_COSINE and pose[2, 3] > 0.55 * self.model.diameter
        if is_outdated or not self._view_direction.any():
            hypothesis, library = HypothesisBatch.from_poses(pose[None, None], 0, CPU).flat_records, self.library
            update_visibility(library.data, library.max_vertex_count, hypothesis, self._view.data, max_degrees=0)
            self._view_direction = direction
        return self._view


def compute_view_angle(first: Array, second: Array) -> float:
    """Return the degrees between the directions from which two camera_from_centered poses show the object."""
    return math.degrees(
        math.acos(max(min(float(_compute_view_direction(first) @ _compute_view_direction(second)), 1), -1))
    )


def _compute_view_direction(camera_from_centered: Array) -> Array:
    """Return the (3,) unit vector from the camera to the object, along the object's axes."""
    position = camera_from_centered[:3, 3]
    return position @ camera_from_centered[:3, :3] / max(math.hypot(*position.tolist()), 1e-9)
