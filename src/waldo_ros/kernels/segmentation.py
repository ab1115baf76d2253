"""Two over-segmentations, at half resolution: convex depth segments, and patches of one color within them.

A label is 1 plus the flat index of one of its pixels, and 0 is no segment. Both use union-find with the least index as
the root, so the result does not depend on the order of threads.
"""

from typing import Any

import torch
import warp as wp

from waldo_ros.kernels.launch import KernelModule, Work
from waldo_ros.kernels.plane import get_plane_tolerance
from waldo_ros.kernels.preprocessing import count_values
from waldo_ros.kernels.projection import get_point
from waldo_ros.kernels.structs import SceneData
from waldo_ros.kernels.tolerances import get_depth_noise

KERNELS = KernelModule(__name__, lane_count=128)

_MIN_PIXELS, _GROWTH_STEPS = 12, 4
# The largest edge cost that each round admits: their ascending order stands in for the sequential algorithm's sort.
# A round with a limit of 0 merges the patches that are still too small, at any cost.
_COST_LIMITS = (8, 8, 14, 14, 24, 40, 70, 120, 0, 0)
_MERGE_SCALE = 200.0  # Felzenszwalb and Huttenlocher's k
_NO_EDGE, _NO_CHOICE = 1 << 20, wp.int64(1 << 62)


def segment_convex_surfaces(scene: Any, shape: tuple[int, int], device: torch.device) -> torch.Tensor:
    """Return labels of half-resolution `shape`.

    Objects are mostly convex, and meet at depth jumps and concave creases.
    """
    height, labels = shape[0], torch.empty(shape, dtype=torch.int32, device=device)
    parents = torch.empty_like(labels)
    _mark_smooth_pixels.launch(device, height, scene, parents)
    _link_smooth_pixels.launch(device, height, shape[1], parents.view(-1))
    _label_components.launch(device, height, parents.view(-1), labels)
    sizes, grown = count_values(labels, labels.numel() + 1), parents
    for _ in range(_GROWTH_STEPS):
        _grow_segments.launch(device, height, scene, labels, sizes, grown)
        labels, grown = grown, labels
    return labels


def segment_color_patches(scene: Any, segments: torch.Tensor) -> torch.Tensor:
    """Return labels like `segments`, by Felzenszwalb and Huttenlocher's criterion in Boruvka's parallel order."""
    (height, width), device = segments.shape, segments.device
    lab, costs = torch.empty(height, width, 3, device=device), segments.new_empty(height * width, 2)
    _convert_to_lab.launch(device, height, scene, lab)
    _compute_edge_costs.launch(device, height, lab, segments, costs)
    roots = torch.arange(height * width, dtype=torch.int32, device=device)
    parents, sizes, max_costs = roots.clone(), torch.ones_like(roots), torch.zeros_like(roots)
    choices = torch.full_like(roots, int(_NO_CHOICE), dtype=torch.int64)
    for cost_limit in _COST_LIMITS:
        _choose_edges.launch(device, height, width, costs, roots, sizes, max_costs, cost_limit, choices)
        _link_chosen_edges.launch(device, height, width, choices, parents)
        _merge_patches.launch(device, height, width, parents, choices, roots, sizes, max_costs)
    return (roots.view(height, width) + 1) * (segments != 0)


def write_labels(
    scene: Any,
    segments: torch.Tensor,
    patches: torch.Tensor,
    color_bins: torch.Tensor,
    palette_rows: torch.Tensor,
    feature_grid: tuple[int, int, int],
    plane: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return `SceneData.labels` and `on_plane`.

    `feature_grid` is its first similarity row, its height and its width.
    """
    labels, on_plane = color_bins.new_empty(*color_bins.shape, 4), torch.empty_like(color_bins, dtype=torch.uint8)
    arguments = scene, segments, patches, color_bins, palette_rows, *feature_grid, plane, labels, on_plane
    _write_labels.launch(labels.device, len(labels), *arguments)
    return labels, on_plane


@wp.func
def _find_root(parents: wp.array[int], start: int) -> int:
    root = int(start)
    while parents[root] != root:
        root = int(parents[root])
    if parents[start] != root:
        wp.atomic_min(parents, start, root)
    return root


@wp.func
def _unite(parents: wp.array[int], first: int, second: int) -> None:
    a, b = _find_root(parents, first), _find_root(parents, second)
    while a != b:
        low, high = wp.min(a, b), wp.max(a, b)
        previous = wp.atomic_min(parents, high, low)
        # If another thread linked `high` first, its earlier parent must be united as well.
        a = _find_root(parents, previous)
        b = _find_root(parents, low)


@wp.func
def _get_max_depth_step(scene: SceneData, depth: float) -> float:
    return 0.002 * scene.noise_scale + 7.0 * depth / scene.intrinsics[0]


@wp.func
def _is_smooth_along(
    scene: SceneData, v: int, u: int, dv: int, du: int, radius: int, last_row: int, last_column: int
) -> bool:
    depth = scene.depth[2 * v, 2 * u]
    neighbor = get_point(scene, 2 * wp.min(v + dv, last_row), 2 * wp.clamp(u + du, 0, last_column))
    if neighbor[2] > 0.0:
        if wp.abs(neighbor[2] - depth) > _get_max_depth_step(scene, depth):
            return False
        # A precise sensor resolves steps that are lower than the rise of a steep surface.
        height = wp.dot(scene.normals[2 * v, 2 * u], neighbor - get_point(scene, 2 * v, 2 * u))
        if wp.abs(height) > 1.5 * get_depth_noise(scene, depth):
            return False
    y0, x0 = 2 * wp.max(v - dv * radius, 0), 2 * wp.clamp(u - du * radius, 0, last_column)
    y1, x1 = 2 * wp.min(v + dv * radius, last_row), 2 * wp.clamp(u + du * radius, 0, last_column)
    chord, first, second = (
        get_point(scene, y1, x1) - get_point(scene, y0, x0),
        scene.normals[y0, x0],
        scene.normals[y1, x1],
    )
    return first[2] == 0.0 or second[2] == 0.0 or wp.dot(first - second, chord) <= 0.4 * wp.length(chord)


@KERNELS.define
def _mark_smooth_pixels(work: Work, scene: SceneData, parents: wp.array2d[int]) -> None:
    block, lane = wp.tid()
    height, width, radius = (
        parents.shape[0],
        parents.shape[1],
        wp.max(int(0.0025 * scene.noise_scale * scene.intrinsics[0] + 0.5), 1),
    )
    for v in range(work.first + block, work.count, work.stride):
        for u in range(lane, width, wp.block_dim()):
            parent = wp.where(scene.normals[2 * v, 2 * u][2] != 0.0, v * width + u, -1)
            for du in range(-1, 3):  # down and left, down, down and right, and right
                if not _is_smooth_along(
                    scene, v, u, wp.where(du < 2, 1, 0), wp.min(du, 1), radius, height - 1, width - 1
                ):
                    parent = -1
            parents[v, u] = parent


@KERNELS.define_serial
def _link_smooth_pixels(work: Work, width: int, parents: wp.array[int]) -> None:
    block, lane = wp.tid()
    for v in range(work.first + block, work.count, work.stride):
        for pixel in range(v * width + lane, (v + 1) * width, wp.block_dim()):
            if parents[pixel] >= 0:
                if pixel > v * width and parents[wp.max(pixel - 1, 0)] >= 0:
                    _unite(parents, pixel, pixel - 1)
                if v > 0 and parents[wp.max(pixel - width, 0)] >= 0:
                    _unite(parents, pixel, pixel - width)


@KERNELS.define_serial
def _label_components(work: Work, parents: wp.array[int], labels: wp.array2d[int]) -> None:
    block, lane = wp.tid()
    for v in range(work.first + block, work.count, work.stride):
        for u in range(lane, labels.shape[1], wp.block_dim()):
            labels[v, u] = 0
            if parents[v * labels.shape[1] + u] >= 0:
                labels[v, u] = _find_root(parents, v * labels.shape[1] + u) + 1


@wp.func
def _get_large_label(labels: wp.array2d[int], sizes: wp.array[int], v: int, u: int) -> int:
    return wp.where(sizes[labels[v, u]] >= _MIN_PIXELS, labels[v, u], 0)


@KERNELS.define
def _grow_segments(
    work: Work, scene: SceneData, labels: wp.array2d[int], sizes: wp.array[int], grown: wp.array2d[int]
) -> None:
    """Assign each unlabeled pixel to the neighbor whose surface it continues best.

    Small segments count as unlabeled.
    """
    block, lane = wp.tid()
    for v in range(work.first + block, work.count, work.stride):
        for u in range(lane, labels.shape[1], wp.block_dim()):
            label = _get_large_label(labels, sizes, v, u)
            interior = v > 0 and u > 0 and v < labels.shape[0] - 1 and u < labels.shape[1] - 1
            if label == 0 and interior and scene.depth[2 * v, 2 * u] > 0.0:
                point = get_point(scene, 2 * v, 2 * u)
                min_cost = _get_max_depth_step(scene, point[2])
                for k in range(4):
                    y, x = v + wp.where(k < 2, 2 * k - 1, 0), u + wp.where(k < 2, 0, 2 * k - 5)
                    offset, neighbor = point - get_point(scene, 2 * y, 2 * x), _get_large_label(labels, sizes, y, x)
                    cost = 0.5 * wp.abs(offset[2]) + wp.abs(wp.dot(offset, scene.normals[2 * y, 2 * x]))
                    if neighbor != 0 and cost < min_cost:
                        min_cost = cost
                        label = neighbor
            grown[v, u] = label


@KERNELS.define
def _convert_to_lab(work: Work, scene: SceneData, lab: wp.array2d[wp.vec3]) -> None:
    """CIELAB with a polynomial for sRGB's transfer function. Lightness is scaled to count as much as chroma."""
    block, lane = wp.tid()
    xyz_from_rgb = wp.mat33(0.4339, 0.3762, 0.1899, 0.2127, 0.7152, 0.0721, 0.0178, 0.1095, 0.8727)
    for v in range(work.first + block, work.count, work.stride):
        for u in range(lane, lab.shape[1], wp.block_dim()):
            rgb = scene.images[0, 2 * v, 2 * u]
            xyz = xyz_from_rgb * wp.cw_mul(rgb, wp.vec3(0.0125) + wp.cw_mul(rgb, wp.vec3(0.6822) + 0.3053 * rgb))
            for k in range(3):
                xyz[k] = wp.where(xyz[k] > 0.008856, wp.pow(xyz[k], 1.0 / 3.0), 7.787 * xyz[k] + 0.1379)
            lab[v, u] = wp.vec3(118.0 * xyz[1], 500.0 * (xyz[0] - xyz[1]), 200.0 * (xyz[1] - xyz[2]))


@KERNELS.define
def _compute_edge_costs(
    work: Work, lab: wp.array2d[wp.vec3], segments: wp.array2d[int], costs: wp.array2d[int]
) -> None:
    """Each pixel has an edge to the right, and one downwards."""
    block, lane = wp.tid()
    height, width = segments.shape[0], segments.shape[1]
    for v in range(work.first + block, work.count, work.stride):
        for u in range(lane, width, wp.block_dim()):
            for edge in range(2):
                y, x = wp.min(v + edge, height - 1), wp.min(u + 1 - edge, width - 1)
                cost = int(4.0 * wp.dot(wp.abs(lab[y, x] - lab[v, u]), wp.vec3(1.0)))
                connected = y + x > v + u and segments[y, x] == segments[v, u] and segments[v, u] != 0
                costs[v * width + u, edge] = wp.where(connected, cost, _NO_EDGE)


@KERNELS.define_serial
def _choose_edges(
    work: Work,
    width: int,
    costs: wp.array2d[int],
    roots: wp.array[int],
    sizes: wp.array[int],
    max_costs: wp.array[int],
    cost_limit: int,
    choices: wp.array[wp.int64],
) -> None:
    """Each patch chooses its cheapest admissible edge, as `cost << 32 | neighboring root`."""
    block, lane = wp.tid()
    for v in range(work.first + block, work.count, work.stride):
        for pixel in range(v * width + lane, (v + 1) * width, wp.block_dim()):
            for edge in range(2):
                cost = costs[pixel, edge]
                neighbor = wp.where(
                    cost > wp.where(cost_limit > 0, cost_limit, _NO_EDGE - 1),
                    pixel,
                    pixel + wp.where(edge == 0, 1, width),
                )
                a, b = int(roots[pixel]), int(roots[neighbor])
                if a != b:
                    limit = wp.min(
                        float(max_costs[a]) + _MERGE_SCALE / float(sizes[a]),
                        float(max_costs[b]) + _MERGE_SCALE / float(sizes[b]),
                    )
                    similar, key = cost_limit > 0 and float(cost) <= limit, wp.int64(cost) << wp.int64(32)
                    if similar or (cost_limit == 0 and sizes[a] < _MIN_PIXELS):
                        wp.atomic_min(choices, a, key | wp.int64(b))
                    if similar or (cost_limit == 0 and sizes[b] < _MIN_PIXELS):
                        wp.atomic_min(choices, b, key | wp.int64(a))


@KERNELS.define_serial
def _link_chosen_edges(work: Work, width: int, choices: wp.array[wp.int64], parents: wp.array[int]) -> None:
    block, lane = wp.tid()
    for v in range(work.first + block, work.count, work.stride):
        for pixel in range(v * width + lane, (v + 1) * width, wp.block_dim()):
            if choices[pixel] != _NO_CHOICE:
                _unite(parents, pixel, wp.int32(choices[pixel] & wp.int64(0x7FFFFFFF)))


@KERNELS.define_serial
def _merge_patches(
    work: Work,
    width: int,
    parents: wp.array[int],
    choices: wp.array[wp.int64],
    roots: wp.array[int],
    sizes: wp.array[int],
    max_costs: wp.array[int],
) -> None:
    block, lane = wp.tid()
    for v in range(work.first + block, work.count, work.stride):
        for pixel in range(v * width + lane, (v + 1) * width, wp.block_dim()):
            root = _find_root(parents, pixel)
            if choices[pixel] != _NO_CHOICE:
                wp.atomic_max(max_costs, root, wp.int32(choices[pixel] >> wp.int64(32)))
                choices[pixel] = _NO_CHOICE
            if roots[pixel] == pixel and root != pixel:
                wp.atomic_add(sizes, root, sizes[pixel])
                wp.atomic_max(max_costs, root, max_costs[pixel])
            roots[pixel] = root


@KERNELS.define
def _write_labels(
    work: Work,
    scene: SceneData,
    segments: wp.array2d[int],
    patches: wp.array2d[int],
    color_bins: wp.array2d[int],
    palette_rows: wp.array[int],
    first_feature_row: int,
    grid_height: int,
    grid_width: int,
    planes: wp.array[wp.vec4],
    labels: wp.array2d[wp.vec4i],
    on_plane: wp.array2d[wp.uint8],
) -> None:
    block, lane = wp.tid()
    plane, width = wp.vec4(planes[0]), labels.shape[1]
    normal = wp.vec3(plane[0], plane[1], plane[2])
    for y in range(work.first + block, work.count, work.stride):
        feature_row = first_feature_row + y * grid_height // work.count * grid_width
        for x in range(lane, width, wp.block_dim()):
            palette_row = palette_rows[color_bins[y, x]]
            labels[y, x] = wp.vec4i(
                segments[y // 2, x // 2], patches[y // 2, x // 2], palette_row, feature_row + x * grid_width // width
            )
            point = get_point(scene, y, x)
            near = wp.abs(wp.dot(point, normal) + plane[3]) < get_plane_tolerance(scene.noise_scale, point[2])
            on_plane[y, x] = wp.uint8(wp.where(near and wp.dot(scene.normals[y, x], normal) > 0.7, 1, 0))
