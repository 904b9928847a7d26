"""The sequence that a request becomes under --passthrough."""

import json

import pytest

from baton.api.passthrough.forwarding import FORWARDED_ROUTES, admit
from baton.config.settings import Settings
from baton.controller.plan.plan import LaunchPlan
from baton.errors import RequestError
from baton.frontend.admission import ServedModel
from baton.frontend.context import RequestContext
from baton.frontend.openai.chat import ChatRequest
from baton.frontend.parsing import convert
from baton.models.pooling import read_pooling
from baton.protocol.sequence import Scope
from baton.text.chat_format import ChatFormat
from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.clients import user

ROUTES = {route.path: route for route in FORWARDED_ROUTES}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
HELLO = {"type": "text", "text": "Hello"}
FORM = {"content-type": "multipart/form-data; boundary=b"}


@pytest.fixture(scope="module")
def model(smol):
    tokenizer = Tokenizer(smol)
    chat_format = ChatFormat(tokenizer, ChatTemplate(smol, tokenizer))
    defaults, pooling = LaunchPlan(Settings(str(smol))).defaults, read_pooling(smol)
    return ServedModel(("m",), tokenizer, chat_format, defaults, pooling, tokenizer.vocab, 8, 512)


@pytest.fixture
def sequence(model):
    def sequence(path, body, headers=None):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        [[only]] = admit(model, ROUTES[path], headers or {}, body, "name", RequestContext()).prompts
        assert only.forward.body == body
        assert 1 < only.final_length <= model.max_length
        return only

    return sequence


def test_each_way_to_ask_gives_the_prompt_that_baton_would_compute(model, sequence):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"a":1}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        user("Hello"),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ]
    schema = {"type": "object"}
    chat = {"messages": messages, "tools": [{"function": {"name": "f", "parameters": schema}}]}
    response = {
        "instructions": "Be brief.",
        "input": [
            user("Hello"),
            {"type": "function_call", "call_id": "1", **call["function"]},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
        ],
        "tools": [{"type": "function", "name": "f", "parameters": schema}],
    }
    use = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
    message = {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            user([HELLO]),
            {"role": "assistant", "content": [use]},
            user([{"type": "tool_result", "tool_use_id": "1", "content": "2"}]),
        ],
        "tools": [{"name": "f", "input_schema": schema}],
    }
    prompt = convert(chat, ChatRequest).admit(model).prompts[0][0].prompt
    for path, body in [(CHAT, chat), ("/v1/responses", response), ("/v1/messages", message)]:
        assert sequence(path, body | {"bad_words": ["a"], "top_p": 7}).prompt == prompt, path


def test_a_hint_ends_before_the_first_picture(model, sequence):
    picture = {"type": "image_url", "image_url": {"url": "data:,"}}
    cut = sequence(CHAT, {"messages": [user([HELLO, picture, HELLO]), user("More")]})
    assert model.tokenizer.decode(cut.prompt).endswith("user\nHello\n")


@pytest.mark.parametrize(
    "body",
    [b"", b"[", b'{"n": NaN}', {"messages": [3], "prompt": [-1]}, {"max_tokens": -5, "model": []}],
)
def test_what_baton_cannot_read_is_left_to_vllm(sequence, body):
    assert {sequence(path, body).prompt for path in ROUTES} == {(0,)}


def test_the_router_is_told_a_length_that_fits_and_whose_cache_may_serve(sequence):
    assert sequence(TEXT, {"prompt": [5] * 600}).final_length == 512
    assert sequence(TEXT, {"prompt": [5], "max_tokens": 9}).sampling.max_tokens == 9
    assert sequence("/v1/embeddings", {"input": "a", "max_tokens": 9}).sampling.max_tokens == 1
    salted = {"prompt": "a", "cache_salt": "s"}
    scopes = [sequence(TEXT, salted | {"model": name}).scope for name in ("m", "lora")]
    assert scopes == [Scope(salt=b"s"), Scope(adapter="lora", salt=b"s")]


def test_only_one_answer_to_one_prompt_splits(sequence):
    for prompt in ("a", ["a"], [1, 2], [[1, 2]]):
        assert sequence(TEXT, {"prompt": prompt, "n": 1}).forward.splits
    assert sequence(CHAT, {"messages": [user("a")]}).forward.splits
    assert not sequence("/v1/messages", {"messages": [user("a")]}).forward.splits
    for more in [
        {"prompt": ["a", "b"]},
        {"n": 2},
        {"echo": True},
        {"prompt_logprobs": 0},
        {"use_beam_search": True},
    ]:
        assert not sequence(TEXT, {"prompt": "a"} | more).forward.splits
    for url, splits in [("data:image/png;base64,", True), ("http://127.0.0.1/a.png", False)]:
        for link in (url, {"url": url}):
            showing = user([HELLO, {"type": "image_url", "image_url": link}])
            assert sequence(CHAT, {"messages": [showing]}).forward.splits == splits


@pytest.mark.parametrize("name", ["kv_transfer_params", "ec_transfer_params"])
def test_transfer_parameters_are_refused_however_they_are_written(sequence, name):
    given = {name: {"do_remote_prefill": True}}
    text = json.dumps(given)
    escaped = text.replace("_", "\\u005F").encode()
    for body, headers in [
        (given, {}),
        ({"vllm_xargs": given}, {}),
        ({"sampling_params": {"extra_args": given}}, {}),
        (escaped, {}),
        (text.encode("utf-16"), {}),
        (escaped[:-1] + b', "n": NaN}', {}),
        (b'--b\r\nContent-Disposition: form-data; name="vllm_xargs"\r\n\r\n' + escaped, FORM),
    ]:
        with pytest.raises(RequestError, match=f"{name} may not be given"):
            sequence(TEXT, body, headers)
    with pytest.raises(RequestError, match="charset"):
        sequence(TEXT, b"", {"content-type": FORM["content-type"] + "; charset=cp037"})
    assert sequence(TEXT, {"prompt": f"What is {name}?", name: None}).forward.splits


def test_vllm_keeps_each_users_prefixes_and_media_apart(model):
    def sent(user_name, body):
        admitted = admit(model, ROUTES[CHAT], {}, body, "name", RequestContext(user_name))
        return json.loads(admitted.prompts[0][0].forward.body)

    picture = {"type": "image_url", "image_url": None, "uuid": "cat"}
    asked = {"messages": [user([picture])], "cache_salt": "s", "top_k": 3}
    bodies = [sent(name, json.dumps(asked).encode()) for name in ("", "a" * 32, "b" * 32)]
    assert bodies[0] == asked
    assert len({body["cache_salt"] for body in bodies}) == 3
    assert len({body["messages"][0]["content"][0]["uuid"] for body in bodies}) == 3
    assert {body["top_k"] for body in bodies} == {3}
    with pytest.raises(RequestError, match="not valid JSON"):  # vLLM would read it, with no salt
        sent("a" * 32, json.dumps(asked).encode("utf-16"))
