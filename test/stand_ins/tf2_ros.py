"""Stand-in for tf2_ros, where there is no ROS install."""

import threading

from geometry_msgs.msg import Quaternion, Transform, TransformStamped, Vector3
from rclpy.qos import DurabilityPolicy, QoSProfile
from tf2_msgs.msg import TFMessage

_LATCHED = QoSProfile(depth=100, durability=DurabilityPolicy.TRANSIENT_LOCAL)


class TransformException(Exception):
    pass


class TransformBroadcaster:
    def __init__(self, node):
        self._publisher = node.create_publisher(TFMessage, "/tf", 100)

    def sendTransform(self, transforms):
        self._publisher.publish(TFMessage(transforms=transforms))


class Buffer:
    def __init__(self):
        from waldo_ros.replay.transform_tree import TransformTree

        self._lock, self._tree = threading.Lock(), TransformTree()

    def set_transform(self, transform, authority):
        with self._lock:
            self._tree.add_transforms([transform], static=False)

    def set_transform_static(self, transform, authority):
        with self._lock:
            self._tree.add_transforms([transform], static=True)

    def lookup_transform(self, target, source, time):
        from waldo_ros.errors import InputError
        from waldo_ros.streams.transforms import flatten_poses

        try:
            with self._lock:
                ((x, y, z, qx, qy, qz, qw),) = flatten_poses(
                    [self._tree.lookup_transform(target, source, time.nanoseconds)]
                )
        except InputError as error:
            raise TransformException(str(error).partition(": ")[2] or str(error)) from error
        transform = Transform(translation=Vector3(x=x, y=y, z=z), rotation=Quaternion(x=qx, y=qy, z=qz, w=qw))
        return TransformStamped(child_frame_id=source, transform=transform)


class TransformListener:
    def __init__(self, buffer, node):
        def listen(topic, store, qos):
            return node.create_subscription(TFMessage, topic, lambda m: [store(t, "") for t in m.transforms], qos)

        self._node = node
        self._subscriptions = [
            listen("/tf", buffer.set_transform, 100),
            listen("/tf_static", buffer.set_transform_static, _LATCHED),
        ]

    def unregister(self):
        for subscription in self._subscriptions:
            self._node.destroy_subscription(subscription)
