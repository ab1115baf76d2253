"""Markers, the overlay and the visible points: built only for subscribers, and off the tracking thread."""

import logging
import threading
import time
import traceback
from collections.abc import Mapping

import numpy as np
import rclpy
from geometry_msgs.msg import Vector3
from rclpy.node import Node
from sensor_msgs.msg import Image, PointCloud2
from sensor_msgs_py.point_cloud2 import create_cloud_xyz32
from std_msgs.msg import ColorRGBA, Header
from visualization_msgs.msg import Marker, MarkerArray

from waldo_ros.kernels.rasterize import render_depth
from waldo_ros.kernels.tolerances import compute_consumer_tolerance
from waldo_ros.msg import ObjectShape
from waldo_ros.ros import messages
from waldo_ros.ros.queues import DropOldestQueue
from waldo_ros.tracking.results import State, TrackingResult
from waldo_ros.visualization import draw_tracking_result

_MIN_PERIOD = 0.2  # seconds
_COLORS = {State.TRACKED: ColorRGBA(r=0.1, g=0.8, b=0.3, a=0.7), State.HIDDEN: ColorRGBA(r=0.6, g=0.6, b=0.6, a=0.3)}

log = logging.getLogger(__name__)


class VisualizationPublisher:
    def __init__(self, node: Node, shapes: Mapping[str, ObjectShape]) -> None:
        self._shapes = shapes
        self._outputs = [
            (node.create_publisher(MarkerArray, "~/markers", 1), self._create_markers),
            (node.create_publisher(Image, "~/overlay", 1), _create_overlay),
            (node.create_publisher(PointCloud2, "~/visible_points", 1), _create_visible_points),
        ]
        self.queue: DropOldestQueue[TrackingResult] = DropOldestQueue(1)

    def run_loop(self, stop_event: threading.Event) -> None:
        while not stop_event.is_set():
            if result := self.queue.get(0.1):
                start = time.thread_time()
                self.publish_result(result)
                # This thread shares the GIL with tracking, so it may take only a small fraction of the time.
                stop_event.wait(max(_MIN_PERIOD, 5 * (time.thread_time() - start)))
        self.queue.get(0)  # it would be stale when the loop runs again

    def publish_result(self, result: TrackingResult) -> None:
        try:
            for publisher, create_message in self._outputs:
                if publisher.get_subscription_count():
                    publisher.publish(create_message(result))
        except Exception:  # a fault in one result must not stop the node
            if rclpy.ok():
                log.error("cannot draw: %s", traceback.format_exc())

    def _create_markers(self, result: TrackingResult) -> MarkerArray:
        header = messages.create_world_header(result)
        instances = [instance for instance in result.objects + result.lost if instance.state != State.GONE]
        markers = [Marker(header=header, action=Marker.DELETEALL)]
        for index, instance in enumerate(instances):
            mesh, model, pose = (
                self._shapes[instance.object].mesh,
                result.models[instance.object],
                instance.world_from_object,
            )
            origin, center = messages.create_poses([pose, model.to_centered_frame(pose)])
            surface = Marker(header=header, ns="meshes", id=index, type=Marker.TRIANGLE_LIST, pose=origin)
            surface.points = [mesh.vertices[corner] for face in mesh.triangles for corner in face.vertex_indices]
            surface.scale, surface.color = Vector3(x=1.0, y=1.0, z=1.0), _COLORS[instance.state]
            label = Marker(header=header, ns="names", id=index, type=Marker.TEXT_VIEW_FACING, pose=center)
            label.text = f"{instance.frame_id}\n{instance.confidence:.2f}"
            label.scale, label.color = Vector3(z=0.15 * model.diameter), ColorRGBA(r=1.0, g=1.0, b=1.0, a=1.0)
            markers += [surface, label]
        return MarkerArray(markers=markers)


def _create_overlay(result: TrackingResult) -> Image:
    return messages.create_image(draw_tracking_result(result), "rgb8", _create_camera_header(result))


def _create_visible_points(result: TrackingResult) -> PointCloud2:
    """Return the measured points that lie on an instance."""
    frame = result.stamped_frame.frame
    is_inlier = np.zeros(frame.depth.shape, bool)
    for instance in result.objects:
        model = result.models[instance.object]
        pose = result.stamped_frame.camera_from_world @ model.to_centered_frame(instance.world_from_object)
        window, depth = render_depth(*model.simplified_mesh, pose, frame.camera.intrinsics, frame.depth.shape)
        tolerance = compute_consumer_tolerance(pose[2, 3], model.diameter)
        is_inlier[window] |= (depth > 0) & (np.abs(frame.depth[window] - depth) < tolerance)
    points = frame.camera.backproject_pixels(np.flatnonzero(is_inlier), frame.depth)
    # sensor_msgs_py cannot convert an empty array, but takes an empty list.
    return create_cloud_xyz32(
        _create_camera_header(result), points.astype(np.float32, order="C") if len(points) else []
    )


def _create_camera_header(result: TrackingResult) -> Header:
    return messages.create_header(result.stamped_frame.nanoseconds, result.stamped_frame.camera_frame_id)
