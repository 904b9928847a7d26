"""Reads the YAML file that `--config` names."""

from pathlib import Path
from typing import Any

import msgspec
import yaml

from baton.protocol.errors import SetupError

MAX_BYTES, MAX_DEPTH = 1 << 20, 16
_NULL = "tag:yaml.org,2002:null"
_OPENING = yaml.MappingStartEvent | yaml.SequenceStartEvent
_CLOSING = yaml.MappingEndEvent | yaml.SequenceEndEvent


def read_config_file(path: Path) -> list[tuple[str, str, str | list[str]]]:
    """Each entry's place, key and value, the last as it would be typed after its flag.

    So a plain value stays text. YAML itself would make 128 of `2:8`, and 83 of the key `0123`.
    """
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise SetupError(f"--config {path} is larger than {MAX_BYTES >> 20} MiB")
        _check_shape(data, path)
        root = yaml.compose(data, yaml.SafeLoader)
        if root is None or root.tag == _NULL:
            return []
        if not isinstance(root, yaml.MappingNode):
            raise SetupError(f"--config {path} must have lines such as `max-model-len: 4096`")
        return [
            (f"{path}, line {key.start_mark.line + 1}", str(key.value), _value(value))
            for key, value in root.value
            if value.tag != _NULL
        ]
    except OSError as error:
        raise SetupError(f"--config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # whose own text quotes the line, which may hold a key
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise SetupError(f"{path}, line {line}: this is not valid YAML: {error.problem}") from None
    except yaml.reader.ReaderError as error:
        raise SetupError(f"--config {path} must be text in UTF-8: {error.reason}") from None
    except (TypeError, ValueError) as error:
        raise SetupError(f"--config {path}: a nested value is not JSON's kind: {error}") from None


def _check_shape(data: bytes, path: Path) -> None:
    depth = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        depth += isinstance(event, _OPENING) - isinstance(event, _CLOSING)
        if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            raise SetupError(
                f"{path}, line {event.start_mark.line + 1}: values may nest {MAX_DEPTH} deep, "
                "and may not be aliases"
            )


def _value(node: Any) -> str | list[str]:
    return list(map(_text, node.value)) if isinstance(node, yaml.SequenceNode) else _text(node)


def _text(node: Any) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return msgspec.json.encode(yaml.SafeLoader("").construct_document(node)).decode()
