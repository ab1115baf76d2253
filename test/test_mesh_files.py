"""What mesh formats declare about units and colors, and meshes with several textures."""

import json

import numpy as np
import pytest
import trimesh
from conftest import run_waldo_in_process
from PIL import Image
from trimesh.visual import TextureVisuals
from trimesh.visual.material import PBRMaterial

from waldo_ros import Camera
from waldo_ros.geometry.transforms import make_translation
from waldo_ros.io.bop import list_images
from waldo_ros.io.mesh_files import read_mesh
from waldo_ros.objects.rendering import render_mesh
from waldo_ros.synthetic.texture_atlas import merge_textures


def create_textured_box(color, factor=None, x=0.0):
    box = trimesh.creation.box((0.05, 0.05, 0.05), make_translation((x, 0, 0)))
    pixels = np.full((8, 8, 3), color, np.uint8)
    pixels[:4, :4] //= 2
    material = PBRMaterial(baseColorTexture=Image.fromarray(pixels), baseColorFactor=factor)
    box.visual = TextureVisuals(0.5 + 19 * (box.vertices[:, :2] - (x, 0)), material)
    return box


@pytest.mark.parametrize(
    ("meters_per_unit", "length", "expected"), [(0.0254, 4, 0.1016), (0.01, 45, 0.45), (0.1, 1.5, 0.15), (1, 120, 0.12)]
)
def test_collada_unit_is_used_if_it_is_plausible(tmp_path, meters_per_unit, length, expected):
    text = trimesh.creation.box((length, length / 2, length / 3)).export(file_type="dae").decode()
    (tmp_path / "a.dae").write_text(text.replace("<up_axis>", f'<unit name="u" meter="{meters_per_unit}"/><up_axis>'))
    assert np.ptp(read_mesh(tmp_path / "a.dae")[0].vertices[:, 0]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("length", "units", "expected"), [(2.4, "auto", 2.4), (120, "auto", 0.12), (2.4, "cm", 0.024)])
def test_gltf_is_in_meters_if_that_is_plausible_and_not_overridden(tmp_path, length, units, expected):
    trimesh.creation.box((length, length / 2, length / 3)).export(tmp_path / "a.glb")
    assert np.ptp(read_mesh(tmp_path / "a.glb", units)[0].vertices[:, 0]) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("suffix", "expected"), [("glb", (0, 128, 255)), ("ply", (0, 55, 255))])
def test_vertex_colors_are_linear_only_in_gltf(tmp_path, suffix, expected):
    box = trimesh.creation.box((0.1, 0.1, 0.1))
    box.visual.vertex_colors = 0, 55, 255, 255
    box.export(tmp_path / f"a.{suffix}")
    assert 255 * read_mesh(tmp_path / f"a.{suffix}")[0].vertex_attributes[0, :3] == pytest.approx(expected, abs=0.6)


@pytest.mark.parametrize(("factor", "expected"), [(None, [255, 255, 90]), ((0, 55, 255, 255), [0, 128, 90])])
def test_base_color_factor_multiplies_the_texture(tmp_path, factor, expected):
    create_textured_box((255, 255, 90), factor and np.array(factor, np.uint8)).export(tmp_path / "a.glb")
    assert read_mesh(tmp_path / "a.glb")[0].textures[0][-1, -1].tolist() == expected


def test_synth_takes_a_mesh_with_two_textures_and_any_split_name_is_read(tmp_path):
    plain = trimesh.creation.box((0.05, 0.05, 0.05), make_translation((0.1, 0, 0)))
    plain.visual.vertex_colors = 0, 0, 255, 255
    (tmp_path / "meshes").mkdir()
    boxes = [create_textured_box((250, 0, 0)), create_textured_box((0, 250, 0), x=0.05), plain]
    trimesh.Scene(boxes).export(tmp_path / "meshes" / "a.glb")
    mesh = read_mesh(tmp_path / "meshes" / "a.glb")[0]
    original, merged = (
        render_mesh(variant, make_translation((0, 0, 0.3)), Camera(300, 300, 100, 50), 100, 200).albedo
        for variant in (mesh, merge_textures(mesh))
    )
    assert original.max(axis=(0, 1)).min() > 0.9 and np.abs(original - merged).mean() < 0.01
    root, options = tmp_path / "set", ("--objects", 2, "--images", 1, "--no-mixed")
    assert run_waldo_in_process("synth", "--meshes", tmp_path / "meshes", "--out", root, *options).returncode == 0
    (root / "test").rename(root / "val_kinect")
    assert (
        len(list_images(root))
        == len({target["im_id"] for target in json.loads((root / "test_targets_bop19.json").read_text())})
        == 1
    )
    assert list_images(root)[0].read_frame().depth.any()


def test_mesh_and_texture_may_be_symbolic_links(scene, tmp_path):
    for path in (scene.meshes[0], scene.meshes[0].with_suffix(".png")):
        (tmp_path / path.name).symlink_to(path)
    assert read_mesh(tmp_path / scene.meshes[0].name)[0].textures
