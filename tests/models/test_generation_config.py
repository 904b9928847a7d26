"""Each generation setting of a folder is honoured or named."""

import json
import logging

import pytest
from transformers import GenerationConfig

from baton.config.options import read_settings
from baton.controller.plan.defaults import choose_defaults
from baton.errors import SetupError
from baton.models.generation import HONOURED, UNSUPPORTED
from baton.protocol.defaults import GenerationDefaults

# Settings of transformers that need not be read, by the reason.
UNREAD = {
    "only for beam search": "early_stopping length_penalty diversity_penalty num_beam_groups",
    "only for encoder-decoder models or padding": "decoder_start_token_id pad_token_id",
    "the tokeniser or the request decides": "bos_token_id num_return_sequences",
    "what is returned": "output_attentions output_hidden_states output_scores output_logits "
    "return_dict_in_generate",
    "how the same answer is computed": "use_cache cache_implementation cache_config max_cache_len "
    "compile_config disable_compile continuous_batching_config low_memory prefill_chunk_size "
    "renormalize_logits remove_invalid_values",
    "drafting": "use_mtp is_assistant num_assistant_tokens num_assistant_tokens_schedule "
    "assistant_confidence_threshold prompt_lookup_num_tokens max_matching_ngram_size "
    "assistant_early_exit assistant_lookbehind target_lookbehind assistant_ensemble_weight "
    "speculation_type",
    "bookkeeping": "_from_model_config transformers_version",
}


def choose(folder, generation, config=None, **options):
    (folder / "config.json").write_text(json.dumps(config or {}))
    if generation is not None:
        (folder / "generation_config.json").write_text(json.dumps(generation))
    return choose_defaults(read_settings({"model": folder, **options}), folder)


def test_every_setting_of_transformers_is_accounted_for():
    known = {*HONOURED, *UNSUPPORTED, "eos_token_id", "max_length"}
    assert GenerationConfig().to_dict().keys() - known <= set(" ".join(UNREAD.values()).split())


def test_the_defaults_that_transformers_saves_ask_only_for_greedy_decoding(tmp_path):
    saved = GenerationConfig().to_dict() | GenerationConfig._get_default_generation_params()
    assert choose(tmp_path, saved) == GenerationDefaults(0.0, 50, 1.0, None, ())


@pytest.mark.parametrize(
    ("generation", "overrides", "temperature"),
    [
        ({}, {}, 1),
        ({"temperature": 0.6}, {}, 0.6),
        ({"do_sample": True, "temperature": 0.6, "penalty_alpha": 0.6}, {}, 0.6),
        ({"do_sample": False, "temperature": 0.6, "typical_p": 0.9}, {}, 0),
        ({"do_sample": False, "temperature": 0.6}, {"do_sample": True}, 0.6),
        ({"do_sample": False}, {"temperature": "5e-1"}, 0.5),
        ({"temperature": 0.6}, {"do_sample": False}, 0),
        ({"temperature": 0.6}, {"temperature": None}, 1),
    ],
)
def test_do_sample_false_is_greedy(tmp_path, generation, overrides, temperature):
    chosen = choose(tmp_path, generation, override_generation_config=overrides)
    assert chosen.temperature == temperature


def test_config_json_counts_only_without_a_generation_config(tmp_path):
    config = {"top_k": 5, "top_p": None, "text_config": {"top_k": 9, "top_p": 0.5}}
    assert choose(tmp_path, None, config) == GenerationDefaults(1.0, 5, 0.5, None, ())
    assert choose(tmp_path, {}, config) == GenerationDefaults(1.0, 0, 1.0, None, ())


def test_stops_biases_and_a_least_length_become_defaults(tmp_path):
    generation = {
        "eos_token_id": 2,
        "stop_strings": "END",
        "min_new_tokens": 4,
        "presence_penalty": 1.5,
        "suppress_tokens": [7],
        "bad_words_ids": [[8], [2]],
        "sequence_bias": [[[9], 1.5]],
    }
    chosen = choose(tmp_path, generation)
    assert (chosen.stops, chosen.min_tokens, chosen.presence_penalty) == (("END",), 4, 1.5)
    assert dict(chosen.bias) == {7: -100, 8: -100, 9: 1.5}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("num_beams", 4),
        ("no_repeat_ngram_size", 3),
        ("typical_p", 0.9),
        ("penalty_alpha", 0.6),
        ("forced_eos_token_id", 0),
        ("bad_words_ids", [[5, 6]]),
        ("top_p", 7),
    ],
)
def test_what_cannot_be_followed_is_named_and_a_flag_drops_it(tmp_path, name, value):
    generation = {name: value, "top_k": 5}
    with pytest.raises(SetupError, match=rf"generation_config.json.*{name}"):
        choose(tmp_path, generation)
    assert choose(tmp_path, generation, override_generation_config={name: None}).top_k == 5
    assert choose(tmp_path, generation, generation_config="vllm").top_k == 0


def test_max_length_is_named_with_its_flag(tmp_path, caplog):
    with caplog.at_level(logging.INFO, "baton"):
        choose(tmp_path, {"max_length": 20})
        choose(tmp_path, {"max_length": 4096}, max_model_len=2048)
        assert not caplog.text
        choose(tmp_path, {"max_length": 4096})
    assert "max_length 4096, which is not applied; --max-model-len" in caplog.text
