"""Where media stand in a prompt.

A media token comes only from the template or from an item. Both write it as an alias that no client
knows, and the tokeniser reads only the alias as that token. So the usual spelling is ordinary text,
wherever in a request it is typed and however it is pieced together.
"""

import re
import secrets
from collections import deque
from collections.abc import Collection, Mapping, Sequence

from baton.protocol.errors import RequestError
from baton.protocol.media import Item, Modality, Span
from baton.text.conversation import Medium
from baton.text.tokenizer import Tokenizer


class Placeholders:
    def __init__(
        self, tokenizer: Tokenizer, spellings: Mapping[Modality, str], reserved: Collection[str]
    ) -> None:
        """`spellings` are what a template writes for a part, and `reserved` the media tokens."""
        tokens = {text for text in reserved if tokenizer.token_id(text) in tokenizer.added_ids}
        plain = {text for text in spellings.values() if not any(t in text for t in tokens)}
        secret = secrets.token_hex(8)
        self._aliases = {text: f"\ue000{secret}{n}\ue001" for n, text in enumerate(tokens | plain)}
        self._originals = {alias: text for text, alias in self._aliases.items()}
        self._original, self._alias = _any_of(self._aliases), _any_of(self._originals)
        self.written = {modality: self.hide(text) for modality, text in spellings.items()}
        self._placeholder = _any_of(self.written.values())
        self.tokenizer = tokenizer.with_aliases({text: self._aliases[text] for text in tokens})

    def hide(self, text: str) -> str:
        return self._original.sub(lambda found: self._aliases[found[0]], text)

    def show(self, text: str) -> str:
        return self._alias.sub(lambda found: self._originals[found[0]], text)

    def fill(self, prompt: str, media: Sequence[Medium]) -> tuple[str, tuple[Item, ...]]:
        """The prompt with each item's text for its placeholder, and the items in its order."""
        waiting: dict[str, deque[Medium]] = {text: deque() for text in self.written.values()}
        for medium in media:
            waiting[self.written[medium.modality]].append(medium)
        items: list[Item] = []

        def take(found: re.Match[str]) -> str:
            if not waiting[found[0]]:
                message = f"the model's chat template writes {self.show(found[0])} for no part"
                raise RequestError(message, param="messages")
            items.append(waiting[found[0]].popleft().item)
            return self.hide(items[-1].text)

        return self._placeholder.sub(take, prompt), tuple(items)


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
