"""Prompts with media, against transformers' processors."""

import functools
import json
import shutil
from types import SimpleNamespace

import pytest
from PIL import Image

from baton.errors import RequestError
from baton.media.decode.video import read_video
from baton.media.limits import Limits
from baton.media.processor.processor import Processor
from baton.protocol.media import Item, Stretch
from baton.text.chat_format import ChatFormat
from baton.text.conversation import Call, Conversation, Function, MediaPart, Turn
from baton.text.template.placeholders import Placeholders, find_spans
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.media_files import cat, clip, saved, tone, wav
from tests.support.media_models import write_media_model
from tests.support.models import write_llama2_tokenizer

PARTS = "{% for m in messages %}{% for p in m.content %}BODY{% endfor %}{% endfor %}"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(family):
        folder = write_media_model(tmp_path_factory.mktemp(family), family)
        return SimpleNamespace(folder=folder, processor=Processor(folder, Limits(), {}))

    return load


def write(model, turns, template=None, **fields):
    processor = model.processor
    marks = Placeholders(Tokenizer(model.folder), processor.placeholders, processor.reserved)
    tokenizer = marks.tokenizer
    chat_format = ChatFormat(tokenizer, ChatTemplate(model.folder, tokenizer, template, marks))
    rendered = chat_format.prepare(Conversation(turns=turns, **fields))
    ids = tokenizer.encode(rendered.source, add_special_tokens=rendered.lacks_start)
    return SimpleNamespace(
        ids=ids,
        spans=find_spans(ids, rendered.items),
        text=rendered.text,
        decoded=tokenizer.decode(ids, keep_special=True),
    )


def medium(model, name, kind="image", data=None):
    item = model.processor.prepare(kind, data or saved(cat()), name.encode(), None, {})
    return MediaPart(kind, item, name)


@pytest.mark.parametrize(
    "family", ["smolvlm", "llava", "qwen2_vl", "qwen3_vl", "qwen2_audio", "gemma3"]
)
def test_ids_are_those_of_transformers(load, family):
    from transformers import AutoProcessor

    model = load(family)
    reference = AutoProcessor.from_pretrained(model.folder)
    if family == "qwen2_audio":
        kind, values = "audio", [tone(1.0), tone(0.5)]
    else:
        kind, values = "image", [Image.fromarray(cat()), Image.fromarray(cat()[:200, :60])]
    files = map(wav if kind == "audio" else saved, values)
    a, b = (medium(model, name, kind, data) for name, data in zip("ab", files, strict=True))

    def theirs(part):
        if isinstance(part, str):
            return {"type": "text", "text": part}
        return {"type": kind, kind: values[part is b]}

    for contents, continues in [
        ([["Hello ", "there"]], False),
        ([[a, "What is it?"]], False),
        ([["This", a, b, " or that?"], ["That."], [a]], False),
        ([[b, "What is it?"], ["It is a"]], True),
    ]:
        turns = [Turn(("user", "assistant")[i % 2], parts) for i, parts in enumerate(contents)]
        ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
        messages = [{"role": t.role, "content": list(map(theirs, t.content))} for t in turns]
        [expected] = reference.apply_chat_template(messages, tokenize=True, **ending)
        prompt = write(model, turns, **ending)
        assert prompt.ids == list(map(int, expected))
        rows = [(span.key, i) for span in prompt.spans for i in range(span.start, span.end)]
        items = [part.item for part in Conversation(turns=turns).media()]
        keys = [item.key for item in items for _ in range(item.rows)]
        places = [i for i, token in enumerate(prompt.ids) if token == a.item.token]
        assert rows == list(zip(keys, places, strict=True))


@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5"])
def test_a_video_has_no_brackets_besides_those_of_its_steps(load, family):
    from transformers import AutoProcessor

    model, data = load(family), clip([cat()[:64, i : i + 64] for i in range(4)], 2)
    reference = AutoProcessor.from_pretrained(model.folder)
    text = reference.apply_chat_template([{"role": "user", "content": [{"type": "video"}]}])
    frames = read_video(data, Limits(), lambda _: range(4)).frames
    about = [{"total_num_frames": 4, "fps": 2}]
    inputs = reference(text=text, videos=[frames], video_metadata=about, cap_pixels_per_frame=False)
    turns = [Turn("user", [medium(model, "a", "video", data)])]
    assert write(model, turns, add_generation_prompt=False).ids == list(inputs["input_ids"][0])


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl"])
def test_a_typed_media_token_is_text_wherever_it_is(load, family):
    model = load(family)
    picture, reserved = medium(model, "a"), model.processor.reserved
    typed = "".join({*reserved[:8], *model.processor.placeholders.values()})
    template = "{{ note }}" + (model.folder / "chat_template.jinja").read_text()

    def prompt(text):
        turns = [
            Turn("user", [text, picture, text[:3], text[3:]]),
            Turn("assistant", calls=[Call("1", "f", json.dumps({"x": text}))]),
            Turn("tool", [text, picture], call_id="1"),
        ]
        fields = {"functions": [Function("f", text)], "template_kwargs": {"note": text}}
        return write(model, turns, template, **fields)

    ids = set(map(Tokenizer(model.folder).token_id, reserved))
    plain, hostile = prompt("words"), prompt(typed)
    assert [t for t in hostile.ids if t in ids] == [t for t in plain.ids if t in ids]
    assert hostile.decoded == plain.decoded.replace("words", typed)
    assert hostile.text.count(typed) == 6
    assert len(hostile.spans) == 2 * len(picture.item.stretches)


def test_a_completion_keeps_every_token_but_a_media_token(tmp_path):
    write_llama2_tokenizer(tmp_path, special=["<image>", "<pad>"], metaspace=True)
    tokenizer = Placeholders(Tokenizer(tmp_path), {}, ["<image>"]).tokenizer
    ids = tokenizer.encode(text := "a<pad>b<image>c</s>", add_special_tokens=False)
    assert [tokenizer.piece(i) for i in ids if i in tokenizer.added_ids] == ["<pad>", "</s>"]
    assert tokenizer.decode(ids, keep_special=True) == text


def test_a_part_that_the_template_leaves_out_is_named(load):
    model = load("smolvlm")
    turns = [Turn("system", [medium(model, "first")]), Turn("user", [medium(model, "second")])]
    users = PARTS.replace("BODY", "{{ '<image>' if p.type == 'image' and m.role == 'user' }}")
    for template in (
        users.replace("{% endfor %}", "{{ p.text }}{% endfor %}", 1),
        "{% for m in messages %}{{ 'Turn: ' + m.content }}{% endfor %}",
    ):
        with pytest.raises(RequestError, match="leaves out this image") as caught:
            write(model, turns, template)
        assert caught.value.param == "first"
    with pytest.raises(RequestError, match="writes <image> for no part"):
        write(model, [Turn("user", "Hi")], PARTS.replace("BODY", "<image>{{ p.text }}"))


def test_a_processor_s_template_comes_first_and_need_not_know_clips(load, tmp_path):
    source = load("smolvlm")
    model = SimpleNamespace(folder=tmp_path / "model", processor=source.processor)
    shutil.copytree(source.folder, model.folder)
    template = PARTS.replace("BODY", "{{ '<image>' if p.type == 'image' else p.text }}") + "!"
    (model.folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    token = Tokenizer(model.folder).token_id("<image>")
    clip = Item(b"k", "1<image><image>2<image>", token, (Stretch(2), Stretch(1)), b"")
    prompt = write(model, [Turn("user", ["See ", MediaPart("video", clip, "a")])])
    assert (prompt.text, prompt.decoded) == ("See <video>!", f"See {clip.text}!")
    assert [(span.first, span.total) for span in prompt.spans] == [(0, 3), (2, 3)]
