"""Makes a command's flags from the settings in config/groups.py."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any, TypeVar, get_origin

from baton.cli.common import flag
from baton.config.schema import SETTINGS

F = TypeVar("F", bound=Callable[..., None])


def setting_flags(*chosen: type | str, topic: str = "") -> Callable[[F], F]:
    """Gives a command a flag for each chosen setting, in place of the `**` of its signature.

    Choose a setting by its name or its group. In `--help` it is listed under `topic`, or else under
    its group. A flag that is not given has the value None, unless it is a switch.
    """
    groups = [base for each in chosen if isinstance(each, type) for base in each.__mro__]
    names = [name for name, each in SETTINGS.items() if name in chosen or each.group in groups]

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        parameters = own + [_parameter(name, topic) for name in names]
        command.__signature__ = inspect.Signature(parameters)
        command.__annotations__ = {each.name: each.annotation for each in parameters}
        return command

    return decorate


def _parameter(name: str, topic: str) -> inspect.Parameter:
    _, kind, limits, placeholder, default, group = SETTINGS[name]
    if get_origin(kind) is dict:
        kind, placeholder = str, "JSON"
    elif get_origin(kind) is tuple:
        kind = list[str]
    elif placeholder and kind is not float:
        kind = str  # typer would refuse vLLM's spellings, such as 32k; `read_settings` reads them
    low, high = (limits.ge, limits.le) if kind is int else (None, None)
    option = flag(topic or str(group.__doc__), None, low, high, placeholder)
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=... if name == "join" else default if kind is bool else None,  # ... is "required"
        annotation=Annotated[kind | None, option],
    )
