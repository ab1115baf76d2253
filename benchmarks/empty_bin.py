"""A settled bin of copies of one part under a scanner, emptied through `~/locate` by removing its first result.

    python benchmarks/empty_bin.py MESH [--parts N] [--seed N]

Removing a part does not move the others. At the end, `~/inspect_workspace` says whether the bin is empty.
"""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import typer

from waldo_ros import Estimator
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.ros.client import Client
from waldo_ros.ros.harness import start_node
from waldo_ros.ros.messages import create_image
from waldo_ros.streams.transforms import decode_pose
from waldo_ros.synthetic.bins import Bin
from waldo_ros.verification.confidence import MAX_POSE_ERROR


def locate_parts(harness, client, frame):
    """Publish `frame` once, half a second after the goal."""

    def publish_frame():
        if next(is_due, False):
            messages = harness.create_messages(frame)
            harness.publish_frame(messages._replace(depth=create_image(frame.depth, "32FC1", messages.color.header)))

    with ThreadPoolExecutor(1) as executor:
        future, is_due = executor.submit(client.locate, timeout=300), iter([False, True])
        harness.wait_until(future.done, publish_frame, 0.5)
        return future.result()


def main(mesh: Path, parts: int = 20, seed: int = 0) -> None:
    model, pile = Estimator(mesh).objects[mesh.stem], Bin(read_mesh(mesh)[0], parts, seed)
    corner, pose_count, wrong_count = float(pile.half_width) - 0.002, 0, 0

    def compute_distances(instance):
        pose, truths = model.to_centered_frame(decode_pose(instance.pose)), np.reshape(pile.poses, (-1, 4, 4))
        return model.symmetries.compute_distances(truths, pose[None], model.surface.points[:64])[:, 0] / model.diameter

    workspace = [-corner, -corner, -0.01, corner, corner, 1.0]
    with start_node(meshes=str(mesh), target_frame="bin", single_shot=True, workspace=workspace) as harness:
        harness.publish_static_transform("bin", "camera", pile.world_from_camera)
        harness.connect_camera(harness.create_messages(pile.render_frame()))
        client = Client()
        while instances := locate_parts(harness, client, pile.render_frame()):
            is_right = [np.any(compute_distances(instance) < MAX_POSE_ERROR) for instance in instances]
            pose_count, wrong_count = pose_count + len(instances), wrong_count + is_right.count(False)
            print(f"{len(pile.poses)} left: {len(instances)} found, {is_right.count(False)} wrong", flush=True)
            if not is_right[0]:
                break
            del pile.poses[compute_distances(instances[0]).argmin()]
        contents = client.inspect_workspace()
    print(f"{parts - len(pile.poses)} of {parts} taken; {wrong_count} of {pose_count} poses were wrong")
    print(f"the node says: is_empty {contents.is_empty}, with {len(contents.unknown_regions)} unknown regions")


if __name__ == "__main__":
    typer.run(main)
