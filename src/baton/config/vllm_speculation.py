"""Reads vLLM's `--speculative-config`, and its three shorthands, as `--draft-model`."""

from typing import Any

from baton.errors import SetupError

SHORTHANDS = {
    "spec_method": "method",
    "spec_model": "model",
    "spec_tokens": "num_speculative_tokens",
}
# The value of --draft-model for each method that needs no model. Matching text is always on.
_METHODS = {
    **dict.fromkeys(("ngram", "ngram_gpu", "suffix"), "none"),
    **dict.fromkeys(("mtp", "qwen3_5_mtp", "qwen3_next_mtp"), "mtp"),
}
_TUNING = (
    *("num_speculative_tokens", "prompt_lookup_", "suffix_decoding_", "disable_", "enforce_eager"),
    *("draft_tensor_parallel_size", "max_model_len", "quantization", "rejection_sample_method"),
    *("draft_sample_method", "attention_backend", "moe_backend", "use_local_argmax_reduction"),
)


def read_speculation(config: object, options: dict[str, Any], ignored: list[str]) -> dict[str, Any]:
    """Baton's settings for `config` and the shorthands in `options`. It adds to `ignored`."""
    if not isinstance(config, dict | None):
        raise SetupError('--speculative-config takes a JSON object, such as {"method": "ngram"}')
    fields = {str(name): value for name, value in (config or {}).items() if value is not None}
    for flag, name in SHORTHANDS.items():
        if options.get(flag) is not None:
            if name in fields:
                raise SetupError(f"--speculative-config has {name}, which a --spec- flag also sets")
            fields[name] = options[flag]
    model, method = fields.pop("model", None), fields.pop("method", None)
    revision = fields.pop("revision", None)
    if str(model) in _METHODS and method in (None, model):  # vLLM's older way to name a method
        model, method = None, model
    if method not in (None, "draft_model", *_METHODS):
        raise SetupError(
            f"the speculative method {method} is not supported; use ngram, suffix, draft_model or "
            "mtp, or --engine vllm. Baton drafts from a sequence's own text with no flag."
        )
    if unknown := [name for name in fields if not name.startswith(_TUNING)]:
        raise SetupError(f"--speculative-config: {unknown[0]} is not supported; leave it out")
    if method in _METHODS and model is not None:
        raise SetupError(f"the speculative method {method} takes no model; leave that out")
    if method not in _METHODS and model is None:
        raise SetupError("--speculative-config needs a model, or the method ngram, suffix or mtp")
    ignored += [f"--speculative-config.{name} (speculation tunes itself)" for name in fields]
    return {"draft_model": model or _METHODS[method], "draft_revision": revision}
