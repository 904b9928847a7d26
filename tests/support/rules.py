"""A simulation that checks the design's rules after every event, and counts what it has seen."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter

from msgspec.structs import replace

from baton.engine.state import SequenceStatus
from baton.protocol.cache_shape import CacheShape
from baton.protocol.media import page_marks
from baton.protocol.messages import Cancel, Released, Reserved, Run, Token
from baton.protocol.model import PAGE_TOKENS, Fingerprint
from baton.protocol.pages import page_keys, part_key, root_key
from baton.protocol.sequence import LegId, Sequence
from baton.router.handoff import Began, Ended, Fail, Phase, Publish
from baton.router.legs import Send
from tests.support.simulation import (
    MODELS,
    Simulation,
    inputs,
    pooled,
    right_answer,
    running_hashes,
    state_page,
)
from tests.support.simulation.arithmetic import in_table


@dataclass
class Watched:
    """What the rules know of one sequence on one frontend."""

    item: Sequence
    answer: list[int]
    hashes: list[int]  # of its prompt and answer
    holder: LegId | None = None  # the leg that was told to run and has not been stopped
    last_leg: LegId | None = None  # the one that gave its latest token
    deaths: int = 0  # of its holders since its last token
    is_aborted: bool = False
    has_ended: bool = False


class CheckedSimulation(Simulation):
    def __init__(self, *workers, config=MODELS["plain"], **options):
        self.config, self.shape = config, CacheShape(config)
        self.seen = defaultdict(int)
        self.watched = defaultdict(dict)  # by frontend and number
        self._digest = Fingerprint("w", config).digest()
        self._contents = {}  # of a block's pages, by its key
        self._drafts = {}  # by leg, how many were checked and how many accepted
        self._reserved, self._published, self._granted = set(), set(), set()
        super().__init__(*workers, **options)

    @property
    def items(self):
        return {number: each.item for number, each in self.watched[self.frontend.name].items()}

    @property
    def answers(self):
        return {number: each.answer for number, each in self.watched[self.frontend.name].items()}

    def of(self, leg):
        return self.watched[leg.frontend][leg.sequence]

    def submit_prompts(self, prompts):
        seqs = super().submit_prompts(prompts)
        for seq, item in zip(seqs, chain(*prompts), strict=True):
            tokens = [*item.prompt, *(answer := right_answer(item))]
            state = running_hashes(inputs(tokens, 0, item.media), item.scope)
            self.watched[self.frontend.name][seq.number] = Watched(item, answer, state)
            keys = page_keys(root_key(self._digest, item.scope), tokens, page_marks(item.media))
            for page, key in enumerate(keys):
                self._expect(key, state[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS])
        return seqs

    def _expect(self, key, hashes):
        parts = [[in_table(hashes, table) for table in group.tables] for group in self.shape.groups]
        parts.append([state_page(hashes[-1], i) for i in range(self.shape.state_pages)])
        self._contents |= {part_key(key, part): each for part, each in enumerate(parts)}

    def abort(self, number):
        self.watched[self.frontend.name][number].is_aborted = True
        self.router.abort(number, self.now)

    def fence(self, link):
        legs = link.frontend.router.workers[link.worker.info.id].legs
        for number in {leg.id.sequence for leg in legs if leg.computing is not None}:
            self.watched[link.frontend.name][number].deaths += 1
        super().fence(link)

    def cut(self, link):
        super().cut(link)
        assert not link.worker.legs_of(link.frontend), "a frontend's leg outlives its connection"

    def finish(self):
        super().finish()
        for name, frontend in self.frontends.items():
            for number, each in self.watched[name].items():
                assert each.has_ended
                assert each.is_aborted or number in frontend.endings

    def _to_frontend(self, link, message):
        if isinstance(message, Released):
            self._stop(message.leg)
        elif isinstance(message, Reserved):
            self.seen["taker with an adapter"] += bool(self.of(message.leg).item.scope.adapter)
            self._reserved.add(message.leg)
        return super()._to_frontend(link, message)

    def _grant(self, frontend, ticket, name):
        was_over = ticket.sequence not in frontend.router.seqs
        if super()._grant(frontend, ticket, name):
            assert ticket not in self._granted, "a ticket is granted twice"
            assert frontend.router.seqs[ticket.sequence].holder.worker.info.id == name
            self._granted.add(ticket)
            self.seen["claim granted"] += 1
        elif ticket in self._granted:
            self.seen["claim repeated"] += 1
        else:
            self.seen["claim cancelled" if was_over else "claim refused"] += 1

    def plan(self, worker, rows=()):
        plan = super().plan(worker, rows)
        if not plan:
            return plan
        together = [*worker.plan, *plan]
        assert len(together) == 1 or not any(s.isolated for s in together), "a suspect has company"
        if any(chunk.drafts for chunk in (*worker.plan.values(), *plan.values())):
            assert worker.info.limits.speculate, "a worker drafts though it was told not to"
            assert not (worker.plan and plan), "drafts overlap another step"
        self.seen["adapters share a step"] += len({s.scope.adapter for s in plan} - {""}) > 1
        self.seen["frontends share a step"] += len({s.leg.frontend for s in plan}) > 1
        self.seen["texts share a step"] += len(plan) > 1 and not self.config.causal
        for seq, chunk in plan.items():
            assert not seq.deferred, "a command is kept waiting"
            end = chunk.position + len(chunk.tokens)
            assert end <= self.of(seq.leg).item.kv_tokens
            for span in seq.media if self.config.bidirectional_media else ():
                assert not span.start < end < span.end, "a chunk ends inside a span"
                self.seen["start inside a span"] += span.start < chunk.position < span.end
            self.seen["window moved"] += any(table.first for table in seq.tables)
            if seq.state and seq.state.current:
                self.seen["snapshot hit"] += seq.state.current.was_hit
            if chunk.copies:
                is_tail = any(span.end == chunk.position for span in seq.media)
                self.seen["tail" if is_tail else "forked page"] += 1
                self.seen["copy planned ahead"] += bool(worker.plan)
            if seq in worker.plan:
                self.seen[f"{'token' if chunk.tokens[0] < 0 else 'prompt'} planned ahead"] += 1
        return plan

    def load_adapter(self, worker):
        self.seen["adapter replaced"] += worker.adapters_loaded > worker.info.limits.max_loras
        return super().load_adapter(worker)

    def use_tier(self, worker):
        moved = super().use_tier(worker)
        for tier in worker.tiers.values() if moved else ():
            assert tier.blocks.items() <= self._contents.items(), "a stored block is wrong"
        return moved

    def sample(self, worker):
        super().sample(worker)
        for row, (seq, chunk) in enumerate(worker.plan.items()):
            if chunk.sample and row not in worker.draws:
                self.seen["late mask, planned ahead" if chunk.tokens[0] < 0 else "late mask"] += 1
            self.seen["row after a stop"] += seq.status is SequenceStatus.STOPPED
            self.seen["command waits for two steps"] += bool(seq.deferred) and chunk.tokens[0] < 0

    def record(self, worker, plan, outputs):
        for (seq, chunk), output in zip(plan.items(), outputs, strict=True):
            if chunk.drafts:
                self._count_drafts(worker, seq, chunk, output.tokens)
        super().record(worker, plan, outputs)

    def _count_drafts(self, worker, seq, chunk, tokens):
        count, seen = len(chunk.drafts), self.seen
        accepted = len(tokens) - 1  # -1 if the step gave no token at all
        is_cut_short = tokens == tuple(chunk.drafts[: len(tokens)])  # by a late mask
        checked = max(accepted, 0) if is_cut_short else count
        before = self._drafts.get(seq.leg, (0, 0))
        self._drafts[seq.leg] = before[0] + checked, before[1] + max(accepted, 0)
        fate = {count: "all", 0: "none"}.get(accepted, "some")
        seen[f"drafts: {fate} right"] += accepted >= 0
        seen["drafts: over a page's end"] += chunk.position % PAGE_TOKENS + count >= PAGE_TOKENS
        if seq.sampling.grammar:
            masks = "every mask" if len(seq.draft_masks) >= count else "some masks"
            seen[f"drafts with {masks if accepted >= 0 else 'no mask'}"] += 1
        seen["drafts with media"] += bool(seq.media)
        seen["drafts with a lease"] += worker.engine.has_lease(seq.leg)
        seen["drafts with a command waiting"] += bool(seq.deferred)
        seen["drafts from a prediction"] += seq.drafts.planned.source == "prediction"

    def _stop(self, leg):
        if self.of(leg).holder == leg:
            self.of(leg).holder = None

    def _changed(self, worker):
        super()._changed(worker)
        pool, slots = worker.engine._cache.pool, worker.engine._adapters
        if slots._lines:
            self.seen["no slot for an adapter"] += not slots._lines.keys() <= slots._slots.keys()
        for page in pool._free:  # so that reading one is noticed, even if it is not used again
            worker.memory[page] = [-1] * PAGE_TOKENS
        for key, block in pool._by_key.items():
            contents = [worker.memory[page] for page in block.pages]
            assert contents == self._contents[key], "a published page is wrong"
        if worker.plan:
            self._check_steps_in_flight(worker)
        self._check_leases(worker)

    def _check_leases(self, worker):
        """A released sequence lends only right rows and the right state, whether or not read."""
        for leg, lease in worker.engine._cache.leases._pinned.items():
            if lease.from_cache:
                continue
            hashes = self.of(leg).hashes[: lease.tokens]
            for (part, page), block in lease.blocks.items():
                if part == self.shape.state_part:
                    right = [state_page(hashes[-1], i) for i in range(len(block.pages))]
                else:
                    rows = hashes[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
                    right = [in_table(rows, t) for t in self.shape.groups[part].tables]
                lent = [worker.memory[each][: len(right[0])] for each in block.pages]
                assert lent == right, "a leased page is wrong"
            drafted, accepted = self._drafts.get(leg, (0, 0))
            self.seen["lease after wrong drafts"] += drafted > accepted

    def _check_steps_in_flight(self, worker):
        """They use only pinned pages, and nothing else has a page that one of them writes."""
        cache, writers = worker.engine._cache, {}
        for seq, chunk in [*worker.plan.items(), *(worker.ahead or {}).items()]:
            held = {p: block for block in seq.blocks() + seq.copy_sources for p in block.pages}
            used = {*chunk.pages, *(source for source, _ in chunk.copies)}
            assert used <= held.keys(), "a page in flight was given up"
            tables, _, written = worker.pages_of(chunk)
            before_drafts = written[: len(chunk.drafts) * self.shape.state_pages]
            assert all(chunk.pages.count(page) == 1 for page in before_drafts), "a state is lost"
            first = chunk.position // PAGE_TOKENS
            written += [page for pages in tables for n, page in pages.items() if n >= first]
            for page in written:
                assert writers.setdefault(page, seq) is seq, "a page has two writers"
                assert not held[page].key, "a page in flight is published"
        lent = *cache.pulls.held_blocks(), *cache.leases.held_blocks()
        taken = {page for block in lent for page in block.pages}
        assert taken.isdisjoint(writers), "a page in flight is lent or pulled into"

    def _collect_from_router(self, frontend):
        super()._collect_from_router(frontend)
        self._check_loads(frontend.router)

    def _act(self, frontend, action):
        super()._act(frontend, action)
        match action:
            case Send(command=Run(leg=leg) as run):
                assert not self.of(leg).holder, "a sequence has two holders"
                self.of(leg).holder = leg
                self.seen["alone"] += run.isolated
            case Send(command=Cancel(leg=leg)):
                self._stop(leg)
            case Token():
                self._check_token(frontend, action)
            case Publish(ticket=ticket):
                taker = replace(ticket, epoch=ticket.epoch + 1)  # it opens just after the stand-in
                assert taker in self._reserved, "a ticket comes before the reservation"
                self.seen["ticket published again"] += ticket in self._published
                self.seen["ticket after a death"] += bool(self.of(ticket).deaths)
                self._published.add(ticket)
            case Began(leg=leg):
                self.seen[f"leg: {leg.reason.cause}"] += 1
                self.seen["loan"] += leg.fetches_prefix
            case Fail(sequence=number, error=error):
                self._check_failure(self.watched[frontend.name][number], error)
            case Ended(seq=seq):
                watched = self.watched[frontend.name][seq.number]
                assert not watched.has_ended, "a sequence has two endings"
                watched.has_ended = True
                self.seen["fetched"] += any(leg.counts.fetched for leg in seq.legs)
                if frontend.endings.get(seq.number) in (["stop"], ["length"]):
                    last = next(leg for leg in seq.legs if leg.id == watched.last_leg)
                    counts = last.counts.drafted, last.counts.accepted
                    assert counts == self._drafts.get(last.id, (0, 0)), "drafts are miscounted"

    def _check_failure(self, watched, error):
        if "it is broken" in str(error):
            assert watched.item.scope.adapter == "broken", "a failed load harms another"
            self.seen["failed load"] += 1
        else:
            assert error.status == 500, error
            assert watched.deaths >= 3, "a sequence is failed before its third death"
            self.seen["failed"] += 1

    def _check_token(self, frontend, token):
        watched, output = self.of(token.leg), frontend.output[token.leg.sequence]
        item, answer, count = watched.item, watched.answer, len(output)
        assert not watched.has_ended, "a token follows the ending"
        assert token.leg == watched.holder, "a token is not from the holder"
        assert output == answer[:count], "a token is wrong"
        assert bool(token.finish) == (count == len(answer)), "the ending is misplaced"
        if item.sampling.reduction:
            rows = len(item.prompt) - item.unpooled
            assert token.reduced == pooled(item.prompt, item.second_segment, rows)
        if count == 1 and item.sampling.prompt_logprobs is not None:
            assert frontend.scores[token.leg.sequence] == watched.hashes[: len(item.prompt) - 1]
        watched.deaths, watched.last_leg = 0, token.leg
        self.seen["token"] += 1

    def _check_loads(self, router):
        legs = {state: set() for state in router.workers.values()}
        leases, queued = set(), []
        for seq in router.seqs.values():
            assert (seq.holder is None) == (seq.phase is Phase.UNPLACED)
            for leg in (seq.holder, seq._taker, seq._lender, *seq.encodes._legs.values()):
                if leg:
                    (legs[leg.worker] if leg.closed is None else leases).add(leg)
            if len(seq.output) == len(seq._sequence.output):
                queued.append(seq)
        limits = router._limits
        assert queued == list(limits.queued)
        assert limits.queued_tokens == sum(map(itemgetter(1), limits.queued.values()))
        for state, own in legs.items():
            streams, tokens = set(), 0
            for leg in own:
                if leg.stage in ("decode", "both"):
                    streams.add(leg)
                    tokens += leg.length + leg.tokens
            is_counted = state.legs == own and state.streams == streams
            assert is_counted, "a load is miscounted"
            assert state.context_tokens == tokens
            if state.prompts or state.encoding or state.backlog:
                assert own.issuperset([*state.prompts, *state.encoding])
                assert math.isclose(state.backlog, sum(state.prompts.values()), abs_tol=1e-9)
            if state.leases:
                assert state.leases <= leases
                leases -= state.leases
        assert not leases, "a lease is not counted"
