"""What a worker's steps cost on its own cores, as it has measured them."""

from msgspec import Struct

# Unless the operator sets a gap target, it is this long, or this many steps of decoding alone.
_GAP_SECONDS = 0.08
_GAP_STEPS = 2.5
# However tight the target, prompts get this share of the time that decoding takes.
_LEAST_SHARE = 0.25


class Costs(Struct, frozen=True, array_like=True):
    """In seconds."""

    step: float  # fixed for each step: mostly reading the weights
    stream: float  # for each sequence that decodes
    key: float  # and for each token of its context
    token: float  # for each prompt token
    pair: float  # and for each token before it
    moved: float  # to pull one token's KV, for every layer

    def prefill(self, start: int, end: int) -> float:
        return (end - start) * (self.token + self.pair * (start + end) / 2)

    def decode(self, streams: int, keys: int) -> float:
        return self.step + streams * self.stream + keys * self.key


def spare_seconds(decode_seconds: float, gap_target: float | None) -> float:
    """What a step of decoding leaves of the gap target."""
    target = gap_target or max(_GAP_SECONDS, _GAP_STEPS * decode_seconds)
    return max(target - decode_seconds, 0)


def prompt_allowance(decode_seconds: float, gap_target: float | None) -> float:
    """How long a step that decodes may also spend on prompts."""
    return max(spare_seconds(decode_seconds, gap_target), _LEAST_SHARE * decode_seconds)
