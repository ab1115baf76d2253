"""The demo's scene: four generated objects among clutter, some of them heavily occluded."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from waldo_ros.geometry.frame import Frame
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.synthetic.scenes import RenderedInstance, generate_scene
from waldo_ros.synthetic.shapes import (
    SHAPE_GENERATORS,
    generate_assembly,
    generate_bottle,
    generate_can,
    generate_carton,
)


class DemoScene(NamedTuple):
    meshes: list[Path]
    frame: Frame
    ground_truths: dict[str, RenderedInstance]


def create_demo_scene(mesh_directory: Path, seed: int = 0) -> DemoScene:
    """Write the meshes to `mesh_directory` and generate the scene. The meshes do not depend on `seed`."""
    rng = np.random.default_rng(0)
    meshes = {
        "carton": generate_carton(rng),
        "can": generate_can(rng),
        "bottle": generate_bottle(rng),
        "casting": generate_assembly(rng),
    }
    mesh_directory.mkdir(parents=True, exist_ok=True)
    paths = [mesh_directory / f"{name}.ply" for name in meshes]
    for path, mesh in zip(paths, meshes.values(), strict=True):
        write_ply(path, mesh)
    rng = np.random.default_rng([1, seed])
    scene = generate_scene(
        list(meshes.values()), [generate_shape(rng) for generate_shape in SHAPE_GENERATORS * 2], rng, occluders=1
    )
    return DemoScene(paths, scene.frame, dict(zip(meshes, scene.targets, strict=True)))
