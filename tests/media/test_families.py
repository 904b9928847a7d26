"""Each family's processor and tower, against what transformers' model gives its language model."""

import functools
import io
import itertools
import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from transformers import AutoProcessor

from baton.errors import RequestError, SetupError
from baton.media.decode.audio import read_audio
from baton.media.decode.video import read_video
from baton.media.limits import Limits
from baton.media.processor.processor import Processor
from baton.media.tower.tower import Tower
from baton.models.hub import find_folder
from baton.models.multimodal import OPTIONAL_TOWERS
from tests.support.media_files import cat, clip, page, saved, tone, wav
from tests.support.media_models import FAMILIES, QWENS, model_class, write_media_model

SEEING = tuple(family for family in FAMILIES if family != "qwen2_audio")
WATCHING = ("smolvlm", *QWENS[:-1])  # the last differs from the one before only in its decoder
LOCAL = {"use_kernels": False, "local_files_only": True}
CAT = saved(cat())


class Rig:
    """A folder, read by Baton and by transformers."""

    def __init__(self, folder, family):
        self.folder = folder
        self.processor = Processor(folder, Limits(), {})
        self.tower = Tower(folder)
        self.theirs = AutoProcessor.from_pretrained(folder, **LOCAL)
        self.model = model_class(family).from_pretrained(folder, dtype=torch.float32, **LOCAL)

    def prepare(self, kind, data, detail=None, **options):
        return self.processor.prepare(kind, data, b"key", detail, options)

    def encode(self, item):
        return encode(self.tower, item)

    def check(self, item, text, **media):
        """`item` is what transformers makes of `text` and `media`."""
        inputs = self.theirs(text=f"See{text}here", return_tensors="pt", **media)
        inputs.pop("video_metadata", None)
        ids = self.theirs.tokenizer(f"See{item.text}here").input_ids
        assert ids == inputs["input_ids"][0].tolist()
        runs = [len(list(run)) for token, run in itertools.groupby(ids) if token == item.token]
        assert runs == [stretch.rows for stretch in item.stretches]

        given = language_model_inputs(self.model, inputs)
        embeds = given["inputs_embeds"][0, torch.tensor(ids) == item.token]
        embeds = torch.cat([embeds, *(given.get("deepstack_visual_embeds") or ())], dim=-1)
        ours = self.encode(item)
        assert ours.dtype == np.float32
        np.testing.assert_allclose(ours, embeds, rtol=0, atol=2e-5 * float(embeds.abs().max()))

        if self.model.config.model_type in QWENS:
            assert positions(ids, item) == given["position_ids"][-3:, 0].T.tolist()
        else:
            assert not any(stretch.places or stretch.advance for stretch in item.stretches)


class Reached(Exception):
    pass


def language_model_inputs(model, inputs):
    def stop(module, args, kwargs):
        raise Reached(kwargs)

    inner = getattr(model.model, "language_model", None) or model.model.text_model
    hook = inner.register_forward_pre_hook(stop, with_kwargs=True)
    with hook, torch.inference_mode(), pytest.raises(Reached) as reached:
        model(**inputs)
    return reached.value.args[0]


def positions(ids, item):
    found, at, stretches = [], 0, iter(item.stretches)
    while len(found) < len(ids):
        if ids[len(found)] == item.token:
            stretch = next(stretches)
            found += (np.frombuffer(stretch.places, "<i4").reshape(3, -1).T + at).tolist()
            at += stretch.advance
        else:
            found.append([at] * 3)
            at += 1
    return found


def encode(tower, item):
    return np.concatenate([tile.encode() for tile in tower.tiles(item.payload)])


@functools.cache
def pan(frames, fps=10):
    return clip([cat()[60:160, 4 * i : 4 * i + 140] for i in range(frames)], fps)


def whole_video(data):
    """As arguments for transformers' processor, which is left to choose among the frames."""
    read = read_video(data, Limits(), lambda info: range(info.frames))
    info = read.info
    metadata = {"total_num_frames": info.frames, "fps": info.fps, "duration": info.seconds}
    return {"videos": [[read.frames]], "video_metadata": [metadata], "do_sample_frames": True}


class Sample(NamedTuple):
    kind: str
    data: bytes


def sample(family):
    return Sample("audio", wav()) if family == "qwen2_audio" else Sample("image", CAT)


@pytest.fixture(scope="module", autouse=True)
def torch_threads():
    count = torch.get_num_threads()
    yield
    torch.set_num_threads(count)


@pytest.fixture(scope="module")
def rigs(tmp_path_factory):
    @functools.cache
    def rig(family):
        return Rig(write_media_model(tmp_path_factory.mktemp(family), family), family)

    return rig


@pytest.mark.parametrize("family", SEEING)
@pytest.mark.parametrize("size", [(451, 300), (90, 310), (5, 3)])
def test_an_image_is_what_transformers_makes_of_it(rigs, family, size):
    rig, image = rigs(family), Image.fromarray(cat()).resize(size)
    item = rig.prepare("image", saved(image))
    rig.check(item, rig.processor.placeholders["image"], images=[image])


@pytest.mark.parametrize(
    ("family", "options", "theirs"),
    [
        ("smolvlm", {"size": {"longest_edge": 192}}, None),
        ("idefics3", {"do_image_splitting": False}, None),
        ("idefics3", {"images_kwargs": {"size": {"longest_edge": 32}}}, None),
        ("qwen2_vl", {"size": {"shortest_edge": 3136, "longest_edge": 9000}}, None),
        (
            "qwen2_5_vl",
            {"max_pixels": 80_000, "fps": 3, "min_pixels": None},
            {"size": {"shortest_edge": 3136, "longest_edge": 80_000}},
        ),
        (
            "qwen3_vl",
            {"min_pixels": 150_000, "max_pixels": 200_000, "videos_kwargs": {"max_pixels": 9}},
            {"size": {"shortest_edge": 150_000, "longest_edge": 200_000}},
        ),
        ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 100}, None),
    ],
)
def test_options_set_an_images_resolution(rigs, family, options, theirs):
    rig = rigs(family)
    item = rig.prepare("image", CAT, **options)
    assert item.rows != rig.prepare("image", CAT).rows
    images = [Image.fromarray(cat())]
    rig.check(item, rig.processor.placeholders["image"], images=images, **(theirs or options))


@pytest.mark.parametrize("family", WATCHING)
@pytest.mark.parametrize("options", [{}, {"fps": 1.3}, {"fps": 4}, {"num_frames": 2}], ids=str)
def test_a_video_is_what_transformers_makes_of_it(rigs, family, options):
    rig, data = rigs(family), pan(57)
    item = rig.prepare("video", data, **options)
    if family in QWENS:
        options = {"fps": None if options else 2, "cap_pixels_per_frame": False} | options
    rig.check(item, rig.processor.placeholders["video"], **whole_video(data), **options)


@pytest.mark.parametrize("family", WATCHING)
@pytest.mark.parametrize("frames", [1, 3])
def test_a_video_shorter_than_the_frames_asked_for_is_served(rigs, family, frames):
    rig = rigs(family)
    for options in ({}, {"num_frames": 16}, {"fps": 100}):
        item = rig.prepare("video", pan(frames), **options)
        assert rig.theirs.tokenizer(item.text).input_ids.count(item.token) == item.rows
        assert len(rig.encode(item)) == item.rows > 0


@pytest.mark.parametrize("family", WATCHING)
def test_no_more_frames_are_taken_than_the_limit(rigs, family):
    rig = rigs(family)
    processor = Processor(rig.folder, Limits(frames=4), {})
    item = processor.prepare("video", pan(57), b"key", None, {"fps": 10})
    assert item == rig.prepare("video", pan(57), num_frames=4)


@pytest.mark.parametrize("seconds", [0.07, 1.0, 2.345, 30.0, 31.5])
def test_a_sound_is_what_transformers_makes_of_its_windows(rigs, seconds):
    rig = rigs("qwen2_audio")
    samples = tone(seconds)
    data = wav(samples * np.random.default_rng(0).random(len(samples)))
    samples = read_audio(data, Limits(), 16000)
    windows = [samples[at : at + 480_000] for at in range(0, len(samples), 480_000)]
    text = "<|audio_eos|><|audio_bos|>".join(["<|AUDIO|>"] * len(windows))
    item = rig.prepare("audio", data)
    assert len(rig.tower.tiles(item.payload)) == len(windows)
    rig.check(item, text, audio=windows, sampling_rate=16000)


def test_the_last_instant_of_a_sound_is_heard(rigs):
    rig = rigs("qwen2_audio")
    item = rig.prepare("audio", wav(tone(30.002)))
    assert [stretch.rows for stretch in item.stretches] == [750, 1]
    assert len(rig.encode(item)) == 751


def test_real_smolvlm_matches_on_a_tile_and_scales_a_page():
    rig = Rig(find_folder("HuggingFaceTB/SmolVLM-256M-Instruct"), "idefics3")
    scan = rig.prepare("image", page("A line", dpi=300))
    assert [tile.rows for tile in rig.tower.tiles(scan.payload)] == [64] * 13
    assert len(scan.payload) < 13 * 3 * 512 * 512 * 1.01
    item = rig.prepare("image", CAT, "low")
    rig.check(item, "<image>", images=[Image.fromarray(cat())], do_image_splitting=False)


def test_real_smolvlm2_lays_out_a_video_as_transformers_does():
    folder = find_folder("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    item = Processor(folder, Limits(), {}).prepare("video", pan(20), b"key", None, {})
    theirs = AutoProcessor.from_pretrained(folder, **LOCAL)
    expected = theirs(text="<video>", **whole_video(pan(20)))["input_ids"][0]
    assert theirs.tokenizer(item.text).input_ids == expected
    assert expected.count(item.token) == item.rows == 128


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bits_are_the_same_on_any_thread_and_in_any_company(rigs, family):
    rig = rigs(family)
    item = rig.prepare(*sample(family))
    tiles = rig.tower.tiles(item.payload)
    alone = [tile.encode().tobytes() for tile in tiles]
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[4]) as pool:
        assert set(pool.map(lambda _: rig.prepare(*sample(family)), range(4))) == {item}
    with ThreadPoolExecutor(3, initializer=torch.set_num_threads, initargs=[4]) as pool:
        assert list(pool.map(lambda tile: tile.encode().tobytes(), tiles * 4)) == alone * 4


def test_a_torch_without_fused_layers_keeps_the_plain_ones(rigs, monkeypatch):
    rig = rigs("smolvlm")
    item = rig.prepare("image", CAT)
    with monkeypatch.context() as patch:
        patch.setattr(torch.ops, "mkldnn", object())
        plain = encode(Tower(rig.folder), item)
    np.testing.assert_allclose(plain, rig.encode(item), atol=1e-4)


def test_a_tile_is_encoded_on_the_calling_thread_alone(rigs):
    rig = rigs("qwen2_vl")
    item = rig.prepare("image", CAT, min_pixels=600_000)
    (tile,) = rig.tower.tiles(item.payload)

    def share():
        process, thread = time.process_time(), time.thread_time()
        tile.encode()
        return (time.thread_time() - thread) / (time.process_time() - process)

    with ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=[4]) as pool:
        assert max(pool.submit(share).result() for _ in range(3)) > 0.9


@pytest.mark.parametrize("family", FAMILIES)
def test_an_interrupt_abandons_a_tile_and_harms_no_other(rigs, family, monkeypatch):
    rig = rigs(family)
    tile = rig.tower.tiles(rig.prepare(*sample(family)).payload)[0]
    before = tile.encode()

    def interrupt():
        raise Reached

    with monkeypatch.context() as patch:
        patch.setattr(rig.tower, "interrupt", interrupt)
        with pytest.raises(Reached):
            tile.encode()
    assert tile.encode().tobytes() == before.tobytes()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_media_token_is_reserved(rigs, family):
    rig = rigs(family)
    added = rig.theirs.tokenizer.get_added_vocab().keys()
    chat = {"<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"}
    assert set(rig.processor.reserved) == set(filter(str.strip, added)) - chat - {
        "<end_of_utterance>"
    }
    if tower := OPTIONAL_TOWERS.get(family):  # the frontend knows these without the processor
        assert tower.placeholders == rig.processor.placeholders
        assert set(tower.reserved) == set(rig.processor.reserved)


def test_low_detail_takes_no_crops(rigs):
    rig, options = rigs("gemma3"), {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 100}
    assert [stretch.rows for stretch in rig.prepare("image", CAT, **options).stretches] == [36] * 3
    assert rig.prepare("image", CAT, "low", **options) == rig.prepare("image", CAT)


def test_a_requests_options_are_laid_over_the_servers(rigs):
    rig = rigs("qwen2_vl")
    processor = Processor(rig.folder, Limits(), {"max_pixels": 5000, "num_frames": 2})

    def prepare(kind, data, **options):
        return processor.prepare(kind, data, b"key", None, options)

    assert prepare("image", CAT, max_pixels=None) == rig.prepare("image", CAT, max_pixels=5000)
    size = {"longest_edge": 20_000}
    assert prepare("image", CAT, size=size) == rig.prepare("image", CAT, size=size)
    assert prepare("video", pan(57), fps=1) == rig.prepare("video", pan(57), fps=1, max_pixels=5000)


@pytest.mark.parametrize("family", QWENS[:3])
def test_low_detail_and_a_ceiling_bound_what_options_ask_for(rigs, family):
    rig = rigs(family)
    assert 128 <= rig.prepare("image", CAT, "low", min_pixels=10**9).rows <= 256
    scan = page("A line", dpi=300)
    assert 200 < rig.prepare("image", scan, "low", max_pixels=10**9).rows <= 256
    assert 8192 <= rig.prepare("image", CAT, min_pixels=10**9).rows <= 16384
    assert 8000 <= rig.prepare("video", pan(57), min_pixels=10**9).rows <= 16384


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llava", {"max_pixels": 5}, "'max_pixels' is not supported; this model takes no options"),
        ("smolvlm", {"do_normalize": False}, "'do_normalize' is not supported; .* size, "),
        ("smolvlm", {"size": {"longest_edge": 193}}, "at most 192"),
        ("smolvlm", {"size": {"longest_edge": 1}}, ">= 2 .*longest_edge"),
        ("smolvlm", {"size": {"height": 3}}, "height"),
        ("smolvlm", {"fps": float("nan")}, "fps"),
        ("gemma3", {"pan_and_scan_max_num_crops": 17}, "<= 16 .*max_num_crops"),
        ("qwen2_vl", {"max_pixels": "many"}, "max_pixels"),
        ("qwen2_vl", {"max_pixels": 0}, "max_pixels"),
        ("qwen2_vl", {"min_pixels": 9, "max_pixels": 8}, "min_pixels is above"),
        ("qwen2_vl", {"fps": 1, "num_frames": 4}, "not both"),
        ("qwen2_vl", {"videos_kwargs": {"device": "cuda"}}, "'device' is not supported"),
        ("qwen2_vl", {"images_kwargs": 3}, "images_kwargs must be an object"),
    ],
)
def test_bad_options_are_refused_by_name(rigs, family, options, message):
    rig = rigs(family)
    with pytest.raises(RequestError, match=message) as refused:
        rig.prepare("image", CAT, **options)
    assert refused.value.param == "mm_processor_kwargs"
    with pytest.raises(SetupError, match=message):
        Processor(rig.folder, Limits(), options)


def test_what_a_model_cannot_take_is_refused(rigs):
    with pytest.raises(RequestError, match="takes image input, not video"):
        rigs("idefics3").prepare("video", pan(3))
    with pytest.raises(RequestError, match="takes audio input, not image"):
        rigs("qwen2_audio").prepare("image_embeds", b"")
    with pytest.raises(RequestError, match="detail must be"):
        rigs("llava").prepare("image", CAT, "medium")
    sliver = saved(Image.new("RGB", (9000, 1)))
    for family in ("llava", "qwen2_vl"):
        with pytest.raises(RequestError, match="over 200 times"):
            rigs(family).prepare("image", sliver)
    assert rigs("smolvlm").prepare("image", sliver).rows == 12


@pytest.mark.parametrize("family", SEEING)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_precomputed_embeddings_stand_for_their_image(rigs, family, dtype):
    rig = rigs(family)
    item = rig.prepare("image", CAT)
    tensors = {"image_embeds": torch.from_numpy(rig.encode(item)).to(dtype)}
    if family in QWENS:
        tensors["image_grid_thw"] = rig.theirs.image_processor([cat()])["image_grid_thw"]
    elif family not in ("llava", "gemma3"):
        tensors |= {"rows": torch.tensor(2), "cols": torch.tensor(2)}
    given = rig.prepare("image_embeds", safetensors.torch.save(tensors))
    assert (given.text, given.token, given.stretches) == (item.text, item.token, item.stretches)
    (tile,) = rig.tower.tiles(given.payload)
    assert tile.encode().tobytes() == tensors["image_embeds"].float().numpy().tobytes()


@pytest.mark.parametrize(
    ("family", "shape", "value", "others", "message"),
    [
        ("llava", (16, 63), 0.0, {}, r"must be \[rows, 64\]"),
        ("llava", (64,), 0.0, {}, r"must be \[rows, 64\]"),
        ("llava", (0, 64), 0.0, {}, "has 0 rows where the model takes 16"),
        ("llava", (16, 64), 1, {}, "must be float32"),
        ("llava", (16, 64), float("nan"), {}, "finite"),
        ("llava", (16, 64), -1e30, {}, "at most 65504"),
        ("llava", (16, 64), 0.0, {"extra": 1}, "'extra' is not used"),
        ("smolvlm", (5, 4, 64), 0.0, {}, "20 rows where the model takes 4, going by rows and cols"),
        ("smolvlm", (4, 64), 0.0, {"rows": 1}, "needs a tensor cols"),
        ("smolvlm", (4, 64), 0.0, {"rows": 10**9, "cols": 1}, "from 1 to 6"),
        ("qwen2_vl", (4, 64), 0.0, {}, "needs a tensor image_grid_thw"),
        ("qwen2_vl", (4, 64), 0.0, {"image_grid_thw": [1, -4, -4]}, "positive multiples of 2"),
        ("qwen2_vl", (4, 64), 0.0, {"image_grid_thw": [1, 2**40, 2**40]}, "more than 16384"),
        ("qwen2_vl", (4, 64), 0.0, {"image_grid_thw": [1, 4, 6]}, "takes 6"),
        ("qwen3_vl", (4, 64), 0.0, {"image_grid_thw": [1, 4, 4]}, r"must be \[rows, 192\]"),
    ],
)
def test_bad_embeddings_are_refused(rigs, family, shape, value, others, message):
    tensors = {name: torch.tensor(numbers) for name, numbers in others.items()}
    data = safetensors.torch.save(tensors | {"image_embeds": torch.full(shape, value)})
    with pytest.raises(RequestError, match=message):
        rigs(family).prepare("image_embeds", data)


def test_embeddings_in_another_format_are_refused(rigs):
    rig, file = rigs("llava"), io.BytesIO()
    torch.save(torch.zeros(16, 64), file)
    for data in (file.getvalue(), b""):
        with pytest.raises(RequestError, match="not a usable safetensors file"):
            rig.prepare("image_embeds", data)
    with pytest.raises(RequestError, match="no tensor named image_embeds"):
        rig.prepare("image_embeds", safetensors.torch.save({"x": torch.zeros(16, 64)}))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tower_loads_from_shards_with_new_names_and_no_language_model(rigs, family, tmp_path):
    rig = rigs(family)
    shutil.copy(rig.folder / "config.json", tmp_path)
    text = ("model.language_model.", "model.text_model.", "lm_head.")
    tensors = {n: t for n, t in rig.model.state_dict().items() if not n.startswith(text)}
    shards = {name: f"{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(shards.values()):
        part = {name: t for name, t in tensors.items() if shards[name] == shard}
        safetensors.torch.save_file(part, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    item = rig.prepare(*sample(family))
    assert encode(Tower(tmp_path), item).tobytes() == rig.encode(item).tobytes()


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("linear_1.bias", None, "linear_1.bias is missing"),
        ("linear_1.bias", torch.zeros(1), r"linear_1.bias is \[1\], not \[64\]"),
        ("linear_1.bias", torch.zeros(64, dtype=torch.int8), "cannot be quantized"),
        ("linear_3.bias", torch.zeros(64), "linear_3.bias is not used"),
    ],
)
def test_loading_a_tower_is_strict(rigs, tmp_path, name, tensor, message):
    folder = rigs("llava").folder
    shutil.copy(folder / "config.json", tmp_path)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors[f"multi_modal_projector.{name}"] = tensor
    kept = {name: t for name, t in tensors.items() if t is not None}
    safetensors.torch.save_file(kept, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=message):
        Tower(tmp_path)


def test_an_incomplete_or_foreign_folder_is_a_setup_error(rigs, tmp_path):
    shutil.copy(rigs("llava").folder / "config.json", tmp_path)
    with pytest.raises(SetupError, match=r"cannot read .*model\.safetensors"):
        Tower(tmp_path)
    with pytest.raises(SetupError, match="AutoProcessor cannot read"):
        Processor(tmp_path, Limits(), {})
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(SetupError, match="not supported for model_type 'llama'"):
        Tower(tmp_path)
