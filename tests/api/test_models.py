"""One server with a chat model, an adapter, an embedder, a reranker and a classifier."""

import numpy as np
import pytest

from baton.models.pooling_head import read_head
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.adapters import write_adapter
from tests.support.clients import user
from tests.support.encoder_models import MAX_TOKENS, write_encoder
from tests.support.plain_ops import exact_logits
from tests.support.server import Server, events
from tests.support.tools import PROSE

TEXTS = ["Alice was here", "", PROSE[:200], "Café 你好", PROSE * 8]
GREEDY = {"prompt": "Alice", "temperature": 0, "max_tokens": 12, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("models")
    write_encoder(folder / "classifier", "modernbert", labels=3)
    write_encoder(folder / "embedder", "xlm-roberta", pooling="mean")
    write_encoder(folder / "reranker", labels=1)
    write_adapter(folder / "adapter", tiny)
    return folder


@pytest.fixture(scope="module")
def server(tiny, folder):
    flags = ["--lora-modules", "tuned=adapter", "--launcher", "thread"]
    with Server(tiny, "classifier", "embedder", "reranker", *flags, cwd=folder) as server:
        yield server


def embed(server, texts, **fields):
    reply = server.call("/v1/embeddings", {"input": texts} | fields)
    return np.array([item["embedding"] for item in reply["data"]])


def scores(server, **fields):
    return [item["score"] for item in server.call("/score", fields)["data"]]


def logits(folder, ids, **sequence):
    first = np.asarray(exact_logits(folder, ids, **sequence)[0], np.float64)
    return np.frombuffer(read_head(folder).apply(first.tobytes(), 1))


def test_every_model_and_adapter_is_listed(server):
    assert [(m.id, m.task, m.parent) for m in server.openai.models.list()] == [
        ("m", "generate", None),
        ("classifier", "classify", None),
        ("embedder", "embed", None),
        ("reranker", "score", None),
        ("tuned", "generate", "m"),
    ]
    assert server.openai.models.retrieve("embedder").max_model_len == MAX_TOKENS


def test_a_request_goes_by_its_name_or_else_to_the_model_made_for_it(server):
    pair = {"query": "a", "queries": "a", "documents": ["b"]}
    for route, body, default, other in [
        ("/v1/completions", GREEDY, "m", "tuned"),
        ("/v1/embeddings", {"input": "a"}, "embedder", "m"),
        ("/v1/rerank", pair, "reranker", "embedder"),
        ("/v1/score", pair, "reranker", "embedder"),
        ("/classify", {"input": "a"}, "classifier", "reranker"),
    ]:
        assert server.call(route, body)["model"] == default
        assert server.call(route, body | {"model": other})["model"] == other
    assert server.call("/tokenize", {"prompt": "", "model": "reranker"})["tokens"] == [0, 2]


def test_a_wrong_model_is_refused_with_the_right_one(server):
    error = server.refusal("/v1/embeddings", {"input": "a", "model": "nope"}, 404)
    assert "'m', 'classifier', 'embedder', 'reranker', 'tuned'" in error["message"]
    pair = {"query": "a", "documents": ["b"]}
    for route, body, wrong, right in [
        ("/v1/completions", GREEDY, "embedder", "m"),
        ("/v1/embeddings", {"input": "a"}, "reranker", "embedder"),
        ("/rerank", pair, "m", "reranker"),
        ("/rerank", pair, "classifier", "reranker"),
        ("/classify", {"input": "a"}, "embedder", "classifier"),
    ]:
        error = server.refusal(route, body | {"model": wrong})
        assert error["param"] == "model"
        assert error["message"].endswith(f"name {right!r}")


def test_an_embedding_is_the_mean_of_what_fits_and_the_same_in_any_batch(server, folder):
    vectors, tokenizer = embed(server, TEXTS), Tokenizer(folder / "embedder")
    for text, vector in zip(TEXTS, vectors, strict=True):
        ids = tokenizer.encode(text, add_special_tokens=True)
        expected = exact_logits(folder / "embedder", ids[:-1][: MAX_TOKENS - 1] + ids[-1:]).mean(0)
        assert np.linalg.norm(vector - expected) < 2**-6 * np.linalg.norm(expected)
    many = embed(server, TEXTS[:3] * 30, normalize=True)
    assert (many[-3:] == [embed(server, text, normalize=True)[0] for text in TEXTS[:3]]).all()


def test_a_reranker_reads_each_pair_with_its_token_types(server, folder):
    encode = Tokenizer(folder / "reranker").encode
    first = encode("who was here", add_special_tokens=True)
    pairs = [first + encode(text, add_special_tokens=True)[1:] for text in TEXTS[:4]]
    expected = [logits(folder / "reranker", ids, second_segment=len(first))[0] for ids in pairs]
    raw = scores(server, text_1="who was here", text_2=TEXTS[:4], use_activation=False)
    np.testing.assert_allclose(raw, expected, atol=0.03)
    squashed = scores(server, queries=["who was here"] * 4, documents=TEXTS[:4])
    np.testing.assert_allclose(squashed, 1 / (1 + np.exp(np.negative(raw))))

    body = {"query": "who was here", "documents": [{"text": t} for t in TEXTS[:4]], "top_n": 3}
    reply = server.call("/v2/rerank", body)
    assert reply["results"] == [
        {"index": index, "relevance_score": squashed[index], "document": {"text": TEXTS[index]}}
        for index in np.argsort(raw)[::-1][:3]
    ]
    assert reply["usage"]["total_tokens"] == sum(map(len, pairs))
    bare = server.call("/rerank", body | {"return_documents": False})
    assert bare["results"][0].keys() == {"index", "relevance_score"}


def test_an_embedder_scores_by_cosine(server):
    unit = embed(server, TEXTS, normalize=True)
    one = scores(server, model="embedder", queries=TEXTS[0], documents=TEXTS)
    np.testing.assert_allclose(one, unit @ unit[0], atol=1e-6)
    each = scores(server, model="embedder", queries=TEXTS, documents=TEXTS[::-1])
    np.testing.assert_allclose(each, (unit * unit[::-1]).sum(1), atol=1e-6)


def test_a_classifier_gives_a_softmax_and_its_likeliest_label(server):
    raw = server.call("/classify", {"input": TEXTS, "use_activation": False})["data"]
    for item, before in zip(server.call("/classify", {"input": TEXTS})["data"], raw, strict=True):
        weights = np.exp(before["probs"])
        np.testing.assert_allclose(item["probs"], weights / weights.sum())
        assert (item["label"], item["num_classes"]) == (f"class {weights.argmax()}", 3)


@pytest.mark.parametrize(
    ("route", "body", "param"),
    [
        ("/rerank", {"query": "a", "documents": []}, "documents"),
        ("/rerank", {"query": "a", "documents": [{"image": "b"}]}, "documents[0].text"),
        ("/rerank", {"query": "a", "documents": "b", "rank_fields": ["title"]}, "rank_fields"),
        ("/score", {"queries": ["a", "b"], "documents": ["c"]}, "queries"),
        ("/score", {"queries": "a", "text_1": "a", "documents": "b"}, "queries"),
        ("/score", {"queries": "a"}, "documents"),
        ("/classify", {"input": [[1], [5000]]}, "input[1]"),
    ],
)
def test_bad_input_is_refused_by_name(server, route, body, param):
    assert server.refusal(route, body)["param"] == param


def test_replies_name_their_adapter_and_have_its_fingerprint(server):
    base, tuned = (server.call("/v1/completions", GREEDY | {"model": m}) for m in ("m", "tuned"))
    assert base["choices"][0]["text"] != tuned["choices"][0]["text"]
    assert base["system_fingerprint"] != tuned["system_fingerprint"]
    chat = {"model": "tuned", "messages": [user("Hi")], "max_tokens": 16}
    streamed = chat | {"stream": True, "stream_options": {"include_usage": True}}
    with server.open("/v1/chat/completions", streamed) as response:
        heads = {(event["model"], event["system_fingerprint"]) for event in events(response)}
    assert heads == {("tuned", tuned["system_fingerprint"])}
    assert server.call("/v1/messages", chat)["model"] == "tuned"
    assert server.call("/v1/responses", chat | {"input": "Hi"})["model"] == "tuned"
