"""Writes a command's `--help`, by topic. typer's own tables cut long flags short in 80 columns."""

from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

from typer.core import TyperCommand

from baton.config.schema import SETTINGS, help_texts

_SHAPES = {int: "N", float: "NUMBER", Path: "PATH"}


def write_help(command: TyperCommand, ctx: Any, formatter: Any) -> None:
    kinds = get_type_hints(command.callback)
    topics: dict[str, list[tuple[str, str]]] = {}
    param: Any
    for param in command.get_params(ctx):
        if param.param_type_name == "argument":
            topic, name = "Arguments", param.name.upper()
        else:
            topic = getattr(param, "rich_help_panel", None) or "General"
            name = _spelling(param, kinds.get(param.name))
        topics.setdefault(topic, []).append((name, _description(param)))
    command.format_usage(ctx, formatter)
    command.format_help_text(ctx, formatter)
    for topic in sorted(topics, key=lambda topic: topic != "Arguments"):
        with formatter.section(topic):
            formatter.write_dl(topics[topic], col_max=26)


def _spelling(flag: Any, kind: Any) -> str:
    if flag.is_flag:
        return ", ".join(flag.opts + ([] if flag.default is False else flag.secondary_opts))
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    shape = "|".join(get_args(kind)) if get_origin(kind) is Literal else _SHAPES.get(kind, "TEXT")
    return f"{', '.join(flag.opts)} {flag.metavar or shape}"


def _description(param: Any) -> str:
    text, default = param.help, param.default
    if text is None:  # the flag was made from a setting
        text, default = help_texts()[param.name], SETTINGS[param.name].default
    if param.required:
        return f"{text} Required."
    if "Default:" in text or default == "" or type(default) not in (str, int, float):
        return str(text)
    return f"{text} Default: {format(default, 'g' if isinstance(default, float) else '')}."
