"""Depth cameras that are simulated by their principle: stereo matching, time of flight and fringe projection."""

from typing import Literal, NamedTuple, cast, get_args

import cv2
import numpy as np

from waldo_ros.errors import ConfigError
from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.transforms import normalize_vectors
from waldo_ros.objects.rendering import Rendering
from waldo_ros.synthetic.sensors import sample_smooth_noise, simulate_depth_camera

CameraType = Literal["stereo", "time_of_flight", "dot_projector", "scanner"]
_MAX_DISPARITY_OFFSET = 48  # pixels from the median disparity


class DepthScene(NamedTuple):
    rendering: Rendering  # with no empty pixel
    camera: Camera
    rgb: Array  # (H, W, 3) uint8, as the color camera saw it
    gloss: Array  # (H, W) from 0 for a matte surface to 1 for polished metal
    translucency: Array  # (H, W) meters by which light penetrates the surface


def parse_camera_type(name: str) -> CameraType:
    if name not in get_args(CameraType):
        raise ConfigError(f"unknown camera type {name!r}; choose from {', '.join(get_args(CameraType))}")
    return cast(CameraType, name)


def simulate_depth(scene: DepthScene, camera_type: CameraType, rng: np.random.Generator) -> Array:
    """Return (H, W) depth in meters, registered to the color camera."""
    if camera_type == "scanner":
        return _simulate_scanner(scene, rng)
    if camera_type == "dot_projector":
        depth = simulate_depth_camera(scene.rendering, scene.camera, rng.uniform(0.05, 1.1), rng)
        noise = rng.uniform(0, 0.002) * np.square(depth) * rng.standard_normal(depth.shape, np.float32)
        depth = np.where(_compute_amplitude(scene, rng) < 0.03, 0, depth + noise)
    else:
        depth = (_simulate_stereo if camera_type == "stereo" else _simulate_time_of_flight)(scene, rng)
        depth = _register_to_color(depth * np.float32(rng.normal(1, 0.004)), scene.rendering.depth.shape, rng)
    return np.round(depth, 3).astype(np.float32)


def _compute_incidence_cosine(scene: DepthScene) -> Array:
    rays = normalize_vectors(scene.camera.backproject(np.ones_like(scene.rendering.depth)))
    return np.asarray(np.maximum(-np.sum(scene.rendering.normals * rays, axis=-1), 0))


def _compute_amplitude(scene: DepthScene, rng: np.random.Generator) -> Array:
    """Return the (H, W) fraction of a projector's light that returns. A glossy surface reflects most of it away."""
    cosine = _compute_incidence_cosine(scene)
    reflectance = scene.rendering.albedo.max(axis=-1) ** np.float32(rng.uniform(0.4, 1))
    amplitude = reflectance * cosine * (1 - scene.gloss * (0.95 - cosine**16))
    return np.asarray(amplitude * np.exp(0.6 * scene.gloss * sample_smooth_noise(cosine.shape, 5, rng)), np.float32)


def _find_visible_pixels(columns: Array, margin: float = 0.0) -> Array:
    """Return which pixels a viewpoint on the right sees, given their (H, W) `columns` in its image."""
    return np.asarray(columns <= np.minimum.accumulate(columns[:, ::-1], axis=1)[:, ::-1] + margin)


def _resize_image(image: Array, zoom: float, interpolation: int = cv2.INTER_AREA) -> Array:
    size = round(zoom * image.shape[1]), round(zoom * image.shape[0])
    return cv2.resize(image, size, interpolation=interpolation)


def _simulate_stereo(scene: DepthScene, rng: np.random.Generator) -> Array:
    """Render a rectified pair, with or without projected speckle, and run semi-global block matching on it."""
    zoom = rng.uniform(0.5, 1)
    depth = _resize_image(scene.rendering.depth + 0.5 * scene.translucency, zoom, cv2.INTER_NEAREST_EXACT)
    amplitude, gloss = (_resize_image(image, zoom) for image in (_compute_amplitude(scene, rng), scene.gloss))
    median_depth, (height, width) = float(np.median(depth)), depth.shape
    focal_baseline = zoom * scene.camera.fx * rng.uniform(0.03, 0.09) * max(median_depth, 0.6)
    offsets = focal_baseline * (1 / depth - 1 / median_depth)

    def sample_speckle() -> Array:
        return np.maximum(sample_smooth_noise(depth.shape, 2, rng), 0)

    speckle_gain, ambient = 25 * rng.uniform(0.25, 1.5) * np.sqrt(amplitude), scene.rgb.mean(axis=-1, dtype=np.float32)
    left = rng.uniform(0.3, 0.7) * _resize_image(ambient, zoom) + speckle_gain * sample_speckle()
    columns, right = np.arange(width) - offsets, np.empty_like(left)
    radiance = left + 12 * gloss * sample_smooth_noise(depth.shape, 4, rng)  # highlights move with the viewpoint
    for row, is_visible in enumerate(_find_visible_pixels(columns)):
        right[row] = np.interp(np.arange(width), columns[row, is_visible], radiance[row, is_visible])
    noise, padding = rng.uniform(0.7, 2.5), ((0, 0), (2 * _MAX_DISPARITY_OFFSET,) * 2)
    pair = [
        np.pad(np.clip(image + noise * rng.standard_normal((height, width)), 0, 255).astype(np.uint8), padding)
        for image in (left, right)
    ]
    block_size = int(rng.choice([3, 5, 7, 9]))
    matcher = cv2.StereoSGBM.create(
        minDisparity=-_MAX_DISPARITY_OFFSET,
        numDisparities=2 * _MAX_DISPARITY_OFFSET,
        blockSize=block_size,
        P1=int(rng.uniform(1, 6) * block_size**2),
        P2=int(rng.uniform(20, 80) * block_size**2),
        disp12MaxDiff=1,
        uniquenessRatio=int(rng.integers(3, 25)),
        speckleWindowSize=30,
        speckleRange=1,
        mode=cv2.STEREO_SGBM_MODE_SGBM_3WAY,
    )
    matched: Array = matcher.compute(pair[0], pair[1])[:, padding[1][0] : -padding[1][1]] / np.float32(16)
    is_valid = matched > -_MAX_DISPARITY_OFFSET
    matched = cv2.bilateralFilter(np.where(is_valid, matched, np.float32(-1e3)), 0, 1.5, rng.uniform(0.6, 3))
    matched = matched + rng.uniform(0, 0.1) * sample_smooth_noise(depth.shape, rng.uniform(8, 25), rng)
    disparity = matched + focal_baseline / median_depth
    return np.where(is_valid & (disparity > 1), focal_baseline / np.maximum(disparity, 1), 0).astype(np.float32)


def _simulate_time_of_flight(scene: DepthScene, rng: np.random.Generator) -> Array:
    zoom, depth = rng.uniform(0.4, 1), scene.rendering.depth + scene.translucency
    amplitude: Array = _compute_amplitude(scene, rng) + np.float32(1e-3)
    # Multipath: light that the surroundings reflect has a longer path, and weighs most on dark surfaces.
    radius = float(np.clip(0.02 * scene.camera.fx / np.median(depth), 3, 25))
    surroundings = cv2.blur(depth, (2 * int(radius) + 1,) * 2)
    indirect_fraction = rng.uniform(0, 0.06) / (amplitude + 0.08)
    depth = depth + indirect_fraction * np.clip(surroundings - depth, 0, 0.02)
    # A pixel that straddles an edge measures the mean of both surfaces, weighted by their amplitudes.
    sigma = rng.uniform(0.3, 0.8)
    weighted, amplitude = (
        cv2.GaussianBlur(_resize_image(image.astype(np.float32), zoom), (0, 0), sigma)
        for image in (amplitude * depth, amplitude)
    )
    depth = (weighted / amplitude).astype(np.float32)
    noise = rng.uniform(0.0003, 0.0012) / np.sqrt(amplitude + 0.02) * np.maximum(depth, 0.7)
    edge_heights = cv2.morphologyEx(depth, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    is_valid = (amplitude > rng.uniform(0.005, 0.05)) & (edge_heights < rng.uniform(0.015, 0.1))
    depth += noise * sample_smooth_noise(depth.shape, rng.uniform(1, 3), rng)
    return np.where(is_valid, depth, 0).astype(np.float32)


def _simulate_scanner(scene: DepthScene, rng: np.random.Generator) -> Array:
    """An industrial scanner has one camera for both images, and measures each pixel that its projector lights."""
    depth, amplitude = scene.rendering.depth, _compute_amplitude(scene, rng)
    median_depth, shape = float(np.median(depth)), depth.shape
    disparity = scene.camera.fx * rng.uniform(0.08, 0.35) * median_depth / depth
    is_valid = _find_visible_pixels(np.arange(shape[1]) - disparity, 0.2)
    is_valid &= _compute_incidence_cosine(scene) > rng.uniform(0.1, 0.4)
    is_valid &= amplitude > rng.uniform(0, 0.03)
    pixel_size = median_depth / scene.camera.fx
    depth = cv2.bilateralFilter(depth + 0.05 * scene.translucency, 0, 3 * pixel_size, rng.uniform(0.3, 1.2))
    sigma = pixel_size * np.exp(rng.uniform(np.log(0.08), np.log(0.9))) * np.minimum(0.6 / np.sqrt(amplitude + 1e-3), 2)
    noise = rng.standard_normal(shape, np.float32) + rng.uniform(0, 0.7) * sample_smooth_noise(shape, 6, rng)
    # Interreflections between glossy surfaces give patches of false depth.
    is_outlier = scene.gloss * sample_smooth_noise(shape, 5, rng) > rng.uniform(1.2, 3)
    depth = depth + sigma * noise + is_outlier * 10 * pixel_size * sample_smooth_noise(shape, 8, rng)
    return np.where(is_valid, depth, 0).astype(np.float32)


def _register_to_color(depth: Array, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Resample `depth` to an image of `shape`, with a calibration error of about one pixel."""
    zoom, (v, u) = np.divide(depth.shape, shape), np.indices(shape, np.float32)
    y, x = ((axis + 0.5 + rng.normal(0, 1.2)) * float(scale) - 0.5 for axis, scale in zip((v, u), zoom, strict=True))
    return cv2.remap(depth, x, y, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
