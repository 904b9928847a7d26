"""Checks the settings of `--engine vllm`, and turns them into a vLLM server's arguments."""

import json
import re
import shlex
from pathlib import Path

from baton.config.settings import Settings
from baton.config.vllm_flags import PUT_AFTER, misplaced, spell
from baton.errors import SetupError
from baton.protocol import vllm_args
from baton.protocol.workers import Role

POOL_ARGUMENTS: dict[Role, str] = {
    "encode": "encode_args",
    "prefill": "prefill_args",
    "decode": "decode_args",
}
_STARTING = ("vllm_command", "vllm_args", *POOL_ARGUMENTS.values())
_ONLY_VLLM = (*_STARTING, "encoder_cache_dir", "passthrough", "url", "vllm_events")
_ONLY_BATON = (
    *("backend", "prefill_backend", "decode_backend", "allow_mixed", "workers_per_gpu"),
    *("draft_model", "kv_cache_dir", "kv_cache_gb"),
)
_SIZING = ("prefill_slices", "decode_slices", "kv_tokens", "autoscale", "data_ports")
# These affect how the frontend reads a request. With --passthrough it reads none.
_PARSING = (
    *("tool_call_parser", "reasoning_parser", "default_chat_template_kwargs"),
    *("generation_config", "override_generation_config", "allowed_local_media_path"),
)
_PUT_BEFORE = "put it before `--`, where it applies to the frontend"
# Flags that a server may not be given, each with advice.
_RESERVED = {
    **dict.fromkeys(("host", "port", "api_key", "served_model_name"), _PUT_BEFORE),
    "uds": "Baton reaches each server on a port of its choosing",
    "headless": "Baton needs each server's HTTP API",
}
# With --passthrough each server fetches media itself, and a frontend can configure only the
# servers that it starts.
MEDIA_DOMAINS_ADVICE = (
    "with --passthrough, a frontend's --allowed-media-domains cannot bind the servers of workers "
    "that join it; put the flag after `--` instead, for the frontend and for every `baton worker`"
)
_HAVE_DEFAULTS = ("max_num_seqs", "step_tokens")
_ENDPOINT = re.compile(r"tcp://[^\s*]+:\d{1,5}|ipc://.+")
_PARALLEL_SIZES = ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size")


def check_engine(settings: Settings) -> None:
    """Raises if a setting does not suit the chosen engine."""
    if settings.engine != "vllm":
        if name := _first_set(settings, _ONLY_VLLM):
            raise SetupError(f"{_spell(name)} can be given only with --engine vllm")
        return
    if name := _first_set(settings, _ONLY_BATON):
        raise SetupError(f"{spell(name)} is for Baton's own engine, and not for --engine vllm")
    if settings.launcher == "thread":
        raise SetupError("--launcher thread cannot hold a vLLM server; use process or ray")
    if settings.quantization != "none":
        raise misplaced("--quantization")
    if settings.language_model_only:
        raise misplaced("--language-model-only")
    if settings.transfer in ("shm", "tcp"):
        raise SetupError(f"--transfer {settings.transfer} is for Baton's engine; vLLM's uses NIXL")
    if settings.passthrough:
        _check_passthrough(settings)
    if settings.url:
        _check_adoption(settings)
    elif settings.vllm_events is not None:
        raise SetupError("--vllm-events needs --url; a server that Baton starts has them set up")
    spans_hosts = settings.launcher == "ray" or settings.join
    if settings.encode and spans_hosts and not settings.encoder_cache_dir:
        raise SetupError("these encoders need --encoder-cache-dir: a folder that all hosts share")
    if not command(settings):
        raise SetupError("--vllm-command is empty")
    for role in ("both", *POOL_ARGUMENTS):
        arguments = server_arguments(settings, role)
        parallel_sizes(arguments)
        fetches_here = not (settings.passthrough or settings.join)
        if fetches_here and vllm_args.given(arguments, "allowed_media_domains"):
            raise SetupError(
                f"vLLM fetches no media, so it needs no --allowed-media-domains; {_PUT_BEFORE}"
            )
        for name, advice in _RESERVED.items():
            if vllm_args.given(arguments, name):
                raise SetupError(f"{spell(name)} may not be among vLLM's arguments; {advice}")


def command(settings: Settings) -> tuple[str, ...]:
    words = _split("vllm_command", settings.vllm_command)
    return (str(Path(words[0]).expanduser()), *words[1:]) if words and "~/" in words[0] else words


def events(settings: Settings) -> tuple[str, ...]:
    return () if settings.vllm_events is None else tuple(settings.vllm_events.split(","))


def server_arguments(settings: Settings, role: Role) -> tuple[str, ...]:
    """The arguments that the operator asked for. Later ones override earlier ones."""
    pool = POOL_ARGUMENTS.get(role)
    own = _split(pool, getattr(settings, pool)) if pool else ()
    return (*_translated(settings), *settings.vllm_args, *own)


def parallel_sizes(arguments: tuple[str, ...]) -> tuple[int, ...]:
    """The tensor-, pipeline- and data-parallel sizes."""
    sizes = []
    for name in _PARALLEL_SIZES:
        text = vllm_args.value(arguments, name) if vllm_args.given(arguments, name) else "1"
        if not re.fullmatch(r"[1-9]\d{0,3}", text or "", re.ASCII):
            raise SetupError(f"{spell(name)} takes a whole number from 1 to 9999")
        sizes.append(int(text or 1))
    return tuple(sizes)


def _translated(settings: Settings) -> list[str]:
    """Passes on only settings that were given: vLLM's defaults suit its devices better."""
    names = ["revision", "max_model_len", "kv_cache_dtype", *_HAVE_DEFAULTS]
    names += ["limit_mm_per_prompt", "mm_processor_kwargs"]
    if settings.passthrough:
        names += ["chat_template", "allowed_media_domains"]
    arguments = []
    for name in names:
        if _is_set(settings, name) or (name in settings.given and name in _HAVE_DEFAULTS):
            value = getattr(settings, name)
            value = json.dumps(value) if isinstance(value, dict) else value
            flag = "max_num_batched_tokens" if name == "step_tokens" else name
            arguments += [spell(flag), *(value if isinstance(value, tuple) else [str(value)])]
    return arguments


def _check_passthrough(settings: Settings) -> None:
    if name := _first_set(settings, ("encode", "encoder_cache_dir")):
        raise SetupError(
            f"--passthrough cannot go with {spell(name)}: the frontend does not read the media "
            "of a request that it passes through"
        )
    # Most of vLLM's parser names are read as `auto`, the default.
    parsers = sorted(settings.given & {"tool_call_parser", "reasoning_parser"})
    if name := _first_set(settings, _PARSING) or next(iter(parsers), None):
        raise SetupError(f"with --passthrough, it is vLLM that needs {spell(name)}; {PUT_AFTER}")
    if "*" in settings.allowed_media_domains:
        raise SetupError(
            "with --passthrough, --allowed-media-domains cannot have '*': vLLM fetches the media, "
            "and cannot tell public hosts from private ones"
        )
    if settings.allowed_media_domains and settings.cluster:
        raise SetupError(MEDIA_DOMAINS_ADVICE)


def _check_adoption(settings: Settings) -> None:
    if name := _first_set(settings, _STARTING + _SIZING):
        raise SetupError(f"--url adopts a running server, so it cannot go with {_spell(name)}")
    if len(settings.roles) != 1:
        raise SetupError("--url adopts one server; give its --role, and no pool sizes")
    endpoints = events(settings)
    if len(endpoints) > 2 or not all(_ENDPOINT.fullmatch(each) for each in endpoints):
        raise SetupError("--vllm-events takes tcp://HOST:PORT, and after a comma one for replay")


def _split(name: str, text: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(text))
    except ValueError as error:
        raise SetupError(f"{spell(name)}: {str(error).lower()}") from None


def _is_set(settings: Settings, name: str) -> bool:
    """Whether a setting differs from its default. A dict's default, {}, is not on the class."""
    return bool(getattr(settings, name) != getattr(type(settings), name, {}))


def _first_set(settings: Settings, names: tuple[str, ...]) -> str | None:
    return next((name for name in names if _is_set(settings, name)), None)


def _spell(name: str) -> str:
    return "arguments after `--`" if name == "vllm_args" else spell(name)
