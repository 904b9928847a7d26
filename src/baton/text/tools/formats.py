"""How each family of models writes reasoning and calls."""

import hashlib
import json
import re
import secrets
from dataclasses import dataclass
from typing import Literal

from baton.text.traced import concat, trust

THINK, END_THINK = "<think>", "</think>"
CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"

# Where a reply starts: with no reasoning to come, free to open it, or inside it.
Thinking = Literal["never", "maybe", "open"]


@dataclass(frozen=True)
class ToolCallFormat:
    opener: str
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
        """Mistral's templates take nine letters or digits, and nothing else."""
        if not self.short_ids or re.fullmatch("[a-zA-Z0-9]{9}", given):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def write(self, calls: list[tuple[str, str]]) -> str:
        """Calls, each a name and its arguments' JSON, as the model would have written them."""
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


HERMES = ToolCallFormat("<tool_call>", "</tool_call>")
LLAMA = ToolCallFormat("<|python_tag|>", key="parameters")  # the opener is optional
MISTRAL_LIST = ToolCallFormat("[TOOL_CALLS]", short_ids=True)
MISTRAL_ARGS = ToolCallFormat("[TOOL_CALLS]", inner_tags=(CALL_ID, ARGS), short_ids=True)
