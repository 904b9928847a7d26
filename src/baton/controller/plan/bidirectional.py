"""The settings of a model that is not causal: it reads each text whole, and has no KV."""

import dataclasses

from baton.config.settings import Settings
from baton.config.vllm_flags import spell
from baton.errors import SetupError
from baton.protocol.workers import Limits

# A step packs whole texts, and holds up no stream of its own.
_STEP_TOKENS = 1024
_REFUSED = {
    "has no KV, and no roles; --workers sets the number of its workers": (
        *("prefill_slices", "decode_slices", "prefill", "decode", "encode"),
        *("prefill_backend", "decode_backend", "prefill_queue"),
    ),
    "has no KV": ("kv_tokens", "kv_events", "kv_offloading_size"),
    "generates no text": (
        *("draft_model", "speculate", "chat_template", "default_chat_template_kwargs"),
        *("tool_call_parser", "reasoning_parser", "override_generation_config"),
    ),
    "takes no adapters; merge the adapter into it with PEFT": ("lora_modules",),
}


def check_settings(settings: Settings) -> None:
    refused = {
        spell(name): why
        for why, names in _REFUSED.items()
        for name in names
        if getattr(settings, name) not in (None, 0, (), {}, "auto", "none")
    }
    if settings.kv_type != "bfloat16":
        refused["--kv-cache-dtype"] = "has no KV"
    if settings.fewest_workers.keys() - {"any", "both"}:
        refused["--min-workers"] = "has no roles; give only a number"
    if settings.split == "always":
        refused["--split always"] = "has no KV to hand off"
    for flag, why in refused.items():
        raise SetupError(f"{flag} cannot apply to {settings.model}, which {why}")


def without_splitting(settings: Settings) -> Settings:
    return dataclasses.replace(settings, split="never")


def limits(settings: Settings, max_length: int) -> Limits:
    step_tokens = settings.step_tokens_or(_STEP_TOKENS)
    return Limits(
        0, step_tokens, settings.max_num_seqs, settings.gap_seconds, max_length=max_length
    )
