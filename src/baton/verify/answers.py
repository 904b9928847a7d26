"""Reads an answer, and compares it with the recorded one."""

import contextlib
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from baton.bench.client import Client
from baton.verify.cases import Case

Event = dict[str, Any]
Answer = list[list[Event]]  # by choice, since choices may interleave in any order


class Difference(NamedTuple):
    case: Case
    choice: int
    position: int  # of the event, in its choice
    field: str
    recorded: Any
    replayed: Any


async def read(client: Client, case: Case) -> AsyncGenerator[tuple[str, Event]]:
    """Yields the response's id and each event, without the fields that differ between responses."""
    if case.texts:  # each text's result is its only event
        reply = await client.post(case.route, case.body)
        for item in reply["data"]:
            yield reply["id"], item | {"finish_reason": "pooled"}
        return
    async with contextlib.aclosing(client.stream(case.route, case.body)) as chunks:
        async for chunk in chunks:
            prompt = {key: value for key, value in chunk.items() if key.startswith("prompt_")}
            for choice in chunk["choices"]:
                for call in choice.get("delta", {}).get("tool_calls") or ():
                    call.pop("id", None)
                yield chunk["id"], prompt | choice


async def record(client: Client, case: Case) -> Answer:
    answer: Answer = [[] for _ in range(case.choices)]
    async for _, event in read(client, case):
        answer[event["index"]].append(event)
    return answer


def compare(
    case: Case, answer: Answer, choice: int, position: int, event: Event | None
) -> Difference | None:
    """An `event` of None stands for the end of the choice."""
    recorded = answer[choice][position] if position < len(answer[choice]) else None
    if recorded == event:
        return None
    return Difference(case, choice, position, *_narrow("event", recorded, event))


def _narrow(path: str, a: Any, b: Any) -> tuple[str, Any, Any]:
    """Finds the first innermost difference between two unequal values: its path and both sides."""
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        key = next(key for key in a if a[key] != b[key])
        return _narrow(f"{path}.{key}", a[key], b[key])
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        index = next(index for index in range(len(a)) if a[index] != b[index])
        return _narrow(f"{path}[{index}]", a[index], b[index])
    return path, a, b
