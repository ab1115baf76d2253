"""What can be checked of the GPU path without a GPU."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from conftest import assert_pose_near
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from waldo_ros import Estimator, WaldoError, load_config
from waldo_ros.config import apply_device_defaults
from waldo_ros.features.backbone import Backbone
from waldo_ros.kernels.launch import CPU, Kernel
from waldo_ros.search_state import SearchState
from waldo_ros.verification.cascade import run_cascade


def estimate_on_another_device(mesh, frame, cache):
    import other_device

    with pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2, device=other_device.NAME) + torch.ones(2)
    estimator = Estimator(mesh, load_config(device=other_device.NAME, cache_dir=cache))
    # With one too many to find, the matcher has its turn.
    return [detection.camera_from_object for detection in estimator.localize_objects(frame, {"carton": 2})]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="devices written in Python need torch 2.10")
def test_onboarding_and_estimation_keep_their_tensors_on_the_device(scene, tmp_path):
    # A device cannot be unregistered, so it gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        poses = process.submit(estimate_on_another_device, scene.meshes[0], scene.frame, str(tmp_path)).result()
    assert_pose_near(poses[0], scene.ground_truths["carton"].camera_from_object)


def test_a_batch_of_images_that_does_not_fit_is_split(estimator, monkeypatch):
    images, backbone = (
        torch.randint(255, (5, 28, 28, 3), generator=torch.manual_seed(0)).byte(),
        Backbone(estimator.config.backbone, CPU),
    )
    expected, forward, max_count = backbone.compute_patch_features(images), backbone.forward, 2

    def forward_with_little_memory(batch):
        if len(batch) > max_count:
            raise torch.cuda.OutOfMemoryError
        return forward(batch)

    monkeypatch.setattr(backbone, "forward", forward_with_little_memory)
    assert torch.cosine_similarity(backbone.compute_patch_features(images), expected, dim=-1).min() > 0.99
    max_count = 0
    with pytest.raises(WaldoError, match="out of memory"):
        backbone.compute_patch_features(images)


def test_a_hypothesis_batch_that_does_not_fit_is_split_with_the_same_result(estimator, scene, monkeypatch):
    expected, row_counts = estimator.estimate(scene.frame), []

    def run_with_little_memory(context, batch, stages):
        row_counts.append(len(batch.records))
        if len(batch.records) > 1:
            raise torch.cuda.OutOfMemoryError
        return run_cascade(context, batch, stages)

    monkeypatch.setattr("waldo_ros.search.run_cascade", run_with_little_memory)
    detections = estimator.estimate(scene.frame)
    assert row_counts[:4] == [4, 2, 1, 1]
    assert len(expected) == 4
    assert np.array_equal(
        *([detection.camera_from_object for detection in result] for result in (detections, expected))
    )


def test_a_gpu_changes_only_the_settings_that_were_not_given():
    config = apply_device_defaults(load_config(regions=4, rounds=3), "cuda")
    assert (config.regions, config.rounds) == (4, 3)
    assert config.pair_references == load_config("gpu").pair_references > load_config().pair_references
    assert apply_device_defaults(load_config(), "cpu") == load_config()
    assert apply_device_defaults(load_config("paper"), "cuda").model_dump() == load_config("paper").model_dump()


class OperationLog(TorchDispatchMode):
    """Records torch operations and kernel launches, and which of them would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.operations, self.reads, self.round_ends = [], [], []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.operations.append(operation.name())
        has_boolean_index = operation.name().startswith("aten::index") and any(
            isinstance(index, torch.Tensor) and index.dtype == torch.bool for index in tree_leaves(args[1:2])
        )
        if has_boolean_index or re.search(
            "_local_scalar_dense|nonzero|unique|masked_select|bincount|linalg_(svd|eig|check)", operation.name()
        ):
            self.reads.append(operation.name())
        return operation(*args, **kwargs or {})


def log_rounds(estimator, frame, monkeypatch):
    """Return the operations and the host reads of each round."""
    log, launch, accept, initialize = OperationLog(), Kernel.launch, SearchState.accept, SearchState.__init__

    def mark_boundary(method):
        def call(*arguments):
            method(*arguments)
            log.round_ends.append((len(log.operations), len(log.reads)))

        return call

    def log_read(name, method):
        return lambda *arguments, **options: log.reads.append(name) or method(*arguments, **options)

    estimator.warm_up()
    with monkeypatch.context() as patch, log:
        patch.setattr(
            Kernel,
            "launch",
            lambda kernel, *arguments, **options: (
                log.operations.append(kernel.name) or launch(kernel, *arguments, **options)
            ),
        )
        patch.setattr(SearchState, "__init__", mark_boundary(initialize))
        patch.setattr(SearchState, "accept", mark_boundary(accept))
        for name in ("numpy", "tolist", "__array__"):
            patch.setattr(torch.Tensor, name, log_read(name, getattr(torch.Tensor, name)))
        estimator.estimate(frame)
    return [
        (log.operations[start[0] : end[0]], log.reads[start[1] : end[1]]) for start, end in pairwise(log.round_ends)
    ]


def test_a_round_has_one_host_read_and_the_same_launches_for_3_and_12_objects(estimator, scene, monkeypatch):
    rounds, models = [], list(estimator.objects.values())
    for count in (3, 12):
        library = {f"object {index}": models[index % len(models)] for index in range(count)}
        # The number of uncertain instances sets the matcher's batch size, which only a GPU pads.
        rounds.append(
            log_rounds(Estimator.from_models(library, load_config(doubts=0, device="cpu")), scene.frame, monkeypatch)
        )
        assert len(rounds[-1]) >= 2
        assert [reads for _, reads in rounds[-1]] == [["numpy"]] * len(rounds[-1])
    for (few, _), (many, _) in zip(rounds[0][:2], rounds[1][:2], strict=True):
        assert {"_vote", "_refine", "_verify", "_select"} <= set(few)
        assert few == many
    assert "_sample_farthest_points" in rounds[0][1][0]
