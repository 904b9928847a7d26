import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from baton import LLM, SetupError
from baton.config.options import read_settings
from baton.config.settings import Settings
from baton.controller.plan import baton as baton_plan
from baton.controller.plan.defaults import choose_defaults
from baton.extras import require_extra
from baton.models.config import read_config
from baton.server import main as server
from tests.support.models import write_model
from tests.support.server import BATON, Server


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", {}),
        ("--max-model-len 32k --kv_tokens=1.5K", {"max_model_len": 32000, "kv_tokens": 1536}),
        ("--max-model-len -1", {}),
        ("-q awq_marlin", {"quant_method": "awq"}),
        ("--max_num_batched_tokens 2K -dp 2", {"step_tokens": 2048, "workers": 2}),
        ("--served-model-name a b --served_model_name=c", {"served_model_name": ("a", "b", "c")}),
        ("--api-key a_1 b -q int8", {"api_key": ("a_1", "b"), "quantization": "int8"}),
        ("""--allowed-origins '["http://a", "*"]'""", {"allowed_origins": ("http://a", "*")}),
        ("--allowed-origins http://a http://b", {"allowed_origins": ("http://a", "http://b")}),
        ("""-sc '{"method": "ngram"}'""", {"draft_model": "none"}),
        ("--spec-method qwen3_next_mtp", {"draft_model": "mtp"}),
        (
            "--speculative-config.revision v1 --spec-model a/b",
            {"draft_model": "a/b", "draft_revision": "v1"},
        ),
        ("--tool-call-parser llama4_json", {"tool_call_parser": "llama3_json"}),
        (
            """--kv-events-config '{"enable_kv_cache_events": true, "topic": "kv"}'""",
            {"kv_events": "5557", "kv_events_replay": "none", "kv_events_topic": "kv"},
        ),
        (
            "--kv-events-config.enable_kv_cache_events true --kv-events-config.endpoint "
            "tcp://127.0.0.1:7 --kv-events-config.replay_endpoint ipc://r",
            {"kv_events": ">tcp://127.0.0.1:7", "kv_events_replay": "ipc://r"},
        ),
        (
            """--limit-mm-per-prompt '{"image": 4}' --limit-mm-per-prompt.video 0 --encode 2""",
            {"limit_mm_per_prompt": {"image": 4, "video": 0}, "encode": 2},
        ),
        (
            "--allowed-media-domains a b --mm_processor_kwargs.fps 2 --mm-processor-cache-gb 0",
            {
                "allowed_media_domains": ("a", "b"),
                "mm_processor_kwargs": {"fps": 2},
                "mm_processor_cache_gb": 0,
            },
        ),
        ("--encode 1 --workers 0", {"encode": 1, "workers": 0}),
        ("--api-server-count 4", {"api_server_count": 4}),
        ("--tool-call-parser qwen3_coder --reasoning-parser openai_gptoss", {}),
        ("--reasoning-parser qwen3", {"reasoning_parser": "think"}),
        ("--distributed-executor-backend uni", {"launcher": "thread"}),
        (
            "--enable-log-requests --revision v1.0",
            {"enable_log_requests": True, "revision": "v1.0"},
        ),
        (
            """--default-chat-template-kwargs '{"a": 1}' --default-chat-template-kwargs.b_c 2""",
            {"default_chat_template_kwargs": {"a": 1, "b_c": 2}},
        ),
    ],
)
def test_vllm_s_spellings_become_settings(read, flags, expected, caplog):
    assert read(f"m {flags}") == read(f"{flags} --model m") == Settings("m", **expected)
    assert not caplog.records


def test_flags_without_effect_share_one_line(read, caplog):
    flags = "--trust-remote-code --dtype bfloat16 --gpu-memory-utilization 0.9 --seed 1"
    assert read(f"{flags} m -tp 1 --no-enforce-eager -O3 --enable-prefix-caching") == Settings("m")
    [line] = caplog.messages
    assert all(word in line for word in flags.split() if word.startswith("--"))


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-tp 2", "--workers"),
        ("--dtype float32", "bfloat16"),
        ("--kv-cache-dtype fp8", "use int8"),
        ("--quantization bitsandbytes", "int8, int4, not 'bitsandbytes'"),
        ("--lora-modules a", "NAME=PATH"),
        ("--no-enable-prefix-caching", "cache_salt"),
        ("--ssl-cert-reqs 2", "reverse proxy"),
        ("--enable-ssl-refresh", "restart"),
        ("--download-dir here", "HF_HUB_CACHE"),
        ("--hf-token secret", "HF_TOKEN"),
        ("--tool-call-parser hermez", "hermes"),
        ("--step-tokens 8 --max-num-batched-tokens 9", "only one of"),
        ("--max-model-len lots", "--max-model-len"),
        ("--kv-tokens 16_384", "--kv-tokens takes a whole number, not '16_384'"),
        ("--override-generation-config 3", "JSON object"),
        ("--allowed-origins '[1'", "--allowed-origins"),
        ("--api-key secret ''", "empty"),
        ("--api-key --port 1", "needs a value"),
        ("--kv-events-config.port 1", "unknown field"),
        ("--kv-events 1 --kv-events-config.enable_kv_cache_events true", "only one of"),
        ("--spec-method eagle3 --spec-model a/b", "eagle3 is not supported; use ngram"),
        ("--spec-method draft_model", "needs a model"),
        ("--spec-method mtp --speculative-config.tree 1", "tree is not supported"),
        ("--spec-method mtp --draft-model a/b", "only one of"),
        ("--draft-model a/b --no-speculate", "cannot go with"),
        ("--engine vllm --spec-method mtp", "after `--`"),
        ("--kv-events-topic kv", "need --kv-events"),
        ("--workers 200 --decode 57", "256 workers"),
        ("--limit-mm-per-prompt.images 1", "--limit-mm-per-prompt"),
        ("--media-limits.size 1", "pixels"),
        ("--media-limits.frames 1.5", "frames"),
        ("--media-io-kwargs {}", "--mm-processor-kwargs"),
        ("--model other", "one model"),
    ],
)
def test_what_baton_cannot_do_is_answered_with_advice(read, flags, advice):
    message = read(f"m {flags}")
    assert advice in message
    assert "secret" not in message


def test_tuning_for_speculation_has_no_effect(read, caplog):
    assert read("m --spec-method suffix --spec-tokens 4").draft_model == "none"
    assert "num_speculative_tokens (speculation tunes itself)" in caplog.text


def test_an_unknown_flag_is_an_error(read):
    assert read("m --watermark-config x") == 2


def test_a_key_comes_from_the_flag_or_else_the_environment(read, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert read("m").api_key == ("theirs",)
    monkeypatch.setenv("BATON_API_KEY", "ours")
    assert (read("m").api_key, read("m --api-key given").api_key) == (("ours",), ("given",))
    assert "ours" not in repr(read("m"))


@pytest.mark.parametrize(
    ("address", "keys", "warns"),
    [("0.0.0.0", (), True), ("::", (), True), ("0.0.0.0", ("k",), False), ("::1", (), False)],
)
def test_listening_beyond_loopback_without_a_key_is_warned_of(address, keys, warns, caplog):
    server.warn_if_open(address, Settings("m", api_key=keys))
    assert ("--api-key" in caplog.text) == warns


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"tensor_parallel_size": 4}, "--workers"),
        ({"max_model_length": 9}, "try max_model_len"),
        ({"max_num_seqs": 0}, "--max-num-seqs"),
        ({"launcher": "slurm"}, "process, thread, ray"),
        ({"workers": 0}, "no worker would run the model"),
        ({"workers": 0, "encode": 1}, "no worker would run the model"),
        ({"min_workers": "decode=1"}, "more workers than it starts"),
        ({"api_server_count": 2}, "no HTTP port"),
        ({"join": "http://127.0.0.1:8000"}, "join is for `baton worker`"),
        ({"override_generation_config": {"top_p": 3}}, "top_p"),
        ({"override_generation_config": {"num_beams": 3}}, "num_beams"),
    ],
)
def test_keywords_are_checked_like_flags(tiny, keywords, message):
    with pytest.raises(SetupError, match=message):
        LLM(tiny, **keywords)


def test_sampling_defaults_can_be_dropped_or_overridden(tmp_path):
    def defaults(**options):
        chosen = choose_defaults(read_settings({"model": tmp_path, **options}), tmp_path)
        return chosen.temperature, chosen.max_tokens, 7 in chosen.stop_ids

    write_model(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"temperature": 0.3, "eos_token_id": 7}')
    assert defaults(generation_config="vllm") == (1.0, None, True)
    assert defaults(override_generation_config={"max_new_tokens": 5}) == (0.3, 5, True)


def test_a_model_too_large_is_refused_by_its_config_alone(tiny, monkeypatch):
    def download(model, revision, check, cache_dir):
        check(tiny, replace(read_config(tiny), hidden=1 << 20, intermediate=1 << 20))
        pytest.fail("the weights would have been fetched")

    monkeypatch.setattr(baton_plan, "find_folder", download)
    with pytest.raises(SetupError, match="Use --quantization int8 or a smaller model"):
        LLM("org/huge")


def test_a_server_of_threads_with_a_key_answers_only_a_chat_that_has_it(tiny):
    def chat(*flags):
        command = [*BATON, "chat", "Hi", "--url", served.url, "--max-tokens", "2", *flags]
        return subprocess.run(command, capture_output=True, text=True)

    environment = os.environ | {"VLLM_API_KEY": "sesame"}
    with Server(tiny, "--launcher", "thread", env=environment) as served:
        assert "HTTP 401" in chat().stderr
        assert chat("--api-key", "sesame").returncode == 0
        served.process.terminate()
        assert served.process.wait(20) == 0
        assert "sesame" not in served.log


def test_a_missing_extra_is_named_with_its_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(SetupError, match="multimodal extra: run `pip install av`"):
        require_extra("multimodal", "this model")
