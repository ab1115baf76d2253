"""Checks of a mesh as the estimator loads it, with a preview image."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from waldo_ros.doctor.check_result import CheckResult
from waldo_ros.errors import WaldoError
from waldo_ros.estimator import Estimator
from waldo_ros.geometry.mesh import Mesh
from waldo_ros.geometry.transforms import invert_transform, make_local_frames, normalize_vectors, transform_points
from waldo_ros.io.mesh_files import read_mesh_file
from waldo_ros.objects.model import ObjectModel
from waldo_ros.objects.templates import DISTANCE_IN_RADII, TEMPLATE_SIZE, render_template
from waldo_ros.storage import check_replaceable
from waldo_ros.visualization import AXIS_COLORS

_VIEW_DIRECTIONS = normalize_vectors(np.array([(1, 0.6, 0.5), (-0.6, 1, 0.5), (-1, -0.6, -0.5), (0.6, -1, -0.5)]))


def check_mesh(path: Path, estimator: Estimator, output_directory: Path) -> Iterator[CheckResult]:
    """Add the mesh at `path` to `estimator`, and write its preview image to `output_directory`."""
    try:
        mesh, _, units, missing, _ = read_mesh_file(path, estimator.config.mesh_units)
        model = estimator.add(path.stem, path)
    except WaldoError as error:
        yield CheckResult(path.name, "it cannot be used", str(error))
        return
    size_text = " x ".join(f"{1000 * extent:.1f}" for extent in np.ptp(mesh.vertices, axis=0))
    yield CheckResult(path.name, f"{size_text} mm, taking its units as {units}; {len(mesh.faces):,} faces")
    if missing:
        yield CheckResult(path.name, f"{', '.join(missing)} is missing", "Put it beside the mesh, for its colors.")
    elif model.has_declared_color:
        yield CheckResult(path.name, "found by shape, and by the color in its object file")
    elif model.textured:
        yield CheckResult(path.name, "found by shape and color, so its colors must be the real object's")
    else:
        yield CheckResult(path.name, "found by shape alone, since it has no texture or scanned colors")
    preview, image_path = _render_preview(mesh, model, size_text), output_directory / f"mesh-{path.stem}.png"
    check_replaceable([image_path], _has_size(image_path, preview.size))
    preview.save(image_path)
    yield CheckResult(path.name, f"{model.symmetries.describe()}; see {image_path}")


def _has_size(path: Path, size: tuple[int, int]) -> bool:
    """Every release's previews have one unusual size, which tells them from the user's images."""
    try:
        with Image.open(path) as image:
            return image.size == size
    except OSError:
        return False


def _render_preview(mesh: Mesh, model: ObjectModel, size_text: str) -> Image.Image:
    """Render four views of `mesh` with its coordinate axes, and any continuous symmetry axis in yellow."""
    preview = Image.new("RGB", (len(_VIEW_DIRECTIONS) * TEMPLATE_SIZE, TEMPLATE_SIZE + 24))
    draw, font = ImageDraw.Draw(preview), ImageFont.load_default(size=13)
    radius, symmetries = np.linalg.norm(mesh.vertices, axis=1).max(), model.symmetries
    lines = [(symmetries.pivot + radius * np.array([-axis, axis]), (255, 255, 0), "") for axis in symmetries.axes]
    lines += zip(0.9 * radius * np.eye(3)[:, None] * [[0], [1]], AXIS_COLORS, "xyz", strict=True)
    for view_index, direction in enumerate(_VIEW_DIRECTIONS):
        right = np.cross((0, 0, 1), direction)
        pose = invert_transform(make_local_frames(direction * DISTANCE_IN_RADII * radius, -direction, right))
        view = render_template(mesh, pose, model.textured)
        preview.paste(Image.fromarray(view.rgb), (view_index * TEMPLATE_SIZE, 0))
        for endpoints, color, label in lines:
            start, end = map(
                tuple, np.add(view.camera.project(transform_points(pose, endpoints)), (view_index * TEMPLATE_SIZE, 0))
            )
            draw.line([start, end], color)
            draw.text(end, label, color, font)
    draw.text((6, TEMPLATE_SIZE + 4), f"{size_text} mm; {symmetries.describe()}", "white", font)
    return preview
