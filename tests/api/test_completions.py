"""/v1/completions and the routes beside it, through the openai SDK."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from transformers import AutoTokenizer

from tests.support.clients import chat, user
from tests.support.server import events
from tests.support.tools import PROSE, eventually


def complete(server, prompt, *, extra=None, **fields):
    """The whole reply, once each choice is seen to equal its streamed pieces."""
    fields = {"model": "m", "prompt": prompt, "temperature": 0, "max_tokens": 6} | fields
    whole = server.openai.completions.create(**fields, extra_body=extra)
    chunks = list(server.openai.completions.create(**fields, extra_body=extra, stream=True))
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert parts[-1].finish_reason == choice.finish_reason
        for field, values in choice.logprobs or ():
            assert [value for part in parts for value in getattr(part.logprobs, field)] == values
    return whole


def ids_of(server, prompt, *, extra=None, **fields):
    reply = complete(server, prompt, extra={"return_token_ids": True} | (extra or {}), **fields)
    return reply.choices[0].token_ids


@pytest.mark.parametrize("prompts", [["One", "Two more"], [[5], [6, 7]]], ids=["texts", "ids"])
def test_choices_are_numbered_through_a_list_of_prompts(server, prompts):
    fields = {"n": 3, "seed": 1, "temperature": 1}
    reply = complete(server, prompts, **fields)
    assert [choice.index for choice in reply.choices] == list(range(6))
    alone = [c.text for prompt in prompts for c in complete(server, prompt, **fields).choices]
    assert [choice.text for choice in reply.choices] == alone
    assert len(set(alone)) == 6
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (3, 36)
    assert {leg["choice"] for leg in server.legs({"id": reply.id})} == set(range(6))


def test_echo_with_no_tokens_scores_a_prompt_the_same_once_it_is_cached(server):
    def score():
        return complete(server, PROSE, echo=True, max_tokens=0, logprobs=2, extra=salt)

    salt = {"cache_salt": "echo"}
    first = score()
    assert complete(server, PROSE, extra=salt).usage.prompt_tokens_details.cached_tokens > 0
    assert score().choices == first.choices
    [choice], scores = first.choices, first.choices[0].logprobs
    assert (choice.text, "".join(scores.tokens), choice.finish_reason) == (PROSE, PROSE, "length")
    assert (first.usage.prompt_tokens, first.usage.completion_tokens) == (len(scores.tokens), 0)
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert all(logprob < 0 for logprob in scores.token_logprobs[1:])
    assert all(map(PROSE.startswith, scores.tokens, scores.text_offset))


def test_an_echoed_answer_scores_as_it_did_when_it_was_written(server):
    written = complete(server, [5, 6], echo=True, logprobs=3, extra={"return_token_ids": True})
    ids, scores = [5, 6, *written.choices[0].token_ids], written.choices[0].logprobs
    read = complete(server, ids, echo=True, logprobs=3, max_tokens=0, extra={"prompt_logprobs": 1})
    assert read.choices[0].logprobs == scores
    entries = zip(ids[2:], read.choices[0].prompt_logprobs[2:], strict=True)
    ranked = [(entry[str(token)]["rank"], entry[str(token)]["logprob"]) for token, entry in entries]
    assert ranked == [(1, logprob) for logprob in scores.token_logprobs[2:]]


def test_parts_of_a_character_are_spelt_as_bytes(smol_server):
    reply = complete(smol_server, "I love 🦩", echo=True, logprobs=5, max_tokens=0)
    scores = reply.choices[0].logprobs
    assert scores.tokens == ["I", " love", r"bytes: \xf0\x9f", r"bytes:\xa6", r"bytes:\xa9"]
    listed = zip(scores.tokens, scores.token_logprobs, scores.top_logprobs, strict=True)
    for token, logprob, top in list(listed)[1:]:
        assert len(top) in (5, 6)
        assert top[token] == logprob


def test_a_salt_keeps_pages_apart(server):
    replies = [server.complete([9] * 70, cache_salt=salt, max_tokens=1) for salt in "aba"]
    assert [r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies] == [0, 0, 64]


def test_logit_bias_forces_and_bans(server):
    assert ids_of(server, "Hi", logit_bias={"700": 100}) == [700] * 6
    [best, *_] = ids_of(server, "Hi")
    assert best not in ids_of(server, "Hi", logit_bias={str(best): -100})


def test_a_stop_token_ends_the_answer_once_min_tokens_allows(server):
    fields = {"logit_bias": {"700": 100}}
    [choice] = complete(server, "Hi", extra={"stop_token_ids": [700]}, **fields).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("", "stop", 700)
    ids = ids_of(server, "Hi", extra={"stop_token_ids": [700], "min_tokens": 3}, **fields)
    assert (ids.index(700), len(ids)) == (3, 4)


def test_a_stop_string_waits_for_min_tokens_and_may_be_kept(server):
    token = server.token("a")
    extra = {"min_tokens": 2, "include_stop_str_in_output": True}
    [choice] = complete(server, "Hi", logit_bias={token: 100}, stop="a", extra=extra).choices
    assert (choice.text, choice.stop_reason) == ("aaa", "a")


def test_usage_may_come_with_every_event(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [5], "max_tokens": 3, "seed": 1, "stream": True, "stream_options": options}
    with server.open("/v1/completions", body) as response:
        assert [event["usage"]["completion_tokens"] for event in events(response)] == [1, 2, 3, 3]


@pytest.mark.parametrize(("side", "kept"), [(None, [7, 8]), ("right", [5, 6])])
def test_a_prompt_may_be_truncated_on_either_side(server, side, kept):
    fields = {"truncate_prompt_tokens": 2, "truncation_side": side, "return_token_ids": True}
    assert server.complete([5, 6, 7, 8], **fields)["choices"][0]["prompt_token_ids"] == kept


def test_a_completion_may_be_structured(server):
    extra = {"structured_outputs": {"regex": "[0-9]{3}"}}
    assert re.fullmatch("[0-9]{3}", complete(server, "Hi", extra=extra).choices[0].text)


@pytest.mark.parametrize(
    ("extra", "pattern"),
    [
        ({"grammar": 'root ::= ("yes" | "no") [0-9]'}, "(yes|no)[0-9]"),
        ({"json_schema": {"enum": [12, 34]}}, "12|34"),
        ({"format": {"enum": [12, 34]}, "grammar": ""}, "12|34"),
    ],
)
def test_the_grammars_of_llama_cpp_and_ollama_are_enforced(server, extra, pattern):
    assert re.fullmatch(pattern, complete(server, "Hi", extra=extra).choices[0].text)
    reply = chat(server, [user("Hi")], extra=extra, max_tokens=6)
    assert re.fullmatch(pattern, reply.choices[0].message.content)


@pytest.mark.parametrize("eos", ["</s>", "<eot>", "<eom>"])
def test_each_eos_token_stops(llama_server, eos):
    [choice] = complete(llama_server, "Alice", logit_bias={llama_server.token(eos): 100}).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == ("", "stop", None)


def test_ids_with_no_text_are_never_sampled(llama_server, llama):
    spoken = len(AutoTokenizer.from_pretrained(llama))
    fields = {"temperature": 2, "seed": 1, "max_tokens": 200, "extra": {"ignore_eos": True}}
    assert max(ids_of(llama_server, "Alice", logit_bias={spoken: 100, 999: 100}, **fields)) < spoken


def test_there_is_one_bos_whoever_adds_it(llama_server):
    extra = {"return_token_ids": True}
    text = complete(llama_server, "Alice", extra=extra).choices[0].prompt_token_ids
    talk = chat(llama_server, [user("Alice")], max_tokens=1, extra=extra).prompt_token_ids
    assert [(ids[0], ids.count(1)) for ids in (text, talk)] == [(1, 1), (1, 1)]


def test_sentencepiece_keeps_a_first_space_only_where_text_goes_on(llama_server):
    word = llama_server.token("the")
    fields = {"max_tokens": 2, "logit_bias": {word: 100}}
    assert complete(llama_server, "So", echo=True, **fields).choices[0].text == "So the the"
    assert chat(llama_server, [user("So")], **fields).choices[0].message.content == "the the"
    begun = [user("So"), {"role": "assistant", "content": "And"}]
    reply = chat(llama_server, begun, extra={"continue_final_message": True}, **fields)
    assert reply.choices[0].message.content == " the the"


def test_tokenize_and_detokenize_agree_with_transformers(server, tiny):
    theirs, text = AutoTokenizer.from_pretrained(tiny), "Grüße, 猫<|im_end|>"
    reply = server.call("/tokenize", {"prompt": text, "return_token_strs": True})
    assert (reply["tokens"], reply["token_strs"]) == (theirs.encode(text), theirs.tokenize(text))
    assert (reply["count"], reply["max_model_len"]) == (len(reply["tokens"]), 32768)
    assert server.call("/detokenize", {"tokens": reply["tokens"]}) == {"prompt": text}
    text = text.removesuffix("<|im_end|>")  # in a message, that would be text
    expected = theirs.apply_chat_template([user(text)], add_generation_prompt=True)["input_ids"]
    assert server.call("/tokenize", {"messages": [user(text)]})["tokens"] == expected
    assert server.refusal("/detokenize", {"tokens": [49200]})["param"] == "tokens"


@pytest.mark.parametrize("by_own_id", [False, True])
def test_delete_ends_every_choice_of_a_request(server, by_own_id):
    body = {"prompt": [5], "n": 2, "max_tokens": 32000, "ignore_eos": True, "stream": True}
    with server.open("/v1/completions", body, headers={"X-Request-Id": "mine"}) as response:
        said = events(response)
        response_id = next(said)["id"]
        route = f"/cluster/requests/{'mine' if by_own_id else response_id}"
        assert server.call(route, method="DELETE") == {"aborted": [response_id]}
        endings = {c["index"]: c["finish_reason"] for event in said for c in event["choices"]}
    assert endings == {0: "abort", 1: "abort"}
    server.wait_idle()
    assert server.refusal(route, None, 404, method="DELETE")["param"] == "id"


def test_delete_answers_an_unstreamed_request_with_what_it_has(server):
    body = {"prompt": [6], "max_tokens": 32000, "ignore_eos": True, "request_id": "whole"}
    with ThreadPoolExecutor(1) as pool:
        asked = pool.submit(server.call, "/v1/completions", body)
        eventually(lambda: server.workers()[1]["running"])
        server.call("/cluster/requests/whole", method="DELETE")
    assert asked.result()["choices"][0]["finish_reason"] == "abort"
    assert 0 < asked.result()["usage"]["completion_tokens"] < 32000


def test_a_stop_string_may_spell_a_special_token(server):
    start = "<|im_start|>"
    forced = {"logit_bias": {server.token(start): 100}, "max_tokens": 5}
    [choice] = server.complete("a", stop=[start], **forced)["choices"]
    assert (choice["text"], choice["finish_reason"], choice["stop_reason"]) == ("", "stop", start)
