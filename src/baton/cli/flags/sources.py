"""Takes a flag's value from the command line, else a variable, else the `--config` file.

Variables and the file reach typer as its `default_map`. typer's `envvar` would not do: it splits a
list at spaces, leaves secrets in the environment, and takes Kubernetes's `BATON_PORT=tcp://...`.
"""

import contextlib
import difflib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import msgspec
import typer
from typer.core import TyperCommand

from baton.cli.flags.help import write_help
from baton.errors import SetupError

if TYPE_CHECKING:
    from baton.cli.flags.config_file import Entry

PREFIX = "BATON_"
# The key in `ctx.meta` of the `BATON_*` variables that match no flag.
UNKNOWN_VARIABLES = "baton.unknown_variables"
_NOT_FLAGS = ("BATON_ISA", "BATON_OVERLAP")
# Kubernetes sets these for each Service whose name starts with `baton`.
_SERVICE_LINK = re.compile(r"\w*(_SERVICE_(HOST|PORT)\w*=|_PORT_\d+_[A-Z]+\w*=|_PORT=\w+://)")
_MISSPELT = 0.8  # a variable that is this similar to a flag is reported as a misspelling


class Given(NamedTuple):
    source: str
    value: str | list[str]
    has_json: bool = False


class Command(TyperCommand):
    """A command whose variables are `BATON_<COMMAND>_*`, so that a server's do not affect it."""

    has_own_prefix: ClassVar[bool] = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._prefix = f"{PREFIX}{self.name}_".upper() if self.has_own_prefix else PREFIX
        self._flags = {
            _plain(each.opts[0]): each
            for each in self.params
            if each.param_type_name == "option" or each.name == "model"
        }
        self.params.append(_config_flag(self._prefix))

    def format_help(self, ctx: Any, formatter: Any) -> None:
        write_help(self, ctx, formatter)

    def extra_names(self) -> Collection[str]:
        """The flags that the command accepts but that are not declared to typer."""
        return ()

    def take_extras(self, ctx: Any, given: dict[str, Given]) -> None:
        """Removes from `given` the values that typer is not to parse."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        own = args[: args.index("--")] if "--" in args else args
        if "--help" in own:  # a bad file or variable must not prevent the help
            return super().parse_args(ctx, args)
        given = dict(self._from_variables(ctx))
        variable = given.pop("config", None)
        if path := _config_among(own) or (variable and str(variable.value)):
            from baton.cli.flags.config_file import read_config_file

            given = self.from_file(ctx, read_config_file(Path(path).expanduser())) | given
        self.take_extras(ctx, given)
        flags = {self._flags[name]: each for name, each in given.items()}
        if nested := [each.source for each in given.values() if each.has_json]:
            raise SetupError(f"{nested[0]} takes no nested value; quote text that has brackets")
        ctx.default_map = {
            flag.name: as_list(each.value) if flag.multiple else as_text(each)
            for flag, each in flags.items()
        }
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            flag = error.param
            if flag in flags and not any(word.partition("=")[0] in flag.opts for word in own):
                raise SetupError(f"{flags[flag].source}: {error.message}") from None
            raise

    def _from_variables(self, ctx: Any) -> Iterator[tuple[str, Given]]:
        """Removes them from the environment too, so that child processes inherit no secrets."""
        names = [*self._flags, *self.extra_names(), "config"]
        commands = ctx.parent.command.commands.values()
        elsewhere = {c._prefix + name.upper() for c in commands for name in (*c._flags, "config")}
        for variable in [each for each in os.environ if each.startswith(self._prefix)]:
            name, value = _plain(variable.removeprefix(self._prefix)), os.environ[variable]
            if variable in _NOT_FLAGS or not value or _SERVICE_LINK.match(f"{variable}={value}"):
                continue
            if name in names:
                yield name, Given(variable, os.environ.pop(variable))
            elif variable in elsewhere:
                continue
            elif close := difflib.get_close_matches(
                name.removeprefix(f"{self.name}_"), names, 1, _MISSPELT
            ):
                raise SetupError(f"{variable} is no setting; try {self._prefix}{close[0].upper()}")
            else:
                ctx.meta.setdefault(UNKNOWN_VARIABLES, []).append(variable)

    def from_file(self, ctx: Any, entries: "list[Entry]") -> dict[str, Given]:
        names, given = [*self._flags, *self.extra_names()], dict[str, Given]()
        for place, key, value, has_json, _ in entries:
            if (name := _plain(key)) not in names:
                close = difflib.get_close_matches(name, list(self._flags), 1)
                advice = f"try {close[0].replace('_', '-')}" if close else "see --help"
                raise SetupError(f"{place}: baton {self.name} has no {key[:80]!r}; {advice}")
            if name in given:
                raise SetupError(f"{place}: {key} is given twice")
            if name == "api_key" and not value:  # else the server would start unguarded
                raise SetupError(f"{place}: {key} is empty; quote a key that starts with #")
            if value is not None:
                given[name] = Given(f"{place} ({key})", value, has_json)
        return given


def _config_flag(prefix: str) -> Any:
    """Declares `--config` to typer's parser and help. Commands do not receive its value."""
    text = (
        f"A YAML file of these flags. Each also has a variable, {prefix}FLAG_NAME. "
        "Variables override the file, and flags override both."
    )

    def command(config: str | None = typer.Option(None, help=text, metavar="FILE")) -> None:
        pass

    app = typer.Typer(add_completion=False)
    app.command()(command)
    [flag] = typer.main.get_command(app).params
    flag.expose_value = False
    return flag


def server_key(given: str | None) -> str | None:
    """The API key for a client: the one given, or else the first in the server's variable."""
    return given or next(iter(as_list(os.environ.get(f"{PREFIX}API_KEY", ""))), None) or None


def as_text(given: Given) -> str:
    if isinstance(given.value, list):
        raise SetupError(f"{given.source} takes one value, and not a list")
    return given.value


def as_list(value: str | list[str]) -> list[str]:
    """Reads text as a JSON list if it is one, and otherwise as a single item."""
    if isinstance(value, list):
        return value
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(value, type=list[str])
    return [value]


def _plain(name: str) -> str:
    return name.strip().removeprefix("--").replace("-", "_").lower()


def _config_among(arguments: list[str]) -> str | None:
    paths = [
        argument.partition("=")[2] if "=" in argument else following
        for argument, following in zip(arguments, [*arguments[1:], ""], strict=False)
        if argument.partition("=")[0] == "--config"
    ]
    if len(paths) > 1 or paths == [""]:
        raise SetupError("--config takes one file")
    return paths[0] if paths else None
