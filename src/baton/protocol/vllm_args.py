"""Reads a vLLM server's arguments, in the spellings that vLLM takes. Names are in snake case."""

from collections.abc import Iterator, Sequence

_SHORT = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
}


def value(arguments: Sequence[str], name: str) -> str | None:
    """The last that is given. A field's, as in `--name.key value`, is not the flag's."""
    values = [text for flag, text in _flags(arguments) if flag == name]
    return values[-1] if values else None


def given(arguments: Sequence[str], name: str) -> bool:
    """Whether it is there in any form, `--no-name` and `--name.key` included."""
    return any(flag.partition(".")[0] in (name, f"no_{name}") for flag, _ in _flags(arguments))


def _flags(arguments: Sequence[str]) -> Iterator[tuple[str, str | None]]:
    for argument, following in zip(arguments, [*arguments[1:], "--"], strict=False):
        flag, equals, text = argument.partition("=")
        if flag.startswith("--") or flag in _SHORT:
            name = _SHORT.get(flag) or flag[2:].replace("-", "_")
            is_bare = following.startswith("--") or following.partition("=")[0] in _SHORT
            yield name, text if equals else None if is_bare else following
