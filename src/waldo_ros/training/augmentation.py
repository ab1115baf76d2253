"""WALDO's augmentations of one observed object: its mask, depth and color, and the geometry of its crop."""

import cv2
import numpy as np

from waldo_ros.geometry.arrays import Array


def dilate_mask(mask: Array, rng: np.random.Generator) -> Array:
    side = 2 * int(rng.integers(1, max(0.12 * np.sqrt(mask.sum()), 2) + 1)) + 1
    return cv2.dilate(mask, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side)))


def fill_bounding_box(mask: Array, rng: np.random.Generator) -> Array:
    return cv2.rectangle(mask.copy(), cv2.boundingRect(mask), (1,), -1)


def truncate_mask(mask: Array, rng: np.random.Generator) -> Array:
    angle, (v, u) = rng.uniform(0, 2 * np.pi), np.indices(mask.shape)
    projections = u * np.cos(angle) + v * np.sin(angle)
    return mask * (projections < np.quantile(projections[mask > 0], rng.uniform(0.5, 0.95)))


def add_mask_holes(mask: Array, rng: np.random.Generator) -> Array:
    return mask * ~_sample_ellipse_mask(mask, rng)


def blur_depth(depth: Array, mask: Array, rng: np.random.Generator) -> Array:
    """Blur `depth`, also across edges, which creates the flying pixels of a time-of-flight camera."""
    sigma, valid = rng.uniform(0.5, 1.5), (depth > 0).astype(np.float32)
    return valid * cv2.GaussianBlur(depth, (0, 0), sigma) / (cv2.GaussianBlur(valid, (0, 0), sigma) + 1e-9)


def add_depth_noise(depth: Array, mask: Array, rng: np.random.Generator) -> Array:
    return depth + (depth > 0) * rng.standard_normal(depth.shape, np.float32) * np.float32(rng.uniform(0.0003, 0.002))


def drop_depth_pixels(depth: Array, mask: Array, rng: np.random.Generator) -> Array:
    return depth * (rng.random(depth.shape) > rng.uniform(0.02, 0.3))


def add_depth_holes(depth: Array, mask: Array, rng: np.random.Generator) -> Array:
    return depth * ~_sample_ellipse_mask(mask, rng)


MASK_AUGMENTATIONS = {
    truncate_mask: 0.2,
    fill_bounding_box: 0.06,
    dilate_mask: 0.3,
    add_mask_holes: 0.15,
}  # values are probabilities
DEPTH_AUGMENTATIONS = {blur_depth: 0.2, add_depth_noise: 0.3, drop_depth_pixels: 0.15, add_depth_holes: 0.2}


def augment_mask(mask: Array, rng: np.random.Generator) -> Array:
    """Apply each mask augmentation with its probability. `mask` is (H, W) uint8, of 0 and 1."""
    for augmentation, probability in MASK_AUGMENTATIONS.items():
        if rng.random() < probability and mask.any():
            mask = augmentation(mask, rng)
    return mask


def augment_depth(depth: Array, mask: Array, rng: np.random.Generator) -> Array:
    for augmentation, probability in DEPTH_AUGMENTATIONS.items():
        if rng.random() < probability:
            depth = augmentation(depth, mask, rng)
    return depth


def augment_color(rgb: Array, rng: np.random.Generator) -> Array:
    image = rgb * np.float32(1 / 255)
    gray = image.mean(axis=2, keepdims=True)
    image = (gray + (image - gray) * np.exp(rng.normal(0, 0.25))) * np.exp(rng.normal(0, 0.06, 3) + rng.normal(0, 0.2))
    image = np.clip(image, 0, 1).astype(np.float32) ** np.float32(np.exp(rng.normal(0, 0.2)))
    # From sharpened, as many cameras do, to blurred.
    image = image + rng.uniform(-1, 1) * (cv2.GaussianBlur(image, (0, 0), rng.uniform(0.7, 1.8)) - image)
    image = image + rng.standard_normal(image.shape, np.float32) * np.float32(rng.uniform(0, 0.025))
    return np.clip(image * 255, 0, 255).astype(np.uint8)


def warp_crop(crop: Array, positions: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    """Apply a random rotation, scale and perspective to `crop` and to its (N, 2) `positions`, which are in [0, 1]."""
    side, angle = len(crop), rng.uniform(0, 2 * np.pi)
    offsets = positions * side - side / 2
    transform = np.array([[np.cos(angle), -np.sin(angle), 0], [np.sin(angle), np.cos(angle), 0], [0, 0, 1]])
    transform[2, :2] = rng.uniform(-0.15, 0.15, 2) / side
    warped_offsets = cv2.perspectiveTransform(offsets[None], transform)[0]
    low, high = warped_offsets.min(axis=0), warped_offsets.max(axis=0)
    scale = side * rng.uniform(0.75, 0.97) / max((high - low).max(), 1)
    x, y = (side - 1) / 2 - scale * (low + high) / 2
    centering = np.array([[1, 0, (1 - side) / 2], [0, 1, (1 - side) / 2], [0, 0, 1]])
    homography = np.array([[scale, 0, x], [0, scale, y], [0, 0, 1]]) @ transform @ centering
    return cv2.warpPerspective(crop, homography, (side, side)), (warped_offsets * scale + (x, y) + 0.5) / side


def _sample_ellipse_mask(mask: Array, rng: np.random.Generator) -> Array:
    mask_pixels, ellipses = np.argwhere(mask), np.zeros_like(mask)
    for v, u in rng.choice(mask_pixels, rng.integers(1, 5)).tolist():
        axes = np.ceil(np.sqrt(len(mask_pixels)) * rng.uniform(0.04, 0.22, 2)).astype(int).tolist()
        cv2.ellipse(ellipses, (u, v), axes, rng.uniform(0, 180), 0, 360, (1,), -1)
    return ellipses > 0
