"""The package's values as ROS messages. rclpy corrupts anything but a Python float in a float field."""

import array
from collections.abc import Sequence

import numpy as np
from builtin_interfaces.msg import Time
from geometry_msgs.msg import Point, Pose, Quaternion, Transform, TransformStamped, Vector3
from sensor_msgs.msg import Image
from shape_msgs.msg import Mesh, MeshTriangle
from std_msgs.msg import Header

from waldo_ros.geometry.arrays import Array
from waldo_ros.msg import ObjectPose, ObjectShape, Symmetry, WeightedPose
from waldo_ros.objects.model import ObjectModel
from waldo_ros.objects.simplification import create_collision_mesh
from waldo_ros.streams.transforms import flatten_poses
from waldo_ros.tracking.results import TrackedObject, TrackingResult


def create_header(nanoseconds: int, frame_id: str) -> Header:
    return Header(stamp=Time(sec=nanoseconds // 10**9, nanosec=nanoseconds % 10**9), frame_id=frame_id)


def create_world_header(result: TrackingResult) -> Header:
    return create_header(result.stamped_frame.nanoseconds, result.stamped_frame.world_frame_id)


def create_poses(matrices: Sequence[Array] | Array) -> list[Pose]:
    return [
        Pose(position=Point(x=x, y=y, z=z), orientation=Quaternion(x=qx, y=qy, z=qz, w=qw))
        for x, y, z, qx, qy, qz, qw in flatten_poses(matrices)
    ]


def create_transform(header: Header, child_frame_id: str, pose: Pose) -> TransformStamped:
    translation = Vector3(x=pose.position.x, y=pose.position.y, z=pose.position.z)
    transform = Transform(translation=translation, rotation=pose.orientation)
    return TransformStamped(header=header, child_frame_id=child_frame_id, transform=transform)


def create_points(rows: Array, message_type: type = Point) -> list[Point]:
    return [message_type(x=x, y=y, z=z) for x, y, z in np.asarray(rows, float).tolist()]


def create_symmetry(model: ObjectModel) -> Symmetry:
    rotations, axes, pivot = model.symmetries.translate(model.center)
    return Symmetry(
        turns=create_poses(rotations), axes=create_points(axes, Vector3), pivot=create_points(pivot[None])[0]
    )


def create_shape(name: str, model: ObjectModel) -> ObjectShape:
    vertices, faces = create_collision_mesh(model.simplified_mesh, model.diameter)
    triangles = [MeshTriangle(vertex_indices=face) for face in faces.tolist()]
    return ObjectShape(name=name, mesh=Mesh(vertices=create_points(vertices + model.center), triangles=triangles))


def create_object_poses(instances: Sequence[TrackedObject], symmetries: dict[str, Symmetry]) -> list[ObjectPose]:
    # One conversion for all, because each has a large fixed cost.
    poses = iter(create_poses([pose for instance in instances for pose, _ in instance.hypotheses]))
    messages = []
    for instance in instances:
        hypotheses = [WeightedPose(pose=next(poses), weight=float(weight)) for _, weight in instance.hypotheses]
        messages.append(
            ObjectPose(
                name=instance.object,
                id=instance.id,
                child_frame_id=instance.frame_id,
                pose=hypotheses[0].pose,
                confidence=float(instance.confidence),
                visible_fraction=float(instance.visible_fraction),
                hypotheses=hypotheses,
                state=int(instance.state),
                presence=float(instance.presence),
                covariance=instance.covariance.astype(float).ravel(),
                symmetry=symmetries[instance.object],
                covered_by=list(instance.covered_by),
            )
        )
    return messages


def create_image(pixels: Array, encoding: str, header: Header) -> Image:
    height, width = pixels.shape[:2]
    data = array.array("B", pixels.tobytes())
    return Image(header=header, height=height, width=width, encoding=encoding, step=len(data) // height, data=data)
