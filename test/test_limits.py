"""Input past a limit is refused before it costs time or memory; and caches never change a pose."""

import resource
import struct
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import camera_forms
import numpy as np
import pytest
from conftest import assert_pose_near, assert_rejected, run_waldo, save_frame_files
from PIL import Image

from waldo_ros import Estimator, load_config
from waldo_ros.objects.cache import read_record
from waldo_ros.objects.model import ObjectModel


def write_sparse_file(path, start, size):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(size)
    return path


def create_large_stl(directory):
    return (
        "--mesh",
        write_sparse_file(directory / "a.stl", bytes(80) + struct.pack("<I", 2 * 10**7), 84 + 10**9),
        "10,000,000 faces",
    )


def create_large_ply(directory):
    header = b"ply\nformat binary_little_endian 1.0\nelement vertex 8\nelement face 4000000000\nend_header\n"
    return "--mesh", write_sparse_file(directory / "a.ply", header, 10**9), "10,000,000 faces"


def create_large_library(directory):
    for k in range(501):
        (directory / f"{k}.stl").touch()
    return "--mesh", directory, "the limit is 500"


def create_large_image(directory):
    Image.new("1", (12000, 12000)).save(directory / "large.png")
    return "--rgb", directory / "large.png", "50 megapixels"


def create_large_array(directory):
    np.lib.format.open_memmap(directory / "large.npy", "w+", np.float32, (30000, 30000))
    return "--depth", directory / "large.npy", "50 megapixels"


def create_large_archive(directory):
    with zipfile.ZipFile(directory / "large.npz", "w") as archive, archive.open("depth.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": (30000, 30000)})
    return "--depth", directory / "large.npz", "50 megapixels"


def create_large_cloud(directory):
    header = b"ply\nformat binary_little_endian 1.0\nelement vertex 4000000000\nend_header\n"
    return "--depth", write_sparse_file(directory / "scan.ply", header, 10**9), "25,000,000 points"


def create_large_step(directory):
    return "--mesh", write_sparse_file(directory / "a.step", b"ISO-10303-21;", 10**9), "300 MB"


def create_large_3mf(directory):
    with (
        zipfile.ZipFile(directory / "a.3mf", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("3D/3dmodel.model", "w") as member,
    ):
        for _ in range(301):
            member.write(bytes(10**6))
    return "--mesh", directory / "a.3mf", "300 MB"


def create_video_as_camera_file(directory):
    return "--camera", write_sparse_file(directory / "video.yaml", b"", 10**10), "8 MB"


def create_yaml_alias_expansion(directory):
    lines = [f"k{k}: &k{k} [{', '.join([f'*k{k - 1}' if k else '1'] * 9)}]" for k in range(12)]
    (directory / "settings.yaml").write_text("\n".join(lines))
    return "--config", directory / "settings.yaml", "2,000,000 values"


def limit_resources():
    resource.setrlimit(resource.RLIMIT_DATA, (2 * 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60, 60))


@pytest.mark.parametrize(
    "excess",
    [
        create_large_stl,
        create_large_ply,
        create_large_library,
        create_large_image,
        create_large_array,
        create_large_archive,
        create_large_cloud,
        create_large_step,
        create_large_3mf,
        create_video_as_camera_file,
        create_yaml_alias_expansion,
    ],
)
def test_input_over_a_limit_is_rejected_with_bounded_memory_and_time(parts, tmp_path, excess):
    usual = *save_frame_files(camera_forms.scene()[0], tmp_path), "--mesh", parts["casting"], "--out", tmp_path
    option, path, words = excess(tmp_path)
    assert_rejected(run_waldo("estimate", *usual, option, path, preexec_fn=limit_resources), words)


def test_too_many_masks_are_refused(parts, tmp_path):
    usual = *save_frame_files(camera_forms.scene()[0], tmp_path), "--mesh", parts["casting"], "--out", tmp_path
    assert_rejected(
        run_waldo("estimate", *usual, *["--mask=a.png"] * 257, preexec_fn=limit_resources), "the limit is 256"
    )


def assert_part_is_detected(parts, directory):
    frame, truth, _ = camera_forms.scene()
    (detection,) = Estimator(parts["casting"], load_config("fast", cache_dir=str(directory))).estimate(frame)
    assert_pose_near(detection.camera_from_object, truth, 4, 4)


def test_a_cache_that_two_processes_wrote_at_once_or_that_is_damaged_gives_the_same_pose(parts, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda _: run_waldo("onboard", parts["casting"], "--set", f"cache_dir={tmp_path}"), range(2))
        assert [result.returncode for result in results] == [0, 0]
    (path,) = tmp_path.iterdir()
    whole, written = path.read_bytes(), path.stat().st_mtime_ns
    assert_part_is_detected(parts, tmp_path)
    assert path.stat().st_mtime_ns == written
    path.write_bytes(whole[:-5000] + bytes(5000))
    assert read_record(path, ObjectModel) is None
    path.write_bytes(whole[: len(whole) // 2])
    assert_part_is_detected(parts, tmp_path)
    assert read_record(path, ObjectModel) is not None


def test_a_cache_that_cannot_be_written_costs_only_time(parts, tmp_path, caplog):
    # Permissions would not stop root.
    (tmp_path / "a file").touch()
    assert_part_is_detected(parts, tmp_path / "a file" / "cache")
    assert "cannot write to the cache" in caplog.text


def test_cache_entry_with_other_units_is_not_reused(parts):
    sizes = [Estimator(parts["casting"], load_config(mesh_units=units)).objects["casting"] for units in ("mm", "cm")]
    assert sizes[1].diameter == pytest.approx(10 * sizes[0].diameter, rel=1e-4)


KERNEL_PROGRAM = (
    "import torch; from waldo_ros.kernels.rigid_fit import sample_farthest_points;"
    "print(sample_farthest_points(torch.tensor([[[0.0, 0, 0], [1, 0, 0], [5, 0, 0]]]), 2).tolist())"
)


def test_a_damaged_kernel_cache_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("WARP_CACHE_PATH", str(tmp_path))
    for _ in range(2):
        assert subprocess.check_output([sys.executable, "-c", KERNEL_PROGRAM], text=True) == "[[0, 2]]\n"
        (path,) = tmp_path.rglob("*rigid_fit*.o")
        path.write_bytes(path.read_bytes()[:100])


def test_a_kernel_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "a file").touch()
    monkeypatch.setenv("WARP_CACHE_PATH", str(tmp_path / "a file" / "cache"))
    result = subprocess.run([sys.executable, "-c", KERNEL_PROGRAM], text=True, capture_output=True, check=True)
    assert result.stdout == "[[0, 2]]\n"
    assert "cannot write to the kernel cache" in result.stderr
