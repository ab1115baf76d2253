"""Device functions that compare a posed model with the scene."""

import warp as wp

from waldo_ros.kernels.block import clamp, maximum, minimum
from waldo_ros.kernels.structs import MEASURED, NO_INSTANCE, Hypothesis, LibraryData, SceneData, ViewData

BLUR_SIGMAS = (0.7, 1.4, 2.8, 5.6)  # pixels, of each level of `SceneData.images`
_FIRST_BLUR_SIGMA = BLUR_SIGMAS[0]
# In diameters: the spacing of a model's surface points, and the blur of their second set of colors.
POINT_SPACING, COLOR_BLUR_SIGMA = 0.009, 0.015
MIN_DEPTH = 1e-3
_VIEW_SEARCH_RADIUS = 20


@wp.struct
class DepthComparison:
    """A model point against the depth measured at its pixel."""

    uv: wp.vec2
    x: int  # -1 outside the image
    y: int
    facing: float  # cosine between the model's normal and the direction to the camera
    depth: float  # measured; 0 in a hole and outside the image
    depth_residual: float  # measured minus model depth: positive where the camera sees through the model
    plane_residual: float  # point-to-plane distance along the model's normal
    is_filled: int  # the pixel is in a hole, and `depth` is the model's own


@wp.func
def project(intrinsics: wp.vec4, point: wp.vec3) -> wp.vec2:
    """A point behind the camera is projected outside every image."""
    inverse_depth = 1.0 / point[2]
    u = intrinsics[0] * point[0] * inverse_depth + intrinsics[2]
    return wp.vec2(wp.where(point[2] < MIN_DEPTH, -1e6, u), intrinsics[1] * point[1] * inverse_depth + intrinsics[3])


@wp.func
def backproject(intrinsics: wp.vec4, u: float, v: float, depth: float) -> wp.vec3:
    # The reciprocals are loop-invariant, so they cost nothing.
    x, y = (u - intrinsics[2]) * (1.0 / intrinsics[0]), (v - intrinsics[3]) * (1.0 / intrinsics[1])
    return wp.vec3(x * depth, y * depth, depth)


@wp.func
def get_point(scene: SceneData, y: int, x: int) -> wp.vec3:
    return backproject(scene.intrinsics, float(x), float(y), scene.depth[y, x])


@wp.func
def is_inside(scene: SceneData, uv: wp.vec2) -> bool:
    """Return whether `uv` has four pixels around it. NaN is outside."""
    height, width = float(scene.depth.shape[0] - 1), float(scene.depth.shape[1] - 1)
    return uv[0] >= 0.0 and uv[1] >= 0.0 and uv[0] < width and uv[1] < height


@wp.func
def sample_depth(scene: SceneData, uv: wp.vec2) -> float:
    if is_inside(scene, uv):
        return scene.depth[int(uv[1] + 0.5), int(uv[0] + 0.5)]
    return 0.0


@wp.func
def compare_depth(scene: SceneData, point: wp.vec3, normal: wp.vec3) -> DepthComparison:
    """`point` and `normal` are in the camera's frame."""
    result = DepthComparison()
    result.uv = project(scene.intrinsics, point)
    result.facing = -wp.dot(normal, point) / wp.sqrt(wp.length_sq(point) + 1e-30)
    result.x = -1
    if is_inside(scene, result.uv):
        result.x = int(result.uv[0] + 0.5)
        result.y = int(result.uv[1] + 0.5)
        measured = get_point(scene, result.y, result.x)
        result.depth = measured[2]
        result.depth_residual = measured[2] - point[2]
        result.plane_residual = wp.dot(normal, point - measured)
    return result


@wp.func
def compare_surface(scene: SceneData, hypothesis: Hypothesis, point: wp.vec3, normal: wp.vec3) -> DepthComparison:
    """Return `compare_depth`, where a hole agrees with a hypothesis whose object gives no depth."""
    result = compare_depth(scene, point, normal)
    if hypothesis.mode != MEASURED and result.depth == 0.0 and result.x >= 0:
        result.depth = point[2]
        result.depth_residual = 0.0
        result.plane_residual = 0.0
        result.is_filled = 1
    return result


@wp.func
def compare_normal(scene: SceneData, match: DepthComparison, normal: wp.vec3) -> float:
    """Return the cosine between the model's `normal` and the one measured at a pixel inside the image."""
    return wp.where(match.is_filled != 0, 1.0, wp.dot(normal, scene.normals[match.y, match.x]))


@wp.func
def is_hole(scene: SceneData, uv: wp.vec2) -> bool:
    return is_inside(scene, uv) and sample_depth(scene, uv) == 0.0


@wp.func
def sample_surface_depth(scene: SceneData, hypothesis: Hypothesis, uv: wp.vec2, model_depth: float) -> float:
    """Return the depth at a pixel of the silhouette, as `compare_surface` does."""
    if hypothesis.mode != MEASURED and is_hole(scene, uv):
        return model_depth
    return sample_depth(scene, uv)


@wp.func
def is_coplanar(scene: SceneData, first_uv: wp.vec2, second_uv: wp.vec2, max_height: float) -> bool:
    """Return whether the measurements at two pixels inside the image have about the same tangent plane."""
    x0, y0, x1, y1 = int(first_uv[0] + 0.5), int(first_uv[1] + 0.5), int(second_uv[0] + 0.5), int(second_uv[1] + 0.5)
    normal = scene.normals[y0, x0]
    height = wp.dot(normal, get_point(scene, y1, x1) - get_point(scene, y0, x0))
    return wp.abs(height) < max_height and wp.dot(normal, scene.normals[y1, x1]) > 0.85


@wp.func
def is_assigned(scene: SceneData, instance_label: int, y: int, x: int) -> bool:
    """Return whether another instance than that of `instance_label` has a pixel."""
    if scene.owners.shape[0] == 0:
        return False
    owner = scene.owners[y, x]
    return owner != NO_INSTANCE and owner != instance_label


@wp.func
def is_available(scene: SceneData, object_index: int, instance_label: int, y: int, x: int) -> bool:
    """Return whether a pixel may support a pose: it is within the object's masks, and no other instance has it."""
    if is_assigned(scene, instance_label, y, x):
        return False
    layer = int(0)
    if scene.owners.shape[0] > 0:
        layer = scene.mask_layers[object_index]
    if scene.allowed.shape[0] > 0:
        return scene.allowed[layer, y, x] != wp.uint8(0)
    return True


@wp.func
def has_colors(scene: SceneData, library: LibraryData, object_index: int) -> bool:
    """Return whether an object's colors can be compared with the scene's."""
    return library.textured[object_index] != 0 and scene.shape_only == 0


@wp.func
def get_blur_level(scene: SceneData, sigma: float) -> int:
    """Return the level of `scene.images` whose blur is nearest to `sigma` pixels."""
    return wp.clamp(int(wp.log2(clamp(sigma, 0.1, 1e3) / _FIRST_BLUR_SIGMA) + 0.5), 0, scene.images.shape[0] - 1)


@wp.func
def sample_color_gradient(scene: SceneData, level: int, uv: wp.vec2) -> tuple[wp.vec3, wp.vec3, wp.vec3]:
    """Return the bilinear color, and its derivatives along u and v. `uv` must be inside the image."""
    x, y = int(uv[0]), int(uv[1])
    s, t = uv[0] - float(x), uv[1] - float(y)
    top_left, bottom_left = scene.images[level, y, x], scene.images[level, y + 1, x]
    top_step, bottom_step = scene.images[level, y, x + 1] - top_left, scene.images[level, y + 1, x + 1] - bottom_left
    top, bottom = top_left + s * top_step, bottom_left + s * bottom_step
    return top + t * (bottom - top), top_step + t * (bottom_step - top_step), bottom - top


@wp.func
def sample_color(scene: SceneData, level: int, uv: wp.vec2) -> wp.vec3:
    color, _u_gradient, _v_gradient = sample_color_gradient(scene, level, uv)
    return color


@wp.func
def measure_squared_edge(scene: SceneData, uv: wp.vec2, direction: wp.vec2) -> float:
    """Return the squared color change across `uv` along `direction`, relative to the brightness there."""
    if not (is_inside(scene, uv - direction) and is_inside(scene, uv + direction)):
        return 0.0
    before, after = sample_color(scene, 0, uv - direction), sample_color(scene, 0, uv + direction)
    return wp.length_sq(after - before) / (wp.sqrt(wp.length_sq(before) + wp.length_sq(after)) + 0.1)


@wp.func
def transform_point(hypothesis: Hypothesis, point: wp.vec3) -> wp.vec3:
    return hypothesis.rotation * point * hypothesis.scale + hypothesis.translation


@wp.func
def get_diameter(library: LibraryData, hypothesis: Hypothesis) -> float:
    return library.diameters[hypothesis.object_index] * hypothesis.scale


@wp.func
def project_contour(
    scene: SceneData, hypothesis: Hypothesis, sample: wp.spatial_vector
) -> tuple[wp.vec3, wp.vec2, wp.vec2]:
    """Return a contour sample's position in the camera's frame, its pixel, and its outward direction in the image."""
    point, outward = (
        transform_point(hypothesis, wp.spatial_top(sample)),
        hypothesis.rotation * wp.spatial_bottom(sample),
    )
    direction = wp.vec2(outward[0], outward[1])
    return point, project(scene.intrinsics, point), direction * (1.0 / wp.sqrt(wp.length_sq(direction) + 1e-30))


@wp.func
def get_view_direction(hypothesis: Hypothesis) -> wp.vec3:
    return -wp.normalize(hypothesis.translation * hypothesis.rotation)


@wp.func
def find_view(views: ViewData, hypothesis: Hypothesis) -> int:
    count = views.views_per_object
    if count == 0:
        return hypothesis.view_index
    # Precomputed directions lie on a Fibonacci spiral, in descending order of z.
    direction, first = get_view_direction(hypothesis), hypothesis.object_index * count
    middle = wp.clamp(int((1.0 - direction[2]) * 0.5 * float(count)), 0, count - 1)
    best_cosine, best_view = float(-2.0), int(first)
    for k in range(wp.max(middle - _VIEW_SEARCH_RADIUS, 0), wp.min(middle + _VIEW_SEARCH_RADIUS + 1, count)):
        cosine = wp.dot(direction, views.directions[first + k])
        best_view = wp.where(cosine > best_cosine, first + k, best_view)
        best_cosine = wp.where(cosine > best_cosine, cosine, best_cosine)
    return best_view


@wp.func
def make_local_frame(normal: wp.vec3, x_hint: wp.vec3) -> wp.mat33:
    """Return the rotation whose rows are the axes of a frame with z along `normal`, and x nearest to `x_hint`."""
    z = wp.normalize(normal)
    y = wp.normalize(wp.cross(z, x_hint))
    return wp.matrix_from_rows(wp.cross(y, z), y, z)


@wp.func
def approximate_atan2(y: float, x: float) -> float:
    """Return the angle in turns, from 0 to 1, within 0.0003 turns. The exact function would dominate CPU kernels."""
    ratio = minimum(wp.abs(x), wp.abs(y)) / (maximum(wp.abs(x), wp.abs(y)) + 1e-30)
    angle = ratio * (0.125 + (1.0 - ratio) * (0.03895 + 0.01055 * ratio))
    angle = wp.where(wp.abs(y) > wp.abs(x), 0.25 - angle, angle)
    angle = wp.where(x < 0.0, 0.5 - angle, angle)
    return wp.where(y < 0.0, 1.0 - angle, angle)
