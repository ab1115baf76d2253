"""Every kernel compiles for CUDA, and gives the same result on a block of 32 lanes as on one lane."""

import importlib
import pkgutil
from concurrent.futures import Executor, Future
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from table_top import place_on_table

from waldo_ros import Camera, Estimator, Gripper, Tracker, kernels, load_config, rank_grasps
from waldo_ros.geometry.transforms import invert_transform, make_translation
from waldo_ros.hypotheses import HypothesisBatch
from waldo_ros.io.mesh_export import write_ply
from waldo_ros.kernels.launch import CPU, Kernel, KernelModule, emulate_lanes, get_struct_fields, pack_struct
from waldo_ros.kernels.registration import register_depth
from waldo_ros.kernels.rvl import decode_rvl_words
from waldo_ros.kernels.selection import detect_collision
from waldo_ros.kernels.structs import IN_HOLE, RESTING_IN_HOLE, SceneData
from waldo_ros.objects.rendering import render_mesh
from waldo_ros.synthetic.sequences import SequenceRenderer
from waldo_ros.synthetic.shapes import generate_carton

for module_info in pkgutil.iter_modules(kernels.__path__, "waldo_ros.kernels."):
    importlib.import_module(module_info.name)

# Float sums differ in their order, which may move a sample across a threshold.
MAX_MISMATCH_FRACTION = 0.01
MIN_COMPARED_VALUES = 2000
MAX_COMPARED_LAUNCHES = 6


@pytest.mark.parametrize("architecture", [87, 90])
def test_every_kernel_compiles_for_cuda(architecture, tmp_path):
    for module in KernelModule.instances:
        module.compile_for_cuda(architecture, tmp_path)
        (binary,) = tmp_path.rglob(f"*{module.name}_*sm{architecture}*.cubin")
        assert all(kernel.name.encode() in binary.read_bytes() for kernel in module.kernels)


def list_outputs(kernel, arguments):
    """Return the tensors, by name, that a launch may write and that are not scratch memory."""
    tensors = {}
    for parameter, value in zip(kernel.parameters, arguments, strict=True):
        fields = get_struct_fields(value) if parameter.name == "views" else {parameter.name: value}
        for name, field in fields.items():
            if isinstance(field, torch.Tensor | np.ndarray) and not name.startswith("scratch_"):
                tensors[name] = torch.as_tensor(field)
    return tensors


def canonicalize(kernel, name, tensor):
    """Remove what depends on the order of threads by design."""
    if (kernel.name, name) == ("_compute_footprints", "samples"):
        return tensor.sort().values
    if name == "parents" and tensor.ndim == 1:
        for _ in range(20):
            tensor = torch.where(tensor >= 0, tensor[tensor.clamp_min(0)], tensor)
    return tensor


def find_mismatches(first, second):
    if not first.is_floating_point():
        return first != second
    # The integer fields of records are denormal numbers and NaNs when viewed as floats, and must be equal.
    is_number = (first.abs() > 1e-30) | (second.abs() > 1e-30)
    return (first.view(torch.int32) != second.view(torch.int32)) & ~(is_number & first.isclose(second, 2e-3, 2e-4))


class LaneComparison:
    """Runs the first launches of each kernel twice from the same inputs."""

    def __init__(self, launch):
        self.launch = launch
        self.results = {kernel: [] for module in KernelModule.instances for kernel in module.kernels}

    def compare(self, kernel, device, item_count, *arguments, **options):
        results = self.results[kernel]
        if sum(count for count, _ in results) > MIN_COMPARED_VALUES or len(results) == MAX_COMPARED_LAUNCHES:
            return self.launch(kernel, device, item_count, *arguments, **options)
        tensors = list_outputs(kernel, arguments)
        initial = {name: tensor.clone() for name, tensor in tensors.items()}
        with emulate_lanes(32):
            self.launch(kernel, device, item_count, *arguments, **options)
        emulated = {name: tensor.clone() for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            tensor.copy_(initial[name])
        self.launch(kernel, device, item_count, *arguments, **options)
        written_count = mismatch_count = 0
        for name, tensor in tensors.items():
            written_count += int(find_mismatches(tensor, initial[name]).sum())
            pair = (canonicalize(kernel, name, version) for version in (tensor, emulated[name]))
            mismatch_count += int(find_mismatches(*pair).sum())
        if written_count or mismatch_count:
            results.append((written_count, mismatch_count))


def test_every_kernel_gives_the_same_result_on_32_lanes(tmp_path, monkeypatch):
    carton = generate_carton(np.random.default_rng(0))
    write_ply(tmp_path / "carton.ply", carton)
    height = np.ptp(carton.vertices[:, 2])
    objects = [(carton, make_translation((0, 0, height / 2))), (carton, make_translation((0.03, 0, 1.5 * height)))]
    frame = SequenceRenderer(0, (320, 240)).render_frame([*objects, place_on_table("cylinder", -0.15, 0)])[0]
    comparison = LaneComparison(Kernel.launch)
    monkeypatch.setattr(Kernel, "launch", lambda *arguments, **options: comparison.compare(*arguments, **options))
    SequenceRenderer(0, (64, 48)).render_frame([])
    # Emulation is a process-wide setting, so everything runs on one thread.
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr("waldo_ros.objects.onboarding.create_thread_pool", InlineExecutor)
    estimator = Estimator(
        tmp_path / "carton.ply", load_config(pair_references=60, cache_dir=str(tmp_path), device="cpu")
    )
    assert len(estimator.localize_objects(frame, {"carton": 3})) == 3
    with closing(Tracker(estimator)) as tracker:
        first, second = tracker.track(frame, 0).objects
    library, poses = estimator.library, estimator.objects["carton"].to_centered_frame(first.world_from_object)
    records = HypothesisBatch.from_poses(
        np.stack([[poses], [poses @ make_translation((0.02, 0.01, 0.01))]]), 0, CPU
    ).records
    sensor = pack_struct(SceneData, intrinsics=frame.camera.intrinsics, noise_scale=1.0)
    detect_collision(sensor, library.data, records[0], library.data, records[1])
    register_depth(
        frame.camera.backproject(frame.depth), make_translation((0.02, 0, 0)), Camera(100, 100, 50, 40), (80, 100)
    )
    detection = estimator.estimate(frame)[0]
    grasps = [make_translation((0, offset, offset)) for offset in np.linspace(-0.2, 0.2, 9)]
    rank_grasps(grasps, detection, frame, estimator.objects, gripper=Gripper.create(opening=0.1))
    decode_rvl_words(np.array([0x12460000], np.uint32), 3)
    assert second.covered_by or first.covered_by

    assert [kernel.name for kernel, results in comparison.results.items() if not results] == []
    totals = {kernel.name: np.sum(results, axis=0) for kernel, results in comparison.results.items()}
    assert {name: total.tolist() for name, total in totals.items() if total[1] > MAX_MISMATCH_FRACTION * total[0]} == {}


def test_hypotheses_in_a_depth_hole_give_the_same_result_on_32_lanes(parts, cache, monkeypatch):
    renderer, casting = SequenceRenderer(4), place_on_table("casting", 0, 0)
    frame, pose = renderer.render_frame([casting])[0], invert_transform(renderer.world_from_camera) @ casting[1]
    is_casting = render_mesh(casting[0], pose, frame.camera, *frame.depth.shape).depth > 0
    estimator = Estimator(parts["casting"], load_config("fast", device="cpu"))
    launch, comparison, modes = Kernel.launch, LaneComparison(Kernel.launch), set()

    def compare_in_holes(kernel, device, item_count, *arguments, **options):
        if kernel.name in ("_refine", "_verify", "_compute_footprints"):
            batch = HypothesisBatch(list_outputs(kernel, arguments)["hypotheses"])
            if batch.modes.any():
                modes.update(batch.modes[batch.valid != 0].tolist())
                return comparison.compare(kernel, device, item_count, *arguments, **options)
        return launch(kernel, device, item_count, *arguments, **options)

    monkeypatch.setattr(Kernel, "launch", compare_in_holes)
    (detection,) = estimator.estimate(replace(frame, depth=np.where(is_casting, 0, frame.depth)))
    assert detection.in_depth_hole and modes >= {IN_HOLE, RESTING_IN_HOLE}
    totals = [np.sum(results, axis=0) for results in comparison.results.values() if results]
    assert len(totals) == 3
    assert all(mismatch_count <= MAX_MISMATCH_FRACTION * count for count, mismatch_count in totals)


class InlineExecutor(Executor):
    def submit(self, function, /, *arguments):
        future = Future()
        future.set_result(function(*arguments))
        return future
