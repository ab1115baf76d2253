"""The whole fit of the scorers: generate their data, search it, fit the networks, and calibrate them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from waldo_ros.config import Config
from waldo_ros.synthetic.datasets import DatasetConfig, write_dataset
from waldo_ros.synthetic.depth_cameras import CameraType
from waldo_ros.training.calibration import collect_outcomes, fit_calibration
from waldo_ros.training.pose_groups import collect_pose_groups
from waldo_ros.training.scorers import fit_scorers
from waldo_ros.training.splits import split_dataset
from waldo_ros.training.track_confidence import collect_track_samples, fit_track_confidence
from waldo_ros.verification.scorers import Scorers

_SEQUENCE_SEED_STRIDE = 100_000  # the seeds below it are left to evaluation
_CLUTTERED_FRACTION = 2 / 11  # of the images; each has several times the objects of a settled one
_SCAN_FRACTION = 0.75  # of those; the rest show generated shapes alone
_CLUTTERED_IMAGES_PER_OBJECT, _SETTLED_IMAGES_PER_OBJECT = 8 / 3, 20
_CAMERA_TYPES: tuple[CameraType, ...] = "stereo", "stereo", "time_of_flight", "dot_projector", "scanner", "scanner"
_CALIBRATION_FRACTION = 1 / 6


def generate_scorer_datasets(mesh_directory: Path, output_directory: Path, image_count: int, seed: int) -> list[Path]:
    """Write cluttered scenes of the meshes in `mesh_directory` and of generated shapes, and scenes of settled parts.

    Complete data sets are reused.
    """
    cluttered_count = max(round(_CLUTTERED_FRACTION * image_count), 4)
    scan_count, settled_count = round(_SCAN_FRACTION * cluttered_count), image_count - cluttered_count

    def configure(directory: Path | None, count: int, images_per_object: float, first_seed: int) -> DatasetConfig:
        return DatasetConfig(directory, max(int(count / images_per_object), 2), count, first_seed + 2 * seed)

    # Seeds 0 to 99 are left to `waldo synth`, so that no test set is by chance a training set.
    settled = configure(mesh_directory, settled_count, _SETTLED_IMAGES_PER_OBJECT, 10100)
    datasets = {
        "settled": settled._replace(camera_types=_CAMERA_TYPES),
        "scans": configure(mesh_directory, scan_count, _CLUTTERED_IMAGES_PER_OBJECT, 100),
        "shapes": configure(None, cluttered_count - scan_count, _CLUTTERED_IMAGES_PER_OBJECT, 101),
    }
    return _write_datasets(datasets, output_directory, seed)


def generate_hole_datasets(mesh_directory: Path, output_directory: Path, image_count: int, seed: int) -> list[Path]:
    """Write cluttered and settled scenes for `refit_hole_scorers`, with other objects than those of the other fit."""
    cluttered_count = round(0.6 * image_count)
    settled_count = image_count - cluttered_count
    datasets = {
        "holes-cluttered": DatasetConfig(
            mesh_directory, max(cluttered_count // 4, 2), cluttered_count, 20100 + 2 * seed
        ),
        "holes-settled": DatasetConfig(
            mesh_directory, max(settled_count // 8, 2), settled_count, 20101 + 2 * seed, camera_types=_CAMERA_TYPES
        ),
    }
    return _write_datasets(datasets, output_directory, seed)


def _write_datasets(datasets: dict[str, DatasetConfig], output_directory: Path, seed: int) -> list[Path]:
    roots = {output_directory / f"{name}-{dataset.image_count}-{seed}": dataset for name, dataset in datasets.items()}
    for root, dataset in roots.items():
        if not (root / "test_targets_bop19.json").exists():
            write_dataset(root, dataset)
    return list(roots)


def refit_scorers(roots: Sequence[Path], config: Config, seed: int) -> Scorers:
    """Fit the networks on five images in six of each data set, then the confidence and the covariance on the rest."""
    splits, outcomes = [split_dataset(root, config, _CALIBRATION_FRACTION) for root in roots], []
    groups = [group for split in splits for group in collect_pose_groups(split.training_images, split.estimator)]
    networks, initial = fit_scorers(groups, seed), Scorers.read(config.scorer_weights)
    for estimator, _, images in splits:
        estimator.set_scorers(Scorers(*networks, initial.calibration, initial.track_confidence, initial.holes))
        outcomes += collect_outcomes(images, estimator)
    return Scorers(*networks, fit_calibration(outcomes), initial.track_confidence, initial.holes)


def refit_track_confidence(
    scorers: Scorers, roots: Sequence[Path], config: Config, sequence_count: int, seed: int
) -> Scorers:
    first_seed = (seed + 1) * _SEQUENCE_SEED_STRIDE
    samples = list(collect_track_samples(roots, config, scorers, range(first_seed, first_seed + sequence_count)))
    return replace(scorers, track_confidence=fit_track_confidence(samples))
