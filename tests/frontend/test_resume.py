"""The parts of resuming that need no server: lanes, the id's format and the known tokens."""

import asyncio
import random
import tracemalloc
from itertools import count

import anthropic._streaming
import openai._streaming
import pytest
from msgspec import msgpack

from baton.api import sse
from baton.frontend.admission import AdmittedRequest
from baton.frontend.output import Delta
from baton.frontend.replay import NO_LEG
from baton.frontend.resume import known
from baton.frontend.resume.attempt import Attempt
from baton.frontend.resume.lanes import MAX_LANES, Lanes, lane_count, lane_of
from baton.protocol.messages import Token
from baton.protocol.sequence import LegId, Logprobs, Sampling, Sequence


def delta(choice, at, *, last=False):
    return Delta(choice, Token(NO_LEG, 1 + at, 7), "", at, at == 0, "stop" if last else None, None)


def released(lanes, lengths, chance):
    """The deltas of choices with these lengths, which arrive at random."""
    order = [choice for choice, length in enumerate(lengths) for _ in range(length)]
    chance.shuffle(order)
    places = [count() for _ in lengths]
    arriving = [delta(c, at := next(places[c]), last=at + 1 == lengths[c]) for c in order]
    return [each for arrived in arriving for each in lanes.release([arrived])]


@pytest.mark.parametrize(("prompts", "n"), [(1, 3), (20, 1), (3, 7), (2, 70)])
def test_the_lanes_counts_name_the_same_deltas_in_any_timing(prompts, n):
    chance, choices = random.Random(n), prompts * n
    lengths = [chance.randint(1, 3) for _ in range(choices)]
    first = released(Lanes(choices, n), lengths, chance)
    assert len(first) == sum(lengths)
    sent = [0] * lane_count(choices)
    for cut, last in enumerate(first, 1):
        sent[lane_of(last.choice)] += 1
        again = released(Lanes(choices, n, sent), lengths, chance)
        assert (set(again[:cut]), len(again)) == (set(first[:cut]), len(first))


def test_a_slow_choice_holds_back_only_its_lane():
    others = [delta(choice, at) for at in range(3) for choice in range(1, 64)]
    assert set(Lanes(64, 64).release(others)) == {d for d in others if d.choice % MAX_LANES}


def test_an_id_of_version_1_keeps_its_meaning():
    body = {"prompt": "Hi", "stream": True}
    attempt = Attempt("cmpl-", body, "", "1.azbKAyAF1X8lOPpASCwDJlETio8xGFC0YWJjZA.3.123456789abc")
    attempt.check_prompt(AdmittedRequest([[Sequence((1, 2), Sampling(16, 100, temperature=1.0))]]))
    assert (attempt.origin.id, attempt.origin.sampling_seed(0)) == (
        "cmpl-29d697c89631f0be626277abd8936609",
        13027631592149258575,
    )


async def test_known_tokens_are_bounded_for_each_user_by_size_and_age(monkeypatch):
    monkeypatch.setattr(known, "MAX_BYTES", 2500)
    monkeypatch.setattr(known, "_EXPIRY_SECONDS", 0)
    streams = known.KnownStreams()

    def run(user, name):
        sequence = Sequence((1,), Sampling(100, 100), request=name, user=user)
        stream = streams.begin(AdmittedRequest([[sequence]]), b"")
        streams.add(stream, [delta(0, at) for at in range(100)] * 2)

    for user, name in ["ba", "ab", "ac", "ad"]:
        run(user, name)
    assert [bool(streams.find(*each, b"")) for each in ("ba", "ab", "ac", "bd")] == [1, 0, 1, 0]
    assert list(streams.find("a", "d", b"").choices[0]) == [7] * 100
    monkeypatch.setattr(known, "MAX_SECONDS", 0)
    await asyncio.sleep(0.001)  # the timer that was due first has run
    assert [streams.find(*each, b"") for each in ("ba", "ad")] == [None, None]


@pytest.mark.parametrize(("length", "top"), [(1, None), (500, None), (50, 0), (50, 20)])
async def test_known_tokens_count_for_about_their_real_size(length, top):
    sampling, streams = Sampling(length, 1000, logprobs=top), known.KnownStreams()
    scores = None if top is None else Logprobs(-0.5, [(999, -0.5)] * top, 1)
    sent = [Token(LegId("frontend-1", 999, 1), 1 + at, 999, None, scores) for at in range(length)]
    wire, counted = msgpack.encode(sent), 0
    tracemalloc.start()
    try:
        for number in range(30):
            sequence = Sequence((1,), sampling, request=f"chatcmpl-{number:032}")
            stream = streams.begin(AdmittedRequest([[sequence]]), number.to_bytes(4))
            for token in msgpack.decode(wire, type=list[Token]):
                streams.add(stream, [Delta(0, token, "", 0, False, None, None)])
            counted += stream.size
        real, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.5 < real / counted < 1.2


@pytest.mark.parametrize("sdk", [openai._streaming, anthropic._streaming])
def test_an_sdk_takes_no_comment_for_an_event(monkeypatch, sdk):
    monkeypatch.setattr(sse, "KEEPALIVE_SECONDS", 0)
    sent = []

    async def send(message):
        sent.append(message.get("body", b""))

    async def main():
        async with (stream := sse.EventStream(send, has_ids=True)).open():
            for number in (1, 2):
                await stream.write(b"data: %d\nid: %d\n\n" % (number, number))
                while not sent[-1].startswith(b":"):  # noqa: ASYNC110
                    await asyncio.sleep(0)

    asyncio.run(main())
    assert [event.data for event in sdk.SSEDecoder().iter_bytes(iter(sent))] == ["1", "2"]
