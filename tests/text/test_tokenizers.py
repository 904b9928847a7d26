"""Each kind of tokeniser, built small, against its own file and against itself in a stream."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors, trainers

from baton.errors import SetupError
from baton.models.hub import find_small_files
from baton.text.detokenizer import Detokenizer
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.models import TINY, family, write_llama2_tokenizer
from tests.support.tools import PROSE

PARTS = [*PROSE.split()[:20], *"    \n\n\t1209.'é🙂漢▁", "e\u0301", "'S", "<s>", "</s>", "<unk>"]
PARTS += ["<|endoftext|>", "[CALL]", "<think>", "<0x41>"]


def write_byte_level(folder, **config):
    inner = tokenizers.Tokenizer(models.BPE(ignore_merges=True))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    inner.train_from_iterator([PROSE, *texts(50)], trainer)
    inner.add_special_tokens(["<s>", "<|endoftext|>", "[CALL]"])
    inner.add_tokens(["<think>"])
    bos = ("<s>", inner.token_to_id("<s>"))
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[bos])
    inner.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_pieces(folder, **config):
    write_llama2_tokenizer(folder, special=["[CALL]"], **config)


def write_metaspace(folder, **config):
    """With the Metaspace decoder, and no post-processor."""
    write_pieces(folder, metaspace=True, **config)
    inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    inner.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Metaspace()])
    inner.post_processor = None
    inner.save(str(folder / "tokenizer.json"))


def listed(**flags):
    tokens = [{"content": name, "special": True, "normalized": False} for name in ("<unk>", "<s>")]
    tokens += [{"content": "</s>", "special": True, "normalized": False} | flags]
    return {"added_tokens_decoder": dict(enumerate(tokens)) | {9999: {"content": "[CALL]"}}}


# Neither the model's type nor these fields change how text is split.
CASES = [
    ("Llama", write_pieces, {}),
    ("Llama", write_pieces, {"legacy": True, "tokenizer_class": "LlamaTokenizerFast"}),
    ("Llama", write_pieces, {"add_prefix_space": False, "add_bos_token": False}),
    ("Llama", write_pieces, listed(rstrip=True, normalized=True)),
    ("Mistral", write_metaspace, {"legacy": True}),
    ("Llama", write_byte_level, {"tokenizer_class": "LlamaTokenizerFast"}),
    ("Llama", write_byte_level, {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
    ("Qwen2", write_byte_level, {"tokenizer_class": "Qwen2Tokenizer"}),
    ("Qwen3", write_byte_level, {}),
]


def texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PARTS, k=rng.randrange(10))) for _ in range(count)]


@pytest.mark.parametrize(("name", "write", "config"), CASES)
def test_ids_and_text_are_those_of_tokenizer_json(name, write, config, tmp_path):
    write(tmp_path, **config)
    (tmp_path / "config.json").write_text(json.dumps(TINY | family(name)))
    ours = Tokenizer(tmp_path)
    file = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert ours.vocab == file.get_vocab_size()
    assert ours.special_ids == {i for i, t in file.get_added_tokens_decoder().items() if t.special}
    for text in [PROSE, *texts(300)]:
        for special in (True, False):
            ids = ours.encode(text, add_special_tokens=special)
            assert ids == file.encode(text, add_special_tokens=special).ids, text
            kept = [token for token in ids if special or token not in ours.special_ids]
            expected = file.decode(kept, skip_special_tokens=False)
            if write == write_metaspace and kept[:1] == [ours.token_id("▁▁")]:
                expected = " " + expected  # that decoder drops every space of the first token
            assert ours.decode(ids, keep_special=special) == expected, text


def test_real_tokenisers_split_digits_and_newlines_as_their_files_say(smol):
    ours = Tokenizer(smol)
    assert list(map(ours.piece, ours.encode("\n\n1", add_special_tokens=True))) == ["ĊĊ", "1"]
    granite = find_small_files("ibm-granite/granite-4.0-350m")
    assert Tokenizer(granite).encode("2023", add_special_tokens=True) == [2366, 18]


@pytest.mark.parametrize(
    ("write", "config", "expected"),
    [
        (write_metaspace, {}, "a"),
        (write_metaspace, {"add_bos_token": True}, "<s> a"),
        (write_metaspace, {"add_eos_token": True}, "a</s>"),
        (write_metaspace, {"add_bos_token": True, "bos_token": None}, "a"),
        (write_pieces, {"add_bos_token": True, "add_eos_token": True}, "<s> a</s>"),
    ],
)
def test_the_config_adds_a_bos_or_eos_that_the_post_processor_does_not(
    write, config, expected, tmp_path
):
    write(tmp_path, **config)
    ours = Tokenizer(tmp_path)
    for special, text in (True, expected), (False, "a"):
        assert ours.decode(ours.encode("a", add_special_tokens=special), keep_special=True) == text


def test_the_config_adds_tokens_that_the_file_lacks(tmp_path):
    write_pieces(tmp_path, pad_token="<pad>", additional_special_tokens=["<eot>"])
    ours = Tokenizer(tmp_path)
    ids = ours.encode("<pad><eot>", add_special_tokens=False)
    assert ids == [ours.vocab - 2, ours.vocab - 1]
    assert ours.special_ids.issuperset(ids)


@pytest.fixture(scope="module", params=[write_byte_level, write_pieces, write_metaspace])
def tokenizer(request, tmp_path_factory):
    request.param(folder := tmp_path_factory.mktemp("tokenizer"), tokenizer_class=None)
    return Tokenizer(folder)


def stream(tokenizer, ids, *options):
    detokenizer = Detokenizer(tokenizer, *options)
    return "".join(map(detokenizer.add, ids)) + detokenizer.flush()


def test_any_ids_stream_to_the_text_of_decoding_them_at_once(tokenizer):
    rng = random.Random(0)
    whole = [tokenizer.encode(part, add_special_tokens=False) for part in PARTS]
    for _ in range(1000):
        noise = [[rng.randrange(tokenizer.vocab + 5)] for _ in range(6)]
        ids = [i for run in rng.sample(rng.choices(whole, k=6) + noise, 8) for i in run]
        assert stream(tokenizer, ids) == tokenizer.decode(ids)
        shown = stream(tokenizer, ids, (), tokenizer.special_ids)
        assert shown == tokenizer.decode(ids, keep_special=True)


def test_an_answer_continues_its_prompt_wherever_it_is_cut(tokenizer):
    for text in texts(100):
        ids = tokenizer.encode(text, add_special_tokens=True)
        for cut in range(len(ids)):
            if "\ufffd" not in (prompt := tokenizer.decode(ids[:cut])):
                assert prompt + stream(tokenizer, ids[cut:], ids[:cut]) == tokenizer.decode(ids)


def test_a_character_appears_with_its_last_byte_and_outlives_a_bad_one(tokenizer):
    by_bytes = {tokenizer.token_bytes(token): token for token in range(tokenizer.vocab)}
    ids = [by_bytes[bytes([byte])] for byte in "漢".encode() + b"\xff" + "é".encode()]
    assert list(map(Detokenizer(tokenizer).add, ids)) == ["", "", "漢", "\ufffd", "", "é"]


def test_only_the_special_tokens_asked_for_are_shown(tokenizer):
    call, bos, letter = map(tokenizer.token_id, ["[CALL]", "<s>", "a"])
    assert {call, bos} <= tokenizer.special_ids
    assert tokenizer.piece(call) == "[CALL]"
    assert stream(tokenizer, [bos, call, letter], (), {call}) == "[CALL]a"


def test_token_bytes_join_to_the_text(tokenizer):
    ids = tokenizer.encode("Alice was\n🙂 é", add_special_tokens=False)
    expected = " " * tokenizer.strips_space + "Alice was\n🙂 é"
    assert b"".join(map(tokenizer.token_bytes, ids)) == expected.encode()


def test_ids_beyond_the_vocabulary_have_no_text(tokenizer):
    ids = [-1, tokenizer.vocab, 2**40]
    assert {text for i in ids for text in (tokenizer.piece(i), tokenizer.spell(i))} == {""}
    assert stream(tokenizer, ids) == tokenizer.decode(ids) == ""
    assert tokenizer.token_id("no such token") is None


def test_a_decoder_that_cannot_be_followed_is_refused_by_name(tmp_path):
    inner = tokenizers.Tokenizer(models.WordPiece({"[UNK]": 0}))
    inner.decoder = decoders.CTC()
    inner.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(SetupError, match="CTC"):
        Tokenizer(tmp_path)


def test_a_chat_has_one_bos_though_template_and_tokeniser_both_add_it(tmp_path):
    ours = Tokenizer(write_llama2_tokenizer(tmp_path))
    messages = [{"role": "user", "content": "Alice"}]
    ids = ours.encode(ChatTemplate(tmp_path, ours).render(messages), add_special_tokens=False)
    assert ids == ours.encode("[INST] Alice [/INST]", add_special_tokens=True)
    assert ids.count(ours.token_id("<s>")) == 1
