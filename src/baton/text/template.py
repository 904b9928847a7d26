"""Chat templates, rendered in a sandbox with the names that transformers provides."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from baton.protocol.errors import RequestError, SetupError
from baton.protocol.files import read_json, read_text
from baton.text.tokenizer import Tokenizer


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only has to pass its body through."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which the model was not trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _find_source(folder: Path, tokenizer: Tokenizer) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return read_text(folder / "chat_template.jinja")
    found = tokenizer.config.get("chat_template")
    if found is None and (folder / "chat_template.json").exists():
        found = read_json(folder / "chat_template.json", dict[str, Any]).get("chat_template")
    if isinstance(found, list):
        named = {e.get("name"): e.get("template") for e in found if isinstance(e, dict)}
        found = named.get("default")
    return found if isinstance(found, str) else None


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            tokenizer.special_tokens,
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
        source = _find_source(folder, tokenizer)
        try:
            self._template = None if source is None else environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(f"the chat template in {folder} is invalid: {error}") from error

    def render(self, messages: list[dict[str, str]]) -> str:
        if self._template is None:
            raise RequestError(
                "this model has no chat template; use /v1/completions", param="messages"
            )
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=True, tools=None, documents=None
            )
        except Exception as error:  # a template is a program, and may fail in any way
            raise RequestError(
                f"the model's chat template refused the messages: {error}", param="messages"
            ) from error
