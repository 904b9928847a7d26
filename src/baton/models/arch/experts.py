"""What the mixtures of experts share: their block, and the forms that experts are saved in.

The weights have Qwen3-MoE's names. Each family's `views` say where its own files keep them.
"""

from functools import cache
from typing import Annotated

from msgspec import Meta

from baton.backends.ops import Expert, Ops, V, Weight
from baton.errors import SetupError
from baton.models.weights.views import View, Views
from baton.protocol.model import ModelConfig, Options

ExpertCount = Annotated[int, Meta(gt=0, le=1024)]

_LAYER = "model.layers.{}"
_GATE, _UP, _DOWN = (f"{_LAYER}.mlp.experts.{{}}.{n}_proj.weight" for n in ("gate", "up", "down"))


def experts_block(config: ModelConfig, ops: Ops[V], x: V, prefix: str, factor: float = 1) -> V:
    """x + factor * the chosen experts' results."""
    norm = Weight(f"{prefix}.post_attention_layernorm.weight", (config.hidden,))
    normed = ops.rms_norm(x, norm, config.norm_epsilon)
    return ops.add(x, routed_experts(config, ops, normed, prefix), factor)


def routed_experts(config: ModelConfig, ops: Ops[V], normed: V, prefix: str) -> V:
    """`config.intermediate` is one expert's width."""
    hidden, inner, count = config.hidden, config.intermediate, int(config.options["experts"])
    scorer = Weight(f"{prefix}.mlp.gate.weight", (count, hidden))
    return ops.experts(
        normed,
        ops.linear(normed, scorer),
        experts_of(prefix, count, hidden, inner),
        chosen=int(config.options["chosen"]),
        renormalise=bool(config.options["renormalise"]),
    )


@cache
def experts_of(prefix: str, count: int, hidden: int, inner: int) -> tuple[Expert, ...]:
    """Cached, since torch runs the forward pass each step, and a model may have 30,000 experts."""
    return tuple(
        Expert(
            Weight(f"{prefix}.mlp.experts.{i}.gate_proj.weight", (inner, hidden), "expert"),
            Weight(f"{prefix}.mlp.experts.{i}.up_proj.weight", (inner, hidden), "expert"),
            Weight(f"{prefix}.mlp.experts.{i}.down_proj.weight", (hidden, inner), "expert"),
        )
        for i in range(count)
    )


def routing(experts: int, chosen: int, *, renormalise: bool = True) -> Options:
    """The options that `routed_experts` reads."""
    if chosen > experts:
        raise SetupError(f"num_experts_per_tok is {chosen}, but there are only {experts} experts")
    return {"experts": experts, "chosen": chosen, "renormalise": renormalise}


def separate(module: str, gate: str, up: str, down: str) -> Views:
    """Each expert has its own three matrices."""
    saved = {_GATE: gate, _UP: up, _DOWN: down}
    return {name: [View(f"{_LAYER}.{module}.{{}}.{own}.weight")] for name, own in saved.items()}


def stacked(gate_up: str, down: str) -> Views:
    """A layer has two stacks. In the first, an expert's gate is above its up projection."""
    return {
        _GATE: [View(f"{_LAYER}.{gate_up}", rows="first half")],
        _UP: [View(f"{_LAYER}.{gate_up}", rows="second half")],
        _DOWN: [View(f"{_LAYER}.{down}")],
    }


def router(name: str) -> Views:
    return {f"{_LAYER}.mlp.gate.weight": [View(f"{_LAYER}.{name}")]}


def any_of(*forms: Views) -> Views:
    """A tensor that is missing is reported by its name in the first form."""
    names = {name for form in forms for name in form}
    return {name: [view for form in forms for view in form.get(name, ())] for name in names}
