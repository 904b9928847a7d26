"""The requests to verify. Together they use every kind of state that a worker has to rebuild."""

import random
from typing import Any, NamedTuple

from msgspec import Struct

COMPLETIONS, CHAT, MESSAGES = "/v1/completions", "/v1/chat/completions", "/v1/messages"
# For each task that generates nothing: its route, and the field that has its texts.
_POOLING = {
    "embed": ("/v1/embeddings", "input"),
    "score": ("/score", "documents"),
    "classify": ("/classify", "input"),
}
_FOR_ADAPTERS = ("greedy", "long prompt", "choices", "prompt logprobs")

_WORDS = "the a river keeper found old map under bridge and walked north to town where rain fell"
_TEXT = {"type": "string", "minLength": 30, "maxLength": 60}
_TRIP = {
    "type": "object",
    "properties": {"place": _TEXT, "days": {"enum": [1, 2, 3]}, "reason": _TEXT},
    "required": ["place", "days", "reason"],
    "additionalProperties": False,
}


class Case(NamedTuple):
    name: str
    route: str
    body: dict[str, Any]
    texts: int = 0  # how many it pools; 0 if it generates

    @property
    def choices(self) -> int:
        return self.texts or self.body.get("n", 1)


class ModelCard(Struct, frozen=True):
    """An item of /v1/models."""

    id: str
    max_model_len: int
    parent: str | None  # an adapter's model
    task: str


def cases(seed: int, card: ModelCard, *, is_first: bool) -> list[Case]:
    """The requests for one model or adapter. An adapter's prompts are the same as its model's."""
    if card.task == "generate":
        found = _generating(seed, card.max_model_len)
        found = [case for case in found if not card.parent or case.name in _FOR_ADAPTERS]
    else:
        found = _pooling(seed, card.max_model_len, card.task)
    suffix = "" if is_first else f" ({card.id})"
    return [c._replace(name=c.name + suffix, body=c.body | {"model": card.id}) for c in found]


def _pooling(seed: int, context: int, task: str) -> list[Case]:
    draw, (route, field) = random.Random(seed), _POOLING[task]

    def text(most: int) -> str:
        return " ".join(draw.choices(_WORDS.split(), k=draw.randint(1, min(most, context // 4))))

    def case(name: str, count: int, words: int) -> Case:
        body: dict[str, Any] = {field: [text(words) for _ in range(count)]}
        return Case(name, route, body | ({"queries": text(8)} if task == "score" else {}), count)

    return [case("one text", 1, 20), case("short texts", 64, 12), case("long texts", 16, 200)]


def _generating(seed: int, context: int) -> list[Case]:
    """`context` is the longest prompt plus answer that the server takes."""
    draw = random.Random(seed)

    def case(name: str, route: str, prompt: int, answer: int, **fields: Any) -> Case:
        words = min(draw.randint(prompt // 2, prompt), context // 4)
        text = " ".join(draw.choices(_WORDS.split(), k=words)) + ". Plan a trip there."
        body: dict[str, Any] = {
            "max_tokens": min(draw.randint(3 * answer // 4, answer), context // 4),
            "temperature": 0.9,
            "seed": draw.getrandbits(32),
            "ignore_eos": True,
            "return_token_ids": True,
        }
        turn = {"role": "user", "content": text}
        body |= {"prompt": text} if route == COMPLETIONS else {"messages": [turn]}
        return Case(name, route, body | fields)

    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5}
    schema = {"type": "json_schema", "json_schema": {"name": "trip", "schema": _TRIP}}
    tool = {"type": "function", "function": {"name": "book", "parameters": _TRIP, "strict": True}}
    usable = {"name": "book", "input_schema": _TRIP, "strict": True}
    # With so few tokens to choose from, any model repeats itself, and some drafts are right.
    few = dict.fromkeys(("200", "201"), 100)
    return [
        case("greedy", COMPLETIONS, 8, 96, temperature=0, logprobs=0),
        case("sampled", COMPLETIONS, 40, 64, top_p=0.95, top_k=50, min_p=0.01),
        case("long prompt", COMPLETIONS, 500, 40, logprobs=1),
        case("penalties", COMPLETIONS, 80, 64, logprobs=1, **penalties),
        case("choices", COMPLETIONS, 100, 32, n=3, logprobs=1),
        case("prompt logprobs", COMPLETIONS, 70, 32, prompt_logprobs=1),
        case("JSON schema", COMPLETIONS, 20, 64, response_format=schema, logprobs=1),
        case("chat logprobs", CHAT, 150, 48, logprobs=True, top_logprobs=5),
        case("tool call", CHAT, 20, 80, tools=[tool], tool_choice="required", logprobs=True),
        case("repetition", COMPLETIONS, 20, 96, temperature=0.3, logit_bias=few, logprobs=1),
        case("Messages", MESSAGES, 20, 32),
        case("tool use", MESSAGES, 20, 48, tools=[usable], tool_choice={"type": "any"}),
    ]


def stopped(case: Case, answer: str) -> Case:
    """The same request, with a stop string that its answer is known to reach."""
    start = 3 * len(answer) // 4
    body = case.body | {"stop": answer[start : start + 12] or "."}
    return Case(case.name.replace("sampled", "stop string", 1), case.route, body)
