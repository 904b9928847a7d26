"""What vLLM's flags mean here, for `baton serve` and for `LLM(...)` alike.

Each listed flag is renamed, has no effect, or is accepted only with values that describe what Baton
does anyway. An unlisted flag is refused, so nothing is ignored in silence. With `--engine vllm`,
Baton takes only the flags that mean the same to both programs, and the rest go after `--`.
"""

import contextlib
import logging
import re
from typing import Any, Literal, NamedTuple

import msgspec

from baton.config.vllm_speculation import SHORTHANDS, read_speculation
from baton.errors import SetupError
from baton.protocol.parsers import VLLM_REASONING_PARSERS, VLLM_TOOL_PARSERS

log = logging.getLogger(__name__)


class Rule(NamedTuple):
    switch: bool = False  # it takes no value on the command line
    setting: str | None = None  # Baton's name for it
    only: tuple[object, ...] | None = None  # any other value is refused
    advice: str = ""


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


def _only(names: str, advice: str, *values: object) -> dict[str, Rule]:
    switch = any(isinstance(value, bool) for value in values)
    return _each(names, Rule(switch, only=values, advice=advice))


_BY_FILES = "a model's files say whether it generates, embeds or classifies"
_PROXY = "use a reverse proxy for that"
RULES: dict[str, Rule] = {
    "max_num_batched_tokens": Rule(setting="step_tokens"),
    "data_parallel_size": Rule(setting="workers"),
    "kv_events_config": Rule(setting="kv_events"),
    **dict.fromkeys(("speculative_config", *SHORTHANDS), Rule(setting="draft_model")),
    "distributed_executor_backend": Rule(setting="launcher"),
    "device_memory_utilization": Rule(setting="gpu_memory_utilization"),
    **_each(
        """async_scheduling disable_cascade_attn disable_custom_all_reduce disable_log_requests
        disable_log_stats disable_uvicorn_access_log enable_auto_tool_choice enable_chunked_prefill
        enable_prompt_tokens_details enforce_eager numa_bind skip_mm_profiling trust_remote_code
        use_tqdm_on_load""",
        Rule(switch=True),
    ),
    **_each(
        """attention_backend block_size compilation_config cpu_offload_gb
        long_prefill_token_threshold max_cudagraph_capture_size max_log_len
        max_parallel_loading_workers max_seq_len_to_capture mm_encoder_attn_backend
        mm_encoder_tp_mode mm_processor_cache_type optimization_level performance_mode
        stream_interval swap_space uvicorn_log_level""",
        Rule(),
    ),
    **_each(
        "kv_cache_memory_bytes num_gpu_blocks_override",
        Rule(advice="--kv-tokens sizes the KV pool"),
    ),
    "enable_mm_embeds": Rule(switch=True, advice="image_embeds are always taken, as safetensors"),
    "interleave_mm_strings": Rule(switch=True, advice="parts always keep their order"),
    **_each("guided_decoding_backend", Rule(advice="grammars run on llguidance")),
    **_each("max_logprobs", Rule(advice="the limit is 20")),
    **_each("seed", Rule(advice="give each request a seed")),
    **_only("dtype", "leave it out for bfloat16, or use --quantization int8", "auto", "bfloat16"),
    **_only(
        "tensor_parallel_size pipeline_parallel_size",
        "use --workers N, or --backend torch with --prefill-slices and --decode-slices",
        1,
    ),
    **_only("enable_expert_parallel", "leave it out", False),
    **_only("kv_transfer_config", "use --prefill N --decode N"),
    **_only("kv_offloading_backend", "use --kv-cache-dir for KV on disk", "native"),
    **_only("ec_transfer_config", "use --encode N"),
    **_only("mm_encoder_only", "use --encode N", False),
    **_only("media_io_kwargs", "use --mm-processor-kwargs and --media-limits"),
    **_only("video_pruning_rate", "take fewer frames with --mm-processor-kwargs", 0),
    **_only("enable_prefix_caching", "to keep requests apart, give each a cache_salt", True),
    "enable_lora": Rule(switch=True, advice="adapters are always accepted"),
    **_each("max_lora_rank max_cpu_loras", Rule(advice="memory is taken as adapters are loaded")),
    **_only("lora_dtype", "leave it out", "auto"),
    **_only("scheduling_policy", "requests are served in order of arrival", "fcfs"),
    **_only("download_dir", "set HF_HUB_CACHE to that folder"),
    **_only("hf_token", "set HF_TOKEN"),
    **_only("hf_overrides rope_scaling rope_theta", "edit config.json in a copy of the folder"),
    **_only("disable_sliding_window", "edit config.json in a copy of the folder", False),
    **_only("tokenizer tokenizer_revision", "put the tokeniser's files in the model's folder"),
    **_only("tokenizer_mode config_format", "the folder must be transformers'", "auto", "hf"),
    **_only("load_format", "weights must be safetensors or GGUF", "auto", "safetensors", "gguf"),
    **_only("skip_tokenizer_init", "leave it out; prompts may be token ids anyway", False),
    **_only("runner", _BY_FILES, "auto", "generate", "pooling"),
    **_only("task", _BY_FILES, "auto", "none", "generate", "embed", "classify", "score"),
    **_only("convert", _BY_FILES, "auto", "none", "generate", "embed"),
    **_only("pooler_config override_pooler_config", "give the folder a modules.json"),
    **_only("logprobs_mode", "logprobs are the model's own", "raw_logprobs"),
    **_only("structured_outputs_config", "set options in a request's structured_outputs"),
    **_only(
        "chat_template_content_format",
        "a multimodal model's template is given parts, and any other strings",
        "auto",
        "string",
    ),
    **_only("trust_request_chat_template", "use --chat-template", False),
    **_only("response_role", "answers are the assistant's", "assistant"),
    **_only("return_tokens_as_token_ids", "set that field in each request", False),
    **_each("collect_detailed_traces", Rule(advice="every leg has a span")),
    **_each("ssl_ca_certs", Rule(advice="clients are not asked for certificates")),
    **_only("ssl_cert_reqs", "use --api-key, or check certificates at a reverse proxy", 0),
    **_only("enable_ssl_refresh", "restart the server to load a new certificate", False),
    **_each("output_tmp_dir", Rule(advice="results go straight to the output file")),
    **_only("enable_metrics", "`baton serve` always has /metrics, and a batch has no port", False),
    **_only("uds", "use --host and --port"),
    **_only("middleware root_path", _PROXY),
    **_only("allow_credentials", _PROXY, False),
    **_only("allowed_methods allowed_headers", _PROXY, ["*"]),
}

SHORT = {
    "-q": "quantization",
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-ep": "enable_expert_parallel",
    "-cc": "compilation_config",
    "-sc": "speculative_config",
    "-O": "optimization_level",
}

# For settings that both programs have: vLLM's values, and what Baton calls them.
_VALUES: dict[str, dict[str, str | None]] = {
    "launcher": {"mp": "process", "uni": "thread"},
    "max_model_len": {"auto": None, "-1": None},
    "reasoning_parser": {
        **dict.fromkeys(VLLM_REASONING_PARSERS, "auto"),
        **{"deepseek_r1": "think", "qwen3": "think"},
    },
    "tool_call_parser": {
        **dict.fromkeys(VLLM_TOOL_PARSERS, "auto"),
        **{"llama4_json": "llama3_json", "qwen3_json": "hermes", "llama4_pythonic": "pythonic"},
    },
}
# vLLM's values of --quantization that name the files' format, or a kernel for that format.
QUANT_METHODS = {
    **{name: name for name in ("awq", "gptq", "fp8", "mxfp4", "compressed-tensors", "gguf")},
    "awq_marlin": "awq",
    "gptq_marlin": "gptq",
}
PUT_AFTER = "put it after `--` (in Python, in vllm_args)"
# With `--engine vllm`, Baton refuses these, and they must be given to the servers.
LEFT_TO_VLLM = {*RULES, "quantization", "gpu_memory_utilization", "lora_modules", "max_loras"}
LEFT_TO_VLLM |= {"kv_offloading_size"}
LEFT_TO_VLLM -= {"max_num_batched_tokens", "kv_events_config"}
_COUNTS = ("kv_tokens", "max_model_len", "step_tokens")


class _KvEventsConfig(msgspec.Struct, forbid_unknown_fields=True):
    enable_kv_cache_events: bool = False
    publisher: Literal["null", "zmq"] | None = None
    endpoint: str | None = None
    replay_endpoint: str | None = None
    topic: str | None = None
    # These have no effect.
    buffer_steps: int | None = None
    hwm: int | None = None
    max_queue_size: int | None = None


def spell(name: str) -> str:
    return "--" + name.replace("_", "-")


def names_torch(options: dict[str, Any]) -> bool:
    return "torch" in map(options.get, ("backend", "prefill_backend", "decode_backend"))


def translate(options: dict[str, Any], *, others_use_torch: bool = False) -> dict[str, Any]:
    """Gives the options Baton's names and values. An option whose value is None is left out."""
    ours: dict[str, Any] = {}
    ignored: list[str] = []
    if (config := options.get("kv_events_config")) is not None:
        options = options | {"kv_events_config": None}
        for name, value in _kv_events(config, ignored).items():
            if options.get(name) is not None:
                raise SetupError(f"give only one of {spell(name)} and --kv-events-config")
            options[name] = value
    speculation = dict.fromkeys(("speculative_config", *SHORTHANDS))
    if any(options.get(name) is not None for name in speculation):
        if options.get("draft_model") is not None:
            raise SetupError("give only one of --draft-model and --speculative-config")
        config = _decode_json(options.get("speculative_config"))
        options = options | speculation | read_speculation(config, options, ignored)
    has_torch = others_use_torch or names_torch(options)
    for name, value in options.items():
        if value is None:
            continue
        rule = RULES.get(name, Rule(setting=name))
        if rule.setting == "gpu_memory_utilization" and not has_torch:
            rule = Rule(advice="it is for --backend torch; --kv-tokens sizes the KV pool")
        if rule.setting in ours:
            other = next(n for n, r in RULES.items() if r.setting == rule.setting)
            raise SetupError(f"give only one of {spell(rule.setting)} and {spell(other)}")
        if rule.setting:
            ours[rule.setting] = _value(rule.setting, value)
        elif rule.only is None:
            ignored.append(spell(name) + (f" ({rule.advice})" if rule.advice else ""))
        elif _decode_json(value) in rule.only:
            ignored.append(spell(name))
        else:
            raise refusal(name, value)
    if ignored:
        log.warning("these have no effect in Baton: %s", ", ".join(ignored))
    return {name: value for name, value in ours.items() if value is not None}


def refusal(name: str, value: object = None) -> SetupError:
    rule = RULES[name]
    given = spell(f"no_{name}" if value is False else name)
    if rule.only and not rule.switch:  # other flags' values may be secrets
        given += f" {value}"
    return SetupError(f"{given} is not supported; {rule.advice}")


def misplaced(flag: str) -> SetupError:
    return SetupError(
        f"with --engine vllm, Baton does not take {flag}; if it is vLLM's, {PUT_AFTER}"
    )


def _kv_events(given: object, ignored: list[str]) -> dict[str, str | None]:
    try:
        config = msgspec.convert(_decode_json(given), _KvEventsConfig, strict=False)
    except msgspec.ValidationError as error:
        raise SetupError(f"--kv-events-config: {error}") from None
    if not config.enable_kv_cache_events or config.publisher == "null":
        ignored.append(
            "--kv-events-config (it needs enable_kv_cache_events, and the zmq publisher)"
        )
        return {}
    sizes = ("buffer_steps", "hwm", "max_queue_size")
    ignored += [f"--kv-events-config.{name}" for name in sizes if getattr(config, name) is not None]
    endpoint = config.endpoint or "5557"
    # vLLM binds a wildcard, and connects to any other TCP address.
    connects = endpoint.startswith("tcp://") and "*" not in endpoint and "::" not in endpoint
    return {
        "kv_events": ">" * connects + endpoint,
        "kv_events_replay": config.replay_endpoint or "none",
        "kv_events_topic": config.topic,
    }


def _decode_json(value: object) -> object:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError):
        return msgspec.json.decode(value) if isinstance(value, str) else value
    return value


def _value(setting: str, value: object) -> object:
    if setting in _COUNTS and (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", str(value))):
        unit = {"k": 1000, "K": 1 << 10, "m": 1000_000, "M": 1 << 20}[found[2]]
        return round(float(found[1]) * unit)
    return _VALUES.get(setting, {}).get(str(value), value)
