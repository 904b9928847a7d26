"""Rewrites a GGUF file's tokeniser as the files that a model folder has.

All three kinds of tokeniser become a BPE model of the tokenizers library:

- `gpt2` merges bytes, within the words that a pre-tokeniser finds.
- `llama` (SentencePiece) merges characters, and spells an unknown one in bytes. The file has a
  score for each token in place of merges.
- `gemma4` is like `llama`, but the file has the merges.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from baton.errors import SetupError
from baton.models.gguf.pre_tokenizers import PRE_TOKENIZERS
from baton.models.gguf.vocabulary import PREFIX, TokenType, Vocabulary, read_vocabulary

# The most characters in a SentencePiece token. Finding its merges takes the square of its length.
MAX_PIECE_LENGTH = 256
_SPACE = "▁"  # how SentencePiece writes a space
_TEMPLATE = "tokenizer.chat_template"
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# Settings that would change the tokens, each with the value that turns it off.
_UNSUPPORTED = {
    "normalizer.lowercase": False,
    "normalizer.strip_accents": False,
    "remove_extra_whitespaces": False,
}
_UNSUPPORTED_WITH_MERGES = {"metaspace.prepend_scheme": "never"}

_Json = dict[str, Any]


class _Pipeline(NamedTuple):
    """The parts of tokenizer.json that depend on the kind of tokeniser."""

    normalizers: list[_Json]
    pre_tokenizer: _Json | None
    model: _Json
    decoders: list[_Json]
    add_bos: bool


def tokenizer_files(metadata: Mapping[str, Any], source: str) -> dict[str, str]:
    """The text of each file, by name. `source` names the GGUF file in errors."""
    _check_supported(metadata, source)
    vocab = read_vocabulary(metadata, source)
    pipeline = _byte_level(vocab, source) if vocab.model == "gpt2" else _pieces(vocab, source)
    config = _config(vocab, pipeline.add_bos, source) | _chat_templates(metadata, source)
    nfc = [{"type": "NFC"}] if metadata.get(f"{PREFIX}normalizer.nfc") else []
    normalizers = nfc + pipeline.normalizers
    added = _added_tokens(vocab, str(metadata.get("general.name", "")))
    # Converters pad the vocabulary to the height of the embedding. Left out, padding has no text.
    used = (i for i, kind in enumerate(vocab.token_type) if kind != TokenType.UNUSED)
    last = max(max(used, default=0), *vocab.roles.values(), *vocab.stop_ids, 0)
    ids = {token: i for token, i in vocab.ids.items() if i <= last}
    merges = pipeline.model["merges"]
    if len(ids) < len(vocab.ids):
        merges = [(a, b) for a, b in merges if a in ids and b in ids and a + b in ids]
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": pipeline.pre_tokenizer,
        "decoder": {"type": "Sequence", "decoders": pipeline.decoders},
        "model": {"type": "BPE", **pipeline.model, "vocab": ids, "merges": merges},
    }
    files = {"tokenizer.json": tokenizer, "tokenizer_config.json": config}
    try:
        return {name: msgspec.json.encode(value).decode() for name, value in files.items()}
    except UnicodeEncodeError as error:
        raise SetupError(f"{source}: the tokeniser's {error.object[:80]!r} is not UTF-8") from error


def stop_ids(metadata: Mapping[str, Any]) -> list[int]:
    """The tokens that end a generation."""
    return sorted(read_vocabulary(metadata, "the GGUF file").stop_ids)


def _check_supported(metadata: Mapping[str, Any], source: str) -> None:
    model, pre = metadata.get(f"{PREFIX}model"), metadata.get(f"{PREFIX}pre")
    if model is None:
        raise SetupError(f"{source} has no tokeniser: {PREFIX}model is missing")
    if model not in ("gpt2", "llama", "gemma4"):
        raise SetupError(
            f"{source}: the tokeniser {model!r:.80} ({PREFIX}model) is not supported; "
            "Baton reads gpt2, llama and gemma4"
        )
    if model == "gpt2" and pre is None:
        raise SetupError(
            f"{source} does not name its pre-tokeniser ({PREFIX}pre); "
            "convert the model again with a current llama.cpp"
        )
    if model == "gpt2" and not (isinstance(pre, str) and pre in PRE_TOKENIZERS):
        raise SetupError(
            f"{source}: the pre-tokeniser {pre!r:.80} ({PREFIX}pre) is not supported; "
            f"Baton knows {', '.join(sorted(PRE_TOKENIZERS))}"
        )
    for key, off in (_UNSUPPORTED | ({} if model == "llama" else _UNSUPPORTED_WITH_MERGES)).items():
        if (value := metadata.get(PREFIX + key, off)) != off:
            raise SetupError(f"{source} sets {PREFIX}{key} to {value!r:.80}: it is not supported")


def _byte_level(vocab: Vocabulary, source: str) -> _Pipeline:
    pre = PRE_TOKENIZERS[vocab.pre]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in pre.patterns
    ]
    to_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ("add_prefix_space", "trim_offsets", "use_regex"), False
    )
    return _Pipeline(
        normalizers=[],
        pre_tokenizer={"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
        model={"merges": _listed_merges(vocab, source), "ignore_merges": pre.ignore_merges},
        decoders=[to_bytes],
        add_bos=pre.add_bos if vocab.add_bos_token is None else vocab.add_bos_token,
    )


def _pieces(vocab: Vocabulary, source: str) -> _Pipeline:
    scored = vocab.model == "llama"
    normalizers: list[_Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
    decoders: list[_Json] = [
        {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if scored and vocab.add_space_prefix:
        # As in llama.cpp, the text after each added token gets the space too.
        normalizers.append({"type": "Prepend", "prepend": _SPACE})
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    unknown = vocab.roles.get("unknown")
    model = {
        "merges": _scored_merges(vocab, source) if scored else _listed_merges(vocab, source),
        "byte_fallback": True,
        "unk_token": None if unknown is None else vocab.tokens[unknown],
    }
    # Gemma 4 needs its BOS, though early files say that it does not.
    add_bos = not scored or vocab.add_bos_token is not False
    return _Pipeline(normalizers, None, model, decoders, add_bos)


def _listed_merges(vocab: Vocabulary, source: str) -> list[tuple[str, str]]:
    if vocab.merges is None:
        raise SetupError(f"{source}: {PREFIX}merges is missing")
    merges, ids = [], vocab.ids
    for merge in dict.fromkeys(vocab.merges):  # a repeated merge keeps its first rank
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if cut < 0 or left not in ids or right not in ids or left + right not in ids:
            raise SetupError(
                f"{source}: {PREFIX}merges has {merge[:80]!r}, "
                "which is not two tokens that join to make a third"
            )
        merges.append((left, right))
    return merges


def _scored_merges(vocab: Vocabulary, source: str) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the token with the highest score."""
    if (scores := vocab.scores) is None:
        raise SetupError(f"{source}: {PREFIX}scores is missing")
    ids = vocab.ids
    pieces = [i for i, kind in enumerate(vocab.token_type) if kind == TokenType.NORMAL]
    if len({scores[i] for i in pieces}) == 1:
        # A file made from tokenizer.json has one score for all. SentencePiece numbers its tokens
        # in the order of their scores, except for runs of spaces, which are joined last.
        scores = [-i if token.strip(_SPACE) else -len(ids) for token, i in ids.items()]
    ranked = []
    for i in pieces:
        if len(token := vocab.tokens[i]) > MAX_PIECE_LENGTH:
            raise SetupError(
                f"{source}: token {i} has {len(token)} characters; the limit is {MAX_PIECE_LENGTH}"
            )
        # Among equal scores the leftmost pair wins, so a run of spaces grows from its left end.
        # Putting the longest left part first has that effect.
        ranked += [
            (-scores[i], -cut, token[:cut], token[cut:])
            for cut in range(1, len(token))
            if token[:cut] in ids and token[cut:] in ids
        ]
    return [(left, right) for _, _, left, right in sorted(ranked)]


def _added_tokens(vocab: Vocabulary, model_name: str) -> list[_Json]:
    """The tokens that are found in a text before it is split."""
    # Phi-3's tokens take in the spaces after them. GGUF has no key for that.
    is_phi3 = re.search("phi[- ]?3", model_name, re.IGNORECASE) is not None
    return [
        {
            "id": i,
            "content": token,
            "special": special,
            "rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            "lstrip": False,
            "normalized": False,
            "single_word": False,
        }
        for i, (token, kind) in enumerate(zip(vocab.tokens, vocab.token_type, strict=True))
        if (special := kind in _SPECIAL or i in vocab.stop_ids) or kind == TokenType.USER_DEFINED
    ]


def _config(vocab: Vocabulary, add_bos: bool, source: str) -> _Json:
    adds = {"bos": add_bos, "eos": vocab.add_eos_token}
    config: _Json = {f"add_{role}_token": add for role, add in adds.items()}
    for role, name in {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad"}.items():
        if (i := vocab.roles.get(role)) is None:
            if adds.get(role):
                raise SetupError(
                    f"{source}: the tokeniser adds {role.upper()} to a text, "
                    f"but {PREFIX}{role}_token_id is missing"
                )
        # A role makes a token special, and some files give an unused role to a comma or the like.
        elif adds.get(role) or i in vocab.stop_ids or vocab.token_type[i] != TokenType.NORMAL:
            config[f"{name}_token"] = vocab.tokens[i]
    return config


def _chat_templates(metadata: Mapping[str, Any], source: str) -> _Json:
    templates = []
    for key, text in metadata.items():
        if key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."):
            if not isinstance(text, str):
                raise SetupError(f"{source}: {key} is not a string")
            templates.append({"name": key[len(_TEMPLATE) + 1 :] or "default", "template": text})
    return {"chat_template": templates} if templates else {}
