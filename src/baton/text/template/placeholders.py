"""Expands the media placeholders in a prompt, and finds where each item's tokens are.

Only the template or a media item can produce a media token. If a client types the same spelling, in
a chat or in a completion's prompt, it is ordinary text.
"""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Sequence

from baton.errors import RequestError
from baton.protocol.media import Item, Modality, Span
from baton.text.conversation import MediaPart
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.traced import Traced, concat, is_trusted, trust


class Placeholders:
    def __init__(
        self,
        tokenizer: Tokenizer,
        spellings: Mapping[Modality, str],
        reserved: Collection[str],
        *,
        joins_texts: bool = False,
    ) -> None:
        """`spellings` has the template's placeholder by modality; `reserved`, all media tokens.

        With `joins_texts`, a message without media is given to the template as one string.
        """
        self.joins_texts = joins_texts
        self.written = dict(spellings)
        self._placeholder = _any_of(spellings.values())
        self.tokenizer = tokenizer.with_media_tokens(reserved)

    def find(self, prompt: str) -> Iterator[re.Match[str]]:
        """The placeholders that the template wrote."""
        return (m for m in self._placeholder.finditer(prompt) if is_trusted(prompt, *m.span()))

    def fill(self, prompt: str, media: Sequence[MediaPart]) -> tuple[Traced, tuple[Item, ...]]:
        """Replaces each placeholder with its item's text.

        Also returns the items in prompt order.
        """
        waiting: dict[str, deque[MediaPart]] = {text: deque() for text in self.written.values()}
        for part in media:
            waiting[self.written[part.modality]].append(part)
        items: list[Item] = []
        parts, start = [], 0
        for found in self.find(prompt):
            if not waiting[found[0]]:
                message = f"the model's chat template writes {found[0]} for no part"
                raise RequestError(message, param="messages")
            items.append(waiting[found[0]].popleft().item)
            parts += [prompt[start : found.start()], trust(items[-1].text)]
            start = found.end()
        return concat([*parts, prompt[start:]]), tuple(items)


def find_spans(ids: Sequence[int], items: Sequence[Item]) -> tuple[Span, ...]:
    spans: list[Span] = []
    for token in {item.token for item in items}:
        rows = sum(item.rows for item in items if item.token == token)
        if (found := ids.count(token)) != rows:
            message = f"the prompt has {found} tokens for media, and its media have {rows} rows"
            raise RequestError(message, param="messages")
    for item in items:
        first, total = 0, item.rows
        for stretch in item.stretches:
            start = ids.index(item.token, spans[-1].end if spans else 0)
            spans.append(Span(start, stretch, item.key, first, total))
            first += stretch.rows
    return tuple(spans)


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    nothing = "(?!)"  # an empty pattern would match everywhere
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or nothing)
