"""A multi-token head of random weights, against NumPy."""

import numpy as np
import pytest

from baton.errors import SetupError
from baton.models.arch import qwen3_5, qwen3_5_moe
from baton.models.config import forward_of, read_config
from baton.models.draft_head import find_head, open_head
from baton.protocol.workers import Limits
from baton.worker.drafting import drafter
from tests.support.drafting import Recorder, make_drafting_pay
from tests.support.hybrid_models import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT, add_head, write_hybrid
from tests.support.plain_ops import CheckpointOps, softmax
from tests.support.rig import running, sequence

# With two tokens to choose from, a random head is often right.
ITEM = sequence(40, 24, bias=((7, 30.0), (8, 30.0)), temperature=1.0, top_p=1.0)


def target_states(folder, tokens):
    ops, states = CheckpointOps(folder, tokens), []
    ops.take_pooled = lambda x: states.append(x) or x
    forward_of(ops.config)(ops)
    return states[0]


def head_step(folder, saved, tokens, states):
    """The last row's hidden state and logprobs. Row i has a token and the state that gave it."""

    def normed(x, name):
        scale = 1 + saved[f"mtp.{name}.weight"]
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config.norm_epsilon) * scale

    ops = CheckpointOps(folder, tokens)
    config, table = ops.config, saved["model.embed_tokens.weight"]
    both = normed(table[tokens], "pre_fc_norm_embedding"), normed(states, "pre_fc_norm_hidden")
    x = np.hstack(both) @ saved["mtp.fc.weight"].T
    layer = (qwen3_5_moe if config.options.get("experts") else qwen3_5).decoder_layer
    last = normed(layer(config, ops, x, 3, "model.layers.3")[-1], "norm")
    return last, np.log(softmax(saved.get("lm_head.weight", table) @ last))


@pytest.mark.parametrize(
    ("fields", "backend", "overlap"),
    [
        (QWEN3_5 | {"tie_word_embeddings": True}, "native", "0"),
        (QWEN3_NEXT | {"tie_word_embeddings": False}, "native", "1"),
        (QWEN3_5_MOE | {"tie_word_embeddings": False}, "torch", "0"),
    ],
)
async def test_drafts_are_numpys_and_change_nothing(
    tmp_path, monkeypatch, fields, backend, overlap
):
    saved, logprobs = {}, []
    monkeypatch.setenv("BATON_OVERLAP", overlap)
    monkeypatch.setattr(drafter, "MAX_DRAFT", 3)
    monkeypatch.setattr(drafter, "_prior", lambda out: logprobs.append(out.logprobs[0]) or 0.99)
    async with running(tmp_path) as rig:
        text = tmp_path / "text"
        rig.folder = write_hybrid(tmp_path / "plain", fields, tokenizer=text)
        plain = await rig.start(rig.build("plain", "both", backend=backend))
        expected, _ = await rig.generate(ITEM)
        rig.folder = folder = write_hybrid(
            tmp_path / "whole", fields, tokenizer=text, edit=lambda t: saved.update(add_head(t))
        )
        limits = Limits(256, 64, 8, speculate=True)
        worker = rig.build("drafting", "both", backend=backend, limits=limits, draft_head=True)
        make_drafting_pay(worker, monkeypatch)
        seen = Recorder(await rig.start(worker))
        assert worker.describe().fingerprint == plain.describe().fingerprint
        rig.frontend.drain("plain")
        monkeypatch.setattr("baton.engine.state.TextMatch.draft", lambda *_: None)
        found, _ = await rig.generate(ITEM)
    fields = 1 if backend == "torch" else None  # on a CPU, torch's last bits depend on the batch
    assert [each[:fields] for each in found] == [each[:fields] for each in expected]
    worker._drafter.audit()

    seq, first = seen.drafts[0][0], len(ITEM.prompt)
    assert seq.accepted["model"] > 3
    real, theirs = target_states(folder, seq.tokens), []
    for _, draft in seen.drafts:
        tokens, states = seq.tokens[first : draft.position], real[first - 1 : draft.position - 1]
        for token in draft.tokens:
            state, row = head_step(folder, saved, tokens, states)
            tokens, states = [*tokens, token], np.vstack([states, state])
            theirs.append(row[token])
    errors = np.abs(np.subtract([each.chosen for each in logprobs], theirs))
    assert np.quantile(errors, 0.9) < 0.06  # rounding may send a few rows to other experts


def test_a_head_that_cannot_be_read_is_left_out(tmp_path, caplog):
    folder = write_hybrid(tmp_path / "cut", edit=lambda t: add_head(t).pop("mtp.norm.weight"))
    assert find_head(folder, read_config(folder)) is None
    assert "lacks the tensor model.norm.weight" in caplog.text
    with pytest.raises(SetupError, match="only the mtp tensors"):
        open_head(folder := write_hybrid(tmp_path / "none"), read_config(folder))
