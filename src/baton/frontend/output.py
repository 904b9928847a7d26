"""Turns a request's tokens into text: detokenises them and applies stop strings.

`OutputProcessor.next` yields a `Delta` for each token. Streamed and whole replies are built from
the same deltas, so they always agree. api/sse.py sends them.
"""

import asyncio
from collections.abc import Container
from itertools import islice
from typing import Literal, NamedTuple

from baton.errors import RequestError
from baton.frontend.admission import AdmittedRequest
from baton.frontend.context import KnownOutput
from baton.frontend.fingerprint import system_fingerprint
from baton.frontend.origin import Origin
from baton.frontend.replay import NO_LEG, Replay
from baton.protocol.messages import Token
from baton.protocol.sequence import Finish, LegId, Logprobs, Sequence, TokenCounts
from baton.protocol.workers import WorkerInfo
from baton.router.dispatcher import Dispatcher, Stream
from baton.router.handoff import RoutedSequence
from baton.telemetry.usage import cached_tokens, expansion
from baton.text.detokenizer import Detokenizer
from baton.text.stops import StopScanner
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.tools.parser import OutputParser

FinishReason = Finish | Literal["abort"]
_REPLAYED_AT_ONCE = 256  # known tokens, between two turns of the event loop


class Delta(NamedTuple):
    """What one token adds to one choice."""

    choice: int  # the choice's index, counted across all prompts
    token: Token | None  # None if the choice ended without a token, as on an abort
    text: str  # new text that is known not to be part of a stop string
    offset: int  # of the token, in the choice's text
    first: bool
    finish: FinishReason | None
    stop: str | int | None  # the stop string or stop token that ended the choice

    def stop_reason(self, stop_ids: Container[int]) -> str | int | None:
        """`stop_ids` are the request's. As in vLLM, the model's EOS is not reported as a reason."""
        return self.stop if isinstance(self.stop, str) or self.stop in stop_ids else None


class _Choice:
    """The detokeniser and stop-string state of one sequence."""

    def __init__(
        self, index: int, sequence: Sequence, admitted: AdmittedRequest, tokenizer: Tokenizer
    ) -> None:
        self.ended = False
        self.tokens = 0
        self._index = index
        self._admitted = admitted
        self._min_tokens = sequence.sampling.min_tokens
        self._detokenizer = Detokenizer(
            tokenizer, sequence.prompt if admitted.continues else (), admitted.shown
        )
        self._scanner = StopScanner(admitted.stops, keep=admitted.keeps_stop)
        self._offset = 0
        self._tokenizer = tokenizer
        # The ranges of hidden special tokens in the scanner's text, relative to its next output.
        self._hidden: list[tuple[int, int]] = []

    def read(self, token: Token | None) -> Delta:
        first = self.tokens == 0
        finish: FinishReason | None = token.finish if token else "abort"
        stop: str | int | None = None
        decoded = ""
        if token and self._admitted.drops_token:
            token, finish = None, "length"
        if token:
            self.tokens += 1
            stop = token.id if finish == "stop" else None
            if stop is None or self._admitted.keeps_stop:
                decoded = self._detokenizer.add(token.id)
        if finish:
            decoded += self._detokenizer.flush()
        text = decoded
        if self.tokens > self._min_tokens and self._admitted.stops:
            text = self._scan(decoded, token.id if token and stop is None else None, bool(finish))
        if self._scanner.found:
            finish, stop = "stop", self._scanner.found
        self.ended = bool(finish)
        offset, self._offset = self._offset, self._offset + len(decoded)
        return Delta(self._index, token, text, offset, first, finish, stop)

    def _scan(self, decoded: str, token: int | None, is_last: bool) -> str:
        """Returns the text that is known to come before any stop string.

        A special token has no text, but a stop string may contain its spelling. In that case the
        spelling is given to the scanner, and removed from the result unless it is part of a stop
        string that is kept.
        """
        scanner, hidden = self._scanner, self._hidden
        if token in self._tokenizer.special_ids and token not in self._admitted.shown:
            assert token is not None
            spelling = self._tokenizer.spell(token)
            if any(spelling in stop for stop in self._admitted.stops):
                start = len(scanner.flush()) + len(decoded)
                hidden.append((start, start + len(spelling)))
                decoded += spelling
        text = scanner.add(decoded)
        if is_last and not scanner.found:
            text += scanner.flush()
        if not hidden:
            return text
        end = len(text) - len(scanner.found or "") * self._admitted.keeps_stop
        shown = list(text)
        for start, stop in hidden:
            for at in range(max(start, 0), min(stop, end)):
                shown[at] = ""
        self._hidden = [(a - len(text), b - len(text)) for a, b in hidden if b > len(text)]
        return "".join(shown)


def computing_workers(dispatcher: Dispatcher) -> list[WorkerInfo]:
    return [w.info for w in dispatcher.router.workers.values() if w.info.role != "encode"]


class OutputProcessor:
    """Submits a request's sequences, and reads their tokens. Always call `abort` at the end."""

    cancelled = False  # whether a user aborted it by its id
    alias: str | None = None  # with --passthrough, the id that vLLM gave the request
    refusal: RequestError | None = None  # vLLM's error, or the one given to `fail`

    def __init__(
        self,
        origin: Origin,
        admitted: AdmittedRequest,
        tokenizer: Tokenizer,
        dispatcher: Dispatcher,
        known: KnownOutput = (),
    ) -> None:
        """`next` gives the deltas of the `known` tokens first, as if they were new."""
        self.origin = origin
        self.id = origin.id
        self.admitted = admitted
        self.choices_per_prompt = len(admitted.prompts[0])
        sequences = [sequence for choices in admitted.prompts for sequence in choices]
        self._choices = [_Choice(i, each, admitted, tokenizer) for i, each in enumerate(sequences)]
        self._open = len(sequences)
        self.sent_tokens = sum(len(choices[0].prompt) for choices in admitted.prompts)
        self.completion_tokens = 0
        # By prompt. They arrive with the first token of its first choice, before any other token.
        self.prompt_logprobs: dict[int, list[Logprobs]] = {}
        self.reduced: dict[int, bytes] = {}
        # Each leg's counts at its last token that is part of the answer. A step may give more.
        self._predicted: dict[LegId, TokenCounts] = {}
        self._legs: set[LegId] = {NO_LEG}  # those that have given a token
        self.workers: dict[str, WorkerInfo] = {}  # one of each arithmetic class that took part
        self.system_fingerprint: str | None = None  # known from the first token on
        self._dispatcher = dispatcher
        replay = Replay(sequences, known)
        self._replayed = iter(replay) if replay.length else None
        if self._replayed:
            self.stream = self._submit_rest(replay)
        else:
            self.stream = dispatcher.submit(admitted.prompts, admitted.payloads, admitted.adapter)

    def _submit_rest(self, replay: Replay) -> Stream:
        admitted, size, indices = self.admitted, self.choices_per_prompt, range(len(self._choices))
        rest = list(map(replay.continued, indices))
        workers = computing_workers(self._dispatcher)
        is_open = not all(map(replay.is_whole, indices))
        if (
            is_open
            and (what := rest[0].history)
            and not all("recall" in w.abilities for w in workers)
        ):
            message = f"this server's workers cannot continue {what}; send the request anew"
            raise RequestError(message, status=409, code="cannot_resume")
        for worker in workers:
            self._note_worker(worker)
        prompts = [rest[first : first + size] for first in indices[::size]]
        stream = self._dispatcher.submit(prompts, admitted.payloads, admitted.adapter)
        for index in filter(replay.is_whole, reversed(indices)):
            self._dispatcher.abort(stream, index)
        return stream

    @property
    def finished(self) -> bool:
        return self._open == 0

    @property
    def prompt_tokens(self) -> int:
        return self.sent_tokens + sum(map(expansion, self._first_choices))

    @property
    def cached_tokens(self) -> int:
        return sum(map(cached_tokens, self._first_choices))

    @property
    def prediction_tokens(self) -> tuple[int, int]:
        """Of the prediction's tokens that were checked, those in the answer and the others."""
        accepted = sum(counts.accepted_predicted for counts in self._predicted.values())
        return accepted, sum(counts.predicted for counts in self._predicted.values()) - accepted

    @property
    def _first_choices(self) -> list[RoutedSequence]:
        return self.stream.seqs[:: self.choices_per_prompt]

    def prompt_of(self, index: int) -> tuple[int, ...]:
        return self.admitted.prompts[index // self.choices_per_prompt][0].prompt

    def parser(self, choice: int = 0) -> OutputParser:
        """A parser for one choice of a chat. Its calls' ids derive from the response's."""
        assert self.admitted.rendered
        return self.admitted.rendered.parser(id_seed=f"{self.id}/{choice}")

    def abort(self) -> None:
        """Stops the work. Each unfinished choice gets a last delta, with the reason `abort`."""
        self._dispatcher.abort(self.stream)

    def fail(self, error: RequestError) -> None:
        """Aborts the request, and makes `next` raise `error`."""
        self.abort()
        self.stream.discard(error)
        self.refusal, self._replayed = error, None

    async def next(self) -> list[Delta]:
        """Waits for tokens, and returns a delta for each.

        Tokens after a choice's end are dropped.
        """
        deltas = []
        for index, token in await (self._next_known() if self._replayed else self.stream.next()):
            if (choice := self._choices[index]).ended:
                continue
            if token and token.leg not in self._legs:
                self._legs.add(token.leg)
                for leg in self.stream.seqs[index].legs:
                    if leg.stage != "encode":
                        self._note_worker(leg.worker.info)
            if token and token.prompt_logprobs is not None:
                self.prompt_logprobs[index // self.choices_per_prompt] = token.prompt_logprobs
            if token and token.reduced:
                self.reduced[index] = token.reduced
            if token and token.counts and token.counts.predicted:
                self._predicted[token.leg] = token.counts
            deltas.append(delta := choice.read(token))
            self.completion_tokens += delta.token is not None
            if delta.finish:
                self._open -= 1
                # Close the sequence's legs before the client sees the end of the reply.
                self._dispatcher.abort(self.stream, index)
        return deltas

    async def _next_known(self) -> list[tuple[int, Token | None]]:
        await asyncio.sleep(0)
        if tokens := list(islice(self._replayed or (), _REPLAYED_AT_ONCE)):
            return tokens
        self._replayed = None
        return await self.stream.next()

    def _note_worker(self, info: WorkerInfo) -> None:
        """Updates `system_fingerprint`, which can change again only with --allow-mixed."""
        if info.arithmetic not in self.workers:
            self.workers[info.arithmetic] = info
            adapter = self.admitted.adapter.digest if self.admitted.adapter else ""
            self.system_fingerprint = system_fingerprint(self.workers.values(), adapter)

    async def whole(self) -> list[list[Delta]]:
        """Waits for the request to finish, and returns each choice's deltas."""
        choices: list[list[Delta]] = [[] for _ in self._choices]
        while not self.finished:
            for delta in await self.next():
                choices[delta.choice].append(delta)
        return choices
