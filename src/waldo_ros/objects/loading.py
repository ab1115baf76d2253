"""Object loading: meshes are read, then onboarded or loaded from the cache."""

import logging
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from rich.console import Console
from rich.progress import track

from waldo_ros.config import Config
from waldo_ros.errors import InputError
from waldo_ros.features.backbone import Backbone
from waldo_ros.geometry.arrays import Array
from waldo_ros.io.mesh_files import MeshFile, expand_mesh_directories, read_mesh_file
from waldo_ros.objects.cache import get_cache_path, read_record, write_record
from waldo_ros.objects.model import ObjectModel
from waldo_ros.objects.onboarding import onboard_mesh
from waldo_ros.objects.symmetry_file import build_symmetries_from_axes, read_axes

MeshFiles = str | Path | Iterable[str | Path] | Mapping[str, str | Path]
Meshes = dict[str, MeshFile]  # by object name
MAX_OBJECTS = 500

log = logging.getLogger(__name__)


def read_meshes(files: MeshFiles, config: Config) -> Meshes:
    """Unless `files` is a mapping, the name is the file's stem."""
    if not isinstance(files, Mapping):
        paths_by_name: dict[str, str | Path] = {}
        for path in expand_mesh_directories(map(Path, [files] if isinstance(files, str | Path) else files)):
            if paths_by_name.setdefault(path.stem, path) != path:
                raise InputError(f"{paths_by_name[path.stem]} and {path} would both be named {path.stem!r}: rename one")
        files = paths_by_name
    if not files:
        raise InputError("give at least one mesh")
    check_object_count(len(files))
    return {name: read_mesh_file(Path(path).expanduser(), config.mesh_units) for name, path in files.items()}


def check_object_count(count: int) -> None:
    if count > MAX_OBJECTS:
        raise InputError(
            f"that makes {count} objects, and the limit is {MAX_OBJECTS}: give only those that can be there"
        )


def load_models(
    meshes: Meshes, backbone: Backbone, config: Config, reduce_features: Callable[[Array], Array], *, strict: bool
) -> dict[str, ObjectModel]:
    """Return the model of each of `meshes`. If `strict`, reject a symmetries file that names other objects.

    The backbone's `features` are two thirds of a cached model, so only the result of `reduce_features` is kept.
    """
    configured_axes = read_axes(Path(config.symmetries).expanduser(), meshes, strict) if config.symmetries else {}
    paths = {
        name: get_cache_path(config, file.mesh, file.center, backbone.fingerprint) for name, file in meshes.items()
    }
    models = {
        name: model._replace(features=reduce_features(model.features))
        for name, path in paths.items()
        if (model := read_record(path, ObjectModel)) is not None
    }
    missing = [name for name in meshes if name not in models]
    for name in track(missing, "Onboarding", console=Console(stderr=True), disable=not missing):
        model = onboard_mesh(meshes[name].mesh, meshes[name].center, backbone)
        write_record(paths[name], model)
        models[name] = model._replace(features=reduce_features(model.features))
    for name, axes in configured_axes.items():
        symmetries = build_symmetries_from_axes(name, axes, models[name])
        models[name] = models[name]._replace(symmetries=symmetries, near_symmetries=symmetries)
    for name in meshes:
        model = models[name]
        modality = "shape and color" if model.textured else "shape alone"
        log.info(
            "%s: %.1f mm across, found by %s, %s", name, model.diameter * 1000, modality, model.symmetries.describe()
        )
    return {name: models[name]._replace(tolerance=file.tolerance) for name, file in meshes.items()}
