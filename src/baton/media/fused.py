"""Linear layers whose weights are packed once, with the bias and GELU fused into the product.

These are the oneDNN operators that torch's compiler emits. They are not public, so they are tried
before they are used, and a torch that lacks them keeps its ordinary layers.
"""

import torch
from torch import Tensor, nn
from transformers.activations import GELUActivation, GELUTanh

_GELUS: dict[type, str] = {GELUActivation: "none", GELUTanh: "tanh"}  # each with its approximation
_PAIRS = {"fc1": "activation_fn", "linear_fc1": "act_fn"}  # a linear layer, and what follows it
_USUAL_ROWS = 1024  # a hint for the packing; any number works


class FusedLinear(nn.Module):
    def __init__(self, linear: nn.Linear, gelu: str | None) -> None:
        super().__init__()
        self._packed = torch.ops.mkldnn._reorder_linear_weight(linear.weight.detach(), _USUAL_ROWS)
        self._bias = None if linear.bias is None else linear.bias.detach()
        self._post_op: tuple[str, list[float], str] = ("gelu" if gelu else "none", [], gelu or "")

    def forward(self, rows: Tensor) -> Tensor:
        out: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows, self._packed, self._bias, *self._post_op
        )
        return out


def can_fuse() -> bool:
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False  # elsewhere oneDNN may have only its slow reference kernels
    rows = torch.linspace(-3, 3, 32).view(1, 4, 8)
    linear = nn.Linear(8, 4, device="meta")
    linear.weight, linear.bias = nn.Parameter(rows[0].cos()), nn.Parameter(torch.ones(4))
    try:
        with torch.inference_mode():
            expected = nn.functional.gelu(linear(rows), approximate="tanh")
            return torch.allclose(FusedLinear(linear, "tanh")(rows), expected, atol=1e-5)
    except (AttributeError, RuntimeError, TypeError):
        return False


def fuse(module: nn.Module) -> None:
    """Replaces the linear layers within `module`, whose weights must be loaded."""
    for name in [name for name, _ in module.named_children()]:
        child = getattr(module, name)
        if not isinstance(child, nn.Linear):
            fuse(child)
            continue
        follower = _PAIRS.get(name, "")
        gelu = _GELUS.get(type(getattr(module, follower, None)))
        setattr(module, name, FusedLinear(child, gelu))
        if gelu:
            setattr(module, follower, nn.Identity())
