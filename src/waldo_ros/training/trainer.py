"""The matcher's training loop. Each step's batch is determined by the seed, so resuming is exact."""

import csv
import hashlib
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import track
from torch.nn.parallel import DistributedDataParallel

from waldo_ros.config import Config
from waldo_ros.errors import InputError, WaldoError
from waldo_ros.features.backbone import Backbone
from waldo_ros.matching.matcher import Matcher
from waldo_ros.matching.network import Network, Shape
from waldo_ros.matching.weights import read_network, write_network
from waldo_ros.synthetic.mesh_sets import list_mesh_files, split_by_family
from waldo_ros.training.checkpoint import read_checkpoint, write_checkpoint
from waldo_ros.training.config import TrainingConfig
from waldo_ros.training.loss import MatcherLoss
from waldo_ros.training.pairs import TrainingPair, dequantize_features, read_shard, write_shard
from waldo_ros.training.process_group import ProcessGroup, join_process_group
from waldo_ros.training.validation import evaluate_pairs

_VALIDATION_SHARDS = 2
_WARM_UP_STEPS, _DECAY_FRACTION = 60, 0.6
_STEPS_BETWEEN_CHECKPOINTS = 50

log = logging.getLogger(__name__)


def train_matcher(training: TrainingConfig, config: Config) -> None:
    if not hasattr(torch.optim, "Muon"):
        raise WaldoError(f"training needs torch 2.9 or later; this is {torch.__version__}")
    with join_process_group(config.device) as group:
        if training.batch_size % group.size:
            raise InputError(f"a batch of {training.batch_size} cannot be shared among {group.size} processes")
        pairs, held_out = _load_or_generate_pairs(training, config, group)
        network = _initialize_network(training, pairs).to(group.device)
        optimizers = create_optimizers(network)
        loss_module: torch.nn.Module = MatcherLoss(network, config.coarse_points, config.dense_points)
        checkpoint = training.output_directory / "checkpoint.safetensors"
        progress: dict[str, Any] = {"step": 0, "seconds": 0.0, "losses": [], "history": []}
        if checkpoint.exists():
            progress = read_checkpoint(checkpoint, network, optimizers)
            log.info("resuming at step %d", progress["step"])
        if group.size > 1:
            loss_module = DistributedDataParallel(loss_module)
        if not progress["history"]:
            _validate(Matcher(network, config), held_out, progress, training.output_directory, group)

        for step in track(
            range(progress["step"], training.step_count),
            "Training",
            console=Console(stderr=True),
            disable=group.rank > 0,
        ):
            start_time = time.perf_counter()
            learning_rate = training.learning_rate * min(
                (step + 1) / _WARM_UP_STEPS, 1, (training.step_count - step) / (_DECAY_FRACTION * training.step_count)
            )
            losses = loss_module(
                group.get_local_shard(_select_batch(pairs, step, training)),
                np.random.default_rng([training.seed, step, group.rank]),
            )
            _step_optimizers(losses.sum(), network, optimizers, learning_rate)
            progress["losses"].append((group.all_reduce_sum(losses.tolist()) / group.size).tolist())
            progress["step"], progress["seconds"] = step + 1, progress["seconds"] + time.perf_counter() - start_time
            validating = (step + 1) % training.validate_every == 0 or step + 1 == training.step_count
            if validating:
                _validate(Matcher(network, config), held_out, progress, training.output_directory, group)
            if group.rank == 0 and (validating or (step + 1) % _STEPS_BETWEEN_CHECKPOINTS == 0):
                write_checkpoint(checkpoint, network, optimizers, progress)


def _load_or_generate_pairs(
    training: TrainingConfig, config: Config, group: ProcessGroup
) -> tuple[list[TrainingPair], list[TrainingPair]]:
    """Return the training and validation pairs. The latter are independent of the seed, and are not augmented."""
    files, held_out = split_by_family(list_mesh_files(training.mesh_directory))
    backbone = Backbone(config.backbone, group.device)
    shard_specs = [
        (files, 3 * training.objects_per_shard, training.augment, [training.seed, 0, k])
        for k in range(training.shard_count)
    ]
    shard_specs += [
        (held_out, 3 * training.objects_per_shard // 2, False, [0, 1, k]) for k in range(_VALIDATION_SHARDS)
    ]
    paths = []
    for meshes, *settings in shard_specs:
        cache_key = [(path.name, path.stat().st_size) for path in meshes], settings, backbone.fingerprint
        paths.append(
            training.cache_directory / f"{hashlib.sha256(repr(cache_key).encode()).hexdigest()[:24]}.safetensors"
        )
    jobs = list(zip(paths, shard_specs, strict=True))
    # The second pass is for machines that do not share a disk.
    for assigned_jobs in (group.get_local_shard(jobs), jobs):
        missing = [job for job in assigned_jobs if not job[0].exists()]
        for path, (meshes, scene_count, augment, seed) in track(
            missing, "Generating", console=Console(stderr=True), disable=group.rank > 0 or not missing
        ):
            write_shard(path, meshes, backbone, training.objects_per_shard, scene_count, augment, seed)
        group.all_reduce_sum(0)
    shards = [read_shard(path) for path in paths]
    return [pair for shard in shards[: training.shard_count] for pair in shard], [
        pair for shard in shards[training.shard_count :] for pair in shard
    ]


def _initialize_network(training: TrainingConfig, pairs: Sequence[TrainingPair]) -> Network:
    backbone_width = pairs[0].patches.shape[-1]
    if training.initial_weights:
        return read_network(training.initial_weights, backbone_width)
    torch.manual_seed(training.seed)
    network = Network(Shape(backbone_width, training.width))
    samples: list[torch.Tensor] = []
    for pair in pairs[:: max(len(pairs) // 1000, 1)]:
        x, y = (pair.region[:12, 6:] * len(pair.patches)).long().T
        samples += [pair.patches[y, x], pair.model_features[len(samples) % 85 :: 85]]
    network.head.whiten(dequantize_features(torch.cat(samples)).float())
    return network


def create_optimizers(network: Network) -> list[torch.optim.Optimizer]:
    """Return Muon for the weight matrices, where it is more sample-efficient than Adam, and AdamW for the rest."""
    matrices = {
        name: parameter
        for name, parameter in network.named_parameters()
        if parameter.ndim == 2 and min(parameter.shape) > 8
    }
    other_parameters = [parameter for name, parameter in network.named_parameters() if name not in matrices]
    return [
        torch.optim.Muon(list(matrices.values()), weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(other_parameters, weight_decay=0),
    ]


def _select_batch(pairs: Sequence[TrainingPair], step: int, training: TrainingConfig) -> list[TrainingPair]:
    epoch, start = divmod(step * training.batch_size, len(pairs))
    order = np.random.default_rng([training.seed, epoch]).permutation(len(pairs))
    return [pairs[k] for k in order.take(range(start, start + training.batch_size), mode="wrap")]


def _step_optimizers(
    loss: torch.Tensor, network: Network, optimizers: Sequence[torch.optim.Optimizer], learning_rate: float
) -> None:
    network.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(network.parameters(), 2.0, error_if_nonfinite=True)
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()


def _validate(
    matcher: Matcher,
    pairs: Sequence[TrainingPair],
    progress: dict[str, Any],
    output_directory: Path,
    group: ProcessGroup,
) -> None:
    """Append a row to the history in `progress`, and write the weights if they are the best so far."""
    rows = evaluate_pairs(matcher, group.get_local_shard(pairs))
    means = group.all_reduce_sum(np.nansum(rows, axis=0)) / group.all_reduce_sum(np.isfinite(rows).sum(axis=0))
    losses = np.mean(progress["losses"] or [[np.nan] * 2], axis=0)
    names = "step", "seconds", "coarse_loss", "dense_loss", "recall", "recall_of_any", "occlusion_auroc", "dense_auroc"
    row = dict(
        zip(names, [progress["step"], *np.round([progress["seconds"], *losses, *means], 4).tolist()], strict=True)
    )
    is_best = all(
        _compute_validation_score(row) > _compute_validation_score(earlier) for earlier in progress["history"]
    )
    progress["losses"], progress["history"] = [], [*progress["history"], row]
    if group.rank == 0:
        log.info("%s%s", ", ".join(f"{name} {value:g}" for name, value in row.items()), " (best)" * is_best)
        if is_best:
            write_network(output_directory / "matcher.safetensors", matcher.network)
        _write_curves(output_directory, progress["history"])


def _compute_validation_score(row: dict[str, float]) -> float:
    return row["recall"] + row["recall_of_any"] + row["occlusion_auroc"]


def _write_curves(output_directory: Path, history: list[dict[str, float]]) -> None:
    with (output_directory / "curves.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, list(history[-1]), restval="nan")
        writer.writeheader()
        writer.writerows(history)
    figure, names = Figure(figsize=(9, 3.5), layout="constrained"), list(history[-1])
    for axes, title, columns in zip(
        figure.subplots(1, 2), ("Training", "Unseen meshes"), (names[2:4], names[4:]), strict=True
    ):
        axes.plot(
            [row["step"] for row in history],
            [[row.get(name, np.nan) for name in columns] for row in history],
            ".-",
            label=columns,
        )
        axes.set(title=title, xlabel="Step")
        axes.legend()
    figure.savefig(output_directory / "curves.png", dpi=100)
