import numpy as np
import pytest
from msgspec.structs import replace

from baton import _native
from baton.backends.batch import Chunk, grid_positions
from baton.protocol.media import Span, Stretch
from tests.support.media_models import write_media_model
from tests.support.models import all_logits, load, write_model
from tests.support.steps import step_logits

WIDTH = 3 * 64
GRID = Stretch(6, np.array([[0] * 6, [0, 0, 0, 1, 1, 1], [0, 1, 2] * 2], "<i4").tobytes(), 3)
SPANS = Span(2, GRID, b"a", 0, 6), Span(9, GRID, b"b", 0, 6)
ROWS = np.random.default_rng(0).normal(size=(2, 6, WIDTH)).astype("f4")
EMBEDDINGS = {b"a": memoryview(ROWS[0].tobytes()), b"b": memoryview(ROWS[1].tobytes() + bytes(99))}
TOKENS = list(range(20))
PROMPT = Chunk(TOKENS, 0, [0], None, media=SPANS, embeddings=EMBEDDINGS)


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    folder = write_media_model(tmp_path_factory.mktemp("media"), "qwen3_vl")
    return load(folder, folder)


def test_a_grid_moves_all_that_follows_it():
    assert grid_positions(PROMPT).tolist() == [
        [0, 1, 2, 2, 2, 2, 2, 2, 5, 6, 6, 6, 6, 6, 6, 9, 10, 11, 12, 13],
        [0, 1, 2, 2, 2, 3, 3, 3, 5, 6, 6, 6, 7, 7, 7, 9, 10, 11, 12, 13],
        [0, 1, 2, 3, 4, 2, 3, 4, 5, 6, 7, 8, 6, 7, 8, 9, 10, 11, 12, 13],
    ]
    assert grid_positions(Chunk([1], 500, [], None, media=SPANS)).tolist() == [[494]] * 3


def test_bits_do_not_depend_on_company(backend):
    text = all_logits(backend, TOKENS)
    other = all_logits(backend, TOKENS, None, SPANS[1:], EMBEDDINGS)
    both = all_logits(backend, TOKENS, None, SPANS, EMBEDDINGS)
    chunks = [
        Chunk(TOKENS, 0, [1], None),
        Chunk(TOKENS[19:], 19, [0], None, media=SPANS),
        replace(PROMPT, tokens=TOKENS[:12], pages=[2], media=SPANS[1:]),
        replace(PROMPT, pages=[3]),
    ]
    expected = np.concatenate([text, both[19:], other[9:12], both])
    assert np.array_equal(step_logits(backend, chunks, [20, 1, 3, 20]), expected)
    assert np.array_equal(text[:9], other[:9])
    assert not np.array_equal(text[9], other[9])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"embeddings": None}, "lacks the embeddings"),
        ({"embeddings": {b"a": EMBEDDINGS[b"a"]}}, "lacks the embeddings"),
        ({"embeddings": EMBEDDINGS | {b"a": EMBEDDINGS[b"a"][:-4]}}, "smaller"),
        ({"embeddings": EMBEDDINGS | {b"b": EMBEDDINGS[b"b"][1:]}}, "not aligned"),
        ({"media": SPANS[::-1]}, "in order"),
    ],
)
def test_media_that_does_not_fit_is_refused(change, message, backend):
    with pytest.raises(ValueError, match=message):
        step_logits(backend, [replace(PROMPT, **change)], [1])


def test_a_text_model_refuses_media(tmp_path):
    with pytest.raises(ValueError, match="takes no media"):
        step_logits(load(write_model(tmp_path), tmp_path), [PROMPT], [1])


@pytest.mark.parametrize(
    ("row", "shape", "message"),
    [(0, (1, 16), "another width"), (-1, (1, 32), "in order"), (1, (2, 32), "outside the tokens")],
)
def test_the_binding_checks_media(row, shape, message):
    machine = _native.Machine("portable", 1)
    out = machine.buffer(16)
    machine.embed(np.zeros(_native.matrix_bytes(32, 16, None)[1] // 4, "u4"), 32, None, None, out)
    machine.merge_media(out, 1)
    step = np.zeros(2, "i4"), np.zeros(0, "f4"), [(0, 2, 2, False)], np.zeros(0, "i4")
    with pytest.raises(ValueError, match=message):
        machine.run(*step, [(row, np.zeros(shape, "f4"))])


@pytest.mark.parametrize("value", [np.nan, 3e38])
def test_wild_embeddings_spoil_neither_neighbours_nor_their_pages(value, backend):
    alone = all_logits(backend, TOKENS[:5])
    wild = dict.fromkeys(EMBEDDINGS, memoryview(np.full((6, WIDTH), value, "f4").tobytes()))
    chunks = [replace(PROMPT, embeddings=wild), Chunk(TOKENS[:5], 0, [1], None)]
    assert np.array_equal(step_logits(backend, chunks, [0, 5]), alone)
    assert np.array_equal(all_logits(backend, TOKENS[:5]), alone)
