"""Markup: the fixed text of a format, with slots for what varies from call to call.

A slot is one private-use character, so markup is an ordinary string that can be cut and compared.
"""

import functools
import re
from itertools import takewhile

NAME, ID, INDEX, KEY = SLOTS = ("\ue000", "\ue001", "\ue002", "\ue003")
BLANK = " \t\r\n"

TAG = re.compile(r"<[^<>\s\ue000-\ue003]{1,64}>|\[/?[A-Z][A-Z_ ]{1,62}\]")
_ATOM = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_WORD = re.compile(rf'{TAG.pattern}|"\w+"|[^\s\ue000-\ue003<{{}}\[\],:]+|\S')


@functools.cache
def words(markup: str) -> tuple[str, ...]:
    """Cuts markup wherever a model may write more or fewer blanks than the template does."""
    return tuple(_WORD.findall(markup))


def leading(text: str) -> str:
    return text[: len(text) - len(text.lstrip(BLANK))]


def trailing(text: str) -> str:
    return text[len(text.rstrip(BLANK)) :]


@functools.lru_cache(maxsize=128)  # bounded, since some markup has a client's key in it
def landmark(markup: str) -> str:
    """What to search a text for: the markup's start, through a tag or up to a blank or a slot."""
    start = markup.lstrip(BLANK)
    chunk = re.split(r"[\s\ue000-\ue003]", start)[0]
    tag = TAG.search(start)
    return start[: tag.end()] if tag and tag.start() < len(chunk) else chunk


def common_start(*texts: str) -> str:
    """The longest common prefix that cuts no tag or word in two."""
    return "".join(_shared([_ATOM.findall(text) for text in texts]))


def common_end(*texts: str) -> str:
    """The longest common suffix that cuts no tag or word in two."""
    return "".join(_shared([_ATOM.findall(text)[::-1] for text in texts])[::-1])


def _shared(lists: list[list[str]]) -> list[str]:
    columns = zip(*lists, strict=False)
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
