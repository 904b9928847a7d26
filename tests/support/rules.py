"""A simulation that checks the design's rules after every event, and counts what it has seen."""

import math
from collections import Counter
from itertools import chain

from baton.engine.state import SequenceStatus
from baton.protocol.cache_shape import CacheShape
from baton.protocol.media import page_marks
from baton.protocol.messages import Cancel, Released, Reserved, Run, Token
from baton.protocol.model import PAGE_TOKENS, Fingerprint
from baton.protocol.pages import page_keys, part_key, root_key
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


class CheckedSimulation(Simulation):
    def __init__(self, *workers, config=MODELS["plain"], **options):
        self.config, self.shape = config, CacheShape(config)
        self.seen = Counter()
        self.items, self.answers = {}, {}
        self.aborted, self.ended = set(), set()
        self._contents = {}  # of a block's pages, by its key
        self._hashes = {}  # of each sequence's prompt and answer
        self._drafts = {}  # by leg, how many were checked and how many accepted
        self._last_leg = {}  # by sequence, the one that gave its latest token
        self._holders = {}  # by sequence, the leg that was told to run and has not been stopped
        self._deaths = Counter()  # by sequence, of its holders since its last token
        self._reserved, self._published, self._granted = set(), set(), set()
        super().__init__(*workers, **options)

    def submit_prompts(self, prompts):
        seqs = super().submit_prompts(prompts)
        for seq, item in zip(seqs, chain(*prompts), strict=True):
            self.items[seq.number], self.answers[seq.number] = item, right_answer(item)
            tokens = [*item.prompt, *self.answers[seq.number]]
            state = running_hashes(inputs(tokens, 0, item.media), item.scope)
            self._hashes[seq.number] = state
            root = root_key(Fingerprint("w", self.config).digest(), item.scope)
            keys = page_keys(root, tokens, page_marks(item.media))
            for page, key in enumerate(keys):
                hashes = state[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
                parts = [
                    [[each + table for each in hashes] for table in group.tables]
                    for group in self.shape.groups
                ]
                parts.append([state_page(hashes[-1], i) for i in range(self.shape.state_pages)])
                self._contents |= {part_key(key, part): each for part, each in enumerate(parts)}
        return seqs

    def abort(self, number):
        self.aborted.add(number)
        self.router.abort(number, self.now)

    def fence(self, worker):
        """The router gives it up. The worker does not know."""
        if state := self.router.workers.get(worker.info.id):
            self._deaths.update(
                {leg.id.sequence for leg in state.legs if leg.computing is not None}
            )
            self.router.lose(worker.info.id, self.now)

    def kill(self, worker):
        self.fence(worker)
        super().kill(worker)

    def finish(self):
        super().finish()
        assert self.ended == self.items.keys()
        assert self.ended - self.aborted <= self.endings.keys()

    def report(self, worker):
        if worker.outbox and isinstance(released := worker.outbox[0], Released):
            self._stop(released.leg)
        if worker.outbox and isinstance(reserved := worker.outbox[0], Reserved):
            self.seen["taker with an adapter"] += bool(
                self.items[reserved.leg.sequence].scope.adapter
            )
            self._reserved.add(reserved.leg)
        return super().report(worker)

    def claim(self, worker):
        ticket, name = worker.claims.popleft(), worker.info.id
        was_over = ticket.sequence not in self.router.seqs
        if self.router.claim(ticket, name, self.now):
            assert ticket not in self._granted, "a ticket is granted twice"
            assert self.router.seqs[ticket.sequence].holder.worker.info.id == name
            self._granted.add(ticket)
            self.seen["claim granted"] += 1
        elif ticket in self._granted:
            self.seen["claim repeated"] += 1
        else:
            self.seen["claim cancelled" if was_over else "claim refused"] += 1
        return True

    def plan(self, worker, rows=()):
        plan = super().plan(worker, rows)
        together = [*worker.plan, *plan]
        assert len(together) == 1 or not any(s.isolated for s in together) or not plan, (
            "a suspect has company"
        )
        if any(chunk.drafts for chunk in (*worker.plan.values(), *plan.values())):
            assert worker.info.limits.speculate, "a worker drafts though it was told not to"
            assert not (worker.plan and plan), "drafts overlap another step"
        self.seen["adapters share a step"] += len({s.scope.adapter for s in plan} - {""}) > 1
        self.seen["texts share a step"] += len(plan) > 1 and not self.config.causal
        for seq, chunk in plan.items():
            assert not seq.deferred, "a command is kept waiting"
            end = chunk.position + len(chunk.tokens)
            assert end <= self.items[seq.leg.sequence].kv_tokens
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
        if self._holders.get(leg.sequence) == leg:
            del self._holders[leg.sequence]

    def _changed(self, worker):
        super()._changed(worker)
        pool, slots = worker.engine._cache.pool, worker.engine._adapters
        self.seen["no slot for an adapter"] += any(
            seq.scope.adapter not in slots.digests for seq in slots.waiting()
        )
        for page in pool._free:  # so that reading one is noticed, even if it is not used again
            worker.memory[page] = [-1] * PAGE_TOKENS
        for key, block in pool._by_key.items():
            contents = [worker.memory[page] for page in block.pages]
            assert contents == self._contents[key], "a published page is wrong"
        self._check_steps_in_flight(worker)
        self._check_leases(worker)

    def _check_leases(self, worker):
        """A released sequence lends only right rows and the right state, whether or not read."""
        for leg, lease in worker.engine._cache.leases._pinned.items():
            if lease.from_cache:
                continue
            hashes = self._hashes[leg.sequence][: lease.tokens]
            for (part, page), block in lease.blocks.items():
                if part == self.shape.state_part:
                    right = [state_page(hashes[-1], i) for i in range(len(block.pages))]
                else:
                    rows = hashes[page * PAGE_TOKENS : (page + 1) * PAGE_TOKENS]
                    right = [[row + t for row in rows] for t in self.shape.groups[part].tables]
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

    def _collect_from_router(self):
        super()._collect_from_router()
        self._check_loads()

    def _act(self, action):
        super()._act(action)
        match action:
            case Token():
                self._check_token(action.leg.sequence, action)
            case Send(command=Run(leg=leg) as run):
                assert leg.sequence not in self._holders, "a sequence has two holders"
                self._holders[leg.sequence] = leg
                self.seen["alone"] += run.isolated
            case Send(command=Cancel(leg=leg)):
                self._stop(leg)
            case Publish(ticket=ticket):
                taker = self.router.seqs[ticket.sequence]._taker
                assert taker.id in self._reserved, "a ticket comes before the reservation"
                self.seen["ticket published again"] += ticket in self._published
                self.seen["ticket after a death"] += bool(self._deaths[ticket.sequence])
                self._published.add(ticket)
            case Began(leg=leg):
                self.seen[f"leg: {leg.reason.cause}"] += 1
                self.seen["loan"] += leg.fetches_prefix
            case Fail(sequence=number, error=error) if "it is broken" in str(error):
                assert self.items[number].scope.adapter == "broken", "a failed load harms another"
                self.seen["failed load"] += 1
            case Fail(sequence=number, error=error):
                assert error.status == 500, error
                assert self._deaths[number] >= 3, "a sequence is failed before its third death"
                self.seen["failed"] += 1
            case Ended(seq=seq):
                assert seq.number not in self.ended, "a sequence has two endings"
                self.ended.add(seq.number)
                self.seen["fetched"] += any(leg.counts.fetched for leg in seq.legs)
                if self.endings.get(seq.number) in (["stop"], ["length"]):
                    last = next(leg for leg in seq.legs if leg.id == self._last_leg[seq.number])
                    counts = last.counts.drafted, last.counts.accepted
                    assert counts == self._drafts.get(last.id, (0, 0)), "drafts are miscounted"

    def _check_token(self, number, token):
        item, answer, count = self.items[number], self.answers[number], len(self.output[number])
        assert number not in self.ended, "a token follows the ending"
        assert token.leg == self._holders.get(number), "a token is not from the holder"
        assert self.output[number] == answer[:count], "a token is wrong"
        assert bool(token.finish) == (count == len(answer)), "the ending is misplaced"
        if item.sampling.reduction:
            rows = len(item.prompt) - item.unpooled
            assert token.reduced == pooled(item.prompt, item.second_segment, rows)
        if count == 1 and item.sampling.prompt_logprobs is not None:
            assert (
                self.scores[number]
                == running_hashes(inputs(item.prompt, 0, item.media), item.scope)[:-1]
            )
        self._deaths[number], self._last_leg[number] = 0, token.leg

    def _check_loads(self):
        router = self.router
        legs = {state: set() for state in router.workers.values()}
        leases, queued = set(), []
        for seq in router.seqs.values():
            assert (seq.holder is None) == (seq.phase is Phase.UNPLACED)
            for leg in (seq.holder, seq._taker, seq._lender, *seq.encodes.legs()):
                if leg:
                    (legs[leg.worker] if leg.closed is None else leases).add(leg)
            if not seq.output:
                queued.append(seq)
        assert queued == list(router._limits.queued)
        assert router._limits.queued_tokens == sum(
            tokens for _, tokens in router._limits.queued.values()
        )
        for state, own in legs.items():
            streams = {leg for leg in own if leg.stage in ("decode", "both")}
            assert (state.legs, state.streams) == (own, streams), "a load is miscounted"
            assert state.context_tokens == sum(leg.length + leg.tokens for leg in streams)
            assert state.prompts.keys() | state.encoding.keys() <= own
            assert math.isclose(state.backlog, sum(state.prompts.values()), abs_tol=1e-9)
            assert state.leases <= leases
            leases -= state.leases
        assert not leases, "a lease is not counted"
