"""Fields of other servers' APIs that would change the output, and that Baton refuses by name.

Each is listed with the values that have no effect. Clients often send those, so Baton accepts them.
"""

VLLM: dict[str, list[object]] = {
    "allowed_token_ids": [],
    "bad_words": [[]],
    "best_of": [1],
    "guided_whitespace_pattern": [],
    "logits_processors": [[]],
    "logprob_token_ids": [[]],
    "prompt_embeds": [],
    "repetition_detection": [],
    "structural_tag": [],
    "thinking_token_budget": [-1],
    "use_beam_search": [False],
    "watermarking": [False],
}

# Fields such as `mirostat_tau` and `dry_base` only tune one of these, so they are ignored.
LLAMA_CPP: dict[str, list[object]] = {
    "adaptive_target": [-1],
    "dry_multiplier": [0],
    "dynatemp_range": [0],
    "grammar_lazy": [False],
    "lora": [[]],
    "min_keep": [0, 1],
    "mirostat": [0],
    "n_cmpl": [1],
    "n_indent": [0],
    "n_probs": [0],
    "post_sampling_probs": [False],
    "samplers": [[], ""],
    "t_max_predict_ms": [-1, 0],
    "tfs_z": [1],
    "thinking_budget_tokens": [-1],
    "top_n_sigma": [-1, 0],
    "typ_p": [1],
    "typical_p": [1],
    "xtc_probability": [0],
}

OLLAMA: dict[str, list[object]] = {
    "context": [[]],
    "images": [[]],
    "system": [""],
    "template": [""],
}
