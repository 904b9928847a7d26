"""A completion's `suffix` becomes the prompt that each family of code models was trained on."""

# ruff: noqa: RUF001 (DeepSeek's tokens have full-width bars)

from dataclasses import replace

import pytest

from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.parsing import convert
from baton.server.model import read_model
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.models import write_llama2_tokenizer, write_model

# The prompt's layout, and a token that ends the answer.
FAMILIES = {
    "qwen": ("<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>", "<|endoftext|>"),
    "codegemma": ("<|fim_prefix|> P <|fim_suffix|> S <|fim_middle|>", "<|file_separator|>"),
    "starcoder": ("<fim_prefix> P <fim_suffix> S <fim_middle>", "<file_sep>"),
    "deepseek": ("<｜fim▁begin｜> P <｜fim▁hole｜> S <｜fim▁end｜>", "<｜end▁of▁sentence｜>"),
    "codellama": ("▁<PRE> P ▁<SUF> S ▁<MID>", "▁<EOT>"),
    "codestral": ("[SUFFIX] S [PREFIX] P", "[MIDDLE]"),
}


@pytest.fixture(scope="module")
def plain_model(tmp_path_factory):
    folder = write_model(write_llama2_tokenizer(tmp_path_factory.mktemp("plain")))
    return read_model(LaunchPlan(Settings(str(folder), max_model_len=256)))


def markers(layout):
    return [part for part in layout.split() if part not in ("P", "S")]


def code_model(model, folder, family, **options):
    layout, end = FAMILIES[family]
    write_llama2_tokenizer(folder, special=[*markers(layout), end], **options)
    return replace(model, tokenizer=Tokenizer(folder))


def admit(model, **fields):
    return convert(fields, CompletionRequest).admit(model).prompts[0][0]


@pytest.mark.parametrize("metaspace", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gets_its_layout_and_its_ends(plain_model, tmp_path, family, metaspace):
    model = code_model(plain_model, tmp_path, family, metaspace=metaspace)
    tokenizer, (layout, end) = model.tokenizer, FAMILIES[family]
    typed = "".join(markers(layout)).replace("▁", "_") + markers(layout)[0] + "</s>"
    sequence = admit(model, prompt=f"the {typed}", suffix=f"the {typed}")

    special = [tokenizer.piece(i) for i in sequence.prompt if i in tokenizer.special_ids]
    assert special == ["<s>", *markers(layout)]
    # SentencePiece's leading space belongs before the prefix, and not before the suffix.
    parts = {"P": f" the {typed}", "S": f"the {typed}"}
    expected = "<s>" + "".join(parts.get(part, part) for part in layout.split())
    assert tokenizer.decode(sequence.prompt, keep_special=True) == expected.replace("▁", " ")
    ends = set(map(tokenizer.token_id, ["</s>", end, *markers(layout)]))
    assert ends <= set(sequence.sampling.stop_ids)
    assert tokenizer.token_id(end) not in admit(model, prompt="the").sampling.stop_ids


def test_suffix_beside_the_other_fields(plain_model, tmp_path):
    model = code_model(plain_model, tmp_path, "qwen")
    usual = admit(model, prompt="the", suffix="end").prompt
    ids = model.tokenizer.encode("the", add_special_tokens=True)
    assert admit(model, prompt=ids, suffix="end").prompt == usual
    assert admit(model, prompt="the", suffix="end", add_special_tokens=False).prompt == usual[1:]
    assert admit(model, prompt="", suffix="end").prompt == usual[:2] + usual[len(ids) + 1 :]
    assert admit(model, prompt="the", suffix="").prompt == tuple(ids)
    assert admit(model, prompt="the", suffix="end", ignore_eos=True).sampling.stop_ids == ()
    for served, fields, cause in [
        (plain_model, {}, "no fill-in-the-middle tokens"),
        (model, {"echo": True}, "echo"),
        (model, {"truncate_prompt_tokens": 9}, "shorten"),
        (model, {"suffix": "1" * 300}, "maximum context length"),
    ]:
        with pytest.raises(RequestError, match=cause) as refusal:
            admit(served, **{"prompt": "the", "suffix": "end"} | fields)
        assert refusal.value.status == 400
