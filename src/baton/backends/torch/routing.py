"""Which experts each row of a step goes through.

A pair is a row and one of its chosen experts. Pairs are numbered row by row. The shapes here depend
only on the number of rows, so a CUDA graph serves any choice of experts.
"""

from typing import NamedTuple

from torch import Tensor


class Routing(NamedTuple):
    choices: Tensor  # int32 [rows, chosen]: each row's experts, in ascending order
    weights: Tensor  # fp32 [rows, chosen]
    # int32 [this rank's experts, rows]: each one's pairs. It has room for every row, so none is
    # dropped. The entries after an expert's count mean nothing.
    pairs: Tensor
    counts: Tensor  # int32 [this rank's experts]
    own: range  # this rank's experts
    experts: int  # of all ranks
