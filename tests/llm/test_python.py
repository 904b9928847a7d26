"""`LLM` with workers that are processes, and `AsyncLLM` with workers that are threads."""

import asyncio
import io
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import psutil
import pytest
from PIL import ExifTags, Image

import baton
from baton import LLM, AsyncLLM, RequestError, RequestOutputKind, SamplingParams
from baton.backends.native.backend import NativeBackend
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.media_files import cat, data_url, saved
from tests.support.media_models import write_media_model
from tests.support.tools import PROSE, eventually

SPLIT = {"prefill": 1, "decode": 1, "split": "always", "max_num_queued_reqs": 16}
SEEDED = SamplingParams(n=2, temperature=0.9, seed=3, max_tokens=12, logprobs=2, prompt_logprobs=1)
ENDLESS = SamplingParams(max_tokens=None, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def shared(tiny):
    with LLM(tiny, **SPLIT) as llm:
        yield llm


@pytest.fixture(scope="module")
def threaded(tiny):
    with AsyncLLM(tiny, launcher="thread", **SPLIT) as llm:
        yield llm


@pytest.fixture
def llm(shared):
    yield shared
    eventually(lambda: not held(shared.workers()), 5)


def held(workers):
    return sum(w.running + w.waiting + w.leases + w.pages.pinned for w in workers)


async def until_idle(llm):
    async with asyncio.timeout(5):
        while held(await llm.workers()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def last(outputs):
    return [output async for output in outputs][-1]


async def test_threads_and_processes_give_the_same_answers_across_a_hand_off(llm, threaded):
    [ours] = llm.generate(PROSE, SEEDED)  # under a running loop, as in a notebook
    theirs = await last(threaded.generate(PROSE, SEEDED, "mine"))
    assert (ours.outputs, ours.prompt_logprobs) == (theirs.outputs, theirs.prompt_logprobs)
    assert ours.outputs[0].token_ids != ours.outputs[1].token_ids
    for output in (ours, theirs):
        assert output.legs[1].stage == "decode"
        assert output.legs[1].fetched_tokens == len(output.prompt_token_ids)
    assert llm.chat(HELLO, SEEDED)[0].outputs == (await last(threaded.chat(HELLO, SEEDED))).outputs
    assert llm.embed(PROSE)[0].outputs == (await threaded.embed(PROSE))[0].outputs
    assert os.getpid() not in {worker.pid for worker in llm.workers()}


async def test_thread_workers_are_pinned_in_this_process(threaded):
    workers = await threaded.workers()
    steps = [thread for thread in threading.enumerate() if thread.name == "baton-step"]
    assert {worker.pid for worker in workers} == {os.getpid()}
    assert {w.cpus for w in workers} == {
        tuple(sorted(os.sched_getaffinity(step.native_id))) for step in steps
    }


def test_outputs_have_vllm_s_shape(llm, tiny):
    tokenizer = Tokenizer(tiny)
    [output] = llm.generate("One two three", SEEDED)
    ids = tokenizer.encode("One two three", add_special_tokens=True)
    assert (output.prompt, output.prompt_token_ids, output.finished) == ("One two three", ids, True)
    assert output.prompt_logprobs[0] is None
    assert all(t in ranked for t, ranked in zip(ids[1:], output.prompt_logprobs[1:], strict=True))
    for index, choice in enumerate(output.outputs):
        assert (choice.index, choice.finish_reason, len(choice.token_ids)) == (index, "length", 12)
        assert choice.text == tokenizer.decode(choice.token_ids)
        chosen = [r[t].logprob for t, r in zip(choice.token_ids, choice.logprobs, strict=True)]
        assert choice.cumulative_logprob == pytest.approx(sum(chosen))
        assert {1, 2} <= {each.rank for each in choice.logprobs[0].values()}

    token = output.outputs[0].token_ids[3]
    stopped = llm.generate(ids, replace(SEEDED, stop_token_ids=[token]))[0].outputs[0]
    assert (stopped.finish_reason, stopped.stop_reason) == ("stop", token)
    forms = [{"prompt": "One two three"}, {"prompt_token_ids": ids}, ids, np.array(ids)]
    assert [each.outputs for each in llm.generate(forms, SEEDED)] == [output.outputs] * 4
    assert [chat.prompt.count("Hello") for chat in llm.chat([HELLO, HELLO * 2], SEEDED)] == [1, 2]
    [embedded] = llm.embed([ids], dimensions=8)
    assert embedded.outputs.hidden_size == 8
    assert np.linalg.norm(embedded.outputs.embedding) == pytest.approx(1)


def test_structured_outputs_are_followed(llm):
    wanted = baton.StructuredOutputsParams(choice=["red", "green"])
    [output] = llm.generate("Pick", SamplingParams(structured_outputs=wanted))
    assert output.outputs[0].text in ("red", "green")


def test_far_more_prompts_than_the_queue_holds_come_back_in_order(llm, capsys):
    params = [SamplingParams(max_tokens=1, n=20 if i % 500 == 0 else 1) for i in range(2100)]
    outputs = llm.generate([[i] for i in range(2100)], params)
    assert [(o.prompt_token_ids, len(o.outputs)) for o in outputs] == [
        ([i], each.n) for i, each in enumerate(params)
    ]
    assert "2100/2100" in capsys.readouterr().err
    assert llm.generate([]) == []


@pytest.mark.parametrize("kind", RequestOutputKind)
def test_a_stream_adds_up_to_the_whole(llm, kind):
    params = replace(SEEDED, max_tokens=40, output_kind=kind)
    [whole] = llm.chat(HELLO, params, use_tqdm=False)
    outputs = list(llm.stream_chat(HELLO, params))
    assert [output.finished for output in outputs] == [False] * (len(outputs) - 1) + [True]
    assert (len(outputs) == 1) == (kind is RequestOutputKind.FINAL_ONLY)
    for choice in whole.outputs:
        parts = [c for output in outputs for c in output.outputs if c.index == choice.index]
        if kind is RequestOutputKind.DELTA:
            assert "".join(part.text for part in parts) == choice.text
            assert [each for part in parts for each in part.logprobs] == choice.logprobs
            assert parts[-1].cumulative_logprob == choice.cumulative_logprob
        else:
            assert parts[-1] == choice
            assert all(choice.text.startswith(part.text) for part in parts)


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ("x", SamplingParams(temperature=-1), "temperature"),
        ("x", SamplingParams(top_p=float("nan")), "top_p"),
        (["x", "y"], [ENDLESS], "2 prompts"),
        (["x", "", ""], ENDLESS, "index 1: prompt is empty"),
        (["x", "y", None], None, "index 2: a prompt is a text"),
        (["x", "y"], [ENDLESS, SamplingParams(n=0)], "index 1: n"),
        (["x"] * 50 + [[10**6]], ENDLESS, "index 50"),
        ({"prompt": "x", "multi_modal_data": {}}, None, "multi_modal_data"),
        ([["x", "y"]], None, "text or a list of token ids"),
        ("\ud800", None, "JSON"),
    ],
)
def test_a_bad_request_is_named_and_stops_its_whole_call(llm, prompts, params, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompts, params, use_tqdm=False)


async def test_no_prompt_runs_until_all_of_its_call_are_checked(llm, threaded):
    def fresh(token):
        return [token] * 70

    with pytest.raises(RequestError, match="index 9") as caught:
        llm.generate([fresh(901)] * 9 + [[5] * 40_000])
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(RequestError, match="index 1"):
        llm.chat([HELLO, [{"role": "user"}]])
    with pytest.raises(RequestError, match="index 9"):
        llm.embed([fresh(901)] * 9 + [""])
    with pytest.raises(RequestError, match="index 9"):
        await threaded.embed([fresh(901)] * 9 + [""])
    assert llm.generate(fresh(901))[0].num_cached_tokens == 0
    assert (await last(threaded.generate(fresh(901)))).num_cached_tokens == 0
    assert llm.generate(fresh(901))[0].num_cached_tokens == 64


def test_abort_ends_running_and_waiting_prompts(llm):
    with ThreadPoolExecutor() as pool:
        outputs = pool.submit(llm.generate, ["x"] * 20, ENDLESS)
        eventually(lambda: held(llm.workers()))
        llm.abort()
        assert [output.outputs[0].finish_reason for output in outputs.result()] == ["abort"] * 20


def test_abort_reaches_a_stream_that_has_not_been_read(llm):
    doomed, spared = (llm.stream("a", replace(ENDLESS, max_tokens=2), name) for name in "ds")
    llm.abort("d")
    assert [list(s)[-1].outputs[0].finish_reason for s in (doomed, spared)] == ["abort", "length"]


def test_bytes_are_not_read_as_token_ids(llm):
    with pytest.raises(RequestError, match="a prompt is a text"):
        llm.generate(b"hi")


def test_a_key_or_keyword_that_is_none_is_absent(llm):
    prompt = {"prompt": "a", "prompt_token_ids": None, "multi_modal_data": None}
    assert llm.generate(prompt, SEEDED)[0].outputs == llm.generate("a", SEEDED)[0].outputs
    [output] = llm.chat(HELLO, SEEDED, chat_template=None, lora_request=None)
    assert output.outputs == llm.chat(HELLO, SEEDED)[0].outputs


def test_ctrl_c_and_a_dropped_iterator_abort_the_work(llm):
    def interrupt():
        eventually(lambda: held(llm.workers()))
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        llm.generate(["x"] * 20, ENDLESS)
    assert not next(llm.stream("x", ENDLESS)).finished


async def test_async_requests_end_by_abort_by_cancelling_or_by_dropping(threaded):
    named, cancelled, dropped = (threaded.generate("x", ENDLESS, name) for name in "abc")
    for stream in (named, cancelled, dropped):
        await anext(stream)
    task = asyncio.create_task(last(cancelled))
    await threaded.abort("a")
    assert (await last(named)).outputs[0].finish_reason == "abort"
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not (await anext(dropped)).finished
    del stream, dropped
    await until_idle(threaded)


def test_a_thread_worker_that_fails_is_replaced_and_close_waits_for_its_step(tiny, monkeypatch):
    run, failures, stepping = NativeBackend.submit, [MemoryError()], threading.Event()

    def failing(*arguments):
        if failures:
            raise failures.pop()
        return run(*arguments)

    def slow(*arguments):
        stepping.set()
        time.sleep(0.8)
        stepping.clear()
        return run(*arguments)

    before = set(threading.enumerate())
    with ThreadPoolExecutor() as pool, LLM(tiny, launcher="thread", seed=1) as llm:
        monkeypatch.setattr(NativeBackend, "submit", failing)
        assert llm.generate("x")[0].legs[-1].worker == "worker-1"
        monkeypatch.setattr(NativeBackend, "submit", slow)
        running = pool.submit(llm.generate, "x", ENDLESS)
        stepping.wait()
    assert not stepping.is_set()
    assert running.exception().status == 503
    with pytest.raises(RequestError, match="closed"):
        llm.generate("x")
    eventually(lambda: set(threading.enumerate()) <= before, 5)


SCRIPT = """
import gc, json, logging, os, signal, sys
import baton
assert not {"numpy", "baton.server"} & set(sys.modules)
from baton import *

def state():
    caught = [line for line in open("/proc/self/status") if line.startswith("SigCgt")]
    return (
        int(caught[0].split()[1], 16) % 2**31, signal.getsignal(signal.SIGINT),
        list(logging.root.handlers), logging.getLogger("baton").level,
        gc.isenabled(), gc.get_freeze_count(), os.sched_getaffinity(0), dict(os.environ),
    )

before = state()
llms = [LLM(sys.argv[1], launcher=name, workers=2, seed=7) for name in ("process", "thread")]
texts = [llm.generate("x")[0].outputs[0].text for llm in llms]
streams = [llm.stream("x", SamplingParams(max_tokens=None, ignore_eos=True)) for llm in llms]
list(map(next, streams))
assert state() == before
print(json.dumps([texts, [worker.pid for worker in llms[0].workers()]]))
"""


def test_a_script_needs_no_guard_and_no_close_and_keeps_its_own_state(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script, tiny], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(line.startswith("Prompts") for line in done.stderr.splitlines())
    texts, pids = json.loads(done.stdout)
    assert texts[0] == texts[1], "the constructor's seed decides unseeded answers"
    assert not any(map(psutil.pid_exists, pids))


@pytest.mark.slow
def test_chat_takes_pictures_as_urls_and_from_pillow(tmp_path):
    def conversation(part):
        return [{"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}]

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    file = saved(cat(), "JPEG", exif=exif)
    parts = [
        {"type": "image_url", "image_url": {"url": data_url(file)}},
        {"type": "image_pil", "image_pil": Image.open(io.BytesIO(file))},
        {"type": "image_pil", "image_pil": Image.open(io.BytesIO(file)).convert("CMYK")},
        {"type": "image_pil", "image_pil": Image.fromarray(cat())},
    ]
    params = SamplingParams(temperature=0, max_tokens=3, logprobs=0)
    options = {"encode": 1, "max_num_seqs": 1, "mm_processor_kwargs": {"max_pixels": 28 * 28 * 12}}
    with LLM(write_media_model(tmp_path, "qwen2_vl"), **options) as llm:
        outputs = llm.chat(list(map(conversation, parts)), params)
        [larger] = llm.chat(
            conversation(parts[0]), params, mm_processor_kwargs={"max_pixels": 30000}
        )
        with pytest.raises(RequestError, match=r"messages\[0\].content\[0\] needs"):
            llm.chat(conversation({"type": "image_pil", "image_pil": "cat.jpg"}))
        broken = {"type": "image_url", "image_url": {"url": data_url(b"no picture")}}
        with pytest.raises(RequestError, match=r"index 5: messages\[0\].content\[0\]"):
            llm.chat([conversation(parts[0])] * 5 + [conversation(broken)], ENDLESS)
    *turned, upright = (output.outputs[0].cumulative_logprob for output in outputs)
    assert len(set(turned)) == 1
    assert upright not in turned
    assert outputs[0].prompt.count("<|image_pad|>") == 1
    assert len(larger.prompt_token_ids) > len(outputs[0].prompt_token_ids)


def test_the_tokeniser_agrees_with_transformers(llm, tiny):
    from transformers import AutoTokenizer

    ours, theirs = llm.get_tokenizer(), AutoTokenizer.from_pretrained(tiny)
    text = "Héllo, wörld<|im_end|>"
    ids = theirs.encode(text)
    for use in [
        lambda t: (t.encode(text), dict(t([text, "a"], truncation=True, max_length=3))),
        lambda t: (t(text).input_ids, t.decode(np.array(ids)), t.decode(ids[0])),
        lambda t: t.batch_decode([ids], skip_special_tokens=True),
        lambda t: (t.tokenize(text), t.convert_ids_to_tokens(ids), t.convert_tokens_to_ids("a")),
        lambda t: t.convert_tokens_to_string(t.tokenize(text)),
        lambda t: (t.eos_token, t.eos_token_id, t.bos_token_id, t.pad_token_id, t.mask_token_id),
        lambda t: (len(t), t.vocab_size, t.get_vocab(), t.chat_template),
        lambda t: t.apply_chat_template([HELLO] * 2, tokenize=False, add_generation_prompt=True),
        lambda t: t.apply_chat_template(HELLO, return_dict=False),
    ]:
        assert use(ours) == use(theirs)
    prompt = ours.apply_chat_template(HELLO, tokenize=False, add_generation_prompt=True)
    assert llm.generate(prompt, SEEDED)[0].outputs == llm.chat(HELLO, SEEDED)[0].outputs
    with pytest.raises(TypeError, match="return_tensors"):
        ours.apply_chat_template(HELLO, return_tensors="pt")


async def test_the_prefix_cache_can_be_reset(llm, threaded):
    llm.generate(PROSE)
    assert llm.generate(PROSE)[0].num_cached_tokens > 0
    await until_idle(threaded)
    eventually(lambda: not held(llm.workers()), 5)
    assert llm.reset_prefix_cache() is await threaded.reset_prefix_cache() is True
    assert llm.generate(PROSE)[0].num_cached_tokens == 0


def test_without_detokenize_there_are_the_same_ids_and_no_text(llm):
    params = [SEEDED, replace(SEEDED, detokenize=False)]
    usual, bare = (output.outputs[0] for output in llm.generate(["Hi", "Hi"], params))
    assert (bare.token_ids, bare.text) == (usual.token_ids, "")
    assert {each.decoded_token for each in bare.logprobs[0].values()} == {None}
    with pytest.raises(RequestError, match="stop needs detokenize"):
        llm.generate("Hi", SamplingParams(stop=".", detokenize=False))
