"""End-to-end user scenarios, through the command (default preset) and the node (fast preset)."""

import shutil
from dataclasses import replace
from functools import cache

import camera_forms
import mesh_forms
import numpy as np
import pytest
import trimesh
from conftest import assert_pose_near
from scipy.spatial.transform import Rotation
from shells import Command, Node
from table_top import MESHES, SMALL_IMAGE_SIZE, create_touching_castings, place_on_table

from waldo_ros import WaldoError
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import invert_transform, make_transform, make_translation
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.synthetic.sequences import SequenceRenderer, add_temporal_noise
from waldo_ros.synthetic.shapes import center_mesh, create_box, generate_carton, transform_mesh


@pytest.fixture(scope="module", params=["command", "node"])
def frontend(request, parts, tmp_path_factory):
    if request.param == "command":
        yield Command(tmp_path_factory.mktemp("command"))
        return
    pytest.importorskip("rclpy", reason="needs ROS 2; `make test` sets it up")
    from waldo_ros.ros.harness import start_node

    with start_node(meshes=str(parts["casting"]), preset="fast") as harness:
        harness.timeout = 200
        harness.wait_until(lambda: "no frames" in harness.read_log())
        yield Node(harness, "casting")


@pytest.fixture(scope="module")
def write_mesh_once(tmp_path_factory):
    return cache(lambda write_mesh: write_mesh(tmp_path_factory.mktemp("a directory, née")))


def make_rotation(axes, degrees):
    return make_transform(Rotation.from_euler(axes, degrees, degrees=True).as_matrix(), 0)


BOX_SYMMETRIES = [np.eye(4), *(make_rotation(axis, 180) for axis in "xyz")]


def assert_near_box(pose, truth):
    assert_pose_near(
        min((pose @ symmetry for symmetry in BOX_SYMMETRIES), key=lambda equivalent: np.abs(equivalent - truth).sum()),
        truth,
    )


def render_objects(objects, seed=7, size=SMALL_IMAGE_SIZE):
    """Return the frame, and the ground-truth camera-frame pose of each of `objects`."""
    renderer = SequenceRenderer(seed, size)
    return renderer.render_frame(objects)[0], [
        invert_transform(renderer.world_from_camera) @ pose for _, pose in objects
    ]


def test_assumed_mesh_size_is_logged(frontend, parts):
    frame, truth, _ = camera_forms.scene()
    (detection,) = frontend.estimate_poses([parts["casting"]], frame)
    assert_pose_near(detection.pose, truth, 4, 4)
    assert f"casting: {1000 * MESHES['casting'].diameter:.1f} mm across" in frontend.log


@pytest.mark.parametrize("write_mesh", mesh_forms.CASTINGS, ids=lambda write_mesh: write_mesh.__name__)
def test_every_mesh_variant_yields_the_same_pose(frontend, write_mesh_once, write_mesh):
    (path, file_from_object), (frame, truth, _) = write_mesh_once(write_mesh), camera_forms.scene()
    (detection,) = frontend.estimate_poses([path], frame)
    assert detection.object == path.stem
    assert_pose_near(detection.pose @ file_from_object, truth, 4, 4)


def test_ambiguous_mesh_size_requires_mesh_units(frontend, tmp_path):
    mesh_forms.create_trimesh().apply_scale(100).export(tmp_path / "centimeters.stl")
    with pytest.raises(WaldoError, match=r"--mesh-units \(the mesh_units setting\)"):
        frontend.estimate_poses([tmp_path / "centimeters.stl"], camera_forms.scene()[0])


def test_object_file_gives_a_mesh_its_units(frontend, tmp_path):
    mesh_forms.create_trimesh().apply_scale(100).export(tmp_path / "declared.stl")
    (tmp_path / "declared.waldo.yaml").write_text("units: cm")
    frame, truth, _ = camera_forms.scene()
    (detection,) = frontend.estimate_poses([tmp_path / "declared.stl"], frame)
    assert_pose_near(detection.pose, truth, 4, 4)


def test_twelve_face_mesh_is_detected(frontend, tmp_path):
    trimesh.creation.box((100, 70, 50)).export(tmp_path / "block.stl")
    frame, (truth,) = render_objects([place_on_table("box", 0.02, 0)])
    (detection,) = frontend.estimate_poses([tmp_path / "block.stl"], frame)
    assert_near_box(detection.pose, truth)


def test_texture_is_used_and_a_missing_texture_falls_back_to_shape(frontend, tmp_path):
    mesh = generate_carton(np.random.default_rng(5))
    frame, (truth,) = render_objects(
        [(mesh, make_translation((0, 0, mesh.vertices[:, 2].max())) @ make_rotation("z", 30))]
    )
    (detection,) = frontend.estimate_poses([path := mesh_forms.write_textured_obj(tmp_path, mesh)], frame)
    assert_pose_near(detection.pose, truth)
    (texture,) = {*tmp_path.glob("*.png")} - {tmp_path / "source.png"}
    texture.unlink()
    (detection,) = frontend.estimate_poses([path], frame)
    assert_near_box(detection.pose, truth)
    assert texture.name in frontend.log


@pytest.mark.parametrize("name", ["casting", "box", "cylinder"])
@pytest.mark.parametrize("scale", [0.8, 1.25, 10])
def test_wrong_scale_yields_no_pose_and_a_warning(frontend, parts, tmp_path, name, scale):
    # Scaling the depth is equivalent to scaling the part.
    frame, path = (
        render_objects([place_on_table(name, 0.05, 0.02)])[0],
        shutil.copy(parts[name], tmp_path / f"{name} {scale}.ply"),
    )
    assert frontend.estimate_poses([path], replace(frame, depth=frame.depth * scale)) == []
    frontend.assert_logged(f"{path.stem}: .*" + ("--depth-scale 0.0001 " if scale == 10 else "check the scale"))


@pytest.mark.parametrize("side", [0, 180])
def test_flat_part_is_not_flipped(frontend, tmp_path, side):
    tab = transform_mesh(create_box(np.array([0.02, 0.02, 0.008])), make_translation((0.045, 0.045, 0)))
    write_ply(
        tmp_path / "plate.ply", plate := center_mesh(Mesh.concatenate([create_box(np.array([0.11, 0.07, 0.008])), tab]))
    )
    frame, (truth,) = render_objects(
        [(plate, make_translation((0, 0, 0.004)) @ make_rotation("xz", (side, 20)))], size=(640, 480)
    )
    (detection,) = frontend.estimate_poses([tmp_path / "plate.ply"], frame)
    assert_pose_near(detection.pose, truth)


def test_ten_touching_copies_and_another_mesh_get_one_pose_each(frontend, parts):
    frame, truths = render_objects([*create_touching_castings(10, 4), place_on_table("box", 0, -0.17)], size=(640, 480))
    detections = frontend.estimate_poses([parts["casting"], parts["box"], parts["cylinder"]], frame)
    assert sorted(detection.object for detection in detections) == ["box"] + ["casting"] * 10
    for truth in truths[:10]:
        assert_pose_near(
            min(detections, key=lambda detection, truth=truth: np.abs(detection.pose - truth).sum()).pose, truth
        )


def test_large_frame_yields_the_same_pose(frontend, parts):
    frame, (truth,) = render_objects([camera_forms.PART], size=(1920, 1080))
    (detection,) = frontend.estimate_poses([parts["casting"]], frame)
    assert_pose_near(detection.pose, truth, 4, 4)


@cache
def create_tracking_scenario():
    """Return the phases for `track_phases`, and the casting's ground-truth pose in each."""
    renderer, rng = SequenceRenderer(2, SMALL_IMAGE_SIZE), np.random.default_rng(0)
    static_objects, occluder = (
        [place_on_table("box", 0.15, 0.12), place_on_table("cylinder", 0.17, -0.03)],
        create_box(np.array([0.3, 0.02, 0.3])),
    )
    first, second = place_on_table("casting", 0, 0), place_on_table("casting", -0.14, 0.05, 100)

    def render_static_frames(objects, count=10):
        frame = renderer.render_frame(static_objects + objects)[0]
        return [add_temporal_noise(frame, rng) for _ in range(count)]

    def expect_tracked_count(count):
        return lambda instances: sum(instance.state == "tracked" for instance in instances) == count

    sliding = [
        render_static_frames([first, (occluder, make_translation((x, -0.13, 0.15)))], 1)[0]
        for x in np.linspace(-0.26, -0.125, 14)
    ]
    phases = [
        (render_static_frames([first], 20), 0, expect_tracked_count(3)),
        (sliding, 0, expect_tracked_count(3)),
        (render_static_frames([second]), 15, expect_tracked_count(3)),
        (render_static_frames([]), 0, expect_tracked_count(2)),
        (render_static_frames([first]), 0, expect_tracked_count(3)),
    ]
    return phases, [
        invert_transform(renderer.world_from_camera) @ posed_mesh[1]
        for posed_mesh in (first, first, second, first, first)
    ]


def test_tracks_are_stable_through_occlusion_dropped_frames_and_removal(frontend, parts, tmp_path):
    (phases, truths), first_instances = create_tracking_scenario(), {}
    # Use a new object name, so that the node's instance ids for it start at 0.
    results = frontend.track_phases(
        [parts["box"], parts["cylinder"], shutil.copy(parts["casting"], tmp_path / "part.ply")], phases
    )
    for frames, (_, _, is_complete), truth in zip(results, phases, truths, strict=True):
        assert is_complete(frames[-1])
        for instance in (instance for instances in frames for instance in instances if instance.state == "tracked"):
            assert instance.id == first_instances.setdefault(instance.object, instance).id
            assert instance.id == 0 or instance.object != "part"
            assert_pose_near(
                instance.pose, truth if instance.object == "part" else first_instances[instance.object].pose
            )
    castings = [
        [instance for instances in frames for instance in instances if instance.object == "part"] for frames in results
    ]
    unoccluded, occluded = castings[0][-1], castings[1][-1]
    assert {instance.state for instance in castings[1]} == {"tracked"}
    assert occluded.visible_fraction < 0.5 < 0.9 < unoccluded.visible_fraction
    assert occluded.confidence < unoccluded.confidence
    assert {instance.state for instance in castings[3]} == {"gone"}
