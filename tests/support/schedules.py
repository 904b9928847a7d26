"""Seeded fault schedules: `python -m tests.support.schedules FIRST COUNT [MODEL]`.

A seed decides everything, so one that fails replays with a COUNT of 1. A connection keeps its
order, as the real one does: a message that is late holds up those behind it.
"""

import random
import sys
import traceback
from collections import Counter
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
    Notice,
    Report,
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

ROLES = ("prefill", "decode", "both")
_KINDS = get_args(Command | Directive | Report | Notice)
_TURNS = 28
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
        self._doomed = set()
        self._turn = 0
        # Each schedule leans to some faults, since an even mix seldom repeats one.
        self._weights = [usual * rng.choice([0, 1, 1, 3]) for usual in FAULTS.values()]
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
        # Faults come while the first prompts are read, or once they have become streams.
        if rng.random() < 0.5 and self.config.causal:
            for start in range(rng.randint(2, 4)):
                length = 32 * rng.randint(1, 3) - rng.randint(2, 12)
                self.submit(sequence(length, 24, start=start))
            self.run(lambda: sum(map(len, self.output.values())) > 2 * len(self.items))
        for self._turn in range(_TURNS):
            if len(self.router.seqs) < 2 or rng.random() < 0.08:
                self.request()
                self._collect_from_router()
            if not self.router.workers:
                self.add_worker()
            worker = self.workers[rng.choice(list(self.router.workers))]
            rng.choices(list(FAULTS), self._weights)[0](self, worker)
            self._collect_from_router()
            if self._queues:
                self._disturb_queue()
                self._collect_from_router()
            late = {held for held, turn in self._late.items() if turn > self._turn}
            for _ in range(rng.randrange(30)):
                if not self.move(late):
                    break
        self._calm_down()
        self.seen["drained"] += len(self.drained)
        self.seen["preempted"] += sum(w.engine.load().preemptions for w in self._everyone)
        return +self.seen

    def _calm_down(self):
        """With no more faults, one exchange of counts must be enough to finish everything."""
        self._doomed.clear()
        self._mishaps = 0
        for box, ticket in self._overdue:
            box.append(ticket)
        for worker in self.workers.values():
            worker.asleep = False
        states = self.router.workers.values()
        staying = [self.workers[m.info.id] for m in states if not m.draining and m.capacity]
        if self._media:
            self.add_worker("encode")
        roomy = self.shape.most_pages(_ROOMY)
        if not any(w.info.limits.pages >= roomy and Leaving() not in w.outbox for w in staying):
            self.add_worker(pages=roomy)
        self.tick(1 + REPUBLISH_SECONDS * self._queues)
        self.run()
        for worker in [w for name, w in self.workers.items() if name not in self.router.workers]:
            self.kill(worker)
        self.finish()
        assert not any(state.draining for state in states), "a drain never ends"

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
        fields = {"user": rng.choice("ab"), "request": f"r{len(self.items)}"}
        for _ in range(rng.choice([1, 3, 30])):
            length = rng.choice([1, 2, 9, 70])
            item = sequence(length, 1, start=rng.randrange(VOCAB), reduction="sum")
            places = {name: rng.randrange(length) for name in ("second_segment", "unpooled")}
            texts.append([replace(item, **fields, **places)])
        self.submit_prompts(texts)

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
        item = replace(item, scope=scope, user=salt.decode(), request=f"r{len(self.items)}")
        if rng.random() < self._media:
            spots = [(rng.randrange(2), 3, rng.choice([40, 60])), (rng.randrange(2), 64, 40)]
            item = with_media(item, *[spot for spot in spots if spot[1] + spot[2] < length])
        if rng.random() < 0.1:
            stop_ids = (rng.choice(right_answer(item)),)
            item = replace(item, sampling=replace(item.sampling, stop_ids=stop_ids))
        if self._drafting.random() < self._speculating / 4:
            item = replace(item, prediction=tuple(self._spoilt(right_answer(item), 0.9)))
        choices = range(rng.choice([1, 1, 1, 1, 2, 3]))
        try:
            self.submit_choices(
                [replace(item, sampling=replace(item.sampling, choice=i)) for i in choices]
            )
        except RequestError:
            if any(state.fits(item.kv_tokens) for state in self.router.workers.values()):
                raise
            self.seen["too long"] += 1

    def move(self, frozen=()):
        if self.random.random() < self._promptness:
            steps = {(self.step, worker) for worker in self.workers.values()}
            if super().move(steps.union(frozen)):
                return True
        return super().move(frozen)

    def command(self, worker):
        lost = self._loses(worker.inbox)
        worker.missed |= lost
        return lost or super().command(worker)

    def report(self, worker):
        return self._loses(worker.outbox) or super().report(worker)

    def take_ticket(self, worker):
        took = super().take_ticket(worker)
        if took:
            self._goes_astray("ticket", worker.claims, self.tickets)
        return took

    def claim(self, worker):
        self._goes_astray("claim", worker.claims, worker.claims)
        return not worker.claims or super().claim(worker)

    def _goes_astray(self, kind, box, again):
        """The broker keeps no order, so what is late or doubled is put in `again` on some turn."""
        if self.random.random() < self._mishaps:
            lifecycle = self.random.choice(["lost", "late", "doubled"])
            self.seen[f"{lifecycle} {kind}"] += 1
            ticket = box[0] if lifecycle == "doubled" else box.popleft()
            if lifecycle != "lost":
                self._overdue.append((again, ticket))

    def _disturb_queue(self):
        if self.tickets and self.random.random() < 0.1:
            self.abort(self.tickets[0].sequence)
        if self._overdue and self.random.random() < 0.5:
            box, ticket = self._overdue.pop(self.random.randrange(len(self._overdue)))
            box.append(ticket)
        if self.random.random() < (0.05 if self._broker_is_up else 0.4):
            self._broker_is_up = not self._broker_is_up
            self.seen["broker lost with tickets"] += bool(self.tickets)
            self.tickets.clear()
            self._announce()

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
        rest = self.answers[seq.leg.sequence][position - seq.prompt_length :] + [0] * MAX_DRAFT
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
        self._crash(self.workers[name])

    def _freeze(self, worker):
        """Freezes it, or takes a frozen one a stage on: it is fenced, and then it wakes."""
        sleeper = next((each for each in self.workers.values() if each.asleep), None)
        if sleeper is None:
            worker.asleep = True
        elif sleeper.info.id in self.router.workers and self.random.random() < 0.8:
            self.fence(sleeper)
            self.add_worker(sleeper.info.role)
        else:
            sleeper.asleep = False

    def _drain(self, worker):
        if self.random.random() < 0.5:
            worker.outbox.append(Leaving())
        else:
            self.router.drain(worker.info.id, self.now)

    def _change_role(self, worker):
        if worker.info.role != "encode":
            self.router.set_role(worker.info.id, self.random.choice(ROLES), self.now)

    def _grow(self, _):
        if len(self.router.workers) < 5:
            self.add_worker()

    def _clear_cache(self, worker):
        worker.inbox.append(self.random.choice([ClearCache, ClearMedia][: 1 + bool(self._media)])())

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
        self.seen["dropped"] += not worker.is_empty()
        worker.engine.drop_frontend("frontend", self.now)
        self._changed(worker)

    def _pass_time(self, _):
        self.tick(self.random.choice([0.2, 1, 3]))
        for worker in self.workers.values():
            if not worker.asleep:
                worker.engine.expire(self.now)
                self._changed(worker)
                worker.outbox.append(worker.engine.status())

    def _delay(self, worker):
        moves = self.command, self.report, self.step, self.pull, self.pull, self.mask, self.encode
        moves += (self.load_adapter,) * bool(self._adapted)
        self._hold_up(self.random.choice(moves), worker)

    def _lose_message(self, _):
        """The next one of some kinds. Rare kinds are then lost about as often as they can be."""
        self._doomed.update(self.random.sample(_KINDS, 2))
        if self._media:  # few schedules have these
            self._doomed.add(self.random.choice([Encode, Encoded, Supply, Supplied]))
        if self._adapted:
            self._doomed.add(self.random.choice([NeedAdapter, AdapterPiece]))

    def _lose_answer(self, worker):
        """A command is lost, and so is the answer that would tell of it."""
        self._doomed.update([Run, Counted])
        self._pass_time(worker)

    def _loses(self, box):
        if not box or (kind := type(box[0])) not in self._doomed:
            return False
        self._doomed.remove(kind)
        self.seen[f"lost {kind.__name__}"] += 1
        box.popleft()
        return True


FAULTS = {
    Schedule._leave: 1,
    Schedule._hand_off: 3,
    Schedule._crash: 0.7,
    Schedule._crash_under_load: 1,
    Schedule._freeze: 2,
    Schedule._drain: 1,
    Schedule._change_role: 1.5,
    Schedule._grow: 1,
    Schedule._clear_cache: 0.7,
    Schedule._expire: 2,
    Schedule._fall_silent: 0.5,
    Schedule._pass_time: 4,
    Schedule._delay: 4,
    Schedule._lose_message: 2.5,
    Schedule._lose_answer: 0.5,
}


def play(seeds, model="plain"):
    """In how many schedules each state was reached, and the error of each seed that failed."""
    reached, failures = Counter(), {}
    for seed in seeds:
        try:
            reached.update(Schedule(seed, model).play().keys())
        except Exception as error:
            failures[seed] = error
    return reached, failures


def main(first, count, model="plain"):
    reached, failures = play(range(first, first + count), model)
    for state, schedules in sorted(reached.items()):
        print(f"{schedules:7} {state}")
    for seed, error in failures.items():
        print(f"seed {seed} failed: {error!r}")
        if count == 1:
            traceback.print_exception(error)
    print(f"{count - len(failures)} of {count} schedules passed")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
