"""One scene in each encoding that camera drivers publish, as rosbags messages, which need no ROS."""

import struct
from functools import cache
from itertools import groupby

import cv2
import numpy as np
from rosbags.typesys import Stores, get_typestore
from scipy.spatial.transform import Rotation
from table_top import SMALL_IMAGE_SIZE, place_on_table

from waldo_ros.geometry.camera import Camera
from waldo_ros.geometry.transforms import invert_transform, make_transform
from waldo_ros.streams.messages import CameraMessages
from waldo_ros.synthetic.sequences import SequenceRenderer

STORE = get_typestore(Stores.ROS2_HUMBLE)
PART = place_on_table("casting", 0.1, 0.03)  # off the optical axis, where distortion is measurable
COLOR_FROM_DEPTH = make_transform(Rotation.from_rotvec([0.01, -0.03, 0.02]).as_matrix(), (0.04, 0.005, 0))


def create_message(type_name, *fields):
    package, name = type_name.split("/")
    return STORE.types[f"{package}/msg/{name}"](*fields)


def create_header(stamp, frame_id="camera"):
    return create_message("std_msgs/Header", create_message("builtin_interfaces/Time", *divmod(stamp, 10**9)), frame_id)


def create_tf_message(stamp, parent, child, pose):
    rotation = create_message("geometry_msgs/Quaternion", *Rotation.from_matrix(pose[:3, :3]).as_quat())
    transform = create_message(
        "geometry_msgs/Transform", create_message("geometry_msgs/Vector3", *pose[:3, 3]), rotation
    )
    return create_message(
        "tf2_msgs/TFMessage",
        [create_message("geometry_msgs/TransformStamped", create_header(stamp, parent), child, transform)],
    )


def create_image(header, pixels, encoding, padding=0):
    rows = np.pad(np.ascontiguousarray(pixels).view(np.uint8).reshape(len(pixels), -1), ((0, 0), (0, padding)))
    big_endian = int(pixels.dtype.byteorder == ">")
    return create_message(
        "sensor_msgs/Image", header, *pixels.shape[:2], encoding, big_endian, rows.shape[1], rows.ravel()
    )


def create_compressed_image(header, format_, data):
    return create_message("sensor_msgs/CompressedImage", header, format_, np.frombuffer(data, np.uint8))


def create_camera_info(header, camera, size, model="plumb_bob", distortion=(), binning=0, roi=(0, 0, 0, 0)):
    region = create_message("sensor_msgs/RegionOfInterest", roi[0], roi[1], roi[3], roi[2], False)
    matrices = (
        np.array(distortion, float),
        camera.matrix.ravel(),
        np.eye(3).ravel(),
        np.c_[camera.matrix, np.zeros(3)].ravel(),
    )
    return create_message(
        "sensor_msgs/CameraInfo", header, size[1], size[0], model, *matrices, binning, binning, region
    )


def create_point_cloud(header, points):
    fields = [
        create_message("sensor_msgs/PointField", name, 4 * k, 7, 1) for k, name in enumerate(["x", "y", "z", "rgb"])
    ]
    data = np.pad(np.where(points[..., 2:] > 0, points, np.nan), ((0, 0), (0, 0), (0, 1))).astype("<f4")
    layout = False, 16, 16 * points.shape[1]
    return create_message(
        "sensor_msgs/PointCloud2", header, *points.shape[:2], fields, *layout, data.view(np.uint8).ravel(), False
    )


def to_millimeters(depth):
    return np.rint(depth * 1000).astype(np.uint16)


def encode_rvl(depth):
    numbers, previous, runs = [], 0, [[*run] for _, run in groupby(depth.ravel().tolist(), bool)]
    runs = [[]] * bool(runs[0][0]) + runs + [[]] * (not runs[-1][0])
    for holes, readings in zip(runs[::2], runs[1::2], strict=True):
        numbers += [len(holes), len(readings)]
        for value in readings:
            numbers.append(2 * (value - previous) if value >= previous else 2 * (previous - value) - 1)
            previous = value
    digits = ""
    for number in numbers:
        *leading_digits, last_digit = (int(digit) for digit in reversed(f"{number:o}"))
        digits += "".join(f"{digit | 8:x}" for digit in leading_digits) + str(last_digit)
    words = [int(digits[k : k + 8].ljust(8, "0"), 16) for k in range(0, len(digits), 8)]
    return np.array([*depth.shape[::-1], *words], "<u4").tobytes()


def create_camera_messages(frame, stamp):
    header, size = create_header(stamp), frame.depth.shape[::-1]
    depth = create_image(header, to_millimeters(frame.depth), "16UC1")
    return CameraMessages(
        create_image(header, frame.rgb, "rgb8"), depth, create_camera_info(header, frame.camera, size)
    )


@cache
def scene():
    """Return the frame, the part's pose in it, and the frame of an ideal depth camera at COLOR_FROM_DEPTH."""
    renderer, depth_renderer = SequenceRenderer(7, SMALL_IMAGE_SIZE), SequenceRenderer(7, (360, 288), roughness=0)
    depth_renderer.camera, depth_renderer.world_from_camera = (
        Camera(310, 312, 182, 140),
        renderer.world_from_camera @ COLOR_FROM_DEPTH,
    )
    return (
        renderer.render_frame([PART])[0],
        invert_transform(renderer.world_from_camera) @ PART[1],
        depth_renderer.render_frame([PART])[0],
    )


def _create_distorted_messages(frame, header, model, distortion):
    pixels = np.indices(frame.depth.shape, np.float32)[::-1].reshape(2, -1).T[:, None].copy()
    undistort = cv2.fisheye.undistortPoints if model == "equidistant" else cv2.undistortPoints
    source = undistort(pixels, frame.camera.matrix, np.array(distortion), P=frame.camera.matrix).reshape(
        *frame.depth.shape, 2
    )
    rgb = cv2.remap(frame.rgb, source, None, cv2.INTER_LINEAR)
    depth = cv2.remap(frame.depth, source, None, cv2.INTER_NEAREST)
    return CameraMessages(
        create_image(header, rgb, "rgb8"),
        create_image(header, depth, "32FC1"),
        create_camera_info(header, frame.camera, SMALL_IMAGE_SIZE, model, distortion),
    )


def forms(stamp):
    frame, _, depth_frame = scene()
    header, depth_header, baseline = (
        create_header(stamp),
        create_header(stamp, "depth"),
        create_camera_messages(frame, stamp),
    )
    rgb, bgr, depth, alpha = frame.rgb, frame.rgb[..., ::-1], frame.depth, np.full(frame.depth.shape, 255, np.uint8)
    holes = np.where(np.indices(depth.shape).sum(axis=0) % 2, np.nan, np.inf).astype(np.float32)
    a = 100.0 * 101
    b = 1 - a / 10
    inverse = np.where((depth > 0) & (depth < 10), a / np.maximum(depth, 0.2) + b, 0).astype(np.uint16)
    full_camera = frame.camera.scaled(2, 2).cropped(-60, -40)

    def with_compressed_depth(format_, data, quantization=(0, 0)):
        return baseline._replace(
            depth=create_compressed_image(header, format_, struct.pack("<iff", 0, *quantization) + bytes(data))
        )

    def with_compressed_color(format_, suffix):
        return baseline._replace(color=create_compressed_image(header, format_, cv2.imencode(suffix, bgr)[1]))

    return {
        "rgb8 and 16UC1": baseline,
        "bgr8, padded rows": baseline._replace(color=create_image(header, bgr, "bgr8", 5)),
        "rgba8 and 32FC1": CameraMessages(
            create_image(header, np.dstack([rgb, alpha]), "rgba8"),
            create_image(header, depth, "32FC1"),
            baseline.camera_info,
        ),
        "bgra8 and holes that are not finite": CameraMessages(
            create_image(header, np.dstack([bgr, alpha]), "bgra8"),
            create_image(header, np.where(depth > 0, depth, holes), "32FC1"),
            baseline.camera_info,
        ),
        "big-endian depth": baseline._replace(
            depth=create_image(header, to_millimeters(depth).astype(">u2"), "16UC1", 2)
        ),
        "binning and a region": baseline._replace(
            camera_info=create_camera_info(header, full_camera, (1000, 700), binning=2, roi=(60, 40, 800, 600))
        ),
        "plumb_bob": _create_distorted_messages(frame, header, "plumb_bob", [0.4, -0.1, 0.004, -0.003, 0]),
        "rational_polynomial": _create_distorted_messages(
            frame, header, "rational_polynomial", [0.8, -0.2, 0, 0, 0, 0.3, -0.1, 0]
        ),
        "equidistant": _create_distorted_messages(frame, header, "equidistant", [0.7, 0.1, 0, 0]),
        "smaller depth": baseline._replace(depth=create_image(header, frame.downscale(320 * 240).depth, "32FC1")),
        "JPEG": with_compressed_color("rgb8; jpeg compressed bgr8", ".jpg"),
        "PNG": with_compressed_color("rgb8; png compressed bgr8", ".png"),
        "TIFF": baseline._replace(
            color=create_compressed_image(header, "rgb8; tiff compressed ", cv2.imencode(".tiff", rgb)[1])
        ),
        "rectified depth with raw color": _create_distorted_messages(
            frame, header, "plumb_bob", [0.4, -0.1, 0, 0, 0]
        )._replace(depth=baseline.depth, depth_info=baseline.camera_info),
        "PNG depth": with_compressed_depth(
            "16UC1; compressedDepth png", cv2.imencode(".png", to_millimeters(depth))[1]
        ),
        "inverse depth": with_compressed_depth("32FC1; compressedDepth", cv2.imencode(".png", inverse)[1], (a, b)),
        "RVL": with_compressed_depth("16UC1; compressedDepth rvl", encode_rvl(to_millimeters(depth))),
        "a cloud": baseline._replace(depth=create_point_cloud(header, frame.camera.backproject(depth))),
        "an unorganized cloud": baseline._replace(
            depth=create_point_cloud(header, frame.camera.backproject(depth)[depth > 0][None])
        ),
        "an unaligned cloud": baseline._replace(
            depth=create_point_cloud(depth_header, depth_frame.camera.backproject(depth_frame.depth))
        ),
        "unaligned depth": baseline._replace(
            depth=create_image(depth_header, to_millimeters(depth_frame.depth), "16UC1"),
            depth_info=create_camera_info(depth_header, depth_frame.camera, (360, 288)),
        ),
    }
