"""What a request becomes before any worker sees it: its prompt, its limit and its sampling."""

import json
from dataclasses import replace

import pytest
import tokenizers
from tokenizers.processors import TemplateProcessing

from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.openai.completions import CompletionRequest
from baton.frontend.parsing import convert
from baton.frontend.pooling.embeddings import EmbeddingRequest
from baton.frontend.truncation import Truncation
from baton.protocol.defaults import GenerationDefaults, Pooling
from baton.server.model import read_model
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.clients import user
from tests.support.models import LLAMA2_TEMPLATE, write_llama2_tokenizer, write_model
from tests.support.tools import PROSE

BOS, EOS, CONTEXT = 1, 2, 768
# Longer than the character limit, and different throughout.
BOOK = " ".join(f"{number}. {PROSE}" for number in range(200_000 // len(PROSE)))
GREETINGS = {CompletionRequest: {"prompt": "Hi"}, ChatRequest: {"messages": [user("Hi")]}}
PROMPTS = {"query": "Question: ", "passage": "Text: "}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokeniser puts BOS before a text and EOS after it, and its template writes BOS."""
    folder = tmp_path_factory.mktemp("ends")
    template = LLAMA2_TEMPLATE + "{{ ' Think:' if enable_thinking }}"
    write_llama2_tokenizer(folder, chat_template=template)
    inner = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ends = [("<s>", BOS), ("</s>", EOS)]
    inner.post_processor = TemplateProcessing(single="<s> $A </s>", special_tokens=ends)
    inner.save(str(folder / "tokenizer.json"))
    write_model(folder, eos_token_id=EOS)
    return read_model(LaunchPlan(Settings(str(folder), max_model_len=CONTEXT)))


def admit(model, kind, **fields):
    """The request's first sequence."""
    return convert(json.loads(json.dumps(fields)), kind).admit(model).prompts[0][0]


def refusal(model, kind, **fields):
    with pytest.raises(RequestError) as caught:
        admit(model, kind, **fields)
    assert caught.value.param in str(caught.value)
    return caught.value


def encode(model, text, special=True):
    return tuple(model.tokenizer.encode(text, add_special_tokens=special))


@pytest.mark.parametrize("text", [PROSE, BOOK], ids=["short", "long"])
@pytest.mark.parametrize(
    ("kind", "field"), [(CompletionRequest, "prompt"), (EmbeddingRequest, "input")]
)
def test_truncation_keeps_bos_and_eos(model, kind, field, text):
    def cut(side, given=text, **fields):
        fields |= {field: given, "truncate_prompt_tokens": 20, "truncation_side": side}
        return admit(model, kind, **fields).prompt

    ids = encode(model, text, special=False)
    assert cut("left") == cut("left", [BOS, *ids, EOS]) == (BOS, *ids[-18:], EOS)
    assert cut("right") == cut("right", [BOS, *ids, EOS]) == (BOS, *ids[:18], EOS)
    assert cut("left", add_special_tokens=False) == ids[-20:]


@pytest.mark.parametrize("text", [PROSE, BOOK], ids=["short", "long"])
def test_a_truncated_chat_keeps_the_bos_of_its_template(model, text):
    whole = encode(model, f"<s>[INST] {text} [/INST]", special=False)
    cut = admit(model, ChatRequest, messages=[user(text)], truncate_prompt_tokens=20)
    assert cut.prompt == (BOS, *whole[-19:])


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_rescues_a_text_that_fills_the_body(model, side):
    text = BOOK * (15_000_000 // len(BOOK))
    assert "characters" in str(refusal(model, EmbeddingRequest, input=text))
    fields = {"truncate_prompt_tokens": -1, "truncation_side": side}
    cut = admit(model, EmbeddingRequest, input=text, **fields).prompt
    assert (cut, len(cut)) == (admit(model, EmbeddingRequest, input=BOOK, **fields).prompt, CONTEXT)
    assert len(admit(model, ChatRequest, messages=[user(text)], **fields).prompt) == CONTEXT - 1


def test_truncation_reads_as_much_of_a_text_as_a_long_context_needs(model):
    ids = encode(model, BOOK, special=False)
    kept = len(ids) // 2
    cut = admit(
        replace(model, max_length=kept + 2), EmbeddingRequest, input=BOOK, truncate_prompt_tokens=-1
    )
    assert cut.prompt == (BOS, *ids[:kept], EOS)


def test_truncation_fills_the_context_with_the_longest_tokens(tmp_path):
    runs = [" " * 2**power for power in range(7)]
    vocab, merges = {run: i for i, run in enumerate(runs)}, [(run, run) for run in runs[:-1]]
    tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges)).save(f"{tmp_path}/tokenizer.json")
    truncation = Truncation(Tokenizer(tmp_path), 1 << 14, "right")
    ids = truncation.cut_text(" " * (16 << 20), 64 << 14, add_special_tokens=False)
    assert ids == [vocab[runs[-1]]] * (1 << 14)


def test_truncation_to_nothing_but_special_tokens_is_refused(model):
    error = refusal(model, EmbeddingRequest, input=PROSE, truncate_prompt_tokens=2)
    assert error.param == "truncate_prompt_tokens"


@pytest.mark.parametrize(
    ("kept", "fields", "prompt", "answer"),
    [
        (-1, {"max_tokens": 100}, CONTEXT - 100, 100),
        (-1, {"max_tokens": 32000}, CONTEXT // 2, CONTEXT // 2),
        (-1, {"max_tokens": 32000, "min_tokens": 500}, CONTEXT - 500, 500),
        (700, {"max_tokens": 32000}, 700, CONTEXT - 700),
        (32000, {}, CONTEXT - 1, 1),
    ],
)
def test_a_truncated_prompt_and_its_answer_share_the_context(model, kept, fields, prompt, answer):
    cut = admit(model, CompletionRequest, prompt=BOOK, truncate_prompt_tokens=kept, **fields)
    assert (len(cut.prompt), cut.sampling.max_tokens) == (prompt, answer)


def test_each_prompt_of_a_list_has_its_own_limit(model):
    admitted = convert({"prompt": [[5], [5] * 700], "max_tokens": 10**30}, CompletionRequest).admit(
        model
    )
    assert [sequence.final_length for [sequence] in admitted.prompts] == [CONTEXT, CONTEXT]


@pytest.mark.parametrize("bad", [[], [-1], [5] * (CONTEXT + 1)], ids=["empty", "id", "long"])
def test_a_bad_prompt_in_a_list_is_named_by_its_index(model, bad):
    assert refusal(model, CompletionRequest, prompt=[[5], [6], bad]).param == "prompt[2]"
    assert refusal(model, EmbeddingRequest, input=[[5], bad, [6]]).param == "input[1]"


def test_a_prompt_that_leaves_no_room_is_named_by_its_index(model):
    assert refusal(model, CompletionRequest, prompt=[[5], [5] * CONTEXT]).param == "prompt[1]"


@pytest.mark.parametrize(
    ("fields", "text"),
    [
        ({}, "Question: Alice"),
        ({"prompt_name": "passage"}, "Text: Alice"),
        ({"input_type": "passage"}, "Text: Alice"),
        ({"prompt_name": "document"}, "Alice"),
        ({"prompt_name": ""}, "Alice"),
    ],
)
def test_a_folders_prompt_goes_before_an_input(model, fields, text):
    model = replace(model, pooling=Pooling(prompts=PROMPTS, default_prompt="query"))
    assert admit(model, EmbeddingRequest, input="Alice", **fields).prompt == encode(model, text)


def test_a_prompt_that_cannot_be_added_is_refused(model):
    assert admit(model, EmbeddingRequest, input=[5], input_type="passage").prompt == (
        5,
    )  # it has no prompts
    model = replace(model, pooling=Pooling(prompts=PROMPTS, default_prompt="query"))
    assert "passage" in str(refusal(model, EmbeddingRequest, input="Alice", input_type="title"))
    assert refusal(model, EmbeddingRequest, input=[5], prompt_name="query").param == "prompt_name"
    assert admit(model, EmbeddingRequest, input=[5]).prompt == (5,)


def test_a_prompt_may_be_left_out_of_the_pooling(model):
    def pooled_by(mode):
        return replace(model, pooling=Pooling(mode, prompts={"a": "Text:"}, include_prompt=False))

    fields = {"input": " Alice was here", "prompt_name": "a"}
    whole, prefix = encode(model, "Text: Alice was here"), encode(model, "Text:")[:-1]
    assert admit(pooled_by("last"), EmbeddingRequest, **fields).prompt == whole
    assert admit(pooled_by("first"), EmbeddingRequest, **fields).prompt == whole[: len(prefix) + 1]
    assert "include_prompt" in str(refusal(pooled_by("mean"), EmbeddingRequest, **fields))
    assert admit(pooled_by("mean"), EmbeddingRequest, input="Alice").prompt == encode(
        model, "Alice"
    )


def test_max_seq_length_bounds_an_input_and_not_a_completion(model):
    model, ids = replace(model, pooling=Pooling(max_length=16)), encode(model, PROSE)
    assert "max_seq_length is 16" in str(refusal(model, EmbeddingRequest, input=PROSE))
    for kept in (-1, 100):
        cut = admit(model, EmbeddingRequest, input=PROSE, truncate_prompt_tokens=kept)
        assert cut.prompt == (*ids[:15], EOS)
    assert admit(model, CompletionRequest, prompt=PROSE).prompt == ids


@pytest.mark.parametrize("kind", GREETINGS)
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"n_predict": 5}, {"max_tokens": 5}),
        ({"n_predict": 5, "max_tokens": 9}, {"max_tokens": 5}),
        ({"n_predict": -1, "max_tokens": 9}, {"max_tokens": 9}),
        ({"n_predict": -1}, {"max_tokens": CONTEXT}),
        ({"max_tokens": -1}, {"max_tokens": CONTEXT}),
        ({"num_predict": -2}, {"max_tokens": CONTEXT}),
        ({"repeat_penalty": 1.3, "repeat_last_n": -1}, {"repetition_penalty": 1.3}),
        ({"repeat_penalty": 1.3, "repeat_last_n": 0}, {}),
        ({"repeat_penalty": 1.0, "repeat_last_n": 64}, {}),
        ({"logit_bias": [[7, 2.5], ["8", False]]}, {"logit_bias": {"7": 2.5, "8": -100}}),
        ({"logit_bias": [], "grammar": "", "format": "", "options": {}}, {}),
        ({"mirostat": 0, "mirostat_tau": 5, "typical_p": 1.0, "dry_multiplier": 0.0}, {}),
        (
            {"options": {"num_predict": 5, "top_k": 3, "top_p": 0.1, "num_ctx": 9}, "top_p": 0.5},
            {"max_tokens": 5, "top_k": 3, "top_p": 0.5},
        ),
        ({"options": {"repeat_penalty": 1.3}}, {"repetition_penalty": 1.3}),
        ({"format": "json"}, {"response_format": {"type": "json_object"}}),
        (
            {"response_format": {"type": "json_object", "schema": {"enum": [1]}}},
            {"guided_json": {"enum": [1]}},
        ),
    ],
    ids=str,
)
def test_other_servers_fields_mean_what_batons_do(model, kind, theirs, ours):
    body = GREETINGS[kind] | {"seed": 1}
    assert admit(model, kind, **body, **theirs) == admit(model, kind, **body, **ours)


@pytest.mark.parametrize("kind", GREETINGS)
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"mirostat": 2}, "mirostat"),
        ({"typical_p": 0.9}, "typical_p"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"system": "Be brief."}, "system"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n"),
        ({"options": {"mirostat": 1}}, "options.mirostat"),
        ({"options": {"top_p": 7}}, "options.top_p"),
        ({"grammar": 'root ::= "a"', "json_schema": {}}, "grammar"),
        ({"grammar": "root ::= ("}, "grammar"),
        ({"n_predict": 0}, "n_predict"),
        ({"logit_bias": [["word", 1]]}, "logit_bias"),
    ],
    ids=str,
)
def test_other_servers_fields_that_cannot_be_followed_are_named(model, kind, fields, param):
    assert refusal(model, kind, **GREETINGS[kind], **fields).param == param


def test_a_seed_of_minus_one_is_random(model):
    assert not admit(model, CompletionRequest, prompt="Hi", seed=-1).sampling.seeded


def test_a_completions_logprobs_may_be_a_switch(model):
    asked = [admit(model, CompletionRequest, prompt="Hi", logprobs=on) for on in (True, False)]
    assert repr([each.sampling.logprobs for each in asked]) == "[0, None]"


def test_ollamas_think_reaches_the_template(model):
    prompts = [
        admit(model, ChatRequest, **GREETINGS[ChatRequest], think=on).prompt for on in (True, False)
    ]
    assert ["Think:" in model.tokenizer.decode(each) for each in prompts] == [True, False]


def test_a_models_defaults_give_way_to_the_request(model):
    own = {"presence_penalty": 1.5, "min_tokens": 8, "stops": ("END",)}
    bias = ((7, -100.0), (8, -100.0), (10**6, -100.0))
    model = replace(model, defaults=GenerationDefaults(0.0, 0, 1.0, None, (EOS,), **own, bias=bias))
    plain = admit(model, CompletionRequest, prompt="Hi").sampling
    assert (plain.temperature, plain.presence_penalty, plain.min_tokens) == (0, 1.5, 8)
    assert plain.bias == bias[:2]

    fields = {"temperature": 1, "presence_penalty": 0, "max_tokens": 3, "logit_bias": {"8": 1}}
    admitted = convert({"prompt": "Hi", "stop": "."} | fields, CompletionRequest).admit(model)
    asked = admitted.prompts[0][0].sampling
    assert (asked.temperature, asked.presence_penalty, asked.min_tokens) == (1, 0, 3)
    assert (asked.bias, admitted.stops) == (((7, -100), (8, 1)), [".", "END"])


def predict(model, content):
    return admit(model, ChatRequest, messages=[user("Hi")], prediction={"content": content})


def test_a_prediction_is_plain_text_that_the_model_does_not_see(model):
    whole = predict(model, "One </s> two")
    assert whole.prompt == admit(model, ChatRequest, messages=[user("Hi")]).prompt
    assert model.tokenizer.decode(whole.prediction) == "One </s> two"
    parts = [{"type": "text", "text": text} for text in ("One </", "s> two")]
    assert predict(model, parts).prediction == whole.prediction
    assert predict(model, []).prediction == ()
    assert len(predict(model, BOOK[: 20 * CONTEXT]).prediction) == CONTEXT


@pytest.mark.parametrize("content", [BOOK, None, [{"type": "image_url", "text": ""}]], ids=type)
def test_a_bad_prediction_is_named(model, content):
    with pytest.raises(RequestError) as refusal:
        predict(model, content)
    assert refusal.value.param.startswith("prediction")
