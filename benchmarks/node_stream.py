"""The node under a 640x480 camera at 30 Hz, with five moving objects: its rate and latency, or a soak.

    python benchmarks/node_stream.py [--seconds N] [--soak]

A soak corrupts one frame in 50, restarts the camera after a third of the time, and adds a sixth object half way.
"""

import array
import signal
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import rclpy
import typer
from scipy.spatial.transform import Rotation
from waldo_ros.msg import ObjectPoseArray
from waldo_ros.srv import AddObject

from waldo_ros.geometry.transforms import invert_transform, make_transform
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.ros.harness import start_node
from waldo_ros.ros.messages import create_header
from waldo_ros.streams.messages import get_stamp
from waldo_ros.streams.transforms import decode_pose
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise
from waldo_ros.synthetic.shapes import generate_assembly, generate_bottle, generate_can, generate_carton

_RATE, _LOOP_FRAMES = 30, 60  # Hz, frames
_WARM_UP_FRAMES = 2 * _RATE


def render_loop(meshes, rng):
    """Return a loop of frames in which each object circles at 6 cm/s and oscillates, and the ground-truth poses."""
    renderer, frames, ground_truths = SequenceRenderer(1), [], []
    for phase in np.arange(_LOOP_FRAMES) * 2 * np.pi / _LOOP_FRAMES:
        objects = []
        for k, mesh in enumerate(meshes.values()):
            x, y = 0.17 * (k % 3 - 1) + 0.02 * np.cos(phase + k), 0.22 * (k // 3) - 0.1 + 0.02 * np.sin(phase + k)
            rotation = Rotation.from_euler("z", 0.5 + k + 0.15 * np.sin(phase)).as_matrix()
            objects.append((mesh, make_transform(rotation, (x, y, -mesh.vertices[:, 2].min()))))
        frames.append(add_temporal_noise(renderer.render_frame(objects)[0], rng))
        ground_truths.append(
            dict(
                zip(
                    meshes,
                    (invert_transform(renderer.world_from_camera) @ posed_mesh[1] for posed_mesh in objects),
                    strict=True,
                )
            )
        )
    return frames, ground_truths


def inject_fault(harness, frame, stamp, fault):
    """Return the camera messages with `fault` injected, and whether the node may still process them."""
    camera_messages = harness.create_messages(
        frame.downscale(320 * 240) if fault == "resized" else frame, stamp - 300_000_000 * (fault == "late")
    )
    if fault == "corrupt":
        camera_messages.color.data = camera_messages.color.data[:1000]
    elif fault == "empty":
        camera_messages.depth.data = array.array("B")
    return camera_messages, fault == "resized"


def read_resident_megabytes(pid):
    """Return the resident memory of the process `pid`, then of each of its children."""
    children = [
        process_id
        for task in Path(f"/proc/{pid}/task").iterdir()
        for process_id in (task / "children").read_text().split()
    ]
    return [int(Path(f"/proc/{process_id}/statm").read_text().split()[1]) // 256 for process_id in (pid, *children)]


def main(seconds: int = 60, soak: bool = False) -> None:
    rng, directory = np.random.default_rng(5), tempfile.TemporaryDirectory()
    generators = [
        generate_assembly,
        generate_assembly,
        generate_assembly,
        generate_carton,
        generate_can,
        generate_bottle,
    ][: 5 + soak]
    meshes = {f"{generate.__name__}{k}": generate(rng) for k, generate in enumerate(generators)}
    paths = [str(Path(directory.name) / f"{name}.ply") for name in meshes]
    for path, mesh in zip(paths, meshes.values(), strict=True):
        write_ply(Path(path), mesh)
    frames, ground_truths = render_loop(meshes, rng)
    frame_count = seconds * _RATE
    frame_indices, pose_counts, latencies, errors, stale, ids = {}, Counter(), [], [], 0, set()

    def on_result(result):
        nonlocal stale
        k = frame_indices.get(get_stamp(result))
        stale += k is None and bool(result.objects)
        if k is not None and k >= 0:
            latencies.append((time.time_ns() - get_stamp(result)) / 1e6)
            pose_counts.update(instance.name for instance in result.objects if (k, instance.name) not in last_received)
            last_received.clear()
            last_received.update((k, instance.name) for instance in result.objects)
            ids.update(instance.child_frame_id for instance in result.objects)
            for instance in result.objects:
                errors.append(
                    np.linalg.norm((decode_pose(instance.pose) - ground_truths[k % _LOOP_FRAMES][instance.name])[:3, 3])
                )

    last_received = set()
    with start_node(meshes=paths[:5]) as harness:
        loop_messages = [harness.create_messages(frame, 0) for frame in frames]
        harness.connect_camera(loop_messages[0])
        harness.publish_and_wait(harness.create_messages(frames[-_WARM_UP_FRAMES % _LOOP_FRAMES]))
        for subscription in harness.pose_subscriptions:
            harness.destroy_subscription(subscription)
        harness.create_subscription(ObjectPoseArray, "waldo/objects", on_result, 100)
        add_object_client, start = (
            harness.create_client(AddObject, "waldo/add_object"),
            time.monotonic() + _WARM_UP_FRAMES / _RATE,
        )
        for k in range(-_WARM_UP_FRAMES, frame_count):
            while (wait := start + k / _RATE - time.monotonic()) > 0:
                rclpy.spin_once(harness, timeout_sec=wait)
            stamp, camera_messages, usable = time.time_ns(), loop_messages[k % _LOOP_FRAMES], True
            camera_messages.color.header = camera_messages.depth.header = camera_messages.camera_info.header = (
                create_header(stamp, "camera")
            )
            if soak and k % 50 == 49:
                camera_messages, usable = inject_fault(
                    harness, frames[k % _LOOP_FRAMES], stamp, ["corrupt", "empty", "late", "resized"][k // 50 % 4]
                )
            if usable:
                frame_indices[stamp] = k
            harness.publish_frame(camera_messages)
            if soak and k == frame_count // 3:
                time.sleep(4)
                harness.connect_camera(loop_messages[0])
                start = time.monotonic() - k / _RATE
            if soak and k == frame_count // 2:
                add_object_client.call_async(AddObject.Request(mesh=paths[5]))
            if k > 0 and k % (frame_count // 10) == 0:
                print(
                    f"{k // _RATE} s: node and estimator hold {read_resident_megabytes(harness.process.pid)} MB",
                    flush=True,
                )
        harness.process.send_signal(signal.SIGINT)
        print(f"exit status {harness.process.wait(30)}; {harness.read_log().count('Traceback')} tracebacks")
    print("poses a second:", {name: round(pose_counts[name] / seconds, 1) for name in meshes}, "under", sorted(ids))
    print("latency: median {:.1f} ms, 95 % {:.1f} ms".format(*np.quantile(latencies, [0.5, 0.95])))
    print(f"position error: median {1000 * np.median(errors):.1f} mm, worst {1000 * max(errors):.1f} mm")
    print(f"{stale} answers to frames that were unusable or never sent")


if __name__ == "__main__":
    typer.run(main)
