"""Pretrained models, by hub name or from a directory."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from safetensors import SafetensorError
from safetensors.torch import load_file

from waldo_ros.batching import get_constant
from waldo_ros.errors import ConfigError, ModelError, first_line

_CPU_INFO = Path("/proc/cpuinfo")
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # of ImageNet, which all of these models expect


def select_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ConfigError(f"device {name!r} cannot be used: {first_line(error)}") from error


def get_fast_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, and otherwise float32."""
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_bfloat16 = device.type == "cpu" and _CPU_INFO.exists() and "avx512_bf16" in _CPU_INFO.read_text()
    return torch.bfloat16 if has_bfloat16 else torch.float32


def load_pretrained(
    loader: str, name: str, setting: str, is_complete: Callable[[Any], bool] = lambda _: True, **options: Any
) -> Any:
    """Load `name` with the transformers class `loader`. `setting` is the setting to name in error messages."""
    import transformers  # imported lazily: it takes seconds, which would delay input validation errors

    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it warns that SAM2 is a video model; missing weights are checked below
    load = getattr(transformers, loader).from_pretrained
    try:
        # Try the local cache first: without a network, a hub request blocks until its timeout.
        with suppress(OSError, ValueError, TypeError):
            if is_complete(loaded := load(name, local_files_only=True, **options)):
                return loaded
        if not is_complete(loaded := load(name, **options)):
            raise ValueError("some of its files are missing")
        return loaded
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise ModelError(f"cannot load the {setting} {name!r}: {first_line(error)}") from error


def tokenize_text(text: str, name: str, setting: str) -> Any:
    """Return the tokens of `text` as tensors. Transformers loads a tokenizer with no vocabulary without error."""
    tokenizer = load_pretrained(
        "AutoTokenizer", name, setting, lambda loaded: loaded.unk_token_id not in loaded(text).input_ids
    )
    return tokenizer(text, return_tensors="pt")


def load_model(loader: str, name: str, setting: str, family: str) -> Any:
    """Load a frozen model whose `model_type` must start with `family`."""
    _check_family(load_pretrained("AutoConfig", name, setting).model_type, name, setting, family)
    model, loading_info = load_pretrained(loader, name, setting, use_safetensors=True, output_loading_info=True)
    # Transformers would initialize missing weights randomly.
    if loading_info["missing_keys"]:
        raise ModelError(
            f"the {setting} {name!r} lacks some of its weights, such as {min(loading_info['missing_keys'])}"
        )
    return model.eval().requires_grad_(False)


def read_checkpoint(name: str, setting: str, family: str) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """Return a model's configuration and weights, without transformers. Its `model_type` must start with `family`."""
    try:
        config = json.loads(_find_model_file(name, "config.json").read_bytes())
        _check_family(config.get("model_type", "model of no type"), name, setting, family)
        weights = load_file(_find_model_file(name, "model.safetensors"))
    except (OSError, ValueError, SafetensorError) as error:
        raise ModelError(f"cannot load the {setting} {name!r}: {first_line(error)}") from error
    # A checkpoint with a task's head has the model's own weights under its type.
    return config, {key.removeprefix(f"{config['model_type']}."): weight for key, weight in weights.items()}


def _find_model_file(name: str, filename: str) -> Path:
    if Path(name).is_dir():
        return Path(name, filename)
    # Try the local cache first: without a network, a hub request blocks until its timeout.
    cached = try_to_load_from_cache(name, filename)
    return Path(cached if isinstance(cached, str) else hf_hub_download(name, filename))


def _check_family(model_type: str, name: str, setting: str, family: str) -> None:
    if not model_type.startswith(family):
        raise ModelError(f"the {setting} {name!r} is a {model_type}, not a {family}")


def normalize_images(images: torch.Tensor) -> torch.Tensor:
    """Convert (B, H, W, 3) uint8 RGB to normalized (B, 3, H, W)."""
    mean, std = get_constant(_MEAN, images.device), get_constant(_STD, images.device)
    return ((images / 255 - mean) / std).permute(0, 3, 1, 2)
