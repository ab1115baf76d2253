"""Sensor simulation: illumination, blur, exposure, and depth noise and artifacts."""

from collections.abc import Callable

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array
from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.transforms import normalize_vectors
from waldo_ros.objects.rendering import Rendering


def simulate_color_camera(
    scene: Rendering, camera: Camera, rng: np.random.Generator, cast_shadows: Callable[[Array], Array] | None = None
) -> Array:
    """`cast_shadows` maps a light's direction to its (H, W) attenuation. Without it, shadows come from the depth."""
    cast_shadows = cast_shadows or (lambda direction: _compute_shadow_attenuation(scene.depth, direction, camera))
    height, width = scene.depth.shape
    light = np.full((height, width), rng.uniform(0.25, 0.7), np.float32)
    specular = np.zeros_like(light)
    to_camera = -normalize_vectors(camera.backproject(np.ones_like(scene.depth)))
    for _ in range(2):
        light_direction = normalize_vectors(rng.normal((0, -0.7, -0.7), 0.5)).astype(np.float32)
        intensity = rng.uniform(0.1, 0.6) * cast_shadows(light_direction)
        light += intensity * np.maximum(scene.normals @ light_direction, 0)
        half_vector_cosine = np.maximum(
            np.sum(scene.normals * normalize_vectors(light_direction + to_camera), axis=-1), 0.3
        )
        specular += intensity * rng.uniform(0, 0.8) * half_vector_cosine ** rng.uniform(10, 60)
    light *= np.exp(rng.uniform(0, 0.3) * sample_smooth_noise(scene.depth.shape, 90, rng))
    image = (scene.albedo * light[..., None] + specular[..., None]) * np.exp(rng.normal(-0.1, 0.3))
    white_balance_shift = rng.normal(0, 0.12)
    image *= np.exp(np.array([white_balance_shift, rng.normal(0, 0.03), -white_balance_shift]))
    image = np.clip(image, 0, 1).astype(np.float32) ** np.float32(rng.uniform(0.8, 1.35))
    image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.6, 1.3))
    image += rng.normal(0, rng.uniform(0.003, 0.02), image.shape)
    _, jpeg = cv2.imencode(".jpg", np.clip(image * 255, 0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 90])
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))


def simulate_depth_camera(scene: Rendering, camera: Camera, roughness: float, rng: np.random.Generator) -> Array:
    """Return (H, W) noisy depth in meters. `roughness` 0 is an ideal sensor, and 1 a poorly calibrated consumer one."""
    depth, shape = scene.depth, scene.depth.shape
    incidence_cosine = -np.sum(scene.normals * normalize_vectors(camera.backproject(np.ones_like(depth))), axis=-1)
    holes = incidence_cosine + 0.08 * sample_smooth_noise(shape, 4, rng) < roughness * rng.uniform(0, 0.3)
    holes |= sample_smooth_noise(shape, 14, rng) > 3.2 - roughness * rng.uniform(0.5, 1.5)

    # Projector shadows: the projector is offset from the camera, so nearer edges occlude it.
    projected = np.arange(shape[1]) + camera.fx * roughness * rng.uniform(0, 0.06) / np.maximum(depth, 0.1) * (
        depth > 0
    )
    holes |= projected < np.maximum.accumulate(projected, axis=1) - 1

    # Block matching removes thin structures, dilates others and rounds corners, but keeps large discontinuities.
    filtered = np.where(depth > 0, depth, np.float32(10))
    kernel = np.ones((3, 3), np.uint8)
    filtered = cv2.morphologyEx(filtered, cv2.MORPH_CLOSE, kernel, iterations=round(roughness * rng.uniform(0, 2)))
    eroded = cv2.erode(filtered, kernel, iterations=round(roughness * rng.uniform(0, 2.5)))
    filtered = np.where(sample_smooth_noise(shape, 12, rng) > rng.uniform(-1.5, 0.5), eroded, filtered)
    filtered = cv2.bilateralFilter(filtered, 0, rng.uniform(0.008, 0.04), 0.3 + roughness * rng.uniform(0.5, 4))
    noise = 0.001 * sample_smooth_noise(shape, rng.uniform(2, 8), rng) + 0.002 * sample_smooth_noise(
        shape, rng.uniform(10, 25), rng
    )
    warp = 0.002 * sample_smooth_noise(shape, 120, rng) + rng.normal(0, 0.004)
    filtered = filtered + roughness * (noise * np.maximum(filtered, 0.7) ** 2 + warp * filtered)
    step = 1e-6 + roughness * rng.uniform(0, 0.003)
    depth = np.where(holes | (depth == 0), 0, 1 / np.maximum(np.round(1 / filtered / step) * step, 0.1)).astype(
        np.float32
    )

    # Edge jitter, and imperfect registration with color.
    v, u = np.indices(shape, np.float32)
    x, y = (axis + roughness * (sample_smooth_noise(shape, 5, rng) + rng.normal(0, 1.4)) for axis in (u, v))
    return cv2.remap(depth, x, y, cv2.INTER_NEAREST)


def _compute_shadow_attenuation(depth: Array, light_direction: Array, camera: Camera) -> Array:
    """Return the (H, W) light attenuation by screen-space shadows of `depth`."""
    median_depth, shadow = np.median(depth), np.zeros_like(depth)
    for distance in (0.01, 0.02, 0.035, 0.055):
        offset = np.eye(2, 3)
        offset[:, 2] = -light_direction[:2] * distance * camera.fx / max(median_depth, 0.3)
        depth_difference = (
            depth
            + light_direction[2] * distance
            - cv2.warpAffine(depth, offset, depth.shape[::-1], flags=cv2.INTER_NEAREST)
        )
        shadow += (depth_difference > 0.004) & (depth_difference < 0.12)
    return cv2.GaussianBlur(np.maximum(1 - 0.6 * shadow, 0), (0, 0), 2.5)


def sample_smooth_noise(shape: tuple[int, ...], wavelength: float, rng: np.random.Generator) -> Array:
    coarse = rng.standard_normal((int(shape[0] / wavelength) + 2, int(shape[1] / wavelength) + 2), np.float32)
    return cv2.resize(coarse, shape[::-1], interpolation=cv2.INTER_CUBIC)
