"""Flat and small parts in bins before an industrial scanner, near twins, and small features that break a symmetry."""

from contextlib import closing

import numpy as np
import pytest
from manifold3d import Manifold

from waldo_ros import Estimator, Tracker, load_config
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.synthetic.physics import settle_objects
from waldo_ros.synthetic.settled_scenes import Arrangement, Optics, create_surroundings, render_arrangement
from waldo_ros.synthetic.shapes import center_mesh


def make_cylinder(diameter, height, position=(0, 0, 0), side_count=48):
    return Manifold.cylinder(height, diameter / 2, diameter / 2, side_count).translate(position)


def convert_to_mesh(solid):
    """`solid` is in millimeters."""
    arrays = solid.to_mesh()
    return center_mesh(Mesh.from_arrays(np.array(arrays.vert_properties) / 1000, np.array(arrays.tri_verts)))


def create_estimator(directory, solid):
    write_ply(directory / "part.ply", convert_to_mesh(solid))
    return Estimator(directory / "part.ply", load_config(mesh_units="mm"))


def render_bin(solids, half_width, optics, seed=1):
    rng, meshes = np.random.default_rng(seed), [*map(convert_to_mesh, solids)]
    poses, background = settle_objects(meshes, half_width, rng), create_surroundings(half_width, True, rng)
    return render_arrangement(
        Arrangement(meshes, poses, [0] * len(meshes), len(meshes), background, True), "scanner", optics, rng
    )


def compute_errors(model, scene, poses):
    """Return the (targets, poses) errors in diameters."""
    truths = np.array([target.camera_from_object for target in scene.targets])
    centered = model.to_centered_frame(np.reshape(poses, (-1, 4, 4)))
    return model.symmetries.compute_distances(truths, centered, model.control_points) / model.diameter


BLANK = Manifold.cube((45, 28, 1.5)) - Manifold.cube((12, 10, 2))
LINK = BLANK - make_cylinder(9, 2, (33, 17, 0))
BINS = {
    "link": (LINK, 14, 0.065, Optics(0.8, 2000)),
    "spacer": (make_cylinder(12, 7) - make_cylinder(6, 7), 45, 0.04, Optics(0.7, 2600)),
}


@pytest.mark.parametrize("name", BINS)
def test_most_visible_parts_in_a_bin_are_found_and_tracked_accurately(tmp_path, name):
    solid, count, half_width, optics = BINS[name]
    estimator, scene = create_estimator(tmp_path, solid), render_bin([solid] * count, half_width, optics)
    is_visible = np.array([target.visible_fraction > 0.8 for target in scene.targets])
    assert is_visible.sum() > count / 3
    with closing(Tracker(estimator)) as tracker:
        results = [tracker.track(scene.frame, index / 30) for index in range(2)]
    for result in results:
        errors = compute_errors(estimator.objects["part"], scene, [item.world_from_object for item in result.objects])
        assert errors.min(axis=0).max() < 0.1
        assert np.median(errors.min(axis=0)) < 0.02
        assert np.mean(errors.min(axis=1)[is_visible] < 0.1) > 0.8


SPINDLE = make_cylinder(14, 8) + make_cylinder(7, 40)
TWINS = {
    "missing_hole": (LINK, BLANK),
    "extra_hole": (LINK, LINK - make_cylinder(8, 2, (20, 9, 0))),
    "longer": (SPINDLE, SPINDLE + make_cylinder(7, 46)),
    "larger": (SPINDLE, SPINDLE.scale((1.12,) * 3)),
}


@pytest.mark.parametrize("name", TWINS)
def test_a_near_twin_is_not_reported(tmp_path, name):
    solid, twin = TWINS[name]
    estimator, scene = create_estimator(tmp_path, solid), render_bin([solid, twin], 0.06, Optics(0.8, 2200), seed=2)
    assert min(target.visible_fraction for target in scene.targets) > 0.95
    (detection,) = estimator.estimate(scene.frame)
    assert compute_errors(estimator.objects["part"], scene, [detection.camera_from_object])[0, 0] < 0.05


@pytest.mark.parametrize(
    ("solid", "expected"),
    [
        (make_cylinder(70, 120), (2, 1)),
        (make_cylinder(70, 120) + make_cylinder(10, 10, (20, 0, 120)), (1, 0)),
        (make_cylinder(18.5, 6, side_count=6) + make_cylinder(10, 60), (6, 0)),
    ],
    ids=["cylinder", "pin", "flats"],
)
def test_a_small_feature_breaks_a_symmetry(tmp_path, solid, expected):
    symmetries = create_estimator(tmp_path, solid).symmetries["part"]
    assert (len(symmetries.turns), len(symmetries.axes)) == expected
