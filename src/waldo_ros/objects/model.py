"""Everything that onboarding computes for one object."""

from typing import NamedTuple

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.symmetries import Symmetries
from waldo_ros.geometry.transforms import make_translation
from waldo_ros.kernels.structs import CONTROL_POINT_COUNT
from waldo_ros.objects.ppf_table import PpfTable
from waldo_ros.objects.simplification import SimplifiedMesh
from waldo_ros.objects.surface import Anchors, Surface
from waldo_ros.objects.views import VisibilitySamples


class ModelKeypoints(NamedTuple):
    """The host's copy of `kernels.sift.Keypoints`, in the object's frame."""

    frames: Array
    sizes: Array
    descriptors: Array


class CollisionGrid(NamedTuple):
    extent: Array  # (3,) half sizes of the bounding box
    nearest_points: Array  # (x, y, z) int16: the surface point nearest to each voxel of that box


class ObjectModel(NamedTuple):
    """In meters, about the center of the mesh's bounding box."""

    center: Array  # in the mesh file's frame
    textured: bool  # its colors are the real part's
    has_declared_color: bool
    simplified_mesh: SimplifiedMesh
    known_face_count: int  # of that mesh; the faces after these are on sides that a scan did not see
    surface: Surface
    thickness: float  # of a plate or a wall, the diameter of a rod, or a width of a block
    anchors: Anchors
    ppf_table: PpfTable
    collision_grid: CollisionGrid
    ambiguous_rotations: Array  # (N, 4, 4) transforms that leave most of the shape in place
    symmetries: Symmetries
    near_symmetries: Symmetries  # also those that change only a little texture, as on a carton with two fronts
    views: VisibilitySamples
    keypoints: ModelKeypoints
    # (N, channels) of the first surface points: the backbone's in the cache, and the matcher head's once loaded.
    features: Array
    anchor_features: Array  # (anchors, backbone width) float16
    tolerance: float = 0.0  # by which the real part may differ from the mesh; 0 derives it from the object's size

    @property
    def diameter(self) -> float:
        return self.surface.diameter

    @property
    def control_points(self) -> Array:
        """A few widely spread points, whose displacement measures the distance between two poses."""
        return self.surface.points[:CONTROL_POINT_COUNT]

    def to_file_frame(self, camera_from_centered: Array) -> Array:
        return camera_from_centered @ make_translation(-self.center)

    def to_centered_frame(self, camera_from_object: Array) -> Array:
        return camera_from_object @ make_translation(self.center)
