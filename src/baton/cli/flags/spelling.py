"""Reads a command line that was written for `vllm serve`."""

import contextlib
import re
from collections import deque
from collections.abc import Collection
from typing import Any

import msgspec

from baton.cli.flags.sources import Command, Given, as_text
from baton.config.vllm_flags import RULES, SHORT, misplaced, refusal, spell
from baton.config.vllm_settings import POOL_ARGUMENTS
from baton.errors import SetupError
from baton.protocol import vllm_args

# Where the context keeps the options that typer is not shown.
OTHERS = "baton.others"
_LISTS = (
    "allowed_hosts",
    "allowed_media_domains",
    "allowed_origins",
    "api_key",
    "served_model_name",
)
_TRUTHS = dict.fromkeys(["true", "yes", "on", "1"], True) | dict.fromkeys(
    ["false", "no", "off", "0"], False
)
_OBJECTS = (
    "default_chat_template_kwargs",
    "kv_events_config",
    "limit_mm_per_prompt",
    "media_limits",
    "mm_processor_kwargs",
    "nats_options",
    "override_generation_config",
)


class VllmCommand(Command):
    has_own_prefix = False

    def other_names(self) -> Collection[str]:
        return [*RULES, "vllm_args"]

    def take_others(self, ctx: Any, given: dict[str, Given]) -> None:
        """What the command line has put in `OTHERS` stays."""
        others = ctx.meta[OTHERS]
        if "model" in others:
            given.pop("model", None)
        for name in given.keys() & {*self.other_names(), *_OBJECTS}:
            others.setdefault(name, _read_other(name, given.pop(name)))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours, ctx.meta[OTHERS] = respell(args)
        if _is_for_vllm(args):
            params = self.get_params(ctx)
            known = {flag for each in params for flag in (*each.opts, *each.secondary_opts)}
            for flag in (argument.partition("=")[0] for argument in ours):
                if re.fullmatch(r"--?[A-Za-z][\w.-]*", flag) and flag not in known:
                    raise misplaced(flag)
        return super().parse_args(ctx, ours)


def _read_other(name: str, given: Given) -> Any:
    if isinstance(given.value, list) and name not in _OBJECTS:
        return given.value
    text = as_text(given)
    if name in _OBJECTS:
        return _fields(given.source, "", text)
    if name in RULES and RULES[name].switch:
        if text.lower() not in _TRUTHS:
            raise SetupError(f"{given.source} takes true or false")
        return _TRUTHS[text.lower()]
    return text


def respell(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Baton's own arguments as typer reads them, and the other options by name."""
    ours: list[str] = []
    others: dict[str, Any] = {}
    rest = deque(arguments)
    while rest:
        argument = re.sub(r"^-O(\d)$", r"-O=\1", rest.popleft())
        if argument == "--":
            return ours, others | {"vllm_args": tuple(rest)}
        head, equals, value = argument.partition("=")
        flag, _, key = head.partition(".")
        if not flag.startswith("--") and flag not in SHORT:
            ours.append(argument)
            continue
        name = SHORT.get(flag) or flag[2:].replace("-", "_")
        rule = RULES.get(plain := name.removeprefix("no_"))
        if rule and rule.switch:
            if equals:
                raise SetupError(f"{flag} takes no value")
            others[plain] = name == plain
        elif name in RULES and RULES[name].only == ():
            raise misplaced(flag) if _is_for_vllm(arguments) else refusal(name)
        elif name in POOL_ARGUMENTS.values() and not (equals or key):
            if not rest or rest[0] == "--":
                raise SetupError(f"{flag} needs a value")
            ours.append(f"{spell(name)}={rest.popleft()}")  # which looks like a flag itself
        elif name in RULES or name in _LISTS or name in _OBJECTS or name == "model":
            if not equals and (not rest or rest[0].startswith("--")):
                raise SetupError(f"{flag} needs a value")
            values = [value if equals else rest.popleft()]
            while name in _LISTS and not equals and rest and not rest[0].startswith("-"):
                values.append(rest.popleft())
            if name in _LISTS and not key:
                ours += [f"{spell(name)}={each}" for each in values]
            elif name in _OBJECTS:
                others[name] = others.get(name, {}) | _fields(flag, key, values[0])
            elif key and name not in RULES:
                raise SetupError(f"{flag} has no fields")
            else:
                others[name] = values[0]
        else:
            ours.append((head if key else spell(name)) + equals + value)
    return ours, others


def _is_for_vllm(arguments: list[str]) -> bool:
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return vllm_args.value(ours, "engine") == "vllm"


def _fields(flag: str, key: str, text: str) -> dict[str, Any]:
    """Of a JSON object, or of `--flag.key value`."""
    value: Any = text
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        value = msgspec.json.decode(text)
    if "." in key or not (key or isinstance(value, dict)):
        raise SetupError(f"{flag} takes a JSON object")
    return {key: value} if key else dict(value)
