"""Seeded fault schedules. `python -m tests.support.schedules --help` says how to run many.

A seed decides everything, so one that fails replays with a COUNT of 1.
"""

import argparse
import multiprocessing
import random
import sys
import time
import traceback
from collections import Counter, defaultdict
from functools import partial
from itertools import accumulate
from itertools import count as counter
from typing import get_args

from msgspec.structs import replace

from baton.engine.cache.leases import LEASE_SECONDS
from baton.engine.speculation.drafts import MAX_DRAFT, Draft
from baton.errors import RequestError
from baton.protocol.messages import (
    AdapterPiece,
    ClearCache,
    ClearMedia,
    Command,
    Counted,
    Directive,
    Encode,
    Encoded,
    Leaving,
    NeedAdapter,
    NeedEmbeddings,
    Notice,
    Report,
    RoleChanged,
    Run,
    Supplied,
    Supply,
)
from baton.protocol.sequence import Grammar, Scope
from baton.router.tickets import REPUBLISH_SECONDS
from tests.support.rules import CheckedSimulation
from tests.support.simulation import (
    ADAPTERS,
    MODELS,
    POOLING,
    TEST,
    VOCAB,
    FakeWorker,
    right_answer,
    sequence,
    with_media,
)
from tests.support.simulation.cluster import HARMLESS
from tests.support.simulation.network import Channel, FakeFrontend, Link
from tests.support.simulation.tiers import FakeTier

ROLES = ("prefill", "decode", "both")
_KINDS = get_args(Command | Directive | Report | Notice)
_TURNS = 33
_BATCH = 50
# Seven, so that each meets all the features that other remainders of the seed choose.
_MIX = ("plain", *MODELS, "pooling")
_ROOMY = 256  # tokens; any sequence is shorter


class Schedule(CheckedSimulation):
    most_moves = 20_000

    def __init__(self, seed, model="plain"):
        rng = random.Random(f"policy {seed}")
        split = rng.choice(["always", "always", "auto", "never"])
        router = rng.choice(["kv"] * 4 + ["round-robin"])
        config = POOLING if model == "pooling" else MODELS[model]
        super().__init__(seed=seed, split=split, router=router, config=config)
        self.fail_copies = rng.choice([0, 0, 0.2])
        # How often a step lets the other threads go first. With none, workers run far ahead.
        self._promptness = rng.choice([0, 0.7, 0.9])
        # The shares of requests that have media, and that have an adapter.
        self._media = rng.choice([0, 0, 0.6]) * self.config.causal
        self._adapted = 0.8 * (seed % 5 == 4 and self.config.causal)
        self.starting = ["encode"]  # it comes when the faults have ended
        self._everyone = []
        self._late = {}  # by (move, worker), the turn until which it is held up
        self._stalls = []  # channels, each with the turn until which it is held up
        self._doomed = {}  # by kind, the fate of the next message
        self._clients = defaultdict(list)  # by frontend: each request's sequences, by prompt
        self._names = counter()
        # One for each host. Some are so small that they keep evicting.
        hosts = rng.choice([0, 0, 0, 1, 2]) * self.config.causal
        self._disks = [FakeTier("disk", rng.choice([6, 40, 1000])) for _ in range(hosts)]
        self._turn = 0
        # Each schedule leans to some faults, since an even mix seldom repeats one.
        self._faults = list(FAULTS)
        self._weights = list(accumulate(w * rng.choice([0, 1, 1, 3]) for w in FAULTS.values()))
        self._queues = split != "never" and seed % 3 == 0  # with --prefill-queue
        self._broker_is_up = True
        self._overdue = []  # tickets and claims that are held up, each with the box it is due in
        self._mishaps = rng.choice([0.1, 0.4]) * self._queues  # the share of those that go astray
        # Drafts have their own random numbers. A schedule in four has no drafts, and in the others
        # some workers have none.
        self._drafting = random.Random(f"drafts {seed}")
        self._speculating = 0.8 if seed % 4 else 0
        self._accuracies = self._drafting.choice([[1], [0], [0.7], [1, 0, 0.7]])

    def play(self):
        rng = self.random
        for role in rng.choice([ROLES, ROLES[:2], ("both", "both")]):
            self.add_worker(role)
        for _ in range(rng.randint(0, 2) if self._media else 0):
            self.add_worker("encode")
        for _ in range(rng.choice([0, 0, 1, 1, 2])):
            self.add_frontend()
        # Faults come while the first prompts are read, or once they have become streams.
        if rng.random() < 0.5 and self.config.causal:
            for start in range(count := rng.randint(2, 4)):
                self._turn_to(rng.choice(self._awake()))
                self._ask(
                    [[sequence(32 * rng.randint(1, 3) - rng.randint(2, 12), 24, start=start)]]
                )
            self.run(lambda: self.seen["token"] > 2 * count)
        for self._turn in range(_TURNS):
            self._take_turn()
        self._calm_down()
        self.seen["drained"] += len(self.drained)
        self.seen["preempted"] += sum(w.engine.load().preemptions for w in self._everyone)
        return {state: count for state, count in self.seen.items() if count}

    def _take_turn(self):
        """One frontend catches up and meets a fault, and then some threads move."""
        rng = self.random
        self._turn_to(rng.choice(self._awake()))
        if sum(len(each.router.seqs) for each in self._awake()) < 2 or rng.random() < 0.08:
            self.request()
            self._collect_from_router(self.frontend)
        if not self.router.workers:
            self.add_worker()
        worker = rng.choice(list(self.frontend.links.values())).worker
        rng.choices(self._faults, cum_weights=self._weights)[0](self, worker)
        self._collect_from_router(self.frontend)
        if self._queues:
            self._disturb_queue()
            self._collect_from_router(self.frontend)
        if self._disks and rng.random() < 0.3:
            self._disturb_tier()
        for channel, turn in self._stalls:
            channel.is_stalled = turn > self._turn
        late = {held for held, turn in self._late.items() if turn > self._turn}
        for _ in range(rng.randrange(30)):
            if not self.move(late):
                break

    def _awake(self):
        return [frontend for frontend in self.frontends.values() if not frontend.asleep]

    def _turn_to(self, frontend, *, redial=0.2):
        """It learns which workers have gone and come. One that it gave up may connect again."""
        self.frontend = frontend
        for link in [link for link in frontend.links.values() if link.is_cut]:
            self.fence(link)
        self._collect_from_router(frontend)  # so that nothing for an old link is sent on a new one
        for name, worker in list(self.workers.items()):
            if name in frontend.links or worker.asleep:
                continue
            if former := worker.links.get(frontend.name):
                if self.random.random() >= redial:
                    continue
                self.seen["redialled"] += 1
                self._cut(former)
            if not worker.is_leaving:
                worker.engine.forget_frontend(frontend.name, self.now)  # as it does at a Welcome
                self.connect(Link(frontend, worker, Channel(), Channel()))
        if self._queues:
            self._announce()
        self._collect_from_router(frontend)

    def _cut(self, link):
        self.cut(link)
        if link.worker.is_leaving and not link.worker.links:
            self.kill(link.worker)

    def _calm_down(self):
        """With no more faults, one exchange of counts must be enough to finish everything."""
        self._doomed.clear()
        self._mishaps = 0
        for box, ticket in self._overdue:
            box.append(ticket)
        for channel, _ in self._stalls:
            channel.is_stalled = False
        for each in *self.workers.values(), *self.frontends.values():
            each.asleep = False
        while links := self._links_to_the_dead():
            self._cut(links[0])
        if self._media:
            self.add_worker("encode")
        roomy = self.shape.most_pages(_ROOMY)
        staying = [w for w in self.workers.values() if w.role != "encode" and not w.is_leaving]
        if not any(worker.info.limits.pages >= roomy for worker in staying):
            self.add_worker(pages=roomy)
        for frontend in self.frontends.values():
            self._turn_to(frontend, redial=1)
        self.now += 1 + REPUBLISH_SECONDS * self._queues
        for worker in self.workers.values():
            if worker.is_leaving:
                worker.broadcast(Leaving())
        for frontend in self.frontends.values():
            self._turn_to(frontend)
            self.tick(0)
        if self._queues:
            self._outwait_drains()
        if self._disks:
            self._outwait_tiers()
            self._count_reads()
        self.finish()
        assert not any(w.is_leaving for w in self.workers.values()), "a drain never ends"

    def _links_to_the_dead(self):
        links = (link for worker in self.workers.values() for link in worker.links.values())
        return [link for link in links if link.frontend.name not in self.frontends]

    def add_frontend(self):
        name = f"frontend-{next(self._names)}"
        self.frontends[name] = FakeFrontend(name, self.options)
        self._turn_to(self.frontends[name])

    def add_worker(self, role=None, pages=None):
        rng, name = self.random, f"w{len(self._everyone)}"
        limits = (
            pages or self._pool_size(rng.choice([4, 6, 8, 12, 32])),
            rng.choice([20, 48, 200]),
            rng.randint(2, 6),
        )
        role, overlaps = role or rng.choice(ROLES), rng.random() < 0.5
        options = {"overlaps": overlaps, "speculates": self._drafting.random() < self._speculating}
        options["max_loras"] = rng.randint(1, 2) if self._adapted else 1
        if self._disks and role != "encode":
            host, disk = FakeTier("host", rng.choice([4, 40])), rng.choice(self._disks)
            options["tiers"] = rng.choice([[disk], [disk], [host, disk], [host]])
        self._everyone.append(FakeWorker(name, role, *limits, **options, config=self.config))
        self.join(self._everyone[-1])
        if self._queues:
            self._announce()

    def _pool_size(self, pages):
        """The small pools are the least that a sequence of so many pages fits in."""
        size = self.shape.most_pages if pages <= 8 else self.shape.pool_pages
        return size(32 * pages)

    def request(self):
        if self.config.causal:
            self._request_answer()
        else:
            self._request_embeddings()

    def _request_embeddings(self):
        rng, texts = self.random, []
        fields = {"user": rng.choice("ab"), "request": f"r{next(self._names)}"}
        for _ in range(rng.choice([1, 3, 30])):
            length = rng.choice([1, 2, 9, 70])
            item = sequence(length, 1, start=rng.randrange(VOCAB), reduction="sum")
            places = {name: rng.randrange(length) for name in ("second_segment", "unpooled")}
            texts.append([replace(item, **fields, **places)])
        self._ask(texts)

    def _request_answer(self):
        rng = self.random
        length = rng.choice([rng.randint(1, 150), 32 * rng.randint(1, 4) - rng.randint(-1, 6)])
        is_long = self._drafting.random() < self._speculating / 3
        item = sequence(
            length,
            rng.choice([1, 2, 3, 5, 8, 16]) + 24 * is_long,
            start=rng.randrange(3),
            prompt_logprobs=0 if rng.random() < 0.15 else None,
            grammar=Grammar("", ()) if rng.random() < 0.2 else None,
        )
        salt = rng.choice([b"", b"", b"", b"salt"])
        is_adapted = self._adapted and rng.random() < self._adapted
        scope = Scope(adapter=rng.choice(list(ADAPTERS)) if is_adapted else "", salt=salt)
        item = replace(item, scope=scope, user=salt.decode(), request=f"r{next(self._names)}")
        if rng.random() < self._media:
            spots = [(rng.randrange(2), 3, rng.choice([40, 60])), (rng.randrange(2), 64, 40)]
            item = with_media(item, *[spot for spot in spots if spot[1] + spot[2] < length])
        if rng.random() < 0.1:
            stop_ids = (rng.choice(right_answer(item)),)
            item = replace(item, sampling=replace(item.sampling, stop_ids=stop_ids))
        if self._drafting.random() < self._speculating / 4:
            item = replace(item, prediction=tuple(self._spoilt(right_answer(item), 0.9)))
        choices = range(rng.choice([1, 1, 1, 1, 2, 3]))
        self._ask([[replace(item, sampling=replace(item.sampling, choice=i)) for i in choices]])

    def _ask(self, prompts):
        """Submits a request, and keeps what its client would need to resume it."""
        try:
            seqs = iter(self.submit_prompts(prompts))
        except RequestError:
            needed = max(choices[0].kv_tokens for choices in prompts)
            if any(state.fits(needed) for state in self.router.workers.values()):
                raise
            self.seen["too long"] += 1
        else:
            numbers = [[next(seqs).number for _ in choices] for choices in prompts]
            self._clients[self.frontend.name].append(numbers)

    def _resume_elsewhere(self, frontend):
        """Its clients ask another for the answers that they lack, with all, some or no output."""
        rng, watched = self.random, self.watched[frontend.name]

        def again(number, share):
            output = frontend.output[number]
            known = tuple(output[: round(share * len(output))])
            self.seen[f"resumed from {'known output' if known else 'nothing'}"] += 1
            return replace(watched[number].item, output=known)

        if not self._awake():
            self.add_frontend()
        for numbers in self._clients.pop(frontend.name, ()):
            share = rng.choice([0, 1, 1, rng.random()])
            prompts = [[again(n, share) for n in ns if not watched[n].has_ended] for ns in numbers]
            if prompts := list(filter(None, prompts)):
                self.seen["resumed choices"] += len(prompts[0]) > 1
                self._turn_to(rng.choice(self._awake()))
                self._ask(prompts)
                self._collect_from_router(self.frontend)
        self._turn_to(rng.choice(self._awake()))

    def tick(self, seconds=1.0):
        super().tick(seconds)
        self._collect_from_router(self.frontend)

    def move(self, frozen=()):
        return super().move(frozen, steps_last=self.random.random() < self._promptness)

    def command(self, worker, link):
        return self._waylay(worker, link.commands) or super().command(worker, link)

    def report(self, worker, link):
        return self._waylay(worker, link.reports) or super().report(worker, link)

    def stray(self, worker, link, channel):
        was_missed, channel.missed = channel.missed, False
        result = super().stray(worker, link, channel)
        self.seen["overtaken" if channel.missed else "stray accepted"] += 1
        channel.missed |= was_missed
        return result

    def take_ticket(self, worker):
        took = super().take_ticket(worker)
        if took:
            self._goes_astray("ticket", worker.claims, self.tickets)
        return took

    def claim(self, worker):
        self._goes_astray("claim", worker.claims, worker.claims)
        return super().claim(worker) if worker.claims else HARMLESS

    def _goes_astray(self, kind, box, again):
        """The broker keeps no order, so what is late or doubled is put in `again` on some turn."""
        if self.random.random() < self._mishaps:
            lifecycle = self.random.choice(["lost", "late", "doubled"])
            self.seen[f"{lifecycle} {kind}"] += 1
            ticket = box[0] if lifecycle == "doubled" else box.popleft()
            if lifecycle != "lost":
                self._overdue.append((again, ticket))

    def _disturb_queue(self):
        own = [ticket for ticket in self.tickets if ticket.frontend == self.frontend.name]
        if own and self.random.random() < 0.1:
            self.abort(own[0].sequence)
        if self._overdue and self.random.random() < 0.5:
            box, ticket = self._overdue.pop(self.random.randrange(len(self._overdue)))
            box.append(ticket)
        if self.random.random() < (0.05 if self._broker_is_up else 0.4):
            self._broker_is_up = not self._broker_is_up
            self.seen["broker lost with tickets"] += bool(self.tickets)
            self.tickets.clear()
            self._announce()

    def _disturb_tier(self):
        rng = self.random
        worker = rng.choice([*self.workers.values(), *self._everyone[:1]])
        tier = rng.choice([*worker.tiers.values(), *self._disks])
        fault = rng.choice(["hangs", "is slow", "refuses", "loses", "is behind"] + ["heals"] * 3)
        self.seen[f"tier {fault}"] += 1
        tier.hangs, tier.refuses = fault == "hangs", fault == "refuses"
        tier.seconds = 10 if fault == "is slow" else 1e-4
        if fault == "loses":  # or finds them damaged; nobody is told
            tier.blocks = {key: each for key, each in tier.blocks.items() if rng.random() < 0.5}
        elif fault == "is behind":
            self._hold_up(self.use_tier, worker)

    def _outwait_drains(self):
        """A drained worker may exit with a ticket that it has taken, which is published again."""
        for _ in range(100):
            before = len(self.drained)
            self._outwait_tiers()
            if not any(worker.claims for worker in self.drained[before:]):
                return
            self.seen["ticket lost in a drain"] += 1
            self.now += REPUBLISH_SECONDS + 0.1
            for frontend in self.frontends.values():
                frontend.router._tickets.review(frontend.router.seqs.values(), self.now)

    def _outwait_tiers(self):
        """A tier may hang for good. Time passes only for reads, so no leaked lease can expire."""
        for _ in range(100):
            self.run()
            readers = [w for w in self.workers.values() if w.tiers and any(w.engine._cache.pulls)]
            if not readers:
                return
            self.seen["read hangs for good"] += 1
            self.now += 5
            for worker in readers:
                worker.engine._reads.expire(self.now)

    def _count_reads(self):
        for worker in self._everyone:
            for tier in worker.engine.load().tiers:
                self.seen[f"read from {tier.name}"] += tier.read_tokens
                self.seen["failed read"] += tier.failed_reads
            writers = worker.writers_read - {worker}
            self.seen["read a peer's block"] += len(writers)
            self.seen["read a dead worker's block"] += bool(writers - {*self.workers.values()})

    def _announce(self):
        self.router.set_pullers(frozenset(self.workers if self._broker_is_up else ()), self.now)

    def step(self, worker):
        if worker.plan:
            self.seen["step after fencing"] += worker.info.id not in self.router.workers
        return super().step(worker)

    def plan(self, worker, rows=()):
        for seq in worker.engine._scheduler.running if self._speculating else ():
            if self._drafting.random() < 0.7:
                self._draft(worker, seq)
        return super().plan(worker, rows)

    def _draft(self, worker, seq):
        """It may be out of date, or ahead, or run past the answer's end. It claims to be right."""
        rng = self._drafting
        position = max(seq.prompt_length, len(seq.tokens) + rng.choice([0] * 8 + [-2, -1, 1]))
        rest = self.of(seq.leg).answer[position - seq.prompt_length :] + [0] * MAX_DRAFT
        tokens = self._spoilt(rest[: rng.randint(1, MAX_DRAFT)], rng.choice(self._accuracies))
        seq.drafts._records.clear()
        worker.engine.drafted(seq, Draft("model", position, tokens, [0.9] * len(tokens)))

    def _spoilt(self, tokens, accuracy):
        """A wrong token may be outside the vocabulary."""
        rng = self._drafting
        wrong = (rng.choice([(token + 1) % VOCAB] * 20 + [-1, VOCAB]) for token in tokens)
        return [a if rng.random() < accuracy else b for a, b in zip(tokens, wrong, strict=True)]

    def _hold_up(self, move, worker):
        self._late[move, worker] = self._turn + self.random.randint(1, 8)

    def _leave(self, _):
        if self.router.seqs:
            self.abort(self.random.choice(list(self.router.seqs)))
            self.seen["aborted"] += 1

    def _hand_off(self, worker):
        for number in self.random.sample(list(self.router.seqs), len(self.router.seqs)):
            if self.router.move(number, worker.info.id, TEST, self.now):
                return

    def _crash(self, worker):
        self.kill(worker)
        if self.random.random() < 0.8:
            self.add_worker(worker.info.role)

    def _crash_under_load(self, _):
        name = max(self.router.workers, key=lambda name: len(self.router.workers[name].prompts))
        self._crash(self.frontend.links[name].worker)

    def _freeze(self, worker):
        """Freezes it, or takes a frozen one a stage on: it is fenced, and then it wakes."""
        sleeper = next((each for each in self.workers.values() if each.asleep), None)
        if sleeper is None:
            worker.asleep = True
        elif (link := self.frontend.links.get(sleeper.info.id)) and self.random.random() < 0.8:
            self.fence(link)
            self.add_worker(sleeper.info.role)
        else:
            sleeper.asleep = False

    def _crash_frontend(self, _):
        """What it has sent still arrives, and each worker notices in its own time."""
        dead = self.frontends.pop(self.frontend.name)
        dead.asleep = True
        self.seen["frontend died"] += 1
        if self.random.random() < 0.5:
            self.add_frontend()
        self._resume_elsewhere(dead)

    def _freeze_frontend(self, _):
        """Freezes it, or wakes a frozen one, which goes on with answers that nobody may read."""
        if sleeper := next((each for each in self.frontends.values() if each.asleep), None):
            sleeper.asleep = False
            self.seen["frontend woke"] += bool(sleeper.router.seqs)
        else:
            self.frontend.asleep = True
            self._resume_elsewhere(self.frontend)

    def _drain(self, worker):
        worker.is_leaving = True
        worker.broadcast(Leaving())
        if self.random.random() < 0.5:
            self.router.drain(worker.info.id, self.now)

    def _change_role(self, worker):
        if worker.role != "encode":
            worker.role = self.random.choice(ROLES)
            self.router.set_role(worker.info.id, worker.role, self.now)
            worker.broadcast(RoleChanged(worker.role))

    def _grow(self, _):
        if len(self.router.workers) < 5:
            self.add_worker()

    def _clear_cache(self, worker):
        kind = self.random.choice([ClearCache, ClearMedia][: 1 + bool(self._media)])
        self.frontend.links[worker.info.id].commands.append(kind())

    def _expire(self, _):
        """By the holder's own clock. Whoever is pulling from it is slow to finish."""
        worker = max(self.workers.values(), key=lambda each: each.engine.load().leases)
        worker.engine.expire(self.now + LEASE_SECONDS)
        self._changed(worker)
        for taker in self.workers.values():
            if any(fetch.source.endpoint == worker.info.endpoint for fetch in taker.pulls):
                self._hold_up(self.pull, taker)
                self.seen["expiry during a pull"] += 1

    def _fall_silent(self, worker):
        """The worker stops hearing a frontend. It keeps its connection only to its owner."""
        link = self.random.choice(list(worker.links.values()))
        self.seen["dropped"] += bool(worker.legs_of(link.frontend))
        if self.random.random() < 0.7:
            worker.engine.drop_frontend(link.frontend.name, self.now)
            self._changed(worker)
        else:
            self._cut(link)

    def _pass_time(self, _):
        self.tick(self.random.choice([0.2, 1, 3]))
        for worker in list(self.workers.values()):
            if worker.asleep:
                continue
            worker.engine.expire(self.now)
            self._changed(worker)
            if link := worker.links.get(self.frontend.name):
                streams, tokens = worker.engine.others(self.frontend.name)
                status = worker.engine.status()
                link.reports.append(replace(status, others_streams=streams, others_tokens=tokens))
            for link in [link for link in worker.links.values() if link.frontend.asleep]:
                if self.random.random() < 0.5:
                    self.seen["silent frontend's legs freed"] += bool(worker.legs_of(link.frontend))
                    self._cut(link)

    def _delay(self, worker):
        link = self.frontend.links[worker.info.id]
        moves = link.commands, link.reports, self.step, self.pull, self.pull, self.mask, self.encode
        moves += (self.load_adapter,) * bool(self._adapted)
        if isinstance(move := self.random.choice(moves), Channel):
            self._stalls.append((move, self._turn + self.random.randint(1, 8)))
        else:
            self._hold_up(move, worker)

    def _doom(self, fate):
        """The next message of some kinds. Rare kinds then suffer about as often as they can."""
        kinds = self.random.sample(_KINDS, 2)
        if self._media:  # few schedules have these
            kinds.append(self.random.choice([NeedEmbeddings, Encode, Encoded, Supply, Supplied]))
        if self._adapted:
            kinds.append(self.random.choice([NeedAdapter, AdapterPiece]))
        self._doomed |= dict.fromkeys(kinds, fate)

    def _lose_message(self, _):
        self._doom("lost")

    def _divert_message(self, _):
        self._doom("diverted")

    def _shuffle(self, _):
        """All that is on the busiest channel arrives in any order, among what is sent later."""
        links = self.frontend.links.values()
        channel = max((each for link in links for each in (link.commands, link.reports)), key=len)
        self.seen["shuffled"] += len(channel) > 1
        while channel:
            channel.stray()

    def _lose_answer(self, worker):
        """A command is lost, and so is the answer that would tell of it."""
        self._doomed |= {Run: "lost", Counted: "lost"}
        self._pass_time(worker)

    def _waylay(self, worker, channel):
        if (fate := self._doomed.pop(kind := type(channel[0]), None)) is None:
            return False
        self.seen[f"{fate} {kind.__name__}"] += 1
        if fate == "lost":
            channel.lose()
        else:
            channel.stray()
            self._hold_up(self.stray, worker)
        return HARMLESS


FAULTS = {
    Schedule._leave: 1,
    Schedule._hand_off: 3,
    Schedule._crash: 0.7,
    Schedule._crash_under_load: 1,
    Schedule._freeze: 2,
    Schedule._crash_frontend: 0.7,
    Schedule._freeze_frontend: 1,
    Schedule._drain: 1,
    Schedule._change_role: 1.5,
    Schedule._grow: 1,
    Schedule._clear_cache: 0.7,
    Schedule._expire: 2,
    Schedule._fall_silent: 0.5,
    Schedule._pass_time: 4,
    Schedule._delay: 4,
    Schedule._lose_message: 2.5,
    Schedule._divert_message: 2,
    Schedule._shuffle: 1,
    Schedule._lose_answer: 0.5,
}


def play(seeds, model="plain"):
    """In how many schedules each state was reached, and the error of each seed that failed."""
    reached, failures = Counter(), {}
    for seed in seeds:
        try:
            reached.update(Schedule(seed, model_of(seed, model)).play().keys())
        except Exception as error:
            failures[seed] = error
    return reached, failures


def model_of(seed, model):
    return _MIX[seed % len(_MIX)] if model == "mixed" else model


def _play_batch(seeds, model):
    reached, failures = play(seeds, model)
    for seed, error in failures.items():
        print(f"seed {seed} ({model_of(seed, model)}) failed: {error!r}", flush=True)
        if len(seeds) == 1:
            traceback.print_exception(error)
    return len(seeds), reached, len(failures)


def main():
    parser = argparse.ArgumentParser("python -m tests.support.schedules")
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int)
    kinds = ["mixed", *MODELS, "pooling"]
    parser.add_argument("model", nargs="?", default="mixed", choices=kinds)
    parser.add_argument("-j", "--jobs", type=int, default=1, help="how many processes")
    args = parser.parse_args()
    if args.count < 1 or args.jobs < 1:
        parser.error("count and --jobs must be at least 1")
    seeds = range(args.first, args.first + args.count)
    batches = [seeds[start : start + _BATCH] for start in range(0, len(seeds), _BATCH)]
    reached, played, failed, began = Counter(), 0, 0, time.monotonic()
    with multiprocessing.Pool(args.jobs) as pool:
        for count, states, failures in pool.imap(partial(_play_batch, model=args.model), batches):
            played, failed = played + count, failed + failures
            reached += states
            if played % 1000 == 0:
                seconds = time.monotonic() - began
                print(f"{played} played, {failed} failed, in {seconds:.0f} s", flush=True)
    for state, schedules in sorted(reached.items()):
        print(f"{schedules:7} {state}")
    print(f"{played - failed} of {played} schedules passed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
