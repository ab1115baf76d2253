"""Empties a bin, one part at a time: python examples/pick.py NAME

Start the nodes with planning_scene:=true, a gripper, and a workspace just inside the bin's walls.
"""

import sys

import numpy as np
import rclpy

from waldo_ros.ros.client import Client

# Gripper poses in the mesh file's frame, in meters. This one comes down the part's z axis, 3 cm above its origin.
GRASPS = [np.array([[1, 0, 0, 0], [0, -1, 0, 0], [0, 0, -1, 0.03], [0, 0, 0, 1.0]])]


def empty_bin(client, name, pick):
    """Return why no more can be picked, or an empty string once the bin is empty.

    `pick` is given a collision object's id and gripper poses, best first. It returns once the part is out.
    """
    while parts := client.locate(name):
        for part in (part.child_frame_id for part in parts):  # nothing lies on the first
            if safe := [grasp.world_from_gripper for grasp in client.rank_grasps(part, GRASPS) if grasp.score > 0.9]:
                with client.holding(part):
                    pick(part, safe)
                break
        else:
            return f"none of the {len(parts)} parts has a free grasp"
    contents = client.inspect_workspace()
    if contents.is_empty:
        return ""
    if not contents.is_observed:
        return "the camera does not see the bin's floor"
    return f"{contents.instance_count} other objects and {len(contents.unknown_regions)} unrecognized things are left"


def prompt_operator(part, poses):
    """With a robot: plan to the first pose that it can reach, attach the collision object, and carry it away."""
    positions = ", ".join(str(pose[:3, 3].round(3)) for pose in poses[:3])
    input(f"Take {part} away (grasps: {positions}), then press Enter.")


if __name__ == "__main__":
    rclpy.init()
    sys.exit(empty_bin(Client(), sys.argv[1], prompt_operator) or None)
