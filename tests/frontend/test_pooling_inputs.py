"""Texts and pairs get the ids that transformers gives them for sentence-transformers."""

import json
import random
from dataclasses import replace

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from baton.errors import RequestError
from baton.frontend.admission import ServedModel
from baton.frontend.pooling.embeddings import EmbeddingRequest
from baton.frontend.pooling.scoring import RerankRequest, ScoreRequest
from baton.models.pooling import read_pooling
from baton.protocol.defaults import Pooling
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.encoder_models import FAMILIES, MAX_TOKENS, write_encoder
from tests.support.tools import PROSE

TEXTS = ["", " ", "Café déjà vu ", "你好世界", "a [SEP] b </s>", PROSE * 8, PROSE * 400]


def served(folder, **pooling):
    own = Pooling(**pooling) if pooling else read_pooling(folder)
    return ServedModel(("m",), Tokenizer(folder), None, None, own, 1000, 64, 256, False, False)


def library(folder, length):
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    theirs.no_padding()
    theirs.enable_truncation(length)
    return theirs


def sequences(request, model):
    return [sequence for [sequence] in request.admit(model).prompts]


def ids(request, model):
    return [list(sequence.prompt) for sequence in sequences(request, model)]


def configure(folder, **fields):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"), pooling="mean")


def test_padding_and_truncation_saved_in_the_tokeniser_are_ignored(tmp_path):
    saved = library(write_encoder(tmp_path), 16)
    saved.enable_padding(length=16)
    saved.save(str(tmp_path / "tokenizer.json"))
    expected = [each.ids for each in library(tmp_path, MAX_TOKENS).encode_batch(TEXTS)]
    assert ids(EmbeddingRequest(input=TEXTS), served(tmp_path)) == expected
    assert (len(expected[0]), len(expected[-1])) == (2, MAX_TOKENS)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_pair_is_cut_longest_first_and_has_its_token_types(tmp_path, family):
    model, rng = served(write_encoder(tmp_path, family, labels=1)), random.Random(0)
    theirs, words = library(tmp_path, MAX_TOKENS), PROSE.split()
    for _ in range(200):
        query, document = (" ".join(rng.sample(words, rng.randrange(14))) for _ in range(2))
        theirs.enable_truncation(length := rng.randrange(6, 30))
        expected = theirs.encode(query, document)
        request = ScoreRequest(queries=query, documents=document, truncate_prompt_tokens=length)
        [sequence] = sequences(request, model)
        assert list(sequence.prompt) == expected.ids
        assert sequence.second_segment == (expected.type_ids.index(1) if family == "bert" else 0)


@pytest.mark.parametrize("family", ["bert", "xlm-roberta"])
@pytest.mark.parametrize("rest", ["", " a" * 40_000], ids=["short", "long"])
def test_a_control_token_that_is_typed_in_a_pair_stays_text(tmp_path, family, rest):
    model = served(write_encoder(tmp_path, family, labels=1))
    query, document = "a [SEP] </s>", "<s>b</s> [CLS] 你 <pad>" + rest
    theirs = library(tmp_path, MAX_TOKENS)
    theirs.encode_special_tokens = True
    request = RerankRequest(query=query, documents=[document])
    assert ids(request, model) == [theirs.encode(query, document).ids]


def test_truncate_names_an_end_or_is_refused(bert):
    def cut(**fields):
        return ids(EmbeddingRequest(input=PROSE * 8, **fields), served(bert))

    assert cut(truncate="LEFT") == cut(truncate="start") == cut(truncation_side="left") != cut()
    assert cut(truncate="RIGHT") == cut(truncate="END") == cut()
    with pytest.raises(RequestError, match="NONE, START or END"):
        cut(truncate="no")


def test_a_long_input_is_refused_on_request_and_by_a_decoder(bert):
    model, long = served(bert), PROSE * 8
    reranker = served(bert, mode="first", task="classify", labels=("a",))
    for request, target, param in [
        (EmbeddingRequest(input=["a", long], truncate=False), model, "input[1]"),
        (EmbeddingRequest(input=long, truncate="NONE"), model, "input"),
        (EmbeddingRequest(input=long), replace(model, causal=True), "input"),
        (RerankRequest(query="a", documents=["b", long], truncate=False), reranker, "documents[1]"),
    ]:
        with pytest.raises(RequestError) as caught:
            request.admit(target)
        assert (caught.value.param, caught.value.code) == (param, "context_length_exceeded")
    [cut] = ids(EmbeddingRequest(input=long, truncate=True), replace(model, causal=True))
    assert len(cut) == MAX_TOKENS
    with pytest.raises(RequestError, match="cannot be cut"):
        EmbeddingRequest(input=" " * 1_200_000).admit(model)


def test_each_side_of_a_pair_has_its_own_limit_and_prompt(bert):
    request = RerankRequest(
        query="a b c", documents=["d e f"], max_tokens_per_query=2, max_tokens_per_doc=1
    )
    encode = library(bert, MAX_TOKENS).encode
    reranker = served(bert, mode="first", task="classify", labels=("a",))
    assert ids(request, reranker) == [encode("a b", "d").ids]
    embedder = served(bert, mode="mean", prompts={"query": "q: ", "passage": "p: "})
    assert ids(request, embedder) == [encode("q: a b").ids, encode("p: d").ids]


def test_a_prompt_that_is_not_pooled_is_counted_with_the_first_special_token(bert):
    model = served(bert, mode="mean", prompts={"query": "q: "}, include_prompt=False)
    request = EmbeddingRequest(input=["a b", ""], prompt_name="query")
    assert [(len(s.prompt), s.unpooled) for s in sequences(request, model)] == [(6, 3), (4, 3)]


def test_berts_config_overrides_its_case_and_the_folder_may_lower_it_again(tmp_path):
    configure(write_encoder(tmp_path), tokenizer_class="BertTokenizerFast", do_lower_case=False)
    request, unknown = EmbeddingRequest(input=["A", "a"]), 3
    upper, lower = ids(request, served(tmp_path))
    assert upper[1] == unknown != lower[1]
    assert ids(request, served(tmp_path, lower_case=True)) == [lower, lower]
    separated = ids(EmbeddingRequest(input="A [SEP] A"), served(tmp_path, lower_case=True))
    assert separated == [lower + lower[1:]]
    assert Tokenizer(tmp_path).decode(ids(EmbeddingRequest(input="zq a"), served(tmp_path))[0]) == (
        "zq a"
    )


def test_xlm_roberta_has_no_token_for_a_last_space(tmp_path):
    pieces = [(piece, -1.0) for piece in ("<s>", "<pad>", "</s>", "<unk>", "▁", "▁a")]
    inner = tokenizers.Tokenizer(models.Unigram(pieces, 3))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    inner.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0))
    inner.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "XLMRobertaTokenizer"}')
    assert Tokenizer(tmp_path).encode("a  a ", add_special_tokens=True) == [0, 5, 5, 2]
