"""Reads an answer, and compares it with the recorded one."""

import contextlib
from collections.abc import AsyncGenerator, Callable, Iterator
from typing import Any, NamedTuple

from baton.bench.client import Client, ClientError, Disconnected
from baton.client.resumption import Resumption
from baton.verify.cases import MESSAGES, Case

Event = dict[str, Any]
Answer = list[list[Event]]  # by choice, since choices may interleave in any order


class Difference(NamedTuple):
    case: Case
    choice: int
    position: int  # of the event, in its choice
    field: str
    recorded: Any
    replayed: Any


async def read(
    client: Client,
    case: Case,
    resumption: Resumption | None = None,
    on_cut: Callable[[Disconnected], None] = lambda _: None,
) -> AsyncGenerator[tuple[str, Event]]:
    """Yields the response's id and each event, without the fields that differ between responses."""
    if case.texts:  # each text's result is its only event
        reply = await client.post(case.route, case.body)
        for item in reply["data"]:
            yield reply["id"], item | {"finish_reason": "pooled"}
        return
    response = ""
    stream = client.stream(case.route, case.body, resumption, on_cut)
    async with contextlib.aclosing(stream) as chunks:
        async for chunk in chunks:
            named = chunk.get("message", chunk).pop("id", response)
            if named != (response := response or named):
                raise ClientError(f"the response's id changed from {response} to {named}")
            for event in [_of_message(chunk)] if case.route == MESSAGES else _of_chunk(chunk):
                yield response, event


def _of_chunk(chunk: Event) -> Iterator[Event]:
    prompt = {key: value for key, value in chunk.items() if key.startswith("prompt_")}
    for choice in chunk["choices"]:
        for call in choice.get("delta", {}).get("tool_calls") or ():
            call.pop("id", None)
        yield prompt | choice


def _of_message(event: Event) -> Event:
    """An event of Messages, as one of a choice."""
    event.get("content_block", {}).pop("id", None)
    if usage := event.get("message", event).get("usage"):  # the cache's share of a prompt varies
        usage["input_tokens"] += usage.pop("cache_read_input_tokens")
    finish = "stop" if event["type"] == "message_stop" else None
    return event | {"block": event.get("index"), "index": 0, "finish_reason": finish}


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
