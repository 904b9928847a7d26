"""A split against one worker on two cores: the real router and engines, on a simulated clock."""

from functools import partial

import numpy as np
import pytest
from msgspec.structs import replace

from baton.bench.jobs import Job
from baton.bench.loads import poisson
from baton.protocol.costs import Costs
from baton.protocol.messages import LendCores
from baton.protocol.sequence import Sampling, Sequence
from baton.protocol.workers import Limits
from baton.router.lending import LENDING_SECONDS
from baton.router.policy.choice import RoutingOptions
from benchmarks.simulated import VOCAB, Cluster

# About what SmolLM2-135M costs.
ONE_CORE = Costs(0.0144, 0.0023, 2.9e-6, 0.0031, 1.1e-6, 3e-6)
TWO_CORES = Costs(0.0092, 0.00115, 1.6e-6, 0.00158, 0.55e-6, 3e-6)
LIMITS = Limits(pages=2500, step_tokens=256, max_num_seqs=256)
QUICK_GAP = 0.025


def pair(limits=LIMITS, costs_alone=TWO_CORES, **policy):
    options = RoutingOptions(**policy)
    return Cluster(["prefill", "decode"], ONE_CORE, limits, options, costs_alone=costs_alone)


def request(moment, prompt, answer):
    return moment, Sequence((1 + round(1000 * moment),) * prompt, Sampling(answer, VOCAB))


def good_requests(cluster, rate):
    """The load and the tighter limits of benchmarks/goodput.py."""
    schedule = poisson(rate, Job(32, 128), 24, seed=0, long_share=0.5).load.schedule
    seqs = cluster.serve(
        [request(at, job.prompt_tokens, job.output_tokens) for at, job in schedule]
    )
    times = [(seq.arrived, cluster.token_times[seq.number]) for seq in seqs]
    return sum(t[0] - at <= 10.8 and np.percentile(np.diff(t), 99) <= 0.155 for at, t in times)


def gaps_beside(cluster, moments):
    """The gaps of one stream that outlasts long prompts, which arrive at these moments."""
    cluster.serve([request(0, 32, 900), *(request(at, 1536, 1) for at in moments)])
    return np.diff(cluster.token_times[0])


@pytest.mark.parametrize("rate", [0.6, 0.7])
def test_a_split_serves_as_many_requests_well_as_one_worker(rate):
    alone = good_requests(Cluster(["both"], TWO_CORES, LIMITS, RoutingOptions()), rate)
    assert good_requests(pair(), rate) >= alone > good_requests(pair(split="always"), rate)


@pytest.mark.parametrize(
    ("options", "moments"),
    [
        ({}, [1, 8]),
        ({"split": "always"}, [1, 2]),
        ({"ttft_target": 20}, [1, 2]),
        ({"costs_alone": None}, [1, 2]),
    ],
    ids=["no queue", "always", "within the TTFT target", "no lending"],
)
def test_streams_keep_their_speed(options, moments):
    assert gaps_beside(pair(**options), moments).max() < QUICK_GAP


@pytest.mark.parametrize(("target", "gap"), [(None, 0.08), (0.04, 0.04), (100, 0.85)])
def test_streams_slow_to_the_gap_target_only_while_prompts_queue(target, gap):
    gaps = gaps_beside(cluster := pair(replace(LIMITS, gap_target=target)), [1, 2])
    assert gaps.max() == pytest.approx(gap, rel=0.02)
    slowed_until = cluster.token_times[0][np.flatnonzero(gaps > QUICK_GAP)[-1]]
    assert slowed_until == pytest.approx(cluster.token_times[2][0], abs=2 * gap)


def test_streams_are_not_slowed_while_others_wait_for_their_slots():
    cluster = pair(replace(LIMITS, max_num_seqs=1))
    cluster.at(0.5, partial(cluster.router.submit, [[request(0.5, 32, 2)[1]]], 0.5))
    assert gaps_beside(cluster, [1, 2]).max() < QUICK_GAP


def test_lending_lapses_if_the_frontend_falls_silent():
    cluster = pair()
    cluster.at(0.5, lambda: cluster.engines["1"].direct(LendCores(LENDING_SECONDS), 0.5))
    gaps = gaps_beside(cluster, [])
    assert gaps[gaps > QUICK_GAP].sum() == pytest.approx(LENDING_SECONDS, abs=0.1)
