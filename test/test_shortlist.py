"""A library of more objects than `shortlist`."""

from unittest import mock

import numpy as np
from table_top import MESHES, place_on_table

from waldo_ros import Estimator, load_config, search
from waldo_ros.geometry.transforms import make_transform
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.synthetic.sequences import SequenceRenderer
from waldo_ros.synthetic.shapes import transform_mesh

CONFIG = load_config("fast", shortlist=1)
RENDERER, CASTING = SequenceRenderer(4), place_on_table("casting", -0.08, 0)


def test_more_objects_in_view_than_the_shortlist_are_all_found(parts):
    frame = RENDERER.render_frame([CASTING, place_on_table("box", 0.12, 0.03)])[0]
    detections = Estimator(parts, CONFIG).estimate(frame)
    assert sorted(detection.object for detection in detections) == ["box", "casting"]


def test_an_object_that_the_prescreening_misses_competes_with_its_look_alike(parts, tmp_path):
    write_ply(tmp_path / "larger.ply", transform_mesh(MESHES["casting"], make_transform(1.04 * np.eye(3), 0)))
    frame = RENDERER.render_frame([CASTING])[0]
    assert Estimator(tmp_path / "larger.ply", CONFIG).estimate(frame)
    estimator = Estimator([tmp_path / "larger.ply", parts["casting"]], CONFIG)
    with mock.patch.object(search._Localizer, "prescreen_objects", lambda _, state, known: state.active_indices == 0):
        assert "larger" not in [detection.object for detection in estimator.estimate(frame)]


def test_prescreening_with_no_hypotheses_finds_nothing(parts):
    config = load_config("fast", shortlist=1, pair_references=0, keypoint_seeds=0)
    assert Estimator(parts, config).estimate(RENDERER.render_frame([CASTING])[0]) == []
