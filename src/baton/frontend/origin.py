"""`Origin`: everything that is drawn, or read from the clock, for one response.

A response is a function of its request and its origin. So whoever has both can compute it again.
"""

import hashlib
import secrets
import time

from msgspec import Struct

SEED_BYTES = 12


class Origin(Struct, frozen=True):
    id: str  # the response's; the ids of its items and calls derive from it
    created: int  # in Unix time. It is also the time that the chat template sees.
    seed: str  # in hex

    @classmethod
    def new(cls, response_id: str) -> "Origin":
        return cls(response_id, int(time.time()), secrets.token_hex(SEED_BYTES))

    def sampling_seed(self, prompt: int) -> int:
        """For a request without a seed, where equal prompts in a list get different answers."""
        return int.from_bytes(hashlib.sha256(f"{self.seed}/{prompt}".encode()).digest()[:8])

    def derive_id(self, part: str | int) -> str:
        """32 hex digits that name one part of the response, such as an item."""
        return hashlib.sha256(f"{self.id}/{part}".encode()).hexdigest()[:32]
