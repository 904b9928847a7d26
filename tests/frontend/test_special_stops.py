"""A stop string may spell a special token, which otherwise has no text."""

import pytest

from baton.frontend.admission import AdmittedRequest
from baton.frontend.output import _Choice
from baton.protocol.messages import Token
from baton.protocol.sequence import LegId, Sampling, Sequence
from baton.text.tokenizer.tokenizer import Tokenizer

START = "<|im_start|>"


@pytest.mark.parametrize(
    ("written", "stop", "keep", "text", "stopped"),
    [
        (f"a{START}b", START, False, "a", True),
        (f"a{START}b", START, True, f"a{START}", True),
        (f"a{START}assistant b{START}user c", f"{START}user", False, "aassistant b", True),
        (f"{START}{START}user c", f"{START}user", True, f"{START}user", True),
        (f"a\n{START}", f"\n{START}user", False, "a\n", False),
        (f"a{START}b", "start", False, "ab", False),
        (f"a{START}b c", "ab", False, "", True),
    ],
)
def test_each_way_to_meet_one(smol, written, stop, keep, text, stopped):
    tokenizer, sequence = Tokenizer(smol), Sequence((5,), Sampling(99, 99))
    choice = _Choice(0, sequence, AdmittedRequest([[sequence]], [stop], keep), tokenizer)
    ids, deltas = tokenizer.encode(written, add_special_tokens=False), []
    for position, token in enumerate(ids, 1):
        if not choice.ended:
            finish = "length" if position == len(ids) else None
            deltas.append(choice.read(Token(LegId("", 0, 0), position, token, finish)))
    assert "".join(delta.text for delta in deltas) == text
    assert (deltas[-1].finish, deltas[-1].stop) == (("stop", stop) if stopped else ("length", None))
