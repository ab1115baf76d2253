"""The matching network's weights on disk: half-precision safetensors, with the network's shape as metadata."""

import json
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from waldo_ros.errors import ModelError, first_line
from waldo_ros.matching.network import Network, Shape
from waldo_ros.storage import write_atomically

DEFAULT_WEIGHTS_PATH = Path(__file__).with_name("matcher.safetensors")
FORMAT_VERSION = 2
# Tensor keys are attribute paths. These are the path components that format 2 renamed.
_FORMAT_1_ATTRIBUTES = {
    "within": "self_attention",
    "across": "cross_attention",
    "feed": "feed_forward",
    "spread": "sparse_to_dense_attention",
    "sparse": "sparse_transformer",
    "standing": "consensus_projections",
    "widen": "input_projection",
    "narrow": "output_projection",
    "project": "input_projection",
    "out": "output_projection",
    "mix": "projection",
    "scales": "scale_encoders",
    "position_code": "positional_encoding",
}


def migrate_tensor_keys(tensors: dict[str, torch.Tensor], format_version: int) -> dict[str, torch.Tensor]:
    """Return `tensors` under the keys of FORMAT_VERSION. Raise ValueError if `format_version` is unsupported."""
    if format_version == FORMAT_VERSION:
        return tensors
    if format_version != 1:
        raise ValueError(f"its format is {format_version}, and this version reads 1 and {FORMAT_VERSION}")
    return {
        ".".join(_FORMAT_1_ATTRIBUTES.get(component, component) for component in key.split(".")): tensor
        for key, tensor in tensors.items()
    }


def read_network(path: Path, backbone_width: int) -> Network:
    try:
        with safe_open(path, "pt") as file:
            described = json.loads((file.metadata() or {})["waldo_matcher"])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            tensors = migrate_tensor_keys(tensors, described["format"])
            with torch.random.fork_rng([]):
                network = Network(Shape(**described["shape"]))
            network.load_state_dict(tensors)
    except KeyError as error:
        raise ModelError(f"{path} does not hold weights from waldo train") from error
    except (OSError, SafetensorError, ValueError, TypeError, RuntimeError) as error:
        raise ModelError(f"cannot read matcher weights {path}: {first_line(error)}") from error
    if network.shape.backbone_width != backbone_width:
        raise ModelError(
            f"matcher weights {path} were trained on another backbone: train a matcher for this one and set "
            "matcher_weights, or set hypotheses to 0"
        )
    return network


def write_network(path: Path, network: Network) -> None:
    described = json.dumps({"format": FORMAT_VERSION, "shape": network.shape._asdict()})
    tensors = {name: tensor.half().contiguous() for name, tensor in network.state_dict().items()}
    write_atomically(path, save(tensors, {"waldo_matcher": described}))
