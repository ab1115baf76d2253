"""What a workspace holds that no instance explains."""

from typing import NamedTuple

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.transforms import transform_points
from waldo_ros.picking.obstacles import find_explained_pixels, render_intervals
from waldo_ros.picking.ranking import place_instances
from waldo_ros.scene.support import Support, fit_support
from waldo_ros.tracking.results import TrackingResult
from waldo_ros.tracking.stamped_frame import StampedFrame, Workspace

# The smallest region that counts, in pixels and in squared diameters of the smallest object.
_MIN_PIXELS, _MIN_AREA, _MIN_HOLE_AREA = 30, 0.02, 0.15
_MIN_FLOOR_FRACTION = 0.5  # of the workspace box's largest face
_INSTANCE_MARGIN = 7  # pixels of blurred depth and of shadow around an instance


class UnknownRegion(NamedTuple):
    center: Array  # (3,) meters, in the world's frame
    size: Array  # (3,) of its visible surface, along the world's axes
    has_depth: bool  # if not, it is a hole in the support, as a black or shiny part makes


class WorkspaceContents(NamedTuple):
    instance_count: int
    unknown_regions: list[UnknownRegion]  # largest first
    is_observed: bool  # the camera sees the workspace's support or, if it holds none, sees past it

    @property
    def is_empty(self) -> bool:
        return self.is_observed and not self.instance_count and not self.unknown_regions


def inspect_workspace(result: TrackingResult) -> WorkspaceContents:
    """Everything in the workspace that is off its support counts, so a bin's walls must be outside the workspace."""
    stamped = result.stamped_frame
    frame, workspace = stamped.frame, stamped.workspace or Workspace()
    is_usable = np.ones(frame.depth.shape, bool) if frame.ignored is None else ~frame.ignored
    points = frame.camera.backproject(frame.depth)
    is_inside = workspace.contains_points(points) & (frame.depth > 0) & is_usable
    support = _fit_floor(stamped, is_inside)
    rendered = render_intervals(frame, place_instances(result.objects, result))[0]
    is_explained = find_explained_pixels(frame.depth, rendered, float(support.tolerances.max()))
    is_usable &= cv2.dilate(is_explained.view(np.uint8), np.ones((2 * _INSTANCE_MARGIN + 1,) * 2)) == 0
    rays = frame.camera.backproject(np.ones_like(frame.depth))
    floor_points = rays * (support.plane[3] / np.maximum(-rays @ support.plane[:3], 1e-6))[..., None]
    # The box may begin a little above its floor.
    is_over_floor = workspace.contains_points(floor_points + 0.01 * support.plane[:3])
    min_diameter = min((model.diameter for model in result.models.values()), default=0)
    regions = _find_regions(
        stamped, is_inside & is_usable & ~support.inliers, points, _MIN_AREA * min_diameter**2, True
    )
    # A hole that reaches the workspace's border is the shadow of a wall, or beyond the camera's range.
    holes = _remove_border_regions(frame.depth == 0, is_over_floor) & is_usable
    regions += _find_regions(stamped, holes, floor_points, _MIN_HOLE_AREA * min_diameter**2, False)
    is_seen = (frame.depth > 0) & (is_inside | (support.heights < support.tolerances))
    is_observed = 2 * np.sum(is_seen & is_over_floor) > is_over_floor.sum() > 0
    return WorkspaceContents(
        len(result.objects), sorted(regions, key=lambda region: -region.size.max()), bool(is_observed)
    )


def _fit_floor(stamped: StampedFrame, is_inside: Array) -> Support:
    """A bin's floor may lie above the table. But a plane that covers little of the box is the top of something."""
    frame, corners = stamped.frame, stamped.workspace and stamped.workspace.corners
    if corners is not None and is_inside.any():
        support = fit_support(frame.depth, frame.camera, stamped.noise_scale, is_inside)
        area = np.square(frame.depth[support.inliers & is_inside]).sum() / (frame.camera.fx * frame.camera.fy)
        if area > _MIN_FLOOR_FRACTION * np.prod(np.sort(np.ptp(corners, axis=0))[1:]):
            return support
    return fit_support(frame.depth, frame.camera, stamped.noise_scale, frame.depth > 0)


def _remove_border_regions(mask: Array, area: Array) -> Array:
    labels = cv2.connectedComponents((mask & area).view(np.uint8))[1]
    is_border = cv2.erode(area.view(np.uint8), np.ones((3, 3)), borderType=cv2.BORDER_CONSTANT, borderValue=(0,)) == 0
    return np.asarray((labels > 0) & ~np.isin(labels, labels[is_border]))


def _find_regions(
    stamped: StampedFrame, mask: Array, points: Array, min_area: float, has_depth: bool
) -> list[UnknownRegion]:
    """Return the connected regions of `mask` (H, W) whose `points` (H, W, 3) cover `min_area` square meters."""
    camera, opened = stamped.frame.camera, cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_OPEN, np.ones((3, 3)))
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(opened)
    regions = []
    for label in 1 + np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= _MIN_PIXELS):
        left, top, width, height = statistics[label, :4]
        window = np.s_[top : top + height, left : left + width]
        members = points[window][labels[window] == label]
        if np.square(members[:, 2]).sum() / (camera.fx * camera.fy) >= min_area:
            low, high = np.quantile(transform_points(stamped.world_from_camera, members), (0.01, 0.99), axis=0)
            regions.append(UnknownRegion((low + high) / 2, high - low, has_depth))
    return regions
