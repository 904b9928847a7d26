"""Drafts with a small model, on the step thread, while no step of the target's is in flight.

A turn is one batch that reads each sequence's new tokens, and then a batch for each further drafted
token, for as long as that pays. A token is sampled as the target will sample it, with the same
random number, so the two agree more often than independent draws would.

A sequence is read only once drafting for it would pay. If much of it is unread, that takes several
turns, and none of them makes a step longer than `Speculator.longest_step`.
"""

import math
import statistics
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from baton.backends.batch import Chunk, SampleRequest, StepOutput, make_batch
from baton.backends.drafting import CONTEXT_TOKENS, MOST_SEQUENCES, DraftNetwork
from baton.engine.costs import after_step, guess_costs
from baton.engine.engine import Engine
from baton.engine.speculation.drafts import MAX_DRAFT, Draft
from baton.engine.speculator import room_for_drafts
from baton.engine.state import Mode, SequenceState, SequenceStatus
from baton.protocol import sequence
from baton.protocol.cache_shape import CacheShape
from baton.protocol.workers import WorkerSpec
from baton.worker.drafting import payoff
from baton.worker.drafting.cache import DraftCache, Shadow

_FIRST_HOPE = 0.65  # the chance that a drafted token is right, until some have been seen
_RECENT_TOKENS = 24  # the hope is the mean chance of this many of the latest drafted tokens
# A network that was found not to pay is tried again in time, as its bad results fade.
_FORGETTING_TOKENS = 256  # after this many tokens with no draft, a sequence's misses count half
_FORGETTING_TURNS = 2000  # after this many steps with no turn, the network's cost counts half
_USUAL_ANSWER = 192  # an answer is expected to go on for this many tokens, or as many as it has


@dataclass(eq=False)
class Follower:
    """What the drafter keeps for one sequence."""

    seq: SequenceState
    shadow: Shadow
    start: int  # the position in the sequence of the shadow's first token
    cached: int  # how many of the shadow's tokens the prefix cache had at first
    drafted_at: int  # the sequence's length at its latest draft
    priors: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_TOKENS))

    @property
    def unread(self) -> int:
        shadow = self.shadow
        return len(self.seq.tokens) - self.start - (shadow.computed or self.cached)

    def hope(self) -> float:
        """The chance that its next drafted token is right."""
        chances = [self.seq.drafts.chance("model", prior) for prior in self.priors]
        mean = statistics.fmean([*chances, *[_FIRST_HOPE] * 4])
        idle = len(self.seq.tokens) - self.drafted_at
        return mean + max(0, _FIRST_HOPE - mean) * idle / (idle + _FORGETTING_TOKENS)


class Turn(NamedTuple):
    followers: list[Follower]
    hopes: dict[SequenceState, float]
    payoff: payoff.Payoff


@dataclass(eq=False)
class _Guess:
    """A draft in the making."""

    follower: Follower
    tokens: list[int] = field(default_factory=list)
    priors: list[float] = field(default_factory=list)
    reach: float = 1.0  # the chance that all of it is right

    def add(self, output: StepOutput) -> None:
        seq, prior = self.follower.seq, _prior(output)
        self.tokens += output.tokens
        self.priors.append(prior)
        self.follower.priors.append(prior)
        self.reach *= seq.drafts.chance("model", prior)

    @property
    def room(self) -> int:
        """How many more tokens it could have."""
        seq = self.follower.seq
        if self.tokens[-1] in seq.sampling.stop_ids:
            return 0
        return max(0, min(MAX_DRAFT, room_for_drafts(seq)) - len(self.tokens))


def _prior(output: StepOutput) -> float:
    """The chance that the target samples this token too, from the network's own probability.

    The line fits SmolLM2-135M drafting for SmolLM2-1.7B, greedy and sampled alike.
    """
    confidence = math.exp(logprob) if (logprob := output.logprobs[0].chosen) <= 0 else 0
    return 0.14 + 0.85 * confidence


class ModelDrafter:
    """Only the step thread uses it, except for `forget`."""

    def __init__(self, network: DraftNetwork, spec: WorkerSpec, *, on_gpu: bool) -> None:
        threads, size = spec.placement.threads, network.bytes_per_weight
        self.costs = guess_costs(network.config, threads, int(on_gpu), size)
        self._network, self._step_tokens = network, spec.limits.step_tokens
        self._cache = DraftCache(network.pages, CacheShape(network.config))
        self._context = min(CONTEXT_TOKENS, network.config.max_positions)
        self._followers: dict[SequenceState, Follower] = {}
        self._idle_turns = 0
        self._must_forget = False

    def forget(self) -> None:
        """Empties its prefix cache before its next turn."""
        self._must_forget = True

    def plan(self, engine: Engine) -> Turn | None:
        """A turn, if one would pay before the engine's next step. The caller holds its lock."""
        self._tidy()
        seqs = engine.decoding()
        if not 0 < len(seqs) <= MOST_SEQUENCES:
            return None
        if not (step := payoff.next_step(seqs, engine.speculator, engine.costs)):
            return None
        self._idle_turns += 1
        trust = _FORGETTING_TURNS / (_FORGETTING_TURNS + self._idle_turns)
        followers = [f for seq in seqs if room_for_drafts(seq) and (f := self._follow(seq))]
        hopes = {follower.seq: follower.hope() for follower in followers}
        each = trust * self._step_seconds(followers)
        if not (found := payoff.estimate(step, seqs, hopes, each)):
            return None

        def is_worth_reading(follower: Follower) -> bool:
            seq, length = follower.seq, len(follower.shadow.tokens)
            left = min(
                room_for_drafts(seq), max(_USUAL_ANSWER, len(seq.tokens) - seq.prompt_length)
            )
            saved = left * step.seconds() * found.saving / len(found.seqs)
            reading = trust * self.costs.prefill(length - follower.unread, length)
            return follower.unread <= MAX_DRAFT or reading < saved

        chosen = [f for f in followers if f.seq in found.seqs and is_worth_reading(f)]
        chosen = [follower for follower in chosen if self._cache.has_room(follower.shadow)]
        return Turn(chosen, hopes, found) if chosen else None

    def run(self, turn: Turn) -> dict[SequenceState, Draft]:
        """It needs no lock, since only the step thread adds tokens to a running sequence."""
        began, self._idle_turns = time.monotonic(), 0
        growing = guesses = self._read(turn)
        while growing := self._worth_growing(turn, guesses, growing, time.monotonic() - began):
            growing = self._grow(growing)
        drafts = {}
        for guess in guesses:
            seq = guess.follower.seq
            guess.follower.drafted_at = len(seq.tokens)
            drafts[seq] = Draft("model", len(seq.tokens), guess.tokens, guess.priors)
        return drafts

    def audit(self) -> None:
        self._cache.audit(follower.shadow for follower in self._followers.values())

    # Following sequences

    def _tidy(self) -> None:
        for seq in [seq for seq in self._followers if seq.status is not SequenceStatus.RUNNING]:
            self._cache.release(self._followers.pop(seq).shadow)
        if self._must_forget:
            self._must_forget = False
            self._cache.pool.forget()
        self._cache.pool.events.clear()  # no router follows this cache

    def _follow(self, seq: SequenceState) -> Follower | None:
        """Brings the sequence's shadow up to date.

        A long one starts at a multiple of half the context, where a later turn's starts too.
        """
        stride = max(1, self._context // 2)
        start = stride * max(0, math.ceil((len(seq.tokens) + MAX_DRAFT - self._context) / stride))
        return self._follow_from(seq, start, seq.keys[0]) if start < len(seq.tokens) else None

    def _follow_from(self, seq: SequenceState, start: int, root_key: bytes) -> Follower:
        follower, vocab = self._followers.get(seq), self._network.config.vocab
        kept = follower if follower and follower.start == start else None
        known = start + (len(kept.shadow.tokens) if kept else 0)
        new = [token if token < vocab else 0 for token in seq.tokens[known:]]
        if kept:
            kept.shadow.tokens += new
            return kept
        if follower:
            self._cache.release(follower.shadow)
        own = replace(seq.sampling, vocab=min(seq.sampling.vocab, vocab), logprobs=0)
        own = replace(own, grammar=None, prompt_logprobs=None)
        shadow = Shadow.of(seq.leg, sequence.Sequence(tuple(new), own), root_key)
        shadow.mode = Mode.RUN
        follower = Follower(seq, shadow, start, self._cache.match(shadow), len(seq.tokens))
        if former := self._followers.get(seq):
            follower.priors, follower.drafted_at = former.priors, former.drafted_at
        self._followers[seq] = follower
        return follower

    # A turn

    def _read(self, turn: Turn) -> list[_Guess]:
        """Reads new tokens, and starts a draft for each sequence that it has then read whole."""
        step, chunks = turn.payoff.step, dict[Follower, Chunk]()
        seconds, rows = step.longest - step.seconds() - self.costs.step, self._step_tokens
        for follower in sorted(turn.followers, key=lambda each: each.unread):
            position = len(follower.shadow.tokens) - follower.unread
            each = self.costs.prefill(position, position + 1)
            budget = max(int(min(rows, seconds / each)), 0 if chunks else 2)
            if budget and (chunk := self._cache.read(follower.shadow, budget, _draw(follower))):
                chunks[follower] = chunk
                seconds, rows = seconds - each * len(chunk.tokens), rows - len(chunk.tokens)
        guesses = []
        outputs = self._compute(chunks)
        for (follower, chunk), output in zip(chunks.items(), outputs, strict=True):
            self._cache.commit(follower.shadow, chunk.position + len(chunk.tokens))
            if output.tokens:
                guesses.append(_Guess(follower))
                guesses[-1].add(output)
        return guesses

    def _worth_growing(
        self, turn: Turn, guesses: list[_Guess], growing: list[_Guess], spent: float
    ) -> list[_Guess]:
        """The most drafts that more tokens would pay for, taking the likeliest first."""
        reaches = {
            guess: payoff.expected_reaches(turn.hopes[guess.follower.seq], guess.room, guess.reach)
            for guess in growing
            if guess.room
        }
        ranked = sorted(reaches, key=lambda guess: -reaches[guess][0])
        rows = sum(len(guess.tokens) for guess in guesses)
        while ranked:
            seconds = self._step_seconds([guess.follower for guess in ranked])
            if turn.payoff.is_worth([reaches[guess] for guess in ranked], seconds, rows, spent):
                break
            ranked.pop()
        return ranked

    def _grow(self, guesses: list[_Guess]) -> list[_Guess]:
        """Adds a token to each draft that there are pages for, and returns those."""
        chunks, grown = dict[Follower, Chunk](), []
        for guess in guesses:
            follower, drafted = guess.follower, guess.tokens
            if chunk := self._cache.look_ahead(follower.shadow, drafted, _draw(follower, drafted)):
                chunks[follower] = chunk
                grown.append(guess)
        for guess, output in zip(grown, self._compute(chunks), strict=True):
            guess.add(output)
        return grown

    def _compute(self, chunks: dict[Follower, Chunk]) -> list[StepOutput]:
        if not chunks:
            return []
        began, outputs = time.monotonic(), self._forward(chunks)
        self.costs = after_step(self.costs, chunks.values(), time.monotonic() - began, own_share=1)
        return outputs

    def _forward(self, chunks: dict[Follower, Chunk]) -> list[StepOutput]:
        batch = make_batch(list(chunks.values()), self._network.config)
        return self._network.submit(batch).result()

    def _step_seconds(self, followers: list[Follower]) -> float:
        return self.costs.decode(len(followers), sum(len(f.shadow.tokens) for f in followers))


def _draw(follower: Follower, drafted: Sequence[int] = ()) -> SampleRequest:
    """The draw that the target will make after these drafted tokens."""
    seq, sampling = follower.seq, follower.shadow.sampling
    history = [*seq.tokens, *drafted] if sampling.penalises else []
    return SampleRequest(sampling, len(seq.tokens) + len(drafted), seq.prompt_length, history)
