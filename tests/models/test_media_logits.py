"""The language models of multimodal folders, given what transformers gives its own."""

from functools import cache
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pytest
import torch
from transformers import AutoProcessor

from baton.backends.batch import Chunk, flatten
from baton.backends.torch.kv_cache import KVCache
from baton.backends.torch.rank import Rank
from baton.backends.torch.step import to_device
from baton.models.checkpoint import open_checkpoint
from baton.models.config import parameter_count, read_config
from baton.protocol.media import Span, Stretch
from baton.worker.load import network_builder
from tests.models.test_against_transformers import assert_as_close_as_their_bf16
from tests.support.media_models import FAMILIES, QWENS, model_class, write_media_model
from tests.support.models import all_logits, chunk_pages, load, pages_needed

ANSWER = list(range(300, 340))


class Case(NamedTuple):
    folder: object
    tokens: list
    spans: tuple
    embeddings: dict
    exact: np.ndarray
    rounded: np.ndarray


def processed(folder, family):
    """Two items or more, with text around them."""
    rng = np.random.default_rng(0)
    if family == "qwen2_audio":
        kinds = ["audio", "audio"]
        media = {"audio": [rng.normal(0, 0.1, n) for n in (30000, 9000)], "sampling_rate": 16000}
    else:
        kinds = ["image", "image"]
        media = {"images": [rng.integers(256, size=(h, 150, 3), dtype="u1") for h in (90, 200)]}
    if family in QWENS:
        kinds.insert(1, "video")
        media["videos"] = [rng.integers(256, size=(6, 100, 150, 3), dtype="u1")]
        about = {"total_num_frames": 6, "fps": 2, "frames_indices": list(range(6))}
        media |= {"video_metadata": [about], "cap_pixels_per_frame": False}
    content = [p for kind in kinds for p in ({"type": kind}, {"type": "text", "text": "and"})]
    if family == "gemma3":  # even pictures with no text between them do not see each other
        del content[1]
    processor = AutoProcessor.from_pretrained(folder)
    chat = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=[text], return_tensors="pt", **media)


def their_model(folder, family):
    return model_class(family).from_pretrained(folder, dtype=torch.float32, use_kernels=False)


@torch.no_grad()
def their_logits(model, inputs):
    """The answer continues from the cache, as in decoding."""
    prompt = model(**inputs, use_cache=True)
    answer = model(input_ids=torch.tensor([ANSWER]), cache=prompt.past_key_values)
    return torch.cat([prompt.logits[0], answer.logits[0]]).float().numpy()


def find_spans(is_media, positions):
    """All rows are of one item, so every span but the first begins inside it."""
    start = first = 0
    for media, run in groupby(is_media):
        rows = len(list(run))
        if media:
            stretch = Stretch(rows)
            if positions is not None:
                places = positions[-3:, 0, start:].numpy() - int(positions[-1, 0, start - 1] + 1)
                grid = places[:, :rows].astype("<i4").tobytes()
                stretch = Stretch(rows, grid, int(places[0, rows]))
            yield Span(start, stretch, b"item", first, sum(is_media))
            first += rows
        start += rows


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    @cache
    def case(family):
        folder = write_media_model(tmp_path_factory.mktemp(family), family)
        model, inputs, calls = their_model(folder, family), processed(folder, family), []
        model.get_decoder().register_forward_pre_hook(
            lambda _module, _args, given: calls.append(given), with_kwargs=True
        )
        exact, given = their_logits(model, inputs), calls[0]
        tokens = inputs["input_ids"][0].tolist()
        ids = [getattr(model.config, f"{k}_token_id", None) for k in ("image", "video", "audio")]
        is_media = [token in ids for token in tokens]
        slices = [given["inputs_embeds"][0, is_media], *given.get("deepstack_visual_embeds", ())]
        embeddings = {b"item": memoryview(torch.cat(slices, 1).numpy().tobytes())}
        positions = given["position_ids"] if family in QWENS else None
        spans = tuple(find_spans(is_media, positions))
        # Only the language model is rounded, since ours is given exact embeddings too.
        for part in (model.get_decoder(), model.lm_head):
            part.forward = torch.autocast("cpu", torch.bfloat16)(part.forward)
        rounded = their_logits(model, inputs)
        return Case(folder, tokens + ANSWER, spans, embeddings, exact, rounded)

    return case


def chunk_sizes(case, size):
    """A chunk runs on to the end of a picture whose rows see each other."""
    whole = case.spans if read_config(case.folder).bidirectional_media else ()
    ends = [0]
    while ends[-1] < len(case.tokens):
        end = min(ends[-1] + (size or len(case.tokens)), len(case.tokens))
        ends.append(next((span.end for span in whole if span.start < end < span.end), end))
    return np.diff(ends).tolist()


def our_logits(case, cache_dir, chunk=None, threads=2):
    backend = load(case.folder, cache_dir, threads=threads, pages=128)
    return all_logits(backend, case.tokens, chunk_sizes(case, chunk), case.spans, case.embeddings)


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_match_transformers_through_prompt_and_answer(family, cases, tmp_path):
    case = cases(family)
    assert len(case.spans) >= 2
    assert_as_close_as_their_bf16(our_logits(case, tmp_path), case.exact, case.rounded)


@pytest.mark.parametrize("family", FAMILIES)
def test_bits_do_not_depend_on_chunks_or_threads(family, cases, tmp_path):
    case = cases(family)
    whole, span = our_logits(case, tmp_path), case.spans[0]
    for chunk, threads in [(1, 1), (7, 3), (span.start, 1), (span.start + 2, 2), (span.end, 1)]:
        assert np.array_equal(our_logits(case, tmp_path, chunk, threads), whole)


@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "qwen3_5_moe"])
@pytest.mark.parametrize("chunk", [None, 23])
@torch.inference_mode()
def test_the_torch_back_end_matches_transformers_in_fp32(family, chunk, cases):
    case, rank = cases(family), Rank(torch.device("cpu"))
    config, start, logits = read_config(case.folder), 0, []
    network = network_builder(case.folder, config)(rank)
    kv_cache = KVCache(config, rank, pages_needed(config, len(case.tokens)), rank.dtype)
    for size in chunk_sizes(case, chunk):
        tokens, pages = case.tokens[start : start + size], chunk_pages(config, start, start + size)
        part = Chunk(tokens, start, pages, media=case.spans, embeddings=case.embeddings)
        step = to_device(flatten([part], config, [size]), config, rank.device)
        logits.append(network.forward(step, kv_cache)[1])
        start += size
    np.testing.assert_allclose(torch.cat(logits), case.exact, atol=1e-3)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "qwen3_5"])
def test_the_comparison_would_notice_plain_positions(family, cases, tmp_path):
    case = cases(family)
    plain = [Span(s.start, Stretch(s.stretch.rows), s.key, s.first, s.total) for s in case.spans]
    wrong = our_logits(case._replace(spans=tuple(plain)), tmp_path)
    assert np.abs(wrong - case.exact).mean() > 10 * np.abs(case.rounded - case.exact).mean()


def test_the_comparison_would_notice_a_picture_whose_rows_are_causal(cases, tmp_path):
    case = cases("gemma3")
    rows = [
        Span(span.start + row, Stretch(1), span.key, span.first + row, span.total)
        for span in case.spans
        for row in range(span.stretch.rows)
    ]
    wrong = our_logits(case._replace(spans=tuple(rows)), tmp_path)
    assert np.abs(wrong - case.exact).mean() > 10 * np.abs(case.rounded - case.exact).mean()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("original", [True, False])
def test_a_folder_that_transformers_saves_again_is_the_same_model(
    family, original, cases, tmp_path
):
    folder = cases(family).folder
    model = their_model(folder, family).bfloat16()  # the digest covers the saved type too
    model.save_pretrained(tmp_path, save_original_format=original, max_shard_size="500KB")
    ours, again = load(folder, tmp_path).fingerprint, load(tmp_path, tmp_path).fingerprint
    assert (again.weights, again.config) == (ours.weights, ours.config)
    saved = open_checkpoint(tmp_path)
    assert saved.parameters == parameter_count(read_config(tmp_path))
    assert saved.parameters + saved.tower_parameters == model.num_parameters()
