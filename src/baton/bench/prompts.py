"""Makes the requests of the workloads of real text, from the files in texts/."""

import tomllib
from importlib.resources import files
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from baton.bench.jobs import Job

TextName = Literal["edit", "document", "chat", "json"]


class TextOptions(NamedTuple):
    users: int = 1
    requests: int | None = None  # None, here and below: the workload's own
    max_tokens: int | None = None
    temperature: float = 0.0
    seed: int = 0


class Prompts(msgspec.Struct, frozen=True):
    requests: int
    max_tokens: int
    template: str
    questions: list[str]
    properties: dict[str, Any] = {}  # of the answer's JSON schema
    text: str = ""

    def job(self, number: int, options: TextOptions) -> Job:
        """The same number and options always give the same job."""
        seed = int(np.random.default_rng([options.seed, number]).integers(1 << 31))
        question = self.questions[(options.seed + number) % len(self.questions)]
        # The first line differs, so that a prefix cache holds nothing of an earlier request.
        message = f"Request {seed % 100_000}.\n\n"
        message += self.template.format(text=self.text, question=question)
        fields: dict[str, Any] = {"temperature": options.temperature, "seed": seed}
        # Servers, and models' own files, differ in their defaults for these.
        fields |= {"top_p": 1, "top_k": 0, "min_p": 0}
        if self.properties:
            schema: dict[str, Any] = {"type": "object", "properties": self.properties}
            schema |= {"required": list(self.properties), "additionalProperties": False}
            named = {"name": "record", "schema": schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        return Job(0, options.max_tokens or self.max_tokens, question=message, fields=fields)


def read_prompts(name: TextName) -> Prompts:
    folder = files("baton.bench") / "texts"
    table = tomllib.loads((folder / "prompts.toml").read_text("utf-8"))[name]
    if "{text}" in table["template"]:
        table["text"] = (folder / f"{name}.txt").read_text("utf-8")
    return msgspec.convert(table, Prompts)
