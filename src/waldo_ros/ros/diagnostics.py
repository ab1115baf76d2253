"""The node's status on `/diagnostics`."""

import time
from collections import deque

import numpy as np
from diagnostic_msgs.msg import DiagnosticArray, DiagnosticStatus, KeyValue
from rclpy.node import Node
from std_msgs.msg import Header

from waldo_ros.tracking.results import TrackingResult

_WINDOW_SECONDS = 3.0


class DiagnosticsPublisher:
    def __init__(self, node: Node) -> None:
        self._node, self._publisher = node, node.create_publisher(DiagnosticArray, "/diagnostics", 1)
        self._latencies: deque[tuple[float, float]] = deque(maxlen=1000)  # time.monotonic, and ms since the stamp

    def record_latency(self, result: TrackingResult) -> None:
        nanoseconds = self._node.get_clock().now().nanoseconds - result.stamped_frame.nanoseconds
        self._latencies.append((time.monotonic(), nanoseconds / 1e6))

    def publish_status(
        self, result: TrackingResult | None, error: str, warning: str, frame_counts: dict[str, int]
    ) -> None:
        if not self._publisher.get_subscription_count():
            return
        cutoff = time.monotonic() - _WINDOW_SECONDS
        latencies = [latency for recorded_at, latency in self._latencies.copy() if recorded_at > cutoff]
        values = {"rate (Hz)": f"{len(latencies) / _WINDOW_SECONDS:.1f}", **frame_counts}
        if latencies:
            values["latency, median (ms)"] = f"{np.median(latencies):.1f}"
            values["latency, 95 % (ms)"] = f"{np.quantile(latencies, 0.95):.1f}"
        if result:
            values |= {"tracked": len(result.objects), "lost": len(result.lost)}
            values["age of the last search (s)"] = (
                f"{(result.stamped_frame.nanoseconds - result.searched_at) / 1e9:.1f}"
            )
        status = DiagnosticStatus(
            level=DiagnosticStatus.ERROR if error else DiagnosticStatus.WARN if warning else DiagnosticStatus.OK,
            name=f"{self._node.get_name()}: poses",
            message=error or warning or "OK",
            hardware_id=result.stamped_frame.camera_frame_id if result else "",
            values=[KeyValue(key=key, value=str(value)) for key, value in values.items()],
        )
        header = Header(stamp=self._node.get_clock().now().to_msg())
        self._publisher.publish(DiagnosticArray(header=header, status=[status]))
