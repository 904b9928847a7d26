"""Folders that sentence-transformers saves, and published ones, give what that library gives."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from baton import LLM
from baton.models.hub import find_folder
from baton.models.pooling import read_pooling
from tests.models.pooled import cosine, pooled
from tests.support.encoder_models import write_encoder
from tests.support.models import family, write_model
from tests.support.tools import PROSE

TEXT = "the runner hands over the baton"


def assert_same_embedding(model, folder, prompt=""):
    tokens = model.tokenizer(prompt + TEXT)["input_ids"]
    skips = prompt and not read_pooling(folder).include_prompt
    unpooled = len(model.tokenizer(prompt)["input_ids"]) - 1 if skips else 0
    theirs = model.encode(TEXT, prompt=prompt)
    np.testing.assert_allclose(pooled(folder, tokens, unpooled=unpooled), theirs, atol=1e-4)


def save(source, folder, *following):
    torch.manual_seed(0)
    model = SentenceTransformer(modules=[modules.Transformer(str(source)), *following])
    model.save(str(folder), create_model_card=False)
    return model


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("bert"))


def test_a_folder_without_modules_gets_the_default(bert):
    assert_same_embedding(SentenceTransformer(str(bert)), bert)


@pytest.mark.parametrize("mode", modules.Pooling.POOLING_MODES)
def test_each_mode_before_a_dense_module(mode, bert, tmp_path):
    pooling = modules.Pooling(64, mode, include_prompt=mode == "cls")
    model = save(bert, tmp_path, pooling, modules.Dense(64, 24))
    assert_same_embedding(model, tmp_path, prompt="query: ")


def test_a_chain_of_modules(bert, tmp_path):
    activations = [torch.nn.GELU(), torch.nn.ReLU(), torch.nn.SiLU(), torch.nn.Sigmoid()]
    model = save(
        *(bert, tmp_path, modules.Pooling(64), modules.Normalize(), modules.Dense(64, 100)),
        *(modules.Dense(100, 100, activation_function=each) for each in activations),
        *(modules.LayerNorm(100), modules.Dropout()),
        *(modules.Dense(100, 5, False, torch.nn.Identity()), modules.Normalize()),
    )
    assert read_pooling(tmp_path).width == 5
    assert_same_embedding(model, tmp_path)


def test_a_dense_module_after_a_decoder(bert, tmp_path):
    decoder = write_model(tmp_path / "decoder", tokenizer=bert, **family("Llama", "Model"))
    following = modules.Pooling(64, "lasttoken"), modules.Dense(64, 24)
    assert_same_embedding(save(decoder, tmp_path / "saved", *following), tmp_path / "saved")


def test_a_cross_encoder_as_it_is_saved(tmp_path):
    source = write_encoder(tmp_path / "source", labels=1)
    model = CrossEncoder(str(source), activation_fn=torch.nn.Identity(), max_length=99)
    model.save(str(folder := tmp_path / "saved"), create_model_card=False)
    pooling, pair = read_pooling(folder), model.tokenizer("who runs", TEXT)
    assert (pooling.task, pooling.activation, pooling.max_length) == ("classify", "identity", 99)
    ours = pooled(folder, pair["input_ids"], second_segment=pair["token_type_ids"].index(1))
    np.testing.assert_allclose(ours, model.predict([("who runs", TEXT)]), atol=1e-4)


def test_a_cross_encoder_that_is_made_of_modules(bert, tmp_path):
    scores = modules.Dense(64, 1, True, torch.nn.Identity(), module_output_name="scores")
    model = CrossEncoder(modules=[modules.Transformer(str(bert)), modules.Pooling(64), scores])
    model.save(str(tmp_path), create_model_card=False)
    pooling, pair = read_pooling(tmp_path), model.tokenizer("who runs", TEXT)
    assert (pooling.task, pooling.activation, len(pooling.labels)) == ("classify", "sigmoid", 1)
    logit = pooled(tmp_path, pair["input_ids"], second_segment=pair["token_type_ids"].index(1))
    np.testing.assert_allclose(1 / (1 + np.exp(-logit)), model.predict([("who runs", TEXT)]), 1e-4)


TEXTS = [
    "",
    "  A relay is won in the hand-off.\n",
    "Ça coûte très cher à Zürich, señor Dvořák. Cafe\u0301!",
    "接力赛的胜负取决于交接棒。",
    PROSE * 4,  # over either model's length
]
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Berlin is well known for its museums.",
    "Berlin had 3,520,031 registered inhabitants in an area of 891.82 square kilometres.",
    "About nine million people live in London.",
    "The population of Berlin grew quickly after 1871.",
    *TEXTS[1:],
]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"])
def test_published_embedders(name):
    folder = str(find_folder(name))
    with LLM(folder) as llm:
        outputs = llm.embed(TEXTS, truncate_prompt_tokens=-1)
    ours = np.array([output.outputs.embedding for output in outputs])
    assert cosine(ours, SentenceTransformer(folder).encode(TEXTS, batch_size=1)).min() >= 0.999


@pytest.mark.slow
def test_a_published_reranker_gives_the_same_order():
    folder = str(find_folder("cross-encoder/ms-marco-MiniLM-L6-v2"))
    with LLM(folder) as llm:
        outputs = llm.score(QUERY, DOCUMENTS, truncate_prompt_tokens=-1)
    ours = np.array([output.outputs.score for output in outputs])
    theirs = CrossEncoder(folder).predict([(QUERY, each) for each in DOCUMENTS], batch_size=1)
    assert list(ours.argsort()) == list(theirs.argsort())
    np.testing.assert_allclose(ours, theirs, atol=0.05)
