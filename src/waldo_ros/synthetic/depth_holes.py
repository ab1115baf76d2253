"""Frames in which some objects return no depth, as glossy, black and clear surfaces do."""

from dataclasses import replace

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Frame
from waldo_ros.synthetic.sensors import sample_smooth_noise


def blank_depth(frame: Frame, mask: Array, fraction: float, roughness: float, rng: np.random.Generator) -> Frame:
    """Return `frame` without the depth of a `fraction` of `mask` (H, W), in smooth patches.

    At a `roughness` of 0 the hole ends at the mask's edge. At 1 it is ragged, and up to 3 pixels wider or 1.5 narrower.
    """
    inside, outside = (cv2.distanceTransform(side.view(np.uint8), cv2.DIST_L2, 3) for side in (mask, ~mask))
    distances = np.where(mask, 0.5 - inside, outside - 0.5)
    margins = rng.uniform(-1.5, 3) + rng.uniform(0.3, 1.2) * sample_smooth_noise(mask.shape, rng.uniform(4, 12), rng)
    hole = distances < roughness * margins
    if fraction < 1 and hole.any():
        noise = sample_smooth_noise(mask.shape, max(rng.uniform(0.1, 0.8) * np.sqrt(mask.sum()), 2), rng)
        hole &= noise <= np.quantile(noise[hole], fraction)
    return replace(frame, depth=np.where(hole, 0, frame.depth))
