"""The pixels of the object that is being scanned: SAM2's mask, cleaned by depth."""

from collections.abc import Sequence

import cv2
import numpy as np
from scipy import ndimage
from scipy.spatial import cKDTree

from waldo_ros.config import Config
from waldo_ros.errors import InputError
from waldo_ros.features.pretrained import select_device
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.frame import Mask
from waldo_ros.geometry.transforms import invert_transform, transform_points
from waldo_ros.muse.masks import Sam2
from waldo_ros.muse.prompts import Prompts
from waldo_ros.scanning.keyframe import Keyframe, View
from waldo_ros.scanning.registration import PartialModel
from waldo_ros.scene.support import fit_support

_MIN_PIXELS = 200
_MIN_SIZE_RATIO = 4  # of the one thing on the support, to the next largest
_BORDER_DIVISOR = 16  # what reaches this near to the image's border is background
_MAX_GROWTH = 0.4  # diameters from the known surface, within which new surface is looked for
_MIN_COVERAGE = 0.7  # of the known surface in view, by a new mask
_MIN_POSSIBLE_FRACTION = 0.85  # of a new mask, within the earlier keyframes' silhouettes
_MAX_CONTINUATION = 0.4  # of a mask's contour, past which its surface goes on; more means that it is only a label
_MAX_SUPPORT_FRACTION = 0.5


class Segmenter:
    def __init__(self, config: Config) -> None:
        self._sam = Sam2(config.mask_model, select_device(config.device))

    def segment_first_view(self, view: View, click: Sequence[float] | None, box: Sequence[float] | None) -> Array:
        """With neither `click` nor `box`, the object is the one thing that stands on the largest plane."""
        shape = view.frame.depth.shape
        if box is not None:
            masks = self._predict_masks(view, _get_box(Mask.from_box(box, shape).pixels))
        elif click is None:
            masks = self._predict_masks(view, _get_box(_find_only_object(view)))
        elif len(click) != 2 or not (0 <= click[0] < shape[1] and 0 <= click[1] < shape[0]):
            raise InputError(f"the click {list(click)} is not a pixel, x and y, of a {shape[1]}x{shape[0]} image")
        else:
            masks = self._segment_at_click(view, click)
        if not masks:
            raise InputError(f"no object with {_MIN_PIXELS} pixels of depth was segmented: give a tight box around it")
        return max(masks, key=np.count_nonzero)

    def segment_next_view(
        self, view: View, camera_from_object: Array, model: PartialModel, keyframes: Sequence[Keyframe]
    ) -> Array | None:
        """Return the largest mask that covers the `model` so far and fits the `keyframes`' silhouettes, if any does."""
        known_points = transform_points(camera_from_object, model.points)
        center, tolerance = known_points.mean(axis=0), view.get_tolerance(known_points[:, 2].mean())
        is_near = np.linalg.norm(view.points - center, axis=2) < 1.5 * model.diameter
        distances, is_possible = np.full(is_near.shape, np.inf), view.frame.depth == 0
        distances[is_near] = cKDTree(known_points).query(view.points[is_near], distance_upper_bound=model.diameter)[0]
        points = transform_points(invert_transform(camera_from_object), view.points[is_near])
        is_possible[is_near] = np.all([keyframe.permits_points(points) for keyframe in keyframes], axis=0)
        is_known = (distances < tolerance) & is_possible
        is_candidate = _find_raised_pixels(view, is_near & ~is_known) & (distances < _MAX_GROWTH * model.diameter)
        labels = _label_surfaces(view, is_known | (is_candidate & is_possible))
        counts = np.bincount(labels[is_known], minlength=1)
        grown = np.isin(labels, 1 + np.flatnonzero(counts[1:] > 0.1 * counts.sum()))
        if not grown.any():
            return None
        masks = [
            mask & is_possible
            for mask in self._predict_masks(view, _get_box(is_known), _get_box(grown | is_known))
            if mask[is_known].mean() > _MIN_COVERAGE and is_possible[mask].mean() > _MIN_POSSIBLE_FRACTION
        ]
        return max(masks, key=np.count_nonzero, default=None)

    def _segment_at_click(self, view: View, click: Sequence[float]) -> list[Array]:
        """A click's masks are of a part, the whole or the surroundings. Depth tells which."""
        is_raised = _find_raised_pixels(view, view.frame.depth > 0)
        masks = [mask for mask in self._predict_masks(view, click) if np.mean(~is_raised[mask]) < _MAX_SUPPORT_FRACTION]
        labels = _label_surfaces(view, is_raised)
        surface = is_raised & (labels == labels[int(click[1]), int(click[0])]) & (labels > 0)
        if masks:
            largest = max(masks, key=np.count_nonzero)
            ring = ndimage.binary_dilation(largest, iterations=6) & ~ndimage.binary_dilation(largest, iterations=3)
            if surface[ring].mean() < _MAX_CONTINUATION:
                return masks
        return self._predict_masks(view, _get_box(surface)) if surface.any() else []

    def _predict_masks(self, view: View, *prompts: Sequence[float]) -> list[Array]:
        """`prompts` are points or boxes, in pixels."""
        shape = view.frame.depth.shape
        coordinates = (np.array(prompts, float) + 0.5) / np.resize(shape[::-1], len(prompts[0]))
        predicted = self._sam(view.frame.rgb, Prompts(coordinates, np.ones(len(prompts))))
        masks = (_remove_stray_depth(view, predicted.compute_mask(k, shape)) for k in range(len(predicted.logits)))
        return [mask for mask in masks if np.count_nonzero(view.frame.depth[mask]) >= _MIN_PIXELS]


def _get_box(mask: Array) -> list[float]:
    left, top, width, height = cv2.boundingRect(mask.view(np.uint8))
    return [left - 1, top - 1, left + width, top + height]


def _find_raised_pixels(view: View, region: Array) -> Array:
    """Return which pixels lie above the largest plane of `region` (H, W)."""
    support = fit_support(view.frame.depth, view.frame.camera, view.noise_scale, region)
    return np.asarray(support.heights > support.tolerances)


def _label_surfaces(view: View, mask: Array) -> Array:
    """Return the (H, W) labels of the parts of `mask` that depth connects. The pixels at depth edges are 0."""
    depth = view.frame.depth
    if not (mask := mask & (depth > 0)).any():
        return np.zeros(depth.shape, int)
    steps = cv2.dilate(np.where(mask, depth, 0), np.ones((3, 3))) - depth
    return np.asarray(ndimage.label(mask & (steps < 2 * view.get_tolerance(float(np.median(depth[mask])))))[0])


def _remove_stray_depth(view: View, mask: Array) -> Array:
    """At a mask's border, depth may be the background's. Such pixels form a gap in the sorted distances."""
    if view.frame.ignored is not None:
        mask = mask & ~view.frame.ignored
    has_depth = mask & (view.frame.depth > 0)
    core = ndimage.binary_erosion(mask, iterations=3) & has_depth
    if not core.any():
        return mask
    points, tolerance = view.points[core], view.get_tolerance(float(np.median(view.frame.depth[core])))
    depths = np.sort(points[:, 2])
    max_gap = 0.25 * np.ptp(np.quantile(points, (0.05, 0.95), axis=0), axis=0)[:2].max() + tolerance
    nearest, farthest = max(np.split(depths, 1 + np.flatnonzero(np.diff(depths) > max_gap)), key=len)[[0, -1]]
    points = points[(points[:, 2] >= nearest) & (points[:, 2] <= farthest)]
    rim = has_depth & ~core
    result = mask & ~(core & ((view.frame.depth < nearest) | (view.frame.depth > farthest)))
    max_distance = 2 * tolerance + 4 * nearest / view.frame.camera.fx
    result[rim] = np.isfinite(cKDTree(points).query(view.points[rim], distance_upper_bound=max_distance)[0])
    return np.asarray(result)


def _find_only_object(view: View) -> Array:
    """Return the pixels of the one surface that stands on the largest plane, clear of the image's border."""
    support = fit_support(view.frame.depth, view.frame.camera, view.noise_scale, view.frame.depth > 0)
    is_raised = ndimage.binary_opening(support.heights > support.tolerances, iterations=2)
    labels, count = ndimage.label(ndimage.binary_dilation(is_raised, iterations=2))
    is_border = np.ones_like(is_raised)
    is_border[tuple(slice(size // _BORDER_DIVISOR, -size // _BORDER_DIVISOR) for size in labels.shape)] = False
    touches_support = np.bincount(labels[ndimage.binary_dilation(support.inliers, iterations=2)], minlength=count + 1)
    sizes = np.bincount(labels[is_raised], minlength=count + 2)[: count + 1] * (touches_support > 0)
    sizes[labels[is_border]] = 0
    object_count = np.count_nonzero(sizes > max(sizes.max() / _MIN_SIZE_RATIO, _MIN_PIXELS))
    if object_count != 1:
        raise InputError(f"{object_count} things stand on the largest plane: give a click or a box on the one to scan")
    return np.asarray(is_raised & (labels == sizes.argmax()))
