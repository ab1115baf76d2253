import cv2
import numpy as np
import pytest
import torch
from reference_scene import floats

from waldo_ros.kernels.sift import DESCRIPTOR_UNIT, detect_keypoints
from waldo_ros.synthetic.shapes import generate_texture

SIDE, FOCAL_LENGTH = 240, 400.0


def detect_on_plane(gray, depth):
    normals, intrinsics = (
        torch.tensor([0.0, 0, -1]).repeat(SIDE, SIDE, 1),
        (FOCAL_LENGTH, FOCAL_LENGTH, SIDE / 2, SIDE / 2),
    )
    keypoints = detect_keypoints(floats(gray), torch.full((SIDE, SIDE), depth), normals, intrinsics, 400)
    return [column[keypoints.sizes > 0].numpy() for column in keypoints]


@pytest.mark.parametrize(("degrees", "zoom"), [(37, 1.0), (150, 1.4), (-80, 0.75)])
def test_correspondences_give_the_rotation_and_keep_their_metric_size(degrees, zoom):
    texture = generate_texture(np.random.default_rng(1)).mean(axis=2, dtype=np.float32) / 255
    gray = cv2.resize(texture, (SIDE, SIDE), interpolation=cv2.INTER_AREA)
    matrix = cv2.getRotationMatrix2D((SIDE / 2, SIDE / 2), degrees, zoom)
    frames, sizes, descriptors, pixels = detect_on_plane(gray, 0.5)
    warped = cv2.warpAffine(0.7 * gray + 0.1, matrix, (SIDE, SIDE), borderMode=cv2.BORDER_REPLICATE)
    other_frames, other_sizes, other_descriptors, other_pixels = detect_on_plane(warped, 0.5 / zoom)
    assert (np.diff(sizes) <= 0).all()
    cosines = descriptors / DESCRIPTOR_UNIT @ other_descriptors.T / DESCRIPTOR_UNIT
    best = np.argsort(-cosines.max(axis=1))[:40]
    partners = cosines.argmax(axis=1)[best]
    errors = np.linalg.norm(pixels[best] @ matrix[:, :2].T + matrix[:, 2] - other_pixels[partners], axis=1)
    assert np.mean(errors < 2.5) > 0.7
    assert np.median(other_sizes[partners] / sizes[best]) == pytest.approx(1, abs=0.1)
    rotations = other_frames[partners, :3, :3] @ frames[best, :3, :3].swapaxes(1, 2)
    assert np.median(np.degrees(np.arctan2(rotations[:, 0, 1], rotations[:, 0, 0]))) == pytest.approx(degrees, abs=3)


def test_a_blank_image_has_no_keypoints():
    assert len(detect_on_plane(np.full((SIDE, SIDE), 0.5), 0.5)[0]) == 0
