"""Reads the YAML file that `--config` names."""

from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from baton.errors import SetupError

MAX_BYTES, MAX_DEPTH = 1 << 20, 16
_NULL, _TEXT = "tag:yaml.org,2002:null", "tag:yaml.org,2002:str"
_OPENING = yaml.MappingStartEvent | yaml.SequenceStartEvent
_CLOSING = yaml.MappingEndEvent | yaml.SequenceEndEvent


class Entry(NamedTuple):
    place: str  # the file and line, for error messages
    key: str
    value: str | list[str] | None  # as it would be typed after its flag
    has_json: bool  # the value was a mapping or a nested list, and is now JSON text
    items: "tuple[list[Entry], ...]" = ()  # the settings of each item, if the key is `models`


def read_config_file(path: Path) -> list[Entry]:
    """Keeps plain values as text. YAML would read `2:8` as 128, and the API key `0123` as 83."""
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
            raise SetupError(
                f"--config {path} must have lines such as `max-model-len: 4096`{_advice(data)}"
            )
        return [_entry(path, key, value) for key, value in root.value]
    except OSError as error:
        raise SetupError(f"--config {path}: {error.strerror}") from None
    except yaml.MarkedYAMLError as error:  # its text quotes the line, which may hold a secret
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = f"{error.problem}{_advice(data)}"
        raise SetupError(f"{path}, line {line}: this is not valid YAML: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise SetupError(f"--config {path} must be text in UTF-8: {error.reason}") from None
    except (TypeError, ValueError) as error:
        raise SetupError(
            f"--config {path}: a nested value cannot be written as JSON: {error}"
        ) from None


def _advice(data: bytes) -> str:
    """Points out a no-break space, which text copied from a web page often has."""
    before, found, _ = data.partition("\N{NO-BREAK SPACE}".encode())
    line = before.count(b"\n") + 1
    return f"; line {line} has a no-break space, so type a plain one there" if found else ""


def _check_shape(data: bytes, path: Path) -> None:
    depth = 0
    event: Any
    for event in yaml.parse(data, yaml.SafeLoader):
        depth += isinstance(event, _OPENING) - isinstance(event, _CLOSING)
        place = f"{path}, line {event.start_mark.line + 1}"
        if depth > MAX_DEPTH:
            raise SetupError(f"{place}: values may nest {MAX_DEPTH} deep")
        if getattr(event, "anchor", None) or getattr(event, "tag", None) not in (None, _TEXT):
            raise SetupError(
                f"{place}: aliases and tags are not read; quote text that starts with *, & or !"
            )


def _entry(path: Path, key: Any, node: Any) -> Entry:
    place = f"{path}, line {key.start_mark.line + 1}"
    is_list = isinstance(node, yaml.SequenceNode)
    if is_list and _text(key).strip().lower() == "models":
        return Entry(place, "models", None, False, tuple(_model(path, item) for item in node.value))
    items = node.value if is_list else [node]
    texts = list(map(_text, items))
    if _text(key).lower().replace("_", "-") == "lora-modules":  # an adapter may be called 1.10
        texts = [
            msgspec.json.encode(_as_written(item)).decode()
            if isinstance(item, yaml.MappingNode)
            else text
            for item, text in zip(items, texts, strict=True)
        ]
        return Entry(place, _text(key), None if node.tag == _NULL else texts, False)
    value = texts if is_list else None if node.tag == _NULL else texts[0]
    has_json = not all(isinstance(item, yaml.ScalarNode) for item in items)
    return Entry(place, _text(key), value, has_json)


def _model(path: Path, node: Any) -> list[Entry]:
    """An item of `models` is a model's name alone, or its settings."""
    place = f"{path}, line {node.start_mark.line + 1}"
    if isinstance(node, yaml.MappingNode) and node.value:
        return [_entry(path, key, value) for key, value in node.value]
    if isinstance(node, yaml.ScalarNode) and node.tag != _NULL:
        return [Entry(place, "model", _text(node), False)]
    raise SetupError(f"{place}: an item of models must be `- MODEL` or `- model: MODEL`")


def _text(node: Any) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value)
    return msgspec.json.encode(yaml.SafeLoader("").construct_document(node)).decode()


def _as_written(node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        fields = {_text(key): _as_written(value) for key, value in node.value}
        if len(fields) < len(node.value):
            raise ValueError(f"a key is given twice from line {node.start_mark.line + 1} on")
        return fields
    return None if node.tag == _NULL else _text(node)
