"""The package's readers for user-written text and YAML files."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

MAX_YAML_BYTES = 8 * 2**20
_MAX_VALUES = 2_000_000  # with aliases expanded
_NULLS = ("", "~", "null", "Null", "NULL")
REPLACEMENT_CHARACTER = "\ufffd"  # replaces undecodable bytes, which are allowed in comments


def read_text(path: Path, max_bytes: int) -> str:
    with path.open("rb") as file:
        content = file.read(max_bytes + 1)
    if len(content) > max_bytes:
        raise ValueError(f"it is over the limit of {max_bytes // 2**20} MB")
    return content.decode(json.detect_encoding(content), "replace")


def read_yaml(path: Path) -> Any:
    return parse_yaml(read_text(path, MAX_YAML_BYTES))


def parse_yaml(text: str) -> Any:
    """Parse YAML or JSON, and raise ValueError if `text` is invalid.

    Scalars stay strings, so that a name may be 007 or no. Tags are ignored.
    """
    # JSON is valid YAML except for tabs, and OpenCV's first line is not valid YAML.
    text = re.sub(r"\A%YAML:.*", "", text).expandtabs()
    try:
        documents = [_convert_node(node, iter(range(_MAX_VALUES))) for node in yaml.compose_all(text, yaml.BaseLoader)]
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"line {error.problem_mark.line + 1 if error.problem_mark else 1}: {error.problem}") from error
    except yaml.YAMLError as error:
        raise ValueError("it is not a text file") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    # `ros2 topic echo` writes one document per message, each with a `header` field.
    documents = [document for document in documents if document is not None]
    if len(documents) > 1 and not (isinstance(documents[0], dict) and "header" in documents[0]):
        raise ValueError("it holds several YAML documents: remove the --- between them")
    return documents[0] if documents else None


def _convert_node(node: yaml.Node, budget: Iterator[int]) -> Any:
    if next(budget, None) is None:
        raise ValueError(f"it holds over {_MAX_VALUES:,} values")
    if isinstance(node, yaml.ScalarNode):
        if REPLACEMENT_CHARACTER in node.value:
            raise ValueError(f"line {node.start_mark.line + 1} is not UTF-8: save the file as that")
        return None if node.style is None and node.value in _NULLS else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_convert_node(item, budget) for item in node.value]
    fields: dict[str, Any] = {}
    merged: dict[str, Any] = {}
    for key, item in node.value:
        line, value = key.start_mark.line + 1, _convert_node(item, budget)
        if not isinstance(key, yaml.ScalarNode):
            raise ValueError(f"line {line}: a name must be text")
        if key.value == "<<" and isinstance(value, dict):
            merged |= value
        elif fields.setdefault(key.value, value) != value:
            raise ValueError(f"line {line}: {key.value!r} is given twice, with different values")
    return merged | fields
