"""The requests to verify. Together they use every kind of state that a worker has to rebuild."""

import random
from typing import Any, NamedTuple

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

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


def cases(seed: int, context: int) -> list[Case]:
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
        body |= {"messages": [turn]} if route == CHAT else {"prompt": text}
        return Case(name, route, body | fields)

    penalties = {"repetition_penalty": 1.2, "frequency_penalty": 0.5, "presence_penalty": 0.5}
    schema = {"type": "json_schema", "json_schema": {"name": "trip", "schema": _TRIP}}
    tool = {"type": "function", "function": {"name": "book", "parameters": _TRIP, "strict": True}}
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
    ]


def stopped(case: Case, answer: str) -> Case:
    """The same request, with a stop string that its answer is known to reach."""
    start = 3 * len(answer) // 4
    return Case("stop string", case.route, case.body | {"stop": answer[start : start + 12] or "."})
