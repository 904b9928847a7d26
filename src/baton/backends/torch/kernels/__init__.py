"""The functions of `reference`, in Triton. A GPU runs these, on the current device and stream.

A token's results are the same bits in any batch, because every kernel keeps these rules:

- Tensor cores add along the inner dimension in order, and tiles only divide the outputs. A product
  uses one kind of instruction for any number of rows.
- The order of `tl.sum` follows how the compiler lays a tile out. So a kernel that uses it is
  compiled once, and that one binary serves every step.
- The compiler fuses no multiplication with an addition. Where one is wanted, it is written.

No kernel waits for the device, and none is compiled for anything that changes from step to step
but a product's tile. An offset that grows with rows or pages is 64 bits wide.
"""

from baton.backends.torch.kernels.attention import attend
from baton.backends.torch.kernels.delta_rule import delta_net
from baton.backends.torch.kernels.experts import mix, partial_mixtures, route
from baton.backends.torch.kernels.linear import (
    PARTS,
    activated_linear,
    add_linear,
    gated_linear,
    glu,
    linear,
    partial_products,
)
from baton.backends.torch.kernels.lora import add_lora
from baton.backends.torch.kernels.rows import (
    add_parts,
    gate,
    layer_norm,
    rms_norm,
    rotate_and_store,
)

__all__ = [
    "PARTS",
    "activated_linear",
    "add_linear",
    "add_lora",
    "add_parts",
    "attend",
    "delta_net",
    "gate",
    "gated_linear",
    "glu",
    "layer_norm",
    "linear",
    "mix",
    "partial_mixtures",
    "partial_products",
    "rms_norm",
    "rotate_and_store",
    "route",
]
