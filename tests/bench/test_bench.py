import asyncio
import json
import subprocess

import numpy as np
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from baton.bench import loads
from baton.bench.client import Client
from baton.bench.figures import Series, Targets, measure
from baton.bench.figures import Server as Named
from baton.bench.jobs import Job, Outcome, Sender
from baton.bench.prompts import TextOptions
from baton.bench.trace import replay
from baton.errors import SetupError
from tests.support.server import BATON, SPLIT, Server

LINES = [
    {"timestamp": 3000, "input_length": 1100, "output_length": 40, "hash_ids": [0, 3, 4]},
    {"timestamp": 1000, "input_length": 1030, "output_length": 0, "hash_ids": [0, 1, 2]},
]
TRACE = "".join(json.dumps(line) + "\n" for line in LINES)
EVENT = b'data: {"choices": [{"text": "x"}]}\n\n'


async def run_against(handler, load, round_number=0):
    app = web.Application()
    app.add_routes([web.post(f"/v1/{chat}completions", handler) for chat in ("", "chat/")])
    async with TestServer(app) as server, Client(str(server.make_url("/v1"))) as client:
        return await load.run(Sender(client, "m", round_number=round_number))


async def test_arrivals_do_not_wait_for_replies():
    everyone = asyncio.Barrier(20)

    async def answer_when_all_are_here(request):
        await asyncio.wait_for(everyone.wait(), 20)
        return web.Response(body=EVENT + b"data: [DONE]\n\n")

    run = await run_against(answer_when_all_are_here, loads.poisson(500, Job(4, 1), 20, 0).load)
    assert [outcome.error for outcome in run.outcomes] == [None] * 20


def test_poisson_arrivals_have_the_rate_that_was_asked_for():
    waits = np.diff([at for at, _ in loads.poisson(4, Job(1, 1), 5000, 0).load.schedule])
    assert (waits.mean(), waits.std()) == pytest.approx((0.25, 0.25), rel=0.05)


@pytest.mark.parametrize(
    ("status", "body", "error"),
    [
        (429, b'{"error": {"message": "busy"}}', "HTTP 429: busy"),
        (200, EVENT + b'data: {"error": {"message": "broke"}}\n\n', "broke"),
        (200, EVENT * 2, "ended early"),
        (200, EVENT + b"data: [DONE]\n\n", "shorter than asked"),
        (200, b"data: <html>\n\n", "malformed"),
    ],
)
async def test_a_failure_is_counted_and_earns_no_throughput(status, body, error):
    async def fail(request):
        return web.Response(status=status, body=body)

    run = await run_against(fail, loads.Users(Job(4, 2), 2, 3))
    assert error in run.outcomes[0].error
    figures = measure(run, Targets())
    assert (figures["failures"], figures["output_tokens_per_s"]) == (3, 0)


@pytest.mark.parametrize("name", ["edit", "document", "chat", "json"])
async def test_real_text_is_new_in_each_round_and_counted_by_usage(name):
    scenario, bodies = loads.text_workload(name, TextOptions(requests=2, temperature=0.7)), []
    event = b'data: {"choices": [{"delta": {"content": "a b c"}}]}\n\n'
    usage = b'data: {"usage": {"prompt_tokens": 9, "completion_tokens": 6}}\n\n'

    async def answer(request):
        bodies.append(await request.json())
        return web.Response(body=2 * event + usage * (len(bodies) != 4) + b"data: [DONE]\n\n")

    first, again, later = (Series(scenario, Named("", "")) for _ in range(3))
    for series, number in [(first, 0), (again, 0), (later, 1)]:
        series.add(run := await run_against(answer, scenario.load, number), Targets())
    assert [(o.tokens, o.job.prompt_tokens) for o in run.outcomes] == [(6, 9)] * 2
    assert "no usage" in next(iter(again.errors))
    assert (later.same_answers(first), again.same_answers(first)) == (2, 1)
    asked = [(b["messages"][0]["content"].splitlines()[0], b["seed"]) for b in bodies]
    assert (asked[:2], len(dict(asked))) == (asked[2:4], 4)
    assert len({body["cache_salt"] for body in bodies}) == 3
    assert {(b["temperature"], b["ignore_eos"]) for b in bodies} == {(0.7, False)}


def test_figures_and_goodput():
    arrivals = [[0.1, 0.2, 0.3], [0.9, 1.0, 1.1], [0.2, 0.3, 1.3]]
    outcomes = [Outcome(Job(10, 3), 0, times, 3) for times in arrivals]
    run = loads.LoadResult(outcomes, outcomes, [(0, 0.1)] * 5 + [(0, 1.0)], 2)
    assert measure(run._replace(unfinished_tokens=3), Targets())["output_tokens_per_s"] == 6
    figures = measure(run, Targets(ttft_ms=500, gap_ms=200))
    expected = {"output_tokens_per_s": 4.5, "prompt_tokens_per_s": 15, "goodput_per_s": 0.5}
    expected |= {"ttft_p50_ms": 200, "ttft_max_ms": 900, "gap_p50_ms": 100, "gap_max_ms": 1000}
    expected |= {"decode_tokens_per_s": 4}
    assert {name: figures[name] for name in expected} == pytest.approx(expected)


def test_ratios_pair_each_round_with_its_own():
    base, other = (
        Series(loads.workload("single", 8), Named("", ""), [{"x": x} for x in values])
        for values in ([10, 100, 20], [30, 200, 80])
    )
    ratio = other.ratio("x", base)
    assert (ratio.low, ratio.median, ratio.high) == (2, 3, 4)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
async def test_a_scaled_trace_keeps_its_order_and_its_sharing(tmp_path, encoding):
    (tmp_path / "t").write_text(f"\n{TRACE}  \n", encoding, newline="\r\n")
    load, prompts = replay(tmp_path / "t", None, 0.125, 0.01).load, []
    described = [(at, job.prompt_tokens, job.output_tokens) for at, job in load.schedule]
    assert described == [(0, 129, 1), (0.02, 138, 5)]

    async def note(request):
        prompts.append((await request.json())["prompt"])
        return web.Response()

    await run_against(note, load)
    await run_against(note, load)
    assert prompts[0][:64] == prompts[1][:64] != prompts[2][:64]
    assert prompts[0][64:128] != prompts[1][64:128]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "truncated"),
        ("[1]", "object"),
        (json.dumps(LINES[0] | {"input_length": -5}), "input_length"),
        (json.dumps(LINES[0] | {"timestamp": "inf"}), "timestamp"),
        ('{"timestamp": 1, "input_length": 1}', "output_length"),
    ],
)
def test_a_bad_trace_line_is_named_by_its_number(tmp_path, line, cause):
    (tmp_path / "t").write_text(f"{TRACE}\n{line}\n")
    with pytest.raises(SetupError, match=f"line 4: .*{cause}"):
        replay(tmp_path / "t", None, 1, 1)


def bench(*arguments):
    command = [*BATON, "bench", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--workload", "singel"], "singel"),
        (["--rate", "0"], "--rate"),
        (["--rate", "nan"], "--rate"),
        (["--concurrency", "1.5"], "--concurrency"),
        (["--temperature", "1"], "need --workload"),
        (["--trace", "missing"], "cannot read missing"),
        (["--json", "missing/out.json"], "cannot write"),
        (["--plot", "out.txt"], ".png"),
        (["not a url"], "no server answers"),
    ],
)
def test_bad_flags_are_refused_before_anything_runs(flags, message):
    result = bench(*flags)
    assert (result.returncode, message in result.stderr) == (1, True)
    assert "Traceback" not in result.stderr


def test_every_load_runs_against_two_real_servers(tiny, tmp_path):
    (tmp_path / "trace").write_text(TRACE)
    with Server(tiny) as whole, Server(tiny, *SPLIT, "--no-speculate") as split:
        result = bench(
            *[f"[whole]$={whole.url}", f"split={split.url}/v1", "--rounds", 2, "--requests", 4],
            *["--workload", "single,prefill,batch,mixed,chat,json", "--output-tokens", 16],
            *["--rate", "50,100", "--concurrency", "1,4", "--ttft-target", 0],
            *["--trace", tmp_path / "trace", "--time-scale", 0.01],
            *["--json", tmp_path / "out.json", "--plot", tmp_path / "out.png"],
        )
    assert result.returncode == 0, result.stderr
    assert "[whole]$" in result.stdout
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    results = json.loads((tmp_path / "out.json").read_text())["results"]
    assert len(results) == 2 * 11
    warned = [line.split()[0] for line in result.stdout.splitlines() if " speculates," in line]
    assert warned == ["[whole]$"] * 9
    assert [e["identical_answers"] for e in results if e["scenario"] in ("chat", "json")] == [8] * 4
    for entry in results:
        assert (len(entry["rounds"]), entry["errors"]) == (2, {})
        assert entry["ratios"]["ttft_p50_ms"]["median"] > 0
        assert entry["figures"]["goodput_per_s"]["high"] == 0
