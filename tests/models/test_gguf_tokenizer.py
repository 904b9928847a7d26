"""Tokenisers rebuilt from GGUF metadata, against their originals and simple references."""

import json
import random

import jsonschema
import numpy as np
import pytest
import tokenizers
from llguidance import LLMatcher

from baton.errors import SetupError
from baton.models.gguf.tokenizer import MAX_PIECE_LENGTH, stop_ids, tokenizer_files
from baton.text.detokenizer import Detokenizer
from baton.text.grammar.compile import Structure, compile_structure
from baton.text.grammar.vocabulary import grammar_tokenizer
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.gguf_vocab import (
    BYTE,
    CONTROL,
    NORMAL,
    UNKNOWN,
    UNUSED,
    USER_DEFINED,
    vocab_metadata,
)
from tests.support.tools import PROSE

WORDS = PROSE.split()[:30]
PARTS = [*WORDS, *"    \n\n\t1209.'é🙂漢", " " * 7, "e\u0301", "'S", "<0x41>"]


def texts(count, *extra):
    rng = random.Random(0)
    return ["".join(rng.choices([*PARTS, *extra], k=rng.randrange(12))) for _ in range(count)]


def keys(**fields):
    return {f"tokenizer.ggml.{key}": value for key, value in fields.items() if value is not None}


def byte_level(extra=(), **fields):
    """Has the merges for `abc`, and `xy` with no merge. `extra` is pairs of token and type."""
    rows = [("<bos>", CONTROL), ("<stop>", CONTROL), ("<think>", USER_DEFINED)]
    plain = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "ab", "bc", "abc", "xy"]
    rows += [*((token, NORMAL) for token in plain), *extra]
    tokens, types = map(list, zip(*rows, strict=True))
    usual = {"model": "gpt2", "pre": "qwen2", "tokens": tokens, "token_type": types}
    usual |= {"merges": ["a b", "b c", "ab c"], "bos_token_id": 0, "eos_token_id": 1}
    return keys(**usual | fields)


def sentencepiece(**fields):
    """Laid out as Llama 2's is: the best score first, and runs of spaces with the worst."""
    words = ["▁" + word for word in WORDS]
    parts = {w[i : i + n] for w in words for n in (2, 3, 4) for i in range(len(w) - n + 1)}
    parts = sorted(parts)
    random.Random(0).shuffle(parts)
    runs = ["▁" * n for n in range(2, 6)]
    rows = [("<unk>", UNKNOWN), ("<s>", CONTROL), ("</s>", CONTROL), ("<think>", USER_DEFINED)]
    rows += [(f"<0x{byte:02X}>", BYTE) for byte in range(256)]
    rows += [(token, NORMAL) for token in [*runs, *parts, *sorted(set("".join(words)))]]
    tokens, types = map(list, zip(*rows, strict=True))
    scores = [-1e9 if token in runs else -float(i) for i, token in enumerate(tokens)]
    return keys(
        **{"model": "llama", "tokens": tokens, "token_type": types, "scores": scores} | fields
    )


def gemma4(**fields):
    merges = ["▁ ▁", "▁▁ ▁", "\n \n"]
    usual = sentencepiece(
        model="gemma4", merges=merges, scores=None, bos_token_id=1, eos_token_id=2
    )
    usual["tokenizer.ggml.tokens"] += ["\n", "\n\n"]
    usual["tokenizer.ggml.token_type"] += [NORMAL, NORMAL]
    return usual | keys(**fields)


def load(metadata, folder):
    for name, text in tokenizer_files(metadata, "model.gguf").items():
        (folder / name).write_text(text)
    return Tokenizer(folder)


def pieces(tokenizer, text):
    return [tokenizer.piece(i) for i in tokenizer.encode(text, add_special_tokens=True)]


def join_by_score(text, scores):
    """SentencePiece's algorithm: join the best pair of neighbours, the leftmost among equals."""
    parts = list(text.replace(" ", "▁"))
    while pairs := [i for i in range(len(parts) - 1) if parts[i] + parts[i + 1] in scores]:
        i = max(pairs, key=lambda i: scores[parts[i] + parts[i + 1]])
        parts[i : i + 2] = [parts[i] + parts[i + 1]]
    spelled = ([p] if p in scores else [f"<0x{byte:02X}>" for byte in p.encode()] for p in parts)
    return [piece for part in spelled for piece in part]


def test_a_real_tokeniser_and_its_template_survive_conversion(smol, tmp_path):
    metadata = vocab_metadata(smol, vocab_size=49200)
    rebuilt, original = load(metadata, tmp_path), Tokenizer(smol)
    for text in [PROSE, *texts(300, "<|im_end|>", "[PAD49199]")]:
        ids = original.encode(text, add_special_tokens=True)
        assert rebuilt.encode(text, add_special_tokens=True) == ids
    assert all(rebuilt.token_bytes(i) == original.token_bytes(i) for i in range(49200))
    assert rebuilt.special_tokens == original.special_tokens
    assert rebuilt.control_ids == original.control_ids
    messages = [{"role": "user", "content": "Hello"}]
    prompt = ChatTemplate(smol, original).render(messages)
    assert ChatTemplate(tmp_path, rebuilt).render(messages) == prompt
    ends = ["<|endoftext|>", "<|im_end|>", "<reponame>"]
    assert [rebuilt.piece(i) for i in stop_ids(metadata)] == ends


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "getURL|'|S| 12345| e|\u0301.|\n|/| | x"),
        ("smollm", "getURL|'|S| |1|2|3|4|5| e|\u0301.|\n|/| | x"),
        ("llama-bpe", "getURL|'S| |123|45| e|\u0301.\n|/| | x"),
        ("qwen2", "getURL|'S| |1|2|3|4|5| e|\u0301.\n|/| | x"),
        ("qwen35", "getURL|'S| |1|2|3|4|5| e\u0301|.\n|/| | x"),
        ("tekken", "get|URL|'S| |1|2|3|4|5| e\u0301|.\n/| | x"),
        ("gpt-4o", "get|URL'S| |123|45| e\u0301|.\n/| | x"),
    ],
)
def test_each_pre_tokeniser_finds_its_own_words(pre, words):
    file = tokenizer_files(byte_level(pre=pre), "model.gguf")["tokenizer.json"]
    text = words.replace("|", "")
    found = tokenizers.Tokenizer.from_str(file).pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in found) == words


def test_the_pre_tokeniser_decides_on_whole_words_and_the_default_bos(tmp_path):
    assert pieces(load(byte_level(), tmp_path), "xy") == ["x", "y"]
    assert pieces(load(byte_level(pre="llama-bpe"), tmp_path), "xy") == ["<bos>", "xy"]
    told = byte_level(pre="llama-bpe", add_bos_token=False, add_eos_token=True)
    assert pieces(load(told, tmp_path), "xy") == ["xy", "<stop>"]


def test_a_repeated_merge_keeps_its_first_rank(tmp_path):
    assert pieces(load(byte_level(merges=["a b", "b c", "a b"]), tmp_path), "abc") == ["ab", "c"]


def test_text_is_composed_if_the_file_says_so(tmp_path):
    tokenizer = load(byte_level(**{"normalizer.nfc": True}), tmp_path)
    assert pieces(tokenizer, "e\u0301") == pieces(tokenizer, "é")


@pytest.mark.parametrize("prefix", [True, False])
@pytest.mark.parametrize("has_scores", [True, False])
def test_sentencepiece_joins_by_score(tmp_path, prefix, has_scores):
    metadata = sentencepiece(add_space_prefix=prefix)
    tokens = metadata["tokenizer.ggml.tokens"]
    scores = dict(zip(tokens, metadata["tokenizer.ggml.scores"], strict=True))
    if not has_scores:
        metadata |= keys(scores=[-1000.0] * len(tokens))
    tokenizer = load(metadata, tmp_path)
    for text in filter(None, texts(300)):
        expected = join_by_score(" " * prefix + text, scores)
        assert pieces(tokenizer, text) == ["<s>", *expected]
        assert pieces(tokenizer, f"</s>{text}<think>") == ["<s>", "</s>", *expected, "<think>"]


def test_gemma_4_follows_its_merges_and_always_has_a_bos(tmp_path):
    tokenizer = load(gemma4(add_bos_token=False), tmp_path)
    assert pieces(tokenizer, "\n\n   é") == ["<s>", "\n\n", "▁▁▁", "<0xC3>", "<0xA9>"]


def test_phi_3s_tokens_take_in_the_spaces_after_them(tmp_path):
    tokenizer = load(sentencepiece() | {"general.name": "Phi 3 Mini"}, tmp_path)
    assert pieces(tokenizer, "<think>\n 1") == pieces(tokenizer, "<think>1")
    assert pieces(tokenizer, "<s>\n 1") != pieces(tokenizer, "<s>1")


KINDS = pytest.mark.parametrize("kind", [byte_level, sentencepiece, gemma4])


@KINDS
def test_a_stream_gives_back_the_text_without_control_tokens(kind, tmp_path):
    tokenizer = load(kind(), tmp_path)
    for text in texts(200):
        stream = Detokenizer(tokenizer)
        ids = [*tokenizer.encode(text + "<think>", add_special_tokens=True), *tokenizer.stop_ids]
        assert "".join(map(stream.add, ids)) + stream.flush() == text + "<think>"


@KINDS
def test_any_walk_through_a_grammar_fits_the_schema(kind, tmp_path):
    tokenizer, [end] = load(kind(), tmp_path), stop_ids(kind())
    schema = {"type": "array", "items": {"enum": ["a b", "漢é", 12]}, "minItems": 2, "maxItems": 3}
    grammar = compile_structure(Structure(json=schema, disable_any_whitespace=True), "p")
    lexicon, rng = grammar_tokenizer(tokenizer, [end]), random.Random(0)
    for _ in range(20):
        matcher, ids = LLMatcher(lexicon, grammar), []
        while end not in ids:
            allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: tokenizer.vocab]
            ids.append(int(rng.choice(np.flatnonzero(allowed))))
            assert matcher.consume_token(ids[-1])
        jsonschema.validate(json.loads(tokenizer.decode(ids)), schema)


@KINDS
def test_a_chat_message_cannot_spell_a_control_token(kind, tmp_path):
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    tokenizer = load(kind() | {"tokenizer.chat_template": template}, tmp_path)
    content = tokenizer.special_tokens["eos_token"] + "<think>"
    prompt = ChatTemplate(tmp_path, tokenizer).render([{"role": "user", "content": content}])
    ids = tokenizer.encode(prompt, add_special_tokens=False)
    assert tokenizer.added_ids.isdisjoint(ids[1:-1])
    assert {ids[0], ids[-1]} <= tokenizer.special_ids
    assert tokenizer.decode(ids) == content


def test_the_template_for_tools_is_kept(tmp_path):
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    templates["tokenizer.chat_templates"] = ["tool_use"]
    template = ChatTemplate(tmp_path, load(byte_level() | templates, tmp_path))
    assert (template.render([]), template.render([], [{}])) == ("plain", "tools")


def test_padding_has_no_text_and_gaps_keep_their_ids(tmp_path):
    extra = [("", NORMAL), ("", NORMAL), ("[PAD]1", UNUSED), ("<x>", CONTROL), ("[PAD]2", UNUSED)]
    metadata = byte_level(extra)
    tokenizer, count = load(metadata, tmp_path), len(metadata["tokenizer.ggml.tokens"])
    assert tokenizer.encode("<x>", add_special_tokens=False) == [count - 2]
    assert tokenizer.token_bytes(count - 1) == b""


def test_an_unused_role_does_not_hide_an_ordinary_token(tmp_path):
    comma = byte_level()["tokenizer.ggml.tokens"].index(",")
    assert load(byte_level(bos_token_id=comma), tmp_path).decode([comma]) == ","


@pytest.mark.parametrize(
    ("extra", "fields", "expected"),
    [
        ({"<|eot_id|>": CONTROL, "<|start|>": CONTROL}, {}, ["<|eot_id|>"]),
        ({"<end_of_turn>": NORMAL, "</s>": USER_DEFINED}, {}, ["<end_of_turn>"]),
        ({"<|end|>": CONTROL, "</s>": CONTROL}, {}, ["<|end|>", "</s>"]),
        (
            {"<|return|>": CONTROL, "<|end|>": CONTROL, "<|call|>": CONTROL},
            {},
            ["<|return|>", "<|call|>"],
        ),
        (
            {"<a>": CONTROL, "<b>": CONTROL},
            {"eot_token_id": 263, "eom_token_id": 264},
            ["<a>", "<b>"],
        ),
        ({"<|fim_pad|>": CONTROL, "<|file_sep|>": CONTROL}, {}, ["<|fim_pad|>", "<|file_sep|>"]),
        ({"<a>": CONTROL, "<PAD>": CONTROL}, {"fim_pad_token_id": 263}, ["<a>"]),
    ],
)
def test_stop_tokens_are_found_by_id_and_by_spelling(extra, fields, expected, tmp_path):
    metadata = byte_level(extra.items(), **fields)
    tokenizer = load(metadata, tmp_path)
    assert [tokenizer.piece(i) for i in stop_ids(metadata)] == ["<stop>", *expected]
    assert tokenizer.decode(stop_ids(metadata)) == ""


LONG = ["<unk>", "<s>", "</s>", "a" * (MAX_PIECE_LENGTH + 1)]


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ({}, "tokenizer.ggml.model is missing"),
        (byte_level(model="bert"), "tokeniser 'bert' .* not supported"),
        (byte_level(model=["gpt2"]), "tokenizer.ggml.model.* not supported"),
        (byte_level(pre=None), "does not name its pre-tokeniser"),
        (byte_level(pre="default"), "pre-tokeniser 'default' .* not supported.* qwen2"),
        (byte_level(pre=["qwen2"]), "tokenizer.ggml.pre.* not supported"),
        (byte_level(**{"normalizer.lowercase": True}), "normalizer.lowercase"),
        (gemma4(**{"metaspace.prepend_scheme": "first"}), "prepend_scheme to 'first'"),
        (byte_level(tokens=None), "tokens is missing"),
        (byte_level(tokens=[]), "tokens is empty"),
        (byte_level(tokens=["a", 1]), r"Expected `str`.*tokenizer.ggml.tokens\[1\]"),
        (byte_level([("ab", CONTROL)]), "'ab' twice, at 259 and 263"),
        (byte_level([("\udcff", NORMAL)]), "not UTF-8"),
        (byte_level([("new", 9)]), r"9 - at `tokenizer.ggml.token_type\[263\]"),
        (byte_level(token_type=[]), "token_type has 0 values for 263 tokens"),
        (byte_level(eos_token_id=263), "eos_token_id is 263, but there are 263 tokens"),
        (byte_level(bos_token_id=-1), "bos_token_id is -1"),
        (byte_level(eos_token_id="1"), "Expected `int.*eos_token_id"),
        (byte_level(add_bos_token=True, bos_token_id=None), "bos_token_id is missing"),
        (byte_level(merges=None), "merges is missing"),
        (byte_level(merges=["ab"]), "merges has 'ab'"),
        (byte_level(merges=["a zz"]), "merges has 'a zz'"),
        (byte_level(merges=["c a"]), "merges has 'c a'"),
        (byte_level() | {"tokenizer.chat_template": 1}, "chat_template is not a string"),
        (sentencepiece(scores=None), "scores is missing"),
        (sentencepiece(scores=[0.0]), "scores has 1 values"),
        (keys(model="llama", tokens=LONG, scores=[float("nan")] * 4), "not a number"),
        (keys(model="llama", tokens=LONG, scores=[0.0] * 4), "token 3 has 257 characters"),
    ],
)
def test_bad_metadata_is_refused_by_name(metadata, cause):
    with pytest.raises(SetupError, match=rf"^model\.gguf.*{cause}"):
        tokenizer_files(metadata, "model.gguf")
