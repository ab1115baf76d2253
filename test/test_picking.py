"""The interfaces of a picking program: client, action, services and planning scene, under simulated time."""

import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import assert_pose_near
from table_top import SMALL_IMAGE_SIZE, place_on_table

pytest.importorskip("rclpy", reason="needs ROS 2; `make test` sets it up")

from moveit_msgs.msg import CollisionObject, PlanningScene
from rclpy.action import ActionClient
from rosgraph_msgs.msg import Clock
from waldo_ros.action import Locate

from waldo_ros import WaldoError
from waldo_ros.geometry.transforms import invert_transform, make_translation
from waldo_ros.ros.client import Client, LocateError
from waldo_ros.ros.harness import start_node
from waldo_ros.ros.messages import create_header
from waldo_ros.streams.transforms import decode_pose
from waldo_ros.synthetic.sequences import SequenceRenderer
from waldo_ros.synthetic.shapes import create_box

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "pick.py"))


class Workcell:
    """A table, and a simulated camera that publishes a frame whenever the node is waiting for one."""

    def __init__(self, harness):
        self.harness, self.client, self.renderer, self.second = (
            harness,
            Client(),
            SequenceRenderer(8, SMALL_IMAGE_SIZE),
            0,
        )
        self.objects, self.collision_messages = [], []
        self.clock = harness.create_publisher(Clock, "/clock", 1)
        harness.create_subscription(
            PlanningScene,
            "planning_scene",
            lambda scene: self.collision_messages.extend(scene.world.collision_objects),
            100,
        )
        harness.publish_static_transform("table", "camera", self.renderer.world_from_camera)
        harness.connect_camera(harness.create_messages(self.renderer.render_frame([])[0]))
        harness.wait_until(lambda: harness.count_publishers("planning_scene") and self.clock.get_subscription_count())

    def render_frame(self):
        if not self.second or any(result.header.stamp.sec == self.second for result in self.harness.results):
            self.second += 1
            self.clock.publish(Clock(clock=create_header(self.second * 10**9, "").stamp))
            self.harness.publish_frame(
                self.harness.create_messages(self.renderer.render_frame(self.objects)[0], self.second * 10**9)
            )

    def run(self, function, camera=True):
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(function)
            self.harness.wait_until(future.done, self.render_frame if camera else lambda: None, period=1)
            return future.result()

    def locate_objects(self, *objects):
        self.objects = list(objects)
        return self.run(self.client.locate)

    def wait_for_operation(self, operation, instance):
        def get_matching_messages():
            return [
                message
                for message in self.collision_messages
                if (message.operation, message.id) == (operation, instance)
            ]

        self.harness.wait_until(get_matching_messages)
        return get_matching_messages()[-1]


@pytest.fixture(scope="module")
def cell(parts):
    workspace = [-0.2, -0.3, -0.05, 0.3, 0.3, 0.4]
    settings = {"target_frame": "table", "workspace": workspace, "single_shot": True, "use_sim_time": True}
    with (
        start_node(meshes=str(parts["casting"]), preset="fast", **settings) as harness,
        subprocess.Popen([sys.executable, "-m", "waldo_ros.ros.planning_scene"]) as planning_scene,
    ):
        try:
            harness.timeout = 200
            yield Workcell(harness)
        finally:
            planning_scene.terminate()


def test_locate_returns_specific_error_codes(cell):
    for request, code in [((), Locate.Result.NO_IMAGE), (("nut",), Locate.Result.UNKNOWN_OBJECT)]:
        with pytest.raises(LocateError) as raised:
            cell.run(lambda request=request: cell.client.locate(*request, timeout=0.5), camera=False)
        assert raised.value.code == code


def test_goal_can_be_cancelled(cell):
    def wait_for_result(future):
        cell.harness.wait_until(future.done)
        return future.result()

    action = ActionClient(cell.harness, Locate, "waldo/locate")
    assert action.wait_for_server(20)
    goal = wait_for_result(action.send_goal_async(Locate.Goal()))
    wait_for_result(goal.cancel_goal_async())
    assert wait_for_result(goal.get_result_async()).result.error_code == Locate.Result.CANCELLED


def test_planning_scene_keeps_occluded_and_held_objects_and_removes_absent_ones(cell):
    part, outside = place_on_table("casting", 0, 0), place_on_table("casting", -0.27, 0.1)
    (instance,) = located = cell.locate_objects(part, outside)
    assert (located.header.frame_id, located.header.stamp.sec > 0) == ("table", True)
    add_message = cell.wait_for_operation(CollisionObject.ADD, "casting_0")
    assert (add_message.header.frame_id, add_message.type.key) == ("table", "casting")
    assert 4 <= len(add_message.meshes[0].triangles) <= 1000
    assert_pose_near(decode_pose(add_message.pose), part[1])
    assert_pose_near(decode_pose(instance.pose), part[1])

    cell.locate_objects(moved := place_on_table("casting", 0.015, 0))
    move_message = cell.wait_for_operation(CollisionObject.MOVE, "casting_0")
    assert not move_message.meshes
    assert_pose_near(decode_pose(move_message.pose), moved[1])

    assert (
        cell.locate_objects(moved, (create_box(np.array([0.3, 0.02, 0.3])), make_translation((0.02, -0.13, 0.15))))
        == []
    )
    with cell.client.holding("casting_0"):
        assert cell.locate_objects() == []
    assert CollisionObject.REMOVE not in [message.operation for message in cell.collision_messages]

    cell.collision_messages.clear()
    cell.locate_objects(part)
    cell.wait_for_operation(CollisionObject.ADD, "casting_0")
    cell.locate_objects()
    cell.wait_for_operation(CollisionObject.REMOVE, "casting_0")


def test_example_empties_a_stack_of_an_object_added_at_runtime(cell, parts):
    with pytest.raises(WaldoError, match="does not exist"):
        cell.client.add_object("absent.obj")
    cell.client.add_object(parts["box"])
    mesh, pose = place_on_table("box", 0.03, 0.01, 60)
    top, picked_x = (mesh, make_translation((0, 0, 0.05)) @ pose), []
    cell.objects = [place_on_table("box", 0, 0, 0), top, place_on_table("box", -0.13, 0.05)]

    def pick(_, grippers):
        # Two of the box's four symmetric grasps come from above. Each is 3 cm from its center, facing it.
        center = (grippers[0] @ invert_transform(EXAMPLE["GRASPS"][0]))[:3, 3]
        assert len(grippers) == 2 and all(gripper[2, 2] < -0.99 for gripper in grippers)
        assert np.allclose([(gripper @ (0, 0, 0.03, 1))[:3] for gripper in grippers], center, atol=0.002)
        (grasped,) = (
            posed_mesh for posed_mesh in cell.objects if np.linalg.norm(posed_mesh[1][:3, 3] - center) < 0.006
        )
        picked_x.append(grasped[1][0, 3])
        cell.objects = [posed_mesh for posed_mesh in cell.objects if posed_mesh is not grasped]

    assert cell.run(lambda: EXAMPLE["empty_bin"](cell.client, "box", pick)) == ""
    assert cell.objects == []
    cell.objects = [place_on_table("cylinder", 0.05, 0)]
    assert "1 unrecognized things" in cell.run(lambda: EXAMPLE["empty_bin"](cell.client, "box", pick))
    assert picked_x.index(0.03) < picked_x.index(0)
    with pytest.raises(WaldoError, match="not being tracked"):
        cell.client.rank_grasps("box_0", EXAMPLE["GRASPS"])
    cell.client.remove_object("box")
    with pytest.raises(LocateError, match="no object is named 'box'"):
        cell.client.locate("box")
