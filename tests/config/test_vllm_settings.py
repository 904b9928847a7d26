import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from baton import LLM, SetupError
from baton.cluster.host import topology as host
from baton.config.options import read_settings
from baton.config.settings import Settings
from baton.controller.controller import Controller
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError
from baton.models.hub import find_small_files
from baton.models.vllm_config import read_rough_config
from baton.protocol import vllm_args
from baton.protocol.joining import join_request
from baton.protocol.workers import Placement, WorkerSpec
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.worker.vllm import launch

SERVE = "serve m --engine vllm"
ADOPT = "worker m --engine vllm --join http://127.0.0.1:1 --url http://127.0.0.1:2"
GPT2 = {"vocab_size": 49152, "n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024}


@pytest.fixture
def folder(tmp_path, smol):
    """A quantised model of a kind that Baton's engine does not know, with no weights."""
    (folder := tmp_path / "model").mkdir()
    shutil.copy(smol / "tokenizer.json", folder)
    more = {"quantization_config": {"quant_method": "awq"}, "time_step_limit": [0, float("inf")]}
    (folder / "config.json").write_text(json.dumps(GPT2 | more))
    return folder


@pytest.fixture
def draw(folder, monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 64 << 30)
    common = {"model": folder, "engine": "vllm", "vllm_command": sys.executable}
    return lambda **options: LaunchPlan(read_settings(common | options))


@pytest.mark.parametrize(
    ("line", "value", "given"),
    [
        ("--a 1", None, False),
        ("--tensor-parallel-size 2 --a", "2", True),
        ("-tp 2 --tensor_parallel_size=4", "4", True),
        ("--tensor-parallel-size 2 -tp=3", "3", True),
        ("--tensor-parallel-size -1", "-1", True),
        ("--tensor-parallel-size -pp 2", None, True),
        ("--tensor-parallel-size.key 2", None, True),
        ("--no-tensor-parallel-size", None, True),
        ("--tensor-parallel-size-local 2 --a=-tp", None, False),
    ],
)
def test_a_server_s_arguments_are_read_in_every_spelling(line, value, given):
    assert vllm_args.value(line.split(), "tensor_parallel_size") == value
    assert vllm_args.given(line.split(), "tensor_parallel_size") == given


def test_arguments_reach_the_settings_untouched(run_line):
    line = f"{SERVE} --prefill-args '--a_b 1' --decode_args=--c --prefill 1 -- -O3 --d_e.f 1 -- g"
    assert run_line(line) == Settings(
        "m",
        engine="vllm",
        prefill=1,
        prefill_args="--a_b 1",
        decode_args="--c",
        vllm_args=("-O3", "--d_e.f", "1", "--", "g"),
    )


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("serve m --passthrough", "--passthrough can be given only with --engine vllm"),
        ("serve m --decode-args --a", "--decode-args can be given only with --engine vllm"),
        ("serve m -- --engine vllm", "after `--` can be given only with --engine vllm"),
        (f"{SERVE} --launcher thread", "--launcher thread"),
        (f"{SERVE} --transfer shm", "--transfer shm"),
        (f"{SERVE} -q awq", "--quantization; if it is vLLM's, put it after `--`"),
        (f"{SERVE} --enforce-eager", "--enforce-eager; if it is vLLM's, put it after `--`"),
        (f"{SERVE} -dp 2", "--data-parallel-size; if"),
        (f"{SERVE} --hf-token secret", "--hf-token; if"),
        (f"{SERVE} --watermark-config=secret", "--watermark-config; if"),
        (f"{SERVE} -- --api-key secret", "--api-key may not be among"),
        (f"{SERVE} --decode-args '--port=1'", "--port may not be among"),
        (f"{SERVE} -- --headless", "--headless may not be among"),
        (f"{SERVE} -- -tp two", "--tensor-parallel-size takes a whole number"),
        (f"{SERVE} --prefill-args", "needs a value"),
        (f'{SERVE} --prefill-args "\'secret"', "--prefill-args: no closing quotation"),
        (f"{SERVE} --vllm-command ''", "--vllm-command is empty"),
        (f"{SERVE} --passthrough --encode 1", "--passthrough cannot go with --encode"),
        (f"{SERVE} --passthrough --tool-call-parser glm45", "vLLM that needs --tool-call-parser"),
        (f"{SERVE} --passthrough --tool-call-parser hermes", "vLLM that needs --tool-call-parser"),
        (f"{SERVE} -- --allowed-media-domains a", "put it before `--`"),
        (f"{SERVE} --passthrough --allowed-media-domains a '*'", "cannot have '*'"),
        (
            f"{SERVE} --passthrough --allowed-media-domains a --cluster nats://[::1]:1",
            "cannot bind",
        ),
        ("serve m --allowed-media-domains '*.a.test'", "takes whole host names"),
        ("serve m --allowed-media-domains http://a.test", "takes whole host names"),
        (f"{ADOPT} --data-ports 9100", "cannot go with --data-ports"),
        (f"{SERVE} --encode 1 --launcher ray", "--encoder-cache-dir"),
        (f"{ADOPT} -- --a", "cannot go with arguments after `--`"),
        (f"{ADOPT} --vllm-command other", "cannot go with --vllm-command"),
        (f"{ADOPT} --decode 2", "one server"),
        (f"{ADOPT} --vllm-events 5557", "tcp://HOST:PORT"),
        (f"{ADOPT} --url secret", "--url takes http://"),
        (f"{ADOPT.partition(' --url')[0]} --vllm-events ipc://a", "needs --url"),
    ],
)
def test_what_cannot_work_is_refused_by_name(run_line, line, advice):
    assert advice in (message := run_line(line))
    assert "secret" not in message


def test_python_s_keywords_are_checked_alike(folder):
    with pytest.raises(SetupError, match="cannot find the command no-such-vllm"):
        LLM("org/never-fetched", engine="vllm", vllm_command="no-such-vllm -a")
    with pytest.raises(SetupError, match=r"--gpu-memory-utilization.*vllm_args"):
        LLM(folder, engine="vllm", gpu_memory_utilization=0.5)
    with pytest.raises(SetupError, match="passthrough is for `baton serve`"):
        LLM(folder, engine="vllm", passthrough=True)


def test_a_server_is_told_only_what_the_operator_said(draw, folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    spec = draw(model="model").engine.server_spec("both", 1)
    assert (spec.model, spec.names, spec.patience) == (str(folder), ("model",), 30)
    assert (spec.arguments, spec.connects, spec.encoder_cache) == ((), False, None)
    assert (spec.fingerprint.engine, spec.fingerprint.weights) == ("vllm", "")

    options = {"max_num_seqs": 256, "step_tokens": "2K", "limit_mm_per_prompt": {"image": 1}}
    options |= {"chat_template": "{{ 1 }}", "vllm_args": "--a 'b c'", "decode_args": ["--d", "e f"]}
    common = ("--max-num-seqs", "256", "--max-num-batched-tokens", "2048")
    common += ("--limit-mm-per-prompt", '{"image": 1}')
    spec = draw(decode=1, **options).engine.server_spec("decode", 1)
    assert (spec.arguments, spec.connects) == ((*common, "--a", "b c", "--d", "e f"), True)
    spec = draw(passthrough=True, **options).engine.server_spec("prefill", 1)
    assert spec.arguments == (*common, "--chat-template", "{{ 1 }}", "--a", "b c")
    spec = draw(kv_cache_dtype="fp8_e4m3").engine.server_spec("both", 1)
    assert spec.arguments == ("--kv-cache-dtype", "fp8_e4m3")


@pytest.mark.parametrize(
    ("options", "redirects"),
    [
        ({}, None),
        ({"allowed_media_domains": ["a.test"]}, "0"),
        ({"vllm_args": "--allowed-media-domains a.test"}, "0"),
    ],
)
def test_a_server_with_a_list_of_media_hosts_follows_no_redirect(draw, options, redirects):
    plan = draw(passthrough=True, **options)
    vllm = plan.engine.server_spec("both", 1)
    assert vllm.arguments == ("--allowed-media-domains", "a.test") * bool(options)
    spec = WorkerSpec("w", "both", "", "", (), "t", None, plan.limits, Placement(1), vllm=vllm)
    variables = launch.environment(spec, spec.vllm, launch.Ports(1, 2, 3, 4), {})
    assert variables.get("VLLM_MEDIA_URL_ALLOW_REDIRECTS") == redirects


async def test_no_server_can_join_that_the_list_of_media_hosts_would_not_bind(draw):
    controller = Controller(draw(passthrough=True, allowed_media_domains=["a.test"]))
    with pytest.raises(RequestError, match="put the flag after `--`"):
        controller.invite(join_request(controller.plan.network.token), [])
    await controller.close()


def test_an_adopted_server_needs_no_command(run_line, folder):
    events = "tcp://127.0.0.1:3,tcp://127.0.0.1:4"
    line = f"{ADOPT} --role decode --vllm-events {events} --served-model-name a b"
    spec = LaunchPlan(run_line(line.replace(" m ", f" {folder} "))).engine.server_spec("decode", 1)
    assert (spec.url, ",".join(spec.events), spec.names) == (ADOPT.split()[-1], events, ("a", "b"))


def test_a_slice_must_agree_with_its_pool_s_arguments(draw):
    plan = draw(vllm_args="-dp 2", decode_args="-tp 2 -pp 3")
    assert [plan.engine.default_ranks(role) for role in ("prefill", "decode")] == [2, 12]
    assert plan.engine.server_spec("prefill", 4).arguments == ("-dp", "2")
    for role, ranks in [("prefill", 3), ("decode", 24)]:
        with pytest.raises(SetupError, match=f"{role} slice of {ranks} disagrees"):
            plan.engine.server_spec(role, ranks)


def test_kv_is_sized_by_the_flag_or_else_by_memory_and_need(draw, monkeypatch):
    def spec(ranks=1, **options):
        return draw(**options).engine.server_spec("both", ranks)

    token_bytes = 12 * 2 * 768 * 2
    assert spec().kv_bytes == 4 << 30
    assert spec(max_num_seqs=2).kv_bytes == spec(kv_tokens=2048).kv_bytes == 2304 * token_bytes
    assert spec(2, kv_tokens=2048).kv_bytes == 1152 * token_bytes
    assert spec(kv_tokens=1024).arguments == ()
    assert spec(kv_tokens=512).arguments == ("--max-model-len", "auto")
    monkeypatch.setattr(host, "free_memory", lambda: 8 << 30)
    assert 512 << 20 < spec(workers=2).kv_bytes < 1 << 30
    assert spec(workers=8).kv_bytes == 128 << 20


def test_encoders_get_a_private_folder_that_does_not_outlive_them(draw, folder, tmp_path):
    with pytest.raises(SetupError, match="nothing to do"):
        draw(encode=1)
    (folder / "config.json").write_text(json.dumps({"image_token_id": 3, "text_config": GPT2}))
    plan = draw(encode=1)
    [cache] = {plan.engine.server_spec(role, 1).encoder_cache for role in ("encode", "both")}
    assert Path(cache).stat().st_mode & 0o777 == 0o700
    plan.engine.close()
    assert not Path(cache).exists()
    plan = draw(encode=1, encoder_cache_dir=tmp_path / "shared")
    plan.engine.close()
    assert plan.engine.server_spec("both", 1).encoder_cache == str(tmp_path / "shared")
    assert (tmp_path / "shared").is_dir()


def test_any_architecture_s_config_and_tokeniser_are_read(folder):
    config = read_rough_config(folder)
    sizes = config.hidden, config.layers, config.kv_heads, config.head_dim, config.max_positions
    assert (sizes, config.media_depth) == ((768, 12, 12, 64, 1024), 0)
    assert Tokenizer(folder).vocab == config.vocab
    nested = {"hidden_size": 8, "thinker_config": {"audio_token_index": 3, "text_config": GPT2}}
    (folder / "config.json").write_text(json.dumps(nested))
    assert (read_rough_config(folder).hidden, read_rough_config(folder).media_depth) == (768, 1)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(SetupError, match=r"no tokenizer\.json.*AutoTokenizer"):
        find_small_files(os.fspath(folder))


def test_no_weights_are_fetched(folder, monkeypatch):
    import huggingface_hub

    asked = []

    def download(model, revision, allow_patterns):
        asked.extend(allow_patterns)
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda _, name, revision: folder / name)
    assert find_small_files("org/not-cached") == folder
    assert {name.rpartition(".")[2] for name in asked} == {"json", "jinja"}
