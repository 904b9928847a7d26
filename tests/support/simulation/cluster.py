"""Moves the threads of every frontend and worker, one turn at a time."""

import random
from collections import deque
from operator import attrgetter

from msgspec.structs import replace

from baton.engine.adapters import LoadAdapter
from baton.engine.cache.pulls import Abandon, Fetch
from baton.engine.grammar import ComputeDraftMasks, ComputeMask, DropGrammar
from baton.engine.media.cache import Encoding
from baton.engine.media.inputs import AbandonEmbeddings, EmbeddingFetch
from baton.protocol.messages import AskCache, Count, Directive, Notice, Report, Token
from baton.protocol.model import (
    PAGE_TOKENS,
)
from baton.protocol.pages import pages_for
from baton.router.handoff import Drained, Fail, Publish
from baton.router.legs import Send
from baton.router.policy.choice import RoutingOptions
from baton.router.worker_state import Reason
from tests.support.simulation.arithmetic import (
    ADAPTERS,
    embedding,
    mask_after,
    right_answer,
)
from tests.support.simulation.network import FakeFrontend, Link

TEST = Reason("policy", "test")
# What a move returns if it did something, but left the engine and the pages as they were.
HARMLESS = "harmless"
_MESSAGES = Report | Notice


def served(simulation, item):
    seq = simulation.submit(item)
    simulation.finish()
    assert seq.output == right_answer(item)
    return seq


class Simulation:
    """Each move is one thread's turn. Tests script the moves, or let the seed choose.

    `frontend` is the one that takes the test's requests, ticks and news of workers.
    """

    most_moves = 1_000_000  # in one `run`

    def __init__(self, *workers, seed=0, split="always", **policy):
        self.random = random.Random(seed)
        self.options = RoutingOptions(split, **policy)
        self.frontend = FakeFrontend("frontend", self.options)
        self.frontends = {"frontend": self.frontend}  # those that are alive
        self.now = 0.0
        self.workers = {}
        self.drained = []
        self.tickets = deque()  # the prefill queue
        self.pages_moved = 0
        self.fail_copies = 0.0
        self.starting = []  # the roles of workers that the routers are told to expect
        for worker in workers:
            self.join(worker)

    router = property(attrgetter("frontend.router"))
    output = property(attrgetter("frontend.output"))
    endings = property(attrgetter("frontend.endings"))
    scores = property(attrgetter("frontend.scores"))

    def join(self, worker):
        self.workers[worker.info.id], worker.has_joined = worker, True
        self.connect(Link(self.frontend, worker, worker.inbox, worker.outbox))

    def connect(self, link):
        frontend, worker = link.frontend, link.worker
        frontend.links[worker.info.id] = worker.links[frontend.name] = link
        frontend.router.join(replace(worker.info, role=worker.role), self.now)

    def cut(self, link):
        """The worker closes its end. The frontend does not know."""
        del link.worker.links[link.frontend.name]
        link.worker.engine.forget_frontend(link.frontend.name, self.now)
        self._changed(link.worker)

    def fence(self, link):
        """The frontend gives the worker up. The worker does not know."""
        del link.frontend.links[link.worker.info.id]
        link.frontend.router.lose(link.worker.info.id, self.now)

    def kill(self, worker):
        del self.workers[worker.info.id]
        worker.links.clear()
        for tier in worker.tiers.values():
            tier.workers.remove(worker)
        if link := self.frontend.links.get(worker.info.id):
            self.fence(link)

    def tick(self, seconds=1.0):
        self.now += seconds
        self.router.tick(self.now, self.starting)

    def submit(self, sequence):
        return self.submit_choices([sequence])[0]

    def submit_choices(self, items):
        return self.submit_prompts([items])

    def submit_prompts(self, prompts):
        first = prompts[0][0]
        payloads = {span.key: span.key for span in first.media}
        adapter = ADAPTERS.get(first.scope.adapter)
        seqs = self.router.submit(prompts, self.now, payloads, adapter)
        self.output.update({seq.number: seq.output.copy() for seq in seqs if seq.output})
        return seqs

    def run(self, until=lambda: False, *, frozen=()):
        """Moves until the condition holds or nothing can move. `frozen` is (move, worker) pairs."""
        self._collect()
        for _ in range(self.most_moves):
            if until():
                return True
            if not self.move(frozen):
                return False
        raise AssertionError("the cluster is busy and gets nowhere")

    def move(self, frozen=(), *, steps_last=False):
        """Gives one thread a turn. False if none has anything to do."""
        moves, steps = [], []
        for worker in self.workers.values():
            if not worker.asleep:
                self._list_moves(worker, moves)
                if not worker.is_idle:
                    (steps if steps_last else moves).append((self.step, worker))
        for group in moves, steps:
            while group:
                move, worker, *where = group.pop(int(self.random.random() * len(group)))
                if not (frozen and (move, worker) in frozen) and (result := move(worker, *where)):
                    if result is not HARMLESS:
                        self._changed(worker)
                    return True
        return False

    def _list_moves(self, worker, moves):
        for link in worker.links.values():
            commands, reports = link.commands, link.reports
            if commands and not commands.is_stalled:
                moves.append((self.command, worker, link))
            if commands.strays:
                moves.append((self.stray, worker, link, commands))
            if reports and not (reports.is_stalled or link.frontend.asleep):
                moves.append((self.report, worker, link))
            if reports.strays and not link.frontend.asleep:
                moves.append((self.stray, worker, link, reports))
        if worker.pulls:
            moves.append((self.pull, worker))
        if worker.masks:
            moves.append((self.mask, worker))
        if worker.draft_masks:
            moves.append((self.mask_drafts, worker))
        if worker.encodings:
            moves.append((self.encode, worker))
        if worker.loads:
            moves.append((self.load_adapter, worker))
        if worker.tier_jobs:
            moves.append((self.use_tier, worker))
        if worker.claims:
            moves.append((self.claim, worker))
        elif self.tickets and not worker.engine.has_sequences:
            moves.append((self.take_ticket, worker))

    def finish(self):
        """Runs to the end, and checks that nothing is left."""
        self.run()
        for frontend in self.frontends.values():
            router = frontend.router
            assert not router.seqs, [seq.phase for seq in router.seqs.values()]
            assert all(len(endings) == 1 for endings in frontend.endings.values())
            assert router.workers.keys() == self.workers.keys()
            for state in router.workers.values():
                assert not any([state.legs, state.streams, state.leases, state.encoding])
                assert state.context_tokens == state.backlog == 0
        for worker in self.workers.values():
            worker.engine.audit()
            assert worker.is_empty(), worker.engine.load()
            assert not worker.engine.status().adapters_full, "an adapter's slot is held"

    def command(self, worker, link):
        return self._to_worker(link, link.commands.receive())

    def report(self, worker, link):
        return self._to_frontend(link, link.reports.receive())

    def stray(self, worker, link, channel):
        message = channel.receive_stray(self.random.randrange(len(channel.strays)))
        if message is None:
            return HARMLESS
        return (self._to_worker if channel is link.commands else self._to_frontend)(link, message)

    def _to_worker(self, link, message):
        engine = link.worker.engine
        if not isinstance(message, Directive):
            engine.handle(message, self.now)
            return True
        engine.direct(message, self.now)
        if isinstance(message, AskCache | Count):  # unless it has dropped legs, and says so
            sent = self._collect_from(link.worker)
            return HARMLESS if all(isinstance(each, Notice) for each in sent) else True
        return True

    def _to_frontend(self, link, message):
        if link.frontend.links.get(name := link.worker.info.id) is link:
            link.frontend.router.receive(name, message, self.now)
            self._collect_from_router(link.frontend)
        return HARMLESS

    def take_ticket(self, worker):
        """As its owner would, for an idle prefill worker."""
        routers = (frontend.router for frontend in self.frontends.values())
        states = (router.workers.get(worker.info.id, worker) for router in routers)
        if all(state.role != "prefill" for state in states):
            return False
        if any(link.commands for link in worker.links.values()):
            return False
        worker.claims.append(self.tickets.popleft())
        return HARMLESS

    def claim(self, worker):
        ticket = worker.claims.popleft()
        if (frontend := self.frontends.get(ticket.frontend)) and not frontend.asleep:
            self._grant(frontend, ticket, worker.info.id)
            self._collect_from_router(frontend)
        return HARMLESS

    def _grant(self, frontend, ticket, name):
        return frontend.router.claim(ticket, name, self.now)

    def step(self, worker):
        """Follows `StepLoop.run`. With overlap, each of its parts is a move."""
        if not worker.plan:
            worker.plan = self.plan(worker)
            worker.is_idle = not (self._collect_from(worker) or worker.plan)
            return not worker.is_idle
        if worker.draws is None:
            self.sample(worker)
            if worker.overlaps:
                return HARMLESS
        if worker.overlaps and worker.ahead is None:
            rows = [[row] * (row in worker.draws) for row in range(len(worker.plan))]
            worker.ahead = self.plan(worker, rows)
            return True
        plan, outputs = worker.plan, worker.compute()
        worker.plan, worker.draws, worker.ahead = worker.ahead or {}, None, None
        self.record(worker, plan, outputs)
        return True

    def record(self, worker, plan, outputs):
        worker.draft_masks.clear()
        worker.engine.record(plan, outputs, self.now)

    def plan(self, worker, rows=()):
        plan = worker.engine.plan(rows)
        # The rows of a span that cannot be cut may go over the budget.
        rows = sum(len(chunk.tokens) for chunk in plan.values())
        excess = max((seq.longest_span for seq in plan), default=0)
        is_one_text = len(plan) == 1 and not worker.info.fingerprint.config.causal
        assert rows <= worker.info.limits.step_tokens + excess or is_one_text
        return plan

    def sample(self, worker):
        worker.start_sampling()

    def mask(self, worker):
        seq = self.random.choice(list(worker.masks))
        worker.engine.masked(seq, worker.masks.pop(seq))
        return True

    def mask_drafts(self, worker):
        """All of a sequence's, or only the first few."""
        seq = self.random.choice(list(worker.draft_masks))
        masks = worker.draft_masks.pop(seq)
        seq.draft_masks = masks[: self.random.randint(1, 2 * len(masks))]
        return True

    def encode(self, worker):
        item, embeddings = self.random.choice(worker.encodings), worker.engine.embeddings
        if not item.wanted or item.filled == item.rows:
            worker.encodings.remove(item)
            embeddings.stopped(item)
        elif not item.started:
            embeddings.start(item)
        else:
            assert not item.isolated or len(worker.encodings) == 1, "a suspect has company"
            for row in range(item.filled, end := min(item.rows, item.filled + 24)):
                block = worker.blocks[item.blocks[row // PAGE_TOKENS]]
                block[row % PAGE_TOKENS] = embedding(item.payload, row)
                worker.rows_encoded += 1
            embeddings.fill(item, end)
        return True

    def load_adapter(self, worker):
        load = worker.loads.pop(self.random.randrange(len(worker.loads)))
        assert b"".join(load.pieces) == ADAPTERS[load.digest].data, "an adapter's content is wrong"
        worker.adapters[load.slot] = load.digest
        worker.adapters_loaded += 1
        if load.digest == "broken":
            worker.engine.adapter_failed(load, "it is broken")
        else:
            worker.engine.adapter_loaded(load)
        return True

    def pull(self, worker):
        for fetch in self.random.sample(list(worker.pulls), len(worker.pulls)):
            moved = next(worker.pulls[fetch], None)
            if moved is None:
                del worker.pulls[fetch]
                if isinstance(fetch, EmbeddingFetch):
                    worker.engine.encoder_inputs.stopped(fetch)
                else:
                    worker.engine.fetch_ended(fetch)
            if moved is not False:
                return True
        return False

    def use_tier(self, worker):
        for job in self.random.sample(worker.tier_jobs, len(worker.tier_jobs)):
            if (moved := next(job, None)) is None:
                worker.tier_jobs.remove(job)
            if moved is not False:
                return True
        return False

    def _copy(self, taker, fetch):
        """Follows transfer/wire.py, and yields wherever another thread could get in."""
        name, lease = fetch.source.endpoint.address, fetch.source.lease
        if is_media := isinstance(fetch, EmbeddingFetch):
            selection, targets, rows = None, range(pages_for(fetch.rows)), []
        else:
            selection, targets = fetch.selection, fetch.pages
        first = 0
        while targets and fetch not in taker.abandoned:
            holder = self.workers.get(name)
            if holder and holder.asleep:
                yield False
                continue
            extent = holder and holder.engine.read_lease(lease, selection, first, self.now)
            if not extent:
                return
            if not extent.blocks and not extent.final:
                yield False
                continue
            yield True
            pairs = list(zip(extent.blocks, targets, strict=False))
            broken = self.random.random() < self.fail_copies
            for block, target in pairs:
                source = holder.blocks if is_media else holder.memory
                content = [-1] * PAGE_TOKENS if broken else source[block].copy()
                if is_media:
                    rows += content
                else:
                    taker.memory[target] = content
                    self.pages_moved += 1
            yield True
            if broken or name not in self.workers or not holder.engine.has_lease(lease):
                return
            if pairs and is_media:
                taker.engine.encoder_inputs.fill(fetch, extent.filled, rows)
            elif pairs:
                taker.engine.fetched(fetch, extent.filled // PAGE_TOKENS)
            if extent.final:
                return
            first, targets = first + len(pairs), targets[len(pairs) :]

    def _collect_from(self, worker):
        actions = worker.engine.take_actions()
        for action in actions:
            if isinstance(action, _MESSAGES):
                worker.send(action)
            elif isinstance(action, Fetch | EmbeddingFetch):
                worker.pulls[action] = self._copy(worker, action)
            elif isinstance(action, Abandon | AbandonEmbeddings):
                worker.abandoned.add(action.fetch)
            elif isinstance(action, LoadAdapter):
                worker.loads.append(action)
                worker.adapters[action.slot] = None
            elif isinstance(action, Encoding):
                worker.encodings.append(action)
            elif isinstance(action, ComputeMask):
                worker.masks[action.seq] = mask_after(len(action.seq.tokens))
            elif isinstance(action, ComputeDraftMasks):
                lengths = range(first := len(action.seq.tokens) + 1, first + len(action.drafts))
                worker.draft_masks[action.seq] = list(map(mask_after, lengths))
            elif isinstance(action, DropGrammar):
                worker.masks.pop(action.seq, None)
            else:
                worker.tier_jobs.append(worker.tiers[action.tier].job(worker, action))
        return actions

    def _changed(self, worker):
        worker.is_idle = False
        self._collect_from(worker)
        worker.engine.audit()

    def _collect(self):
        for worker in self.workers.values():
            self._changed(worker)
        for frontend in self.frontends.values():
            self._collect_from_router(frontend)

    def _collect_from_router(self, frontend):
        while actions := frontend.router.take_actions():
            for action in actions:
                self._act(frontend, action)

    def _act(self, frontend, action):
        if isinstance(action, Send):
            if link := frontend.links.get(action.worker_id):
                link.commands.append(action.command)
        elif isinstance(action, Token):
            number = action.leg.sequence
            frontend.output[number].append(action.id)
            if action.prompt_logprobs is not None:
                frontend.scores[number] = [each.chosen for each in action.prompt_logprobs]
            if action.finish:
                frontend.endings[number].append(action.finish)
        elif isinstance(action, Fail):
            frontend.endings[action.sequence].append(action.error)
        elif isinstance(action, Publish):
            self.tickets.append(action.ticket)
        elif isinstance(action, Drained):
            self._dismiss(frontend.links[action.worker_id])

    def _dismiss(self, link):
        """The worker reads what was sent before its dismissal. It ends with its last frontend."""
        worker, commands = link.worker, link.commands
        self.fence(link)
        if link.is_cut:
            return
        while commands:
            self._to_worker(link, commands.receive())
        is_whole = not (commands.missed or commands.strays)
        if len(worker.links) > 1:
            assert not (is_whole and worker.legs_of(link.frontend)), "a drain leaves a leg"
            self.cut(link)
            return
        while worker.plan:
            worker.ahead = worker.ahead or {}
            self.step(worker)
        self._collect_from(worker)
        while (
            self.pull(worker) or self.use_tier(worker) or (worker.encodings and self.encode(worker))
        ):
            self._collect_from(worker)
        assert not is_whole or worker.is_empty(), "a drained worker holds something"
        self.drained.append(worker)
        self.kill(worker)
