"""The fit of the scorers for objects that give no depth, on generated images with some objects' depth blanked."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from waldo_ros.config import Config
from waldo_ros.estimator import Estimator
from waldo_ros.geometry.frame import Frame
from waldo_ros.io.bop import Image
from waldo_ros.synthetic.depth_holes import blank_depth
from waldo_ros.training.calibration import collect_outcomes, fit_calibration
from waldo_ros.training.pose_groups import collect_pose_groups
from waldo_ros.training.scorers import fit_scorers
from waldo_ros.training.splits import split_dataset
from waldo_ros.verification.scorers import PoseScorers, Scorers

_MAX_BLANKED_COUNT, _ABSENT_OBJECT_COUNT = 3, 12
_MIN_VISIBLE_FRACTION = 0.5
_WHOLE_FRACTION = 0.65  # of the blanked objects; the others keep 5 to 50 % of their depth
_CALIBRATION_FRACTION = 1 / 4


@dataclass(frozen=True, eq=False)
class BlankedImage(Image):
    def read_frame(self, *, true_masks: bool = False) -> Frame:
        """The most visible objects are the likeliest to be blanked."""
        frame, rng = super().read_frame(true_masks=true_masks), np.random.default_rng([self.id, 1])
        fractions = np.array([truth.visible_fraction for truth in self.get_ground_truths()])
        for index in np.argsort(-fractions - rng.uniform(0, 0.3, len(fractions)))[:_MAX_BLANKED_COUNT]:
            if fractions[index] >= _MIN_VISIBLE_FRACTION:
                fraction = 1.0 if rng.random() < _WHOLE_FRACTION else rng.uniform(0.5, 0.95)
                frame = blank_depth(frame, self.read_true_mask(index), fraction, rng.uniform(0, 1.1), rng)
        return frame


def choose_absent_objects(image: Image, estimator: Estimator) -> list[str]:
    """Return objects that are not in `image`. Most holes in real frames are of things that have no mesh."""
    present = {str(truth.object_id) for truth in image.get_ground_truths()}
    absent = [name for name in estimator.objects if name not in present]
    return list(np.random.default_rng(image.id).permutation(absent)[:_ABSENT_OBJECT_COUNT].tolist())


def refit_hole_scorers(scorers: Scorers, roots: Sequence[Path], config: Config, seed: int) -> Scorers:
    """Fit the networks on three images in four of each data set, then the confidence and the covariance on the rest."""
    splits = [split_dataset(root, config, _CALIBRATION_FRACTION, BlankedImage) for root in roots]
    groups, outcomes = [], []
    for estimator, images, _ in splits:
        estimator.set_scorers(scorers)
        groups += collect_pose_groups(images, estimator, in_depth_hole=True)
    networks = fit_scorers(groups, seed, scorers.texture)
    for estimator, _, images in splits:
        estimator.set_scorers(replace(scorers, holes=PoseScorers(*networks, scorers.holes.calibration)))
        outcomes += collect_outcomes(images, estimator, in_depth_hole=True)
        outcomes += collect_outcomes(images[::2], estimator, choose_absent_objects, in_depth_hole=True)
    return replace(scorers, holes=PoseScorers(*networks, fit_calibration(outcomes)))
