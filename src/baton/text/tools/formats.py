"""How each family of models writes reasoning and tool calls."""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from typing import Literal

from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.traced import concat, trust

THINK, END_THINK = "<think>", "</think>"
_CALLS, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"

# Whether a reply has no reasoning block, may open one, or starts inside one.
Thinking = Literal["never", "maybe", "open"]


@dataclass(frozen=True)
class ToolCallFormat:
    opener: str
    pattern: str  # a regex that finds a call of the function NAME in a rendered prompt
    closer: str = ""
    key: str = "arguments"
    inner_tags: tuple[str, ...] = ()
    short_ids: bool = False

    @property
    def tags(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.opener, self.closer, *self.inner_tags)))

    def new_id(self) -> str:
        return self.fit_id("call_" + secrets.token_hex(12))

    def fit_id(self, given: str) -> str:
        """Makes an id that the template accepts. Mistral's need exactly nine letters or digits."""
        if not self.short_ids or re.fullmatch("[a-zA-Z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Writes calls as the model would. Each call is a name and its arguments' JSON."""
        opener, closer = trust(self.opener), trust(self.closer)
        if self is MISTRAL_ARGS:
            return concat(opener + name + trust(ARGS) + arguments for name, arguments in calls)
        objects = [
            f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.key}": {arguments}}}'
            for name, arguments in calls
        ]
        if self is HERMES:
            return trust("\n").join(opener + f"\n{call}\n" + closer for call in objects)
        return "; ".join(objects) if self is LLAMA else opener + f"[{', '.join(objects)}]"


HERMES = ToolCallFormat("<tool_call>", r'<tool_call>\s*\{\s*"name":\s*"NAME', "</tool_call>")
# Llama's opener is optional.
LLAMA = ToolCallFormat("<|python_tag|>", r'\{\s*"name":\s*"NAME",\s*"parameters"', key="parameters")
MISTRAL_LIST = ToolCallFormat(_CALLS, r'\[TOOL_CALLS\]\s*\[\{\s*"name":\s*"NAME', short_ids=True)
MISTRAL_ARGS = ToolCallFormat(
    _CALLS, r"\[TOOL_CALLS\]\s*NAME", inner_tags=(CALL_ID, ARGS), short_ids=True
)


def allowed_formats(tokenizer: Tokenizer, calls: str) -> list[ToolCallFormat]:
    """The formats that --tool-call-parser allows. Those whose opener is a token come first."""
    mistral = [MISTRAL_LIST, MISTRAL_ARGS]
    if tokenizer.token_id(ARGS) is not None:
        mistral.reverse()
    families = {"hermes": [HERMES], "llama3_json": [LLAMA], "mistral": mistral}
    allowed = [HERMES, *mistral, LLAMA] if calls == "auto" else families[calls]
    return sorted(allowed, key=lambda call_format: tokenizer.token_id(call_format.opener) is None)
