"""What every node of the package needs around its own work: logging, timers, and a clean exit."""

import contextlib
import logging
import re
import signal
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

import rclpy
from rclpy.clock import Clock, ClockType
from rclpy.executors import ExternalShutdownException
from rclpy.node import Node

from waldo_ros.errors import WaldoError

NodeType = TypeVar("NodeType", bound=Node)
_WARNING_PERIOD, _INFO_PERIOD = 5.0, 60.0  # seconds between repeats of one log message

log = logging.getLogger("waldo_ros")
_interrupted = threading.Event()


class RosLogHandler(logging.Handler):
    """An error that every frame repeats is throttled, even though its numbers change."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self._logger = node.get_logger()
        self._throttled_until: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        text, now, is_info = record.getMessage(), time.monotonic(), record.levelno <= logging.INFO
        self._throttled_until = {key: until for key, until in self._throttled_until.items() if until > now}
        if (key := text if is_info else re.sub(r"\d{3,}", "", text)) in self._throttled_until:
            return
        self._throttled_until[key] = now + (_INFO_PERIOD if is_info else _WARNING_PERIOD)
        # rclpy ties a severity to each calling line.
        if record.levelno >= logging.ERROR:
            self._logger.error(text)
        elif record.levelno >= logging.WARNING:
            self._logger.warning(text)
        else:
            self._logger.info(text)


def create_wall_timer(node: Node, seconds: float, callback: Callable[[], None]) -> Any:
    """Return a timer that also runs while simulated time is stopped."""
    return node.create_timer(seconds, callback, clock=Clock(clock_type=ClockType.STEADY_TIME))


def run_node(create_node: Callable[[], NodeType], start: Callable[[NodeType], None] = lambda _: None) -> int:
    """Spin the node until a signal arrives, and return the exit status."""
    signal.signal(signal.SIGINT, _interrupt_once)
    rclpy.init()
    log.setLevel(logging.INFO)
    node = None
    try:
        with contextlib.suppress(KeyboardInterrupt, ExternalShutdownException):
            start(node := create_node())
            rclpy.spin(node)
    except WaldoError as error:
        log.error("%s", error)
        return 1
    except Exception:
        if rclpy.ok():  # a signal shuts ROS down under whichever call is running
            raise
    finally:
        if node:
            node.destroy_node()
        rclpy.try_shutdown()
    return 0


def _interrupt_once(*_: object) -> None:
    """A terminal and a launcher may each send a SIGINT, and the second would abort the cleanup."""
    if not _interrupted.is_set():
        _interrupted.set()
        raise KeyboardInterrupt
