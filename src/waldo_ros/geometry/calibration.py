"""A camera as its driver or calibration file describes it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from waldo_ros.errors import InputError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.frame import Frame, Mask
from waldo_ros.geometry.rays import compute_pixel_rays

_DISTORTION_MODELS = ("plumb_bob", "rational_polynomial", "equidistant")
# Of the principal point from the middle, in image sizes; and if it is the middle of another standard size.
_MAX_OFFSET, _MAX_STANDARD_OFFSET = 0.3, 0.08
_STANDARD_SIZES = np.array(
    [
        *((320, 240), (424, 240), (480, 270), (512, 424), (640, 360), (640, 400), (640, 480), (640, 576)),
        *((848, 480), (960, 540), (1024, 768), (1280, 720), (1280, 800), (1280, 960), (1920, 1080), (2048, 1536)),
    ]
)


@dataclass(frozen=True)
class Calibration:
    camera: Camera
    size: tuple[int, int] | None = None  # width and height
    distortion: Sequence[float] = ()
    distortion_model: str = "plumb_bob"
    rectified_camera: Camera | None = None  # ROS's P, which describes the rectified image
    depth_scale: float | None = None  # meters per unit
    # Of a depth camera, as (4, 4) in meters: either one relates it to the color camera.
    color_from_depth: list[list[float]] | None = None
    world_from_camera: list[list[float]] | None = None

    def create_frame(
        self,
        rgb: Array | None,
        depth: Array,
        masks: Sequence[Mask] | None,
        rectified: bool,
        ignored: Array | None = None,
    ) -> Frame:
        fields = depth, self._get_pinhole_camera(rectified), masks, ignored
        frame = Frame.from_depth(*fields) if rgb is None else Frame(rgb, *fields)
        self._check_size(depth.shape, frame.camera)
        return frame.undistort(
            self._get_distortion_coefficients(rectified), fisheye=self.distortion_model == "equidistant"
        )

    def backproject(self, depth: Array, rectified: bool) -> Array:
        """Return the (H, W, 3) camera-frame points of this camera's (H, W) `depth` image."""
        camera, coefficients = self._get_pinhole_camera(rectified), self._get_distortion_coefficients(rectified)
        self._check_size(depth.shape, camera)
        rays = compute_pixel_rays(camera, coefficients, self.distortion_model == "equidistant", depth.shape)
        return rays * np.where(np.isfinite(depth) & (depth > 0), depth, 0)[..., None]

    def has_same_projection(self, other: "Calibration", rectified: bool) -> bool:
        """Return whether both put a point on the same pixel."""
        pair = self, other
        cameras = [calibration._get_pinhole_camera(rectified).intrinsics for calibration in pair]
        distortions = [np.trim_zeros(calibration._get_distortion_coefficients(rectified), "b") for calibration in pair]
        return bool(
            self.size == other.size
            and np.allclose(cameras[0], cameras[1], atol=0.01)
            and distortions[0] == distortions[1]
        )

    def _get_pinhole_camera(self, rectified: bool) -> Camera:
        return (self.rectified_camera or self.camera) if rectified else self.camera

    def _check_size(self, shape: tuple[int, ...], camera: Camera) -> None:
        height, width = shape
        if self.size and self.size != (width, height):
            raise InputError(
                f"the images are {width}x{height} but the calibration is for {self.size[0]}x{self.size[1]}"
            )
        if camera.fx < width / 20:
            raise InputError(f"the focal length, {camera.fx:g}, cannot be in pixels of a {width}x{height} image")
        offset = max(abs(camera.cx / width - 0.5), abs(camera.cy / height - 0.5))
        other_size = _find_standard_size(camera)
        if not self.size and offset > (_MAX_STANDARD_OFFSET if other_size else _MAX_OFFSET):
            raise InputError(
                f"the principal point ({camera.cx:g}, {camera.cy:g}) is far from the middle of a {width}x{height} "
                f"image: the intrinsics seem to be for another size{other_size and f', {other_size}'} "
                "(for a crop, state its width and height)"
            )

    def _get_distortion_coefficients(self, rectified: bool) -> tuple[float, ...]:
        if rectified or not any(self.distortion):
            return ()
        if self.distortion_model not in _DISTORTION_MODELS:
            raise InputError(f"unknown distortion model {self.distortion_model!r}; use {', '.join(_DISTORTION_MODELS)}")
        coefficients = tuple(self.distortion)
        if self.distortion_model == "equidistant" and len(coefficients) > 4:
            # Drivers pad the four with zeros, or, as Orbbec does, list them as k1, k2, p1, p2, k3, k4, k5, k6.
            coefficients = coefficients[:2] + coefficients[4:] if not any(coefficients[2:4]) else coefficients
            coefficients = coefficients if any(coefficients[4:]) else (*coefficients, 0.0)[:4]
        valid_lengths = (4,) if self.distortion_model == "equidistant" else (4, 5, 8, 12, 14)
        if len(coefficients) not in valid_lengths or not np.isfinite(self.distortion).all():
            raise InputError(f"the distortion coefficients {list(self.distortion)} fit no lens model")
        return coefficients


def _find_standard_size(camera: Camera) -> str:
    """Return the standard image size that has the principal point in its middle, or an empty string."""
    offsets = np.abs((camera.cx, camera.cy) / _STANDARD_SIZES - 0.5).max(axis=1)
    return "x".join(map(str, _STANDARD_SIZES[offsets.argmin()])) if offsets.min() < 0.03 else ""


def parse_camera_info(
    k: Sequence[float],
    size: tuple[int, int],
    distortion: Sequence[float],
    distortion_model: str,
    p: Sequence[float],
    binning: tuple[int, int] = (0, 0),
    roi: tuple[int, int, int, int] = (0, 0, 0, 0),
) -> Calibration:
    """Convert the fields of a ROS CameraInfo, applying `binning` and `roi` (x, y, width, height) as in REP 104."""
    binning_x, binning_y = (max(factor, 1) for factor in binning)
    width, height = roi[2:] if all(roi[2:]) else size
    full_camera = Camera.from_matrix(k)
    cameras = full_camera, Camera(p[0], p[5], p[2], p[6]) if len(p) == 12 and p[0] else full_camera
    camera, rectified = (unbinned.cropped(*roi[:2]).scaled(1 / binning_x, 1 / binning_y) for unbinned in cameras)
    image_size = (width // binning_x, height // binning_y) if width and height else None
    return Calibration(camera, image_size, tuple(map(float, distortion)), distortion_model or "plumb_bob", rectified)
