"""How an architecture says that a weight is a part of a tensor that was saved in another form.

Back ends know only vectors and matrices. A file may stack a layer's experts in one tensor, or fuse
a gate with its up projection. viewed.py reads through these descriptions.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

NUMBER = re.compile(r"(?<=\.)(0|[1-9][0-9]*)(?=\.)")  # of a layer or an expert, in a tensor's name


class Part(NamedTuple):
    """A tensor's rows are runs of these sizes, once or over and over. This is one run of each."""

    sizes: tuple[int, ...]
    number: int


class View(NamedTuple):
    """A weight as a part of a saved tensor. It is transposed before its rows are taken."""

    # Each {} takes the next number in the weight's name. If one number is left over, the tensor is
    # a stack, and that number is the weight's place on its first axis.
    source: str
    transposed: bool = False
    rows: Literal["all", "first half", "second half", "even", "odd"] | Part = "all"
    plus_one: bool = False
    squeezed: bool = False  # whether the source has a middle axis of one, as a convolution's does
    minus_exp: bool = False  # whether the source holds -exp(weight)
    # For a weight whose rows or columns are in equal blocks: the place that each was saved in.
    row_order: tuple[int, ...] = ()
    column_order: tuple[int, ...] = ()


# By a weight's name, with {} for each number: the ways in which it may have been saved. The first
# whose source is in the checkpoint is used. A weight that is not listed is saved as it is named.
Views = Mapping[str, Sequence[View]]
