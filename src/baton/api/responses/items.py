"""The stored items that a request draws on: its chain's, and those that it names by id."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import json

from baton.api.responses.records import Records, not_found
from baton.errors import RequestError
from baton.frontend.openai.common import Json
from baton.frontend.openai.responses_output import item_id
from baton.store.base import Head

MAX_CHAIN_BYTES = 128 << 20
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})[0-9a-f]+")  # see `item_id`
_PARAM = "previous_response_id"


async def read_chain(records: Records, last: Head) -> list[Json]:
    """Every input and output item up to the end of a response, oldest first."""
    heads = (await records.store.chain(last.id))[::-1]
    if not heads or heads[0].previous:
        raise not_found(heads[0].previous or "" if heads else last.id, _PARAM)
    return await _items_of(records, heads)


async def list_input(records: Records, head: Head) -> list[Json]:
    """What a response was given, as far as it is still stored, in the form of OpenAI's list."""
    earlier = (await records.store.chain(head.id))[:0:-1]
    [own] = await records.read([(head.id, "input")], list[Json])
    return list(map(_listed, await _items_of(records, earlier) + own))


async def resolve(records: Records, given: str | list[Json], owner: str) -> list[Json]:
    """A request's `input` as items, with each `item_reference` replaced by its item."""
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    items, size = list(given), 0
    known: dict[str, dict[Any, Json]] = {}  # by response, and then by item
    for index, item in enumerate(given):
        if item.get("type") != "item_reference" and item.keys() - {"type"} != {"id"}:
            continue
        param, name = f"input[{index}].id", str(item.get("id"))
        id = f"resp_{match[1]}" if (match := _ITEM_ID.fullmatch(name)) else ""
        if id and id not in known:
            found = await _items_of(records, [await records.find(id, owner, param)])
            known[id] = {each.get("id"): each for each in found}
            size += len(json.encode(found))
        if name not in known.get(id, ()):
            raise RequestError(f"there is no stored item {name[:100]!r}", param=param, status=404)
        items[index] = known[id][name]
        check_size(size := size + len(json.encode(items[index])))
    return items


def with_ids(items: list[Json], response_id: str) -> list[Json]:
    """Gives an id to each input item that has none, so that the list can be paged."""
    return [
        item | {"id": item.get("id") or item_id("item", response_id, 1 << 24 | index)}
        for index, item in enumerate(items)
    ]


def check_size(size: int) -> None:
    if size > MAX_CHAIN_BYTES:
        message = f"the input and the stored items that it uses exceed {MAX_CHAIN_BYTES >> 20} MiB"
        raise RequestError(message, param="input", status=413)


async def _items_of(records: Records, heads: Sequence[Head]) -> list[Json]:
    names = []
    for head in heads:
        names.append((head.id, "input"))
        if head.result:
            names.append((head.id, f"output-{head.result}"))
    return [item for part in await records.read(names, list[Json]) for item in part]


def _listed(item: Json) -> Json:
    item = {"status": "completed"} | item | {"type": item.get("type") or "message"}
    if item["type"] == "message" and isinstance(text := item.get("content"), str):
        is_answer = item["role"] == "assistant"
        part: Json = {"type": "output_text", "annotations": []} if is_answer else {}
        item["content"] = [{"type": "input_text", "text": text} | part]
    return item
