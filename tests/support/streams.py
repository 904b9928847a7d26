"""Reads streams with their event ids, and checks what resuming them gives."""

import re
from typing import NamedTuple

_MAY_VARY = re.compile(rb'"(cached_tokens|input_tokens|cache_read_input_tokens)":\d+')
_CHOICE = re.compile(rb'"choices":\[\{"index":(\d+)')


class Event(NamedTuple):
    data: bytes  # without the counts that depend on a cache
    id: str


def opened(server, route, body, last_id=None, key=None):
    headers = {"Authorization": f"Bearer {key}"} if key else server.headers
    headers |= {"Last-Event-ID": last_id} if last_id else {}
    return server.open(route, body | {"stream": True}, headers=headers)


def read_events(response):
    """Every event must have an id."""
    lines = b""
    for line in response:
        if line.startswith(b"id: "):
            assert next(response) == b"\n"
            yield Event(_MAY_VARY.sub(rb"\1", lines), line[4:-1].decode())
            lines = b""
        elif not line.startswith(b":"):
            lines += line
    assert not lines


def stream(server, route, body, last_id=None, key=None):
    with opened(server, route, body, last_id, key) as response:
        assert response.status == 200, response.read()
        assert response.headers["Baton-Resumable"] == "true"
        assert response.headers["Baton-Resumed-From"] == last_id
        return list(read_events(response))


def refused(server, route, body, last_id, status=409, key=None):
    """The error's message."""
    with opened(server, route, body, last_id, key) as response:
        text = response.read().decode()
        assert response.status == status, text
        return text


def by_choice(events):
    """Choices may interleave in any way. The events of no choice come last, in their order."""

    def choice(event):
        return int(found[1]) if (found := _CHOICE.search(event.data)) else 1 << 30

    return [event.data for event in sorted(events, key=choice)]


def assert_resumes(server, route, body, whole, cut, key=None):
    """Resumes after the first `cut` events, and returns the stream that the client then has."""
    joined = whole[:cut] + stream(server, route, body, whole[cut - 1].id, key)
    assert by_choice(joined) == by_choice(whole), cut
    assert joined[-1] == whole[-1]
    return joined
