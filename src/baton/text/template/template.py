"""Finds, loads and renders a model's chat templates."""

import contextlib
import itertools
import os
import re
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from baton.errors import RequestError, SetupError
from baton.model_files import read_json, read_text
from baton.text import cancel
from baton.text.conversation import Function
from baton.text.grammar.compile import bounded
from baton.text.template.placeholders import Placeholders
from baton.text.template.sandbox import Sandbox, render
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.traced import Traced, plain, trust

MAX_KWARGS_BYTES = 256 << 10
_RESERVED = {
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "chat_template",
}
_CUT = "BATON_CONTINUES_HERE"


def _find_sources(folder: Path, tokenizer: Tokenizer, multimodal: bool) -> dict[str, str]:
    """The templates by name.

    A multimodal model prefers chat_template.json, as its processor does.
    """
    processors = folder / "chat_template.json"
    prefers_it = multimodal and processors.exists()
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / "additional_chat_templates" / "tool_use.jinja",
    }
    if files["default"].exists() and not prefers_it:
        return {name: read_text(path) for name, path in files.items() if path.exists()}
    found = tokenizer.config.get("chat_template")
    if prefers_it or (found is None and processors.exists()):
        found = read_json(processors, dict[str, Any]).get("chat_template")
    named: dict[Any, Any] = found if isinstance(found, dict) else {"default": found}
    if isinstance(found, list):
        named = {e.get("name"): e.get("template") for e in found if isinstance(e, dict)}
    return {name: named[name] for name in files if isinstance(named.get(name), str)}


def _read_override(override: str) -> str:
    # Path.exists raises on a text that is too long to be a name.
    if os.path.exists(path := os.path.expanduser(override)):  # noqa: PTH110, PTH111
        if not (source := read_text(Path(path))).strip():
            raise SetupError(f"--chat-template {override} is an empty file")
    elif not re.search("{[{%]", source := override):
        raise SetupError(f"--chat-template {override} is neither a file nor a Jinja template")
    with contextlib.suppress(msgspec.DecodeError):
        if "chat_template" in msgspec.json.decode(source, type=dict[str, Any]):
            raise SetupError(
                "--chat-template takes Jinja, and was given JSON; save the text of its "
                '"chat_template" field in a file, and give that'
            )
    return source


def _with_cut(content: str | list[dict[str, str]]) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content + _CUT
    if content[-1]["type"] != "text":
        return [*content, {"type": "text", "text": _CUT}]
    return [*content[:-1], content[-1] | {"text": content[-1]["text"] + _CUT}]


class ChatTemplate:
    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        override: str | None = None,
        placeholders: Placeholders | None = None,
    ) -> None:
        """`override` is --chat-template. Only a multimodal model has `placeholders`."""
        self.placeholders = placeholders
        if override is None:
            self._sources = _find_sources(folder, tokenizer, multimodal=bool(placeholders))
            origin = f"in {folder}"
        else:
            self._sources, origin = {"default": _read_override(override)}, "of --chat-template"
        sandbox = Sandbox({name: trust(text) for name, text in tokenizer.special_tokens.items()})
        self._reserved = _RESERVED | sandbox.globals.keys()
        try:
            self._templates = {name: sandbox.load(text) for name, text in self._sources.items()}
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template {origin} is invalid: {error}") from error

    def mentions(self, *texts: str) -> bool:
        return any(text in source for text in texts for source in self._sources.values())

    @property
    def source(self) -> str | None:
        return self._sources.get("default")

    def check_override(self, kwargs: dict[str, Any]) -> None:
        """Refuses a --chat-template that drops the user's message in every form that is tried."""
        probe, problems = "probe_text", []
        tool = Function("f").as_tool()
        for content, system, tools in itertools.product(
            [probe, [{"type": "text", "text": probe}]],
            [[], [{"role": "system", "content": "Be brief."}]],
            [None, [tool]],
        ):
            try:
                text = self.render(
                    [*system, {"role": "user", "content": content}], tools, kwargs=kwargs
                )
            except RequestError as error:
                problems.append(str(error))
                continue
            if probe in text.lower():
                return
            problems.append(f"for one message it writes {text[:200]!r}")
        raise SetupError(f"--chat-template does not write the user's message: {problems[0]}")

    def render(
        self,
        messages: list[dict[str, Any]],
        tools: list[dict[str, Any]] | None = None,
        *,
        kwargs: dict[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> Traced:
        values = {"documents": None, **self._checked(kwargs or {}), "tools": tools}
        values |= {"messages": messages, "add_generation_prompt": add_generation_prompt}
        if not continue_final_message:
            return self._render(values)
        param = "continue_final_message"
        if add_generation_prompt or not messages:
            raise RequestError(
                f"{param} needs a message, and add_generation_prompt set to false", param=param
            )
        marked = messages[-1] | {"content": _with_cut(messages[-1]["content"])}
        text = self._render(values | {"messages": [*messages[:-1], marked]})
        if (cut := text.rfind(_CUT)) < 0:
            raise RequestError(
                "the model's chat template leaves out the final message", param=param
            )
        return text[:cut]

    def _checked(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        param = "chat_template_kwargs"
        if taken := sorted(self._reserved & kwargs.keys()):
            raise RequestError(f"{param} may not set {', '.join(taken)}", param=param)
        given = {name: plain(v) if isinstance(v, str) else v for name, v in kwargs.items()}
        bounded(given, MAX_KWARGS_BYTES, param, param)
        return kwargs

    def _render(self, values: dict[str, Any]) -> Traced:
        name = "tool_use" if values["tools"] and "tool_use" in self._templates else "default"
        if name not in self._templates:
            raise RequestError(
                "this model has no chat template; use /v1/completions, or serve it with "
                "--chat-template",
                param="messages",
            )
        try:
            return render(self._templates[name], values)
        except Exception as error:  # a template is a program, and may fail in any way
            cancel.check()
            raise RequestError(
                f"the model's chat template refused the messages: {error}", param="messages"
            ) from error
