"""The structs through which kernels read a scene, the object library and a hypothesis batch. Lengths are in meters."""

import warp as wp

# Entries of `SceneData.labels`.
SEGMENT, COLOR_PATCH, PALETTE_ROW, FEATURE_ROW = range(4)
# `SceneData.similarity` stores the fourth root of a likelihood ratio, times this.
SIMILARITY_UNIT = 64.0
CONTROL_POINT_COUNT = 12
NO_INSTANCE = -1
# Values of `Hypothesis.mode`. In the last two, the object gives no depth, so a depth hole counts as its surface. Its
# distance then comes from its apparent size, or from its contact with the largest plane.
MEASURED, IN_HOLE, RESTING_IN_HOLE = range(3)


@wp.struct
class SceneData:
    intrinsics: wp.vec4  # fx, fy, cx, cy
    noise_scale: float  # of the depth, relative to a consumer camera's
    shape_only: int  # the models' colors are not compared with `images`
    depth: wp.array2d[float]  # 0 is a hole
    normals: wp.array2d[wp.vec3]  # zero where unknown
    images: wp.array3d[wp.vec3]  # (blur levels, H, W) RGB from 0 to 1
    allowed: wp.array3d[wp.uint8]  # (layers, H, W) pixels that may support a pose; empty allows all
    # The remaining arrays are empty in tracking.
    mask_layers: wp.array[int]  # each object's layer of `allowed`
    owners: wp.array2d[int]  # label of the accepted instance at each pixel, or NO_INSTANCE
    labels: wp.array2d[wp.vec4i]
    label_sizes: wp.array2d[int]  # (2, labels) pixel counts of segments and of color patches
    plane: wp.array[wp.vec4]  # (1,) normal and offset of the largest plane, positive on the camera's side
    on_plane: wp.array2d[wp.uint8]
    hole_sizes: wp.array2d[float]  # the pixel count of the depth hole at each pixel, or 0
    similarity: wp.array2d[wp.uint8]  # (palette entries + feature patches, anchors of the searched objects)
    first_columns: wp.array[int]  # each object's first column of `similarity`


@wp.struct
class LibraryData:
    """The rows of object k are `offsets[k]:offsets[k + 1]`. Stored indices are relative to their object."""

    diameters: wp.array[float]
    thicknesses: wp.array[float]
    declared_tolerances: wp.array[float]  # 0 where the user gave none
    areas: wp.array[float]
    textured: wp.array[int]
    point_offsets: wp.array[int]
    points: wp.array[wp.vec3]  # in farthest-point order
    normals: wp.array[wp.vec3]
    colors: wp.array2d[wp.vec3]  # (points, 2): sharp, then blurred
    anchor_indices: wp.array[int]
    anchor_offsets: wp.array[int]
    vertex_offsets: wp.array[int]
    vertices: wp.array[wp.vec3]
    face_offsets: wp.array[int]
    faces: wp.array[wp.vec3i]
    known_face_counts: wp.array[int]  # an object's later faces are unknown: they occlude, but give no contour
    symmetry_offsets: wp.array[int]
    symmetries: wp.array[wp.mat44]
    axis_counts: wp.array[int]  # of continuous symmetry: 0, 1 or 3
    axes: wp.array[wp.vec3]
    pivots: wp.array[wp.vec3]
    ambiguous_rotation_offsets: wp.array[int]
    extents: wp.array[wp.vec3]  # half sizes of the bounding box
    nearest_points: wp.array4d[wp.int16]  # (objects, x, y, z) nearest surface point of each voxel of that box


@wp.struct
class ViewData:
    """For each view of an object: its visible surface points and its contour. Any prefix covers the view evenly."""

    directions: wp.array[wp.vec3]  # towards the camera, in the object's frame
    points: wp.array2d[int]  # (views, samples); -1 pads
    contours: wp.array2d[wp.spatial_vector]  # (views, samples) position and outward direction
    views_per_object: int  # if positive, the views are precomputed, and a pose uses the nearest


@wp.struct
class Hypothesis:
    """`camera_from_object` of the centered model, scaled by `scale`. A zeroed record is an empty slot."""

    rotation: wp.mat33
    translation: wp.vec3
    scale: float
    logit: float
    valid: int
    object_index: int
    view_index: int  # row of the views that were rendered for this batch
    instance_label: int  # the accepted instance whose pixels may still support it, or NO_INSTANCE
    mode: int


@wp.struct
class PpfData:
    """The PPF tables of all objects, concatenated."""

    anchor_points: wp.array[wp.vec3]
    anchor_normals: wp.array[wp.vec3]
    distance_ranges: wp.array[wp.vec2]  # of each object: the distance step, which is also the minimum, and the maximum
    key_offsets: wp.array[int]
    keys: wp.array[wp.vec3i]  # first pair, end, and vote weight
    pairs: wp.array[int]
    random_keys: wp.array[int]  # of each object, independent of the other objects
