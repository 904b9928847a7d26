"""Seeded fault schedules, and proof that they notice a missing check."""

import inspect
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from msgspec.structs import replace

from baton.cluster.ordering import BatchOrder
from baton.engine.cache.manager import KVCacheManager
from baton.engine.cache.tier import Tier
from baton.engine.engine import Engine
from baton.engine.memory.recurrent import RecurrentState
from baton.engine.scheduler import Scheduler
from baton.engine.tier_reads import TierReads
from baton.protocol.messages import Reserve, Run, Source
from baton.protocol.sequence import LegId
from baton.router.handoff import RoutedSequence
from tests.support.schedules import play
from tests.support.simulation import FakeWorker, sequence

# The later seeds reach rare states: a read from host memory, and a ticket lost in a drain.
SEEDS = [*range(250), 286, 418, 547, 21288, 28071]
STATES = [
    *("aborted", "alone", "drained", "dropped", "fetched", "loan", "preempted", "forked page"),
    *("expiry during a pull", "late mask", "step after fencing", "leg: media", "tail"),
    *(f"lost {name}" for name in ("NeedEmbeddings", "Encode", "Encoded", "Supply", "Supplied")),
    *(f"leg: {cause}" for cause in ("balance", "choice", "drain", "memory", "resumed", "role")),
    *(f"lost {name}" for name in ("Reserve", "Offer", "Lend", "Pull", "Release", "Run", "Cancel")),
    *(f"lost {name}" for name in ("Reserved", "Offered", "CaughtUp", "Released", "Token")),
    *(f"lost {name}" for name in ("Computing", "Count", "Counted", "CacheEvents", "Status")),
    *(f"{fault} {kind}" for fault in ("lost", "late", "doubled") for kind in ("ticket", "claim")),
    *(f"claim {fault}" for fault in ("granted", "repeated", "cancelled", "refused")),
    *("ticket published again", "ticket after a death", "broker lost with tickets"),
    *(f"{what} planned ahead" for what in ("token", "prompt", "copy", "late mask,")),
    *("row after a stop", "command waits for two steps"),
    *(f"drafts: {fate}" for fate in ("all right", "some right", "none right", "over a page's end")),
    *(f"drafts with {what}" for what in ("no mask", "some masks", "every mask", "media")),
    *("drafts with a lease", "drafts with a command waiting"),
    *("drafts from a prediction", "lease after wrong drafts"),
    *("adapters share a step", "adapter replaced", "no slot for an adapter", "failed load"),
    *("taker with an adapter", "lost NeedAdapter", "lost AdapterPiece"),
    *("frontends share a step", "frontend died", "frontend woke", "silent frontend's legs freed"),
    *("resumed from nothing", "resumed from known output", "resumed choices", "redialled"),
    *("shuffled", "overtaken", "stray accepted"),
    *(f"diverted {name}" for name in ("Reserve", "Run", "Cancel", "Token", "Count", "Counted")),
    *(f"tier {fault}" for fault in ("hangs", "is slow", "refuses", "loses", "is behind")),
    *("read from host", "read from disk", "failed read", "read hangs for good"),
    *("read a peer's block", "read a dead worker's block"),
]


def test_every_rule_holds_through_every_schedule():
    reached, failures = play(SEEDS)
    assert not failures, "replay one with: python -m tests.support.schedules SEED 1 plain"
    assert [state for state in STATES if reached[state] < 3] == []


@pytest.mark.parametrize(
    ("model", "states"),
    [
        ("windowed", ["window moved", "forked page", "preempted"]),
        ("only windows", ["window moved", "forked page"]),
        ("hybrid", ["snapshot hit", "preempted"]),
        ("hybrid with windows", ["window moved", "snapshot hit"]),
    ],
)
def test_the_rules_hold_with_windows_and_recurrent_state(model, states):
    reached, failures = play(range(20), model)
    assert not failures, f"replay one with: python -m tests.support.schedules SEED 1 '{model}'"
    usual = "fetched", "drained", "late mask", "token planned ahead", "leg: resumed"
    usual += "drafts: all right", "drafts: some right", "drafts: none right"
    assert [state for state in (*states, *usual) if not reached[state]] == []


def test_the_rules_hold_for_a_model_with_no_kv():
    reached, failures = play(range(20), "pooling")
    assert not failures, "replay one with: python -m tests.support.schedules SEED 1 pooling"
    states = "texts share a step", "leg: resumed", "drained", "aborted", "dropped", "lost Token"
    assert [state for state in states if not reached[state]] == []


def test_fairness_does_not_leave_a_worker_with_only_reservations(monkeypatch):
    def preemptions():
        worker = FakeWorker("w", "both", max_num_seqs=2)
        legs = [LegId("f", number, 1) for number in range(4)]
        items = [replace(sequence(40, start=i), user=user) for i, user in enumerate("aab")]
        worker.engine.handle(Reserve(legs[0], items[0]), 0)
        worker.engine.handle(Run(legs[1], items[1], Source(worker.info.endpoint, legs[3])), 0)
        worker.engine.handle(Reserve(legs[2], items[2]), 0)
        worker.engine.plan()
        return worker.engine.load().preemptions

    assert preemptions() == 0
    remove_check(monkeypatch, Scheduler, "_preempt_for_fairness", "active.issubset(victims)", "0")
    assert preemptions() == 1


def test_a_seed_replays_in_any_process():
    script = (
        "from tests.support.schedules import Schedule\n"
        "for s in map(Schedule, range(8)): print(s.play(), s.output, s.random.random())"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", script],
            cwd=Path(__file__).parents[2],
            env=os.environ | {"PYTHONHASHSEED": seed},
            timeout=60,
        )
        for seed in "12"
    )
    assert first == second


@pytest.mark.parametrize(
    ("owner", "method", "check", "without", "symptom", "model"),
    [
        (
            RoutedSequence,
            "receive",
            "report.leg == self.holder.id",
            "report.leg.epoch <= self.holder.id.epoch",
            "a token is not from the holder",
            "plain",
        ),
        (Engine, "has_lease", "lease in self._cache.leases", "True", "is wrong", "plain"),
        (
            Engine,
            "_emit",
            "if seq.in_flight:",
            "if False:",
            "a page in flight was given up",
            "plain",
        ),
        (
            Scheduler,
            "_schedule",
            "if seq.deferred:",
            "if False:",
            "a command is kept waiting",
            "plain",
        ),
        (
            KVCacheManager,
            "commit",
            "elif unwanted > state.drafts:",
            "elif (end := end - unwanted, unwanted := 0) is None:",
            "is wrong",
            "hybrid",
        ),
        (RecurrentState, "begin_step", " or self._keeps_latest", "", "is published", "hybrid"),
        (RecurrentState, "commit_step", "-1 - rejected", "-1", "state is wrong", "hybrid"),
        (RecurrentState, "commit_step", " and not rejected", "", "page is wrong", "hybrid"),
        (Scheduler, "plan", "if drafts and in_flight:", "if False:", "drafts overlap", "plain"),
        (BatchOrder, "accepts", "number <= self._newest", "False", "Load(", "plain"),
        (Engine, "forget_frontend", "self.drop_frontend(frontend, now)", "", "outlives", "plain"),
        (Tier, "confirm", " and block.key == key", "", "a stored block is wrong", "hybrid"),
        (TierReads, "may_fill", "self._pulls.is_wanted(read)", "True", "that it lost", "plain"),
    ],
    ids=[
        "epoch",
        "lease",
        "stop token",
        "deferred command",
        "state twice",
        "snapshot",
        "state of a wrong draft",
        "snapshot of a wrong draft",
        "drafts behind a step",
        "order",
        "dead frontend",
        "block evicted during a write",
        "read that was dropped",
    ],
)
def test_a_schedule_fails_without_the_check(
    monkeypatch, owner, method, check, without, symptom, model
):
    remove_check(monkeypatch, owner, method, check, without)
    assert fails_with(symptom, model)


def test_a_schedule_fails_without_the_checks_for_a_lost_pull(monkeypatch):
    remove_check(monkeypatch, KVCacheManager, "follow_source", "goal >= reached", "True")
    remove_check(monkeypatch, Scheduler, "_read_or_run", "elif seq.awaited:", "elif False:")
    assert fails_with("is wrong", "windowed")


def remove_check(monkeypatch, owner, method, check, without):
    source = textwrap.dedent(inspect.getsource(getattr(owner, method)))
    assert check in source
    names = dict(vars(inspect.getmodule(owner)))
    exec(source.replace(check, without), names)
    monkeypatch.setattr(owner, method, names[method])


def fails_with(symptom, model):
    errors = (error for seed in SEEDS for error in play([seed], model)[1].values())
    return any(symptom in str(error) for error in errors)
