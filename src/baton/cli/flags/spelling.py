"""Lets `baton serve` and `baton worker` read a command line written for `vllm serve`."""

import contextlib
import re
from collections import deque
from collections.abc import Collection
from typing import TYPE_CHECKING, Any, get_origin

import msgspec

from baton.cli.flags.sources import Command, Given, as_list, as_text
from baton.config.options import is_for_whole_server
from baton.config.schema import SETTINGS
from baton.config.vllm_flags import RULES, SHORT, misplaced, refusal, spell
from baton.config.vllm_settings import POOL_ARGUMENTS
from baton.errors import SetupError
from baton.protocol import vllm_args

if TYPE_CHECKING:
    from baton.cli.flags.config_file import Entry

# The key in `ctx.meta` of the options that are parsed here, and not by typer.
EXTRA_OPTIONS = "baton.extra_options"
# And of the options of each model after the first, if the config file has a list of `models`.
MORE_MODELS = "baton.more_models"
_FIRST_MODEL = "baton.first_model"
_ORIGINS = {name: get_origin(each.kind) for name, each in SETTINGS.items() if name != "vllm_args"}
_LISTS = {name for name in _ORIGINS if _ORIGINS[name] is tuple}
_OBJECTS = {name for name in _ORIGINS if _ORIGINS[name] is dict} | {
    "kv_events_config",
    "speculative_config",
}
_TRUE, _FALSE = ("true", "yes", "on", "1"), ("false", "no", "off", "0")


class VllmCommand(Command):
    has_own_prefix = False

    def extra_names(self) -> Collection[str]:
        return [*RULES, "vllm_args"]

    def take_extras(self, ctx: Any, given: dict[str, Given]) -> None:
        """Values from the command line, which are in `EXTRA_OPTIONS` already, take precedence."""
        extra = ctx.meta[EXTRA_OPTIONS]
        if "model" in extra:
            given.pop("model", None)
        for name in given.keys() & {*self.extra_names(), *_OBJECTS}:
            extra.setdefault(name, _read_extra(name, given.pop(name)))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ours, ctx.meta[EXTRA_OPTIONS] = respell(args)
        if _is_for_vllm(args):
            params = self.get_params(ctx)
            known = {flag for each in params for flag in (*each.opts, *each.secondary_opts)}
            for flag in (argument.partition("=")[0] for argument in ours):
                if re.fullmatch(r"--?[A-Za-z][\w.-]*", flag) and flag not in known:
                    raise misplaced(flag)
        return super().parse_args(ctx, ours)


class ServeCommand(VllmCommand):
    """Also takes `models` in the config file. The first item is read as if it stood at the top."""

    def from_file(self, ctx: Any, entries: "list[Entry]") -> dict[str, Given]:
        lists = [each for each in entries if each.key.strip().lower() == "models"]
        rest = [each for each in entries if each not in lists]
        if not lists:
            return super().from_file(ctx, entries)
        if len(lists) > 1:
            raise SetupError(f"{lists[1].place}: models is given twice")
        if not (items := lists[0].items):
            raise SetupError(f"{lists[0].place}: models takes a list, with `- ` before each model")
        if "model" in super().from_file(ctx, rest):
            raise SetupError(f"{lists[0].place}: give model or models, and not both")
        first, *ctx.meta[MORE_MODELS] = [self._model_options(ctx, item) for item in items]
        ctx.meta[_FIRST_MODEL] = lists[0].place, first["model"]
        return super().from_file(ctx, [*rest, *items[0]])

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = super().parse_args(ctx, args)
        if _FIRST_MODEL in ctx.meta:
            place, first = ctx.meta[_FIRST_MODEL]
            if ctx.params["more_models"] or ctx.params["model"] != first:
                raise SetupError(f"{place} lists the models, so give none outside the file")
        return rest

    def _model_options(self, ctx: Any, entries: "list[Entry]") -> dict[str, Any]:
        options = {}
        for name, given in super().from_file(ctx, entries).items():
            if is_for_whole_server(name):
                raise SetupError(
                    f"{given.source} is a setting of the whole server; move it out of models"
                )
            if given.has_json and name not in {*_OBJECTS, *RULES}:
                raise SetupError(
                    f"{given.source} takes no nested value; quote text that has brackets"
                )
            is_extra = name in RULES or name in _OBJECTS
            options[name] = (_read_extra if is_extra else _read_plain)(name, given)
        if not options.get("model"):
            raise SetupError(f"{entries[0].place}: this item of models has no `model: MODEL`")
        return options


def _read_plain(name: str, given: Given) -> str | bool | list[str]:
    """Reads what typer would, for a model that has no flags."""
    if name in _LISTS:
        return as_list(given.value)
    return _read_switch(given) if SETTINGS[name].kind is bool else as_text(given)


def _read_switch(given: Given) -> bool:
    if (text := as_text(given).lower()) not in _TRUE + _FALSE:
        raise SetupError(f"{given.source} takes true or false")
    return text in _TRUE


def _read_extra(name: str, given: Given) -> Any:
    if isinstance(given.value, list) and name not in _OBJECTS:
        return given.value
    text = as_text(given)
    if name in _OBJECTS:
        return _fields(given.source, "", text)
    if name in RULES and RULES[name].switch:
        return _read_switch(given)
    return text


def respell(arguments: list[str]) -> tuple[list[str], dict[str, Any]]:
    """Splits a command line into arguments for typer, in its spelling, and the extra options."""
    ours: list[str] = []
    extra: dict[str, Any] = {}
    rest = deque(arguments)
    while rest:
        argument = re.sub(r"^-O(\d)$", r"-O=\1", rest.popleft())
        if argument == "--":
            return ours, extra | {"vllm_args": tuple(rest)}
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
            extra[plain] = name == plain
        elif name in RULES and RULES[name].only == ():
            raise misplaced(flag) if _is_for_vllm(arguments) else refusal(name)
        elif name in POOL_ARGUMENTS.values() and not (equals or key):
            if not rest or rest[0] == "--":
                raise SetupError(f"{flag} needs a value")
            ours.append(f"{spell(name)}={rest.popleft()}")  # the value looks like a flag
        elif name in RULES or name in _LISTS or name in _OBJECTS or name == "model":
            if not equals and (not rest or rest[0].startswith("--")):
                raise SetupError(f"{flag} needs a value")
            values = [value if equals else rest.popleft()]
            while name in _LISTS and not equals and rest and not rest[0].startswith("-"):
                values.append(rest.popleft())
            if name in _LISTS and not key:
                ours += [f"{spell(name)}={each}" for each in values]
            elif name in _OBJECTS:
                extra[name] = extra.get(name, {}) | _fields(flag, key, values[0])
            elif key and name not in RULES:
                raise SetupError(f"{flag} has no fields")
            else:
                extra[name] = values[0]
        else:
            ours.append((head if key else spell(name)) + equals + value)
    return ours, extra


def _is_for_vllm(arguments: list[str]) -> bool:
    ours = arguments[: arguments.index("--")] if "--" in arguments else arguments
    return vllm_args.value(ours, "engine") == "vllm"


def _fields(flag: str, key: str, text: str) -> dict[str, Any]:
    """The fields that `--flag JSON` or `--flag.key value` gives."""
    value: Any = text
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        value = msgspec.json.decode(text)
    if "." in key or not (key or isinstance(value, dict)):
        raise SetupError(f"{flag} takes a JSON object")
    return {key: value} if key else dict(value)
