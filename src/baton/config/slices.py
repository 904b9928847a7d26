"""`--prefill-slices` and `--decode-slices`: how many devices each worker of a pool has."""

import math
import re
from typing import NamedTuple

from baton.errors import SetupError
from baton.protocol.workers import Role

MAX_RANKS = 1024
_SHAPE = re.compile(r"\d{1,4}(x\d{1,4}){0,2}", re.ASCII)


class WorkerShape(NamedTuple):
    """The role and size of a worker that is to be started."""

    role: Role
    ranks: int


def read_slices(pool: str, text: str, workers: int) -> tuple[int, ...]:
    """One size for each worker. `workers` is the pool's size, or 0 if that was not given."""
    shapes = [part.strip().lower() for part in text.split(",")]
    sizes = tuple(math.prod(map(int, s.split("x"))) if _SHAPE.fullmatch(s) else 0 for s in shapes)
    if not all(1 <= size <= MAX_RANKS for size in sizes):
        raise SetupError(
            f"--{pool}-slices takes each worker's number of devices, from 1 to {MAX_RANKS}, "
            f"such as 2,2 or 2x4; not {text!r}"
        )
    if len(sizes) == 1:
        return sizes * max(1, workers)
    if workers not in (0, len(sizes)):
        raise SetupError(
            f"--{pool}-slices lists {len(sizes)} workers, but --{pool} is {workers}; "
            f"leave --{pool} out"
        )
    return sizes
