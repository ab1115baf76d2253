import io
import logging
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings

# Before any message is built: without it, rclpy sends a wrongly typed field as garbage.
os.environ["ROS_PYTHON_CHECK_FIELDS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


def pytest_collection_modifyitems(items):
    """The slowest files start first, so that neither worker is left alone with one at the end."""
    slowest = [f"test_{name}" for name in ("users", "node_accuracy", "bop", "accuracy", "training", "lanes", "views")]
    items.sort(key=lambda item: item.path.stem not in slowest)


def require_shared_path(relative):
    if not (SHARED_DIRECTORY / relative).exists():
        pytest.skip(f"needs ../shared/{relative}")
    return SHARED_DIRECTORY / relative


def run_waldo(*arguments, **options):
    command = [Path(sys.executable).with_name("waldo"), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def run_waldo_in_process(*arguments):
    """In this process, which saves seconds of imports."""
    from waldo_ros.cli.main import main

    with (
        mock.patch("sys.argv", ["waldo", *map(str, arguments)]),
        mock.patch.object(logging.getLogger("waldo_ros"), "handlers", []),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as end,
    ):
        main()
    logging.getLogger("waldo_ros").setLevel(logging.NOTSET)
    status, message = (1, end.value.code) if isinstance(end.value.code, str) else (end.value.code, "")
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue() + message)


def save_frame_files(frame, directory):
    """The options that name a frame's files."""
    from waldo_ros.demo import save_frame

    save_frame(frame, directory)
    return "--rgb", directory / "rgb.png", "--depth", directory / "depth.png", "--camera", directory / "camera.yaml"


def assert_rejected(result, *words):
    lines = result.stderr.strip().splitlines()
    assert result.returncode != 0
    assert len(lines) == 1, result.stderr
    assert all(word in lines[0] for word in words), lines[0]


def assert_pose_near(pose, truth, millimeters=6, degrees=5):
    pose = np.asarray(pose)
    assert 1000 * np.linalg.norm(pose[:3, 3] - truth[:3, 3]) < millimeters
    assert np.degrees(np.arccos(min((np.trace(pose[:3, :3].T @ truth[:3, :3]) - 1) / 2, 1))) < degrees


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """A fresh object cache, shared by all the processes of this run. Downloaded models stay where they are."""
    from huggingface_hub.constants import HF_HOME

    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HOME", HF_HOME)
        patch.setenv("XDG_CACHE_HOME", str(directory))
        yield directory / "waldo_ros"


@pytest.fixture(scope="session")
def scene(tmp_path_factory):
    from waldo_ros.synthetic.demo_scene import create_demo_scene

    return create_demo_scene(tmp_path_factory.mktemp("meshes"))


@pytest.fixture(scope="session")
def estimator(scene, cache):
    from waldo_ros import Estimator, load_config

    return Estimator(scene.meshes, load_config())


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """The mesh files of `table_top`, by name."""
    from table_top import MESHES

    from waldo_ros.io.mesh_export import write_ply

    directory = tmp_path_factory.mktemp("parts")
    for name, mesh in MESHES.items():
        write_ply(directory / f"{name}.ply", mesh)
    return {name: directory / f"{name}.ply" for name in MESHES}
