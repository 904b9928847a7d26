"""Writes a model folder's tokeniser as GGUF metadata, as llama.cpp's converter does."""

import json

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def vocab_metadata(folder, pre="smollm", vocab_size=0):
    """Plain values by GGUF key, for a byte-level BPE. The tokens are padded to `vocab_size`."""
    file = json.loads((folder / "tokenizer.json").read_text())
    config = json.loads((folder / "tokenizer_config.json").read_text())
    entries = {i: (token, NORMAL) for token, i in file["model"]["vocab"].items()}
    for token in file["added_tokens"]:
        entries[token["id"]] = token["content"], CONTROL if token["special"] else USER_DEFINED
    size = max(vocab_size, max(entries) + 1)
    rows = [entries.get(i, (f"[PAD{i}]", UNUSED)) for i in range(size)]
    tokens = [token for token, _ in rows]
    fields = {
        "model": "gpt2",
        "pre": pre,
        "tokens": tokens,
        "token_type": [kind for _, kind in rows],
        "merges": [m if isinstance(m, str) else " ".join(m) for m in file["model"]["merges"]],
    }
    for name, role in _ROLES.items():
        if token := config.get(f"{name}_token"):
            text = token if isinstance(token, str) else token["content"]
            fields[f"{role}_token_id"] = tokens.index(text)
    fields |= {k: config[k] for k in ("add_bos_token", "add_eos_token") if k in config}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    jinja = folder / "chat_template.jinja"
    if template := jinja.read_text() if jinja.exists() else config.get("chat_template"):
        metadata["tokenizer.chat_template"] = template
    return metadata
