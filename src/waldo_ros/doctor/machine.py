"""Checks of the device, the pretrained models and the cache directory."""

import shutil
import tempfile
from collections.abc import Iterator

import torch

from waldo_ros.config import Config
from waldo_ros.doctor.check_result import CheckResult
from waldo_ros.errors import ModelError
from waldo_ros.estimator import Estimator
from waldo_ros.features.pretrained import get_fast_dtype, select_device
from waldo_ros.muse.detector import Muse
from waldo_ros.objects.cache import get_cache_directory


def check_machine(config: Config) -> Iterator[CheckResult]:
    device = select_device(config.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    precision = str(get_fast_dtype(device)).removeprefix("torch.")
    description = f"{name}, in {precision}; {torch.get_num_threads()} threads; torch {torch.__version__}"
    has_unused_gpu = config.device == "auto" and device.type == "cpu" and shutil.which("nvidia-smi")
    suggested_fix = (
        "Torch cannot use the NVIDIA driver here: install a build for its CUDA version, or set device to cpu."
    )
    yield CheckResult("device", description, suggested_fix if has_unused_gpu else "")

    cache_directory = get_cache_directory(config)
    try:
        cache_directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=cache_directory).close()
        yield CheckResult("cache", str(cache_directory))
    except OSError as error:
        yield CheckResult(
            "cache", f"{cache_directory}: {error.strerror}", "Set cache_dir, or each start will onboard again."
        )


def check_networks(config: Config) -> tuple[Estimator | None, CheckResult]:
    """Load the networks. Return an estimator without objects (None on failure) and the check's result."""
    names = [config.backbone, *["the matcher"] * bool(config.hypotheses), *["MUSE"] * (config.prompts != "auto")]
    try:
        estimator = Estimator.from_models({}, config)
        if config.prompts != "auto":
            Muse({}, config, estimator.backbone.device)
    except ModelError as error:
        return None, CheckResult(
            "models", str(error), "Run waldo download where there is a network, or name a directory."
        )
    return estimator, CheckResult("models", ", ".join(names))
