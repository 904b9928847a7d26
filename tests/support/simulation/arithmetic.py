"""Made-up models, requests and arithmetic.

A page here holds a running hash of the tokens up to each of its positions, and a token is chosen
from all of a sequence's pages. So a page that is stale, misplaced or missing changes the answer.
So does a page of another scope, or a grammar's mask for another position, or a wrong row of media.
A window's pages and a recurrent state hold the same hashes, and a step checks all that it reads.
"""

from msgspec.structs import replace

from baton.protocol.adapters import Adapter
from baton.protocol.media import Span, Stretch
from baton.protocol.model import (
    PAGE_TOKENS,
    AttentionLayers,
    Fingerprint,
    ModelConfig,
    RecurrentLayers,
    Rope,
    attention_groups,
)
from baton.protocol.sequence import Sampling, Sequence
from baton.router.adapters import PIECE_BYTES

VOCAB = 100
PLAIN = ModelConfig(VOCAB, 16, 16, 1, 1, 1, 16, 4096, 1e-5, Rope(1e4), True, media_depth=1)
FINGERPRINT = Fingerprint("w", PLAIN)
_RECURRENT = RecurrentLayers((3, 4), 1, 1, 16, 16, 4)  # two pages of state
MODELS = {
    "plain": PLAIN,
    "windowed": replace(PLAIN, cache=attention_groups([20, 20, 0]), bidirectional_media=True),
    "only windows": replace(PLAIN, cache=attention_groups([40, 8])),
    "hybrid": replace(PLAIN, cache=(AttentionLayers((0,)), _RECURRENT)),
    "hybrid with windows": replace(PLAIN, cache=(*attention_groups([33, 0]), _RECURRENT)),
}
POOLING = replace(PLAIN, cache=(), causal=False, generates=False, media_depth=0)
# The last two come in two pieces, and "broken" never loads.
_SIZES = {"a": 1, "b": 1, "broken": 1, "c": PIECE_BYTES, "d": PIECE_BYTES}
ADAPTERS = {name: Adapter(name, name.encode() * size + b".", 1) for name, size in _SIZES.items()}


def sequence(length, max_tokens=8, *, start=0, **sampling):
    prompt = tuple([token % VOCAB for token in range(start, start + length)])
    return Sequence(prompt, Sampling(max_tokens, VOCAB, **sampling))


def with_media(item, *items):
    """Each is (name, start, rows), and lies in two stretches with a token between them."""
    spans = []
    for name, start, rows in items:
        key, half = bytes([name, rows]) * 16, rows // 2
        spans += [
            Span(start, Stretch(half), key, 0, rows),
            Span(start + half + 1, Stretch(rows - half), key, half, rows),
        ]
    return replace(item, media=tuple(spans))


def embedding(key, row):
    return hash((*key[:2], row))


def inputs(tokens, position, spans, row_of=embedding):
    """The tokens from `position` on, with rows of media in place of their placeholders."""
    values = list(tokens)
    for span in spans:
        for at in range(max(span.start, position), min(span.end, position + len(values))):
            values[at - position] = row_of(span.key, span.first + at - span.start)
    return values


def first_hash(scope):
    return int.from_bytes(scope.salt + scope.adapter.encode(), "little")


def running_hashes(tokens, scope):
    last = first_hash(scope)
    return [last := hash((last, token)) for token in tokens]


def in_table(hashes, table):
    return [each + table for each in hashes] if table else hashes


def state_page(last_hash, index):
    return [last_hash - 1 - index] * PAGE_TOKENS


def mask_after(length):
    return length.to_bytes(4, "little")


def draw(state, sampling, mask):
    return (hash(tuple(state)) + sampling.choice + sum(mask if sampling.grammar else b"")) % VOCAB


def pooled(tokens, second_segment, rows):
    return repr((list(tokens), second_segment, rows)).encode()


def right_answer(sequence):
    if sequence.sampling.reduction:
        return [0]
    state = running_hashes(inputs(sequence.prompt, 0, sequence.media), sequence.scope)
    output = []
    while len(output) < sequence.sampling.max_tokens:
        output.append(draw(state, sequence.sampling, mask_after(len(state))))
        if output[-1] in sequence.sampling.stop_ids:
            break
        state.append(hash((state[-1], output[-1])))
    return output
