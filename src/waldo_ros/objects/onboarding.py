"""From a mesh to an object model."""

from collections.abc import Iterable

import cv2
import numpy as np
import torch
from scipy.spatial import cKDTree

from waldo_ros.features.backbone import Backbone, sample_features
from waldo_ros.features.dinov2 import PATCH_SIZE
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import (
    invert_transform,
    make_look_at_poses,
    normalize_vectors,
    sample_sphere_directions,
    transform_points,
)
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.kernels.launch import CPU, to_tensor
from waldo_ros.kernels.sift import DESCRIPTOR_SIZE, detect_keypoints
from waldo_ros.kernels.visibility import update_visibility
from waldo_ros.objects.ambiguous_rotations import find_ambiguous_rotations
from waldo_ros.objects.model import CollisionGrid, ModelKeypoints, ObjectModel
from waldo_ros.objects.ppf_table import build_ppf_table
from waldo_ros.objects.simplification import SimplifiedMesh, simplify_mesh, sort_known_faces_first
from waldo_ros.objects.surface import Surface, measure_thickness, pack_surface, sample_surface
from waldo_ros.objects.symmetry_search import NEAR_TOLERANCES, find_symmetries
from waldo_ros.objects.templates import TEMPLATE_SIZE, Template, compute_template_poses, render_template
from waldo_ros.objects.views import ViewBuffer, VisibilitySamples
from waldo_ros.workers import create_thread_pool

FEATURE_POINT_COUNT = 3072
MAX_KEYPOINTS, MAX_TEMPLATE_KEYPOINTS = 5000, 170
VIEW_COUNT, VIEW_POINT_COUNT, VIEW_CONTOUR_COUNT = 240, 200, 48
_COLLISION_GRID_SIDE, _COLLISION_POINT_COUNT = 24, 1500
# An object spans few patches of a frame, so anchors match better at a lower resolution than the matcher was trained on.
_ANCHOR_IMAGE_SIDE = 10 * PATCH_SIZE
_PATCHES_PER_BATCH = 600


def onboard_mesh(mesh: Mesh, center: Array, backbone: Backbone) -> ObjectModel:
    textured = mesh.is_textured
    has_pattern = textured and not mesh.has_declared_color
    with create_thread_pool() as pool:
        simplification = pool.submit(simplify_mesh, mesh.vertices, mesh.faces, mesh.diameter)
        templates = list(pool.map(lambda pose: render_template(mesh, pose, textured), compute_template_poses(mesh)))
        keypoints = pool.submit(_detect_model_keypoints, templates if has_pattern else [])
        # A subset still covers the sphere evenly, and more views add little to a mean.
        anchor_templates, matcher_templates = templates[::2], templates[1::3]
        anchor_grids = pool.map(backbone.compute_patch_features, split_templates(anchor_templates, _ANCHOR_IMAGE_SIDE))
        matcher_grids = pool.map(backbone.compute_patch_features, split_templates(matcher_templates, TEMPLATE_SIZE))
        surface, anchors = sample_surface(templates, mesh.diameter)
        symmetries = pool.submit(find_symmetries, surface)
        near_symmetries = pool.submit(find_symmetries, surface, NEAR_TOLERANCES) if has_pattern else symmetries
        ambiguous_rotations = find_ambiguous_rotations(surface)
        ppf_table = build_ppf_table(anchors.points, anchors.normals, anchors.spacing, mesh.diameter)
        poses = make_look_at_poses(sample_sphere_directions(VIEW_COUNT), 5 * mesh.diameter)
        simplified_mesh, known_face_count = sort_known_faces_first(simplification.result(), mesh)
        views = _compute_visibility(simplified_mesh, known_face_count, surface, poses)
        anchor_features, features = (
            average_features(subset, grids, surface.points[indices], surface.normals[indices], mesh)
            for subset, grids, indices in (
                (anchor_templates, anchor_grids, anchors.surface_indices),
                (matcher_templates, matcher_grids, slice(FEATURE_POINT_COUNT)),
            )
        )
    return ObjectModel(
        center=center,
        textured=textured,
        has_declared_color=mesh.has_declared_color,
        simplified_mesh=simplified_mesh,
        known_face_count=known_face_count,
        surface=surface,
        thickness=measure_thickness(surface),
        anchors=anchors,
        ppf_table=ppf_table,
        collision_grid=_build_collision_grid(surface),
        ambiguous_rotations=ambiguous_rotations,
        symmetries=symmetries.result(),
        near_symmetries=near_symmetries.result(),
        views=views,
        keypoints=keypoints.result(),
        features=features,
        anchor_features=anchor_features,
    )


def _compute_visibility(
    mesh: SimplifiedMesh, known_face_count: int, surface: Surface, poses: Array
) -> VisibilitySamples:
    """Return what each of `poses` (N, 4, 4) shows of an object that is not yet in a library."""
    library = pack_surface(
        surface,
        vertex_offsets=to_tensor([0, len(mesh.vertices)], np.int32),
        vertices=to_tensor(mesh.vertices, np.float32),
        face_offsets=to_tensor([0, len(mesh.faces)], np.int32),
        faces=to_tensor(mesh.faces, np.int32),
        known_face_counts=to_tensor([known_face_count], np.int32),
    )
    batch, views = (
        HypothesisBatch.from_poses(poses[None], 0, CPU),
        ViewBuffer(len(poses), VIEW_POINT_COUNT, VIEW_CONTOUR_COUNT, CPU),
    )
    batch.view_indices.copy_(torch.arange(len(poses)))
    update_visibility(library, len(mesh.vertices), batch.flat_records, views.data, max_degrees=0)
    return VisibilitySamples(views.directions.numpy(), views.points.numpy(), views.contours.numpy())


def split_templates(templates: list[Template], side: int) -> list[torch.Tensor]:
    """Return the templates' images, resized to `side` pixels, in batches for the backbone."""
    images = np.stack([cv2.resize(template.rgb, (side, side), interpolation=cv2.INTER_AREA) for template in templates])
    return list(torch.from_numpy(images).split(_PATCHES_PER_BATCH // (side // PATCH_SIZE) ** 2))


def average_features(
    templates: list[Template], grids: Iterable[torch.Tensor], points: Array, normals: Array, mesh: Mesh
) -> Array:
    """Return each point's features, averaged over the templates that show it. Their many rolls average out rotation."""
    patches = torch.cat([*grids])
    total, weight_sum = patches.new_zeros(len(points), patches.shape[-1]), np.zeros(len(points))
    for template, grid in zip(templates, patches, strict=True):
        camera_points = transform_points(template.camera_from_object, points)
        pixels = template.camera.project(camera_points)
        u, v = np.clip(np.rint(pixels).astype(int), 0, TEMPLATE_SIZE - 1).T
        facing = -np.sum(normals @ template.camera_from_object[:3, :3].T * normalize_vectors(camera_points), axis=1)
        facing *= (facing > 0) & (np.abs(template.depth[v, u] - camera_points[:, 2]) < 0.02 * mesh.diameter)
        visible = np.flatnonzero(facing)
        positions, weights = (
            to_tensor([part[visible]], np.float32, grid.device) for part in ((pixels + 0.5) / TEMPLATE_SIZE, facing)
        )
        rows = to_tensor(visible, np.int64, grid.device)
        total.index_add_(0, rows, sample_features(grid[None], positions, weights)[0])
        weight_sum += facing
    return (total.cpu().numpy() / np.maximum(weight_sum, 1e-6)[:, None]).astype(np.float16)


def _detect_model_keypoints(templates: list[Template]) -> ModelKeypoints:
    parts = [ModelKeypoints(np.zeros((0, 4, 4)), np.zeros(0), np.zeros((0, DESCRIPTOR_SIZE), np.uint8))]
    for template in templates:
        images = cv2.cvtColor(template.rgb, cv2.COLOR_RGB2GRAY) / 255, template.depth, template.normals
        gray, depth, normals = (to_tensor(image, np.float32) for image in images)
        detected = detect_keypoints(gray, depth, normals, template.camera.intrinsics, MAX_TEMPLATE_KEYPOINTS)
        frames, sizes, descriptors = (column[detected.sizes > 0].numpy() for column in detected[:3])
        parts.append(ModelKeypoints(invert_transform(template.camera_from_object) @ frames, sizes, descriptors))
    frames, sizes, descriptors = map(np.concatenate, zip(*parts, strict=True))
    largest = np.argsort(-sizes)[:MAX_KEYPOINTS]
    return ModelKeypoints(frames[largest].astype(np.float32), sizes[largest].astype(np.float32), descriptors[largest])


def _build_collision_grid(surface: Surface) -> CollisionGrid:
    points = surface.points[:_COLLISION_POINT_COUNT]
    extent = np.abs(points).max(axis=0) + 1e-6
    centers = (np.moveaxis(np.indices((_COLLISION_GRID_SIDE,) * 3), 0, -1) + 0.5) / _COLLISION_GRID_SIDE * 2 - 1
    return CollisionGrid(extent, cKDTree(points).query(centers * extent)[1].astype(np.int16))
