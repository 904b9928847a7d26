"""An architecture for test_architectures.py: a Llama that runs its layers `num_loops` times."""

from msgspec.structs import replace

from baton.backends.ops import Weight
from baton.model_files import Count
from baton.models.arch.llama import Llama, decoder_layer
from baton.protocol.model import AttentionLayers


class LoopedLlama(Llama):
    num_loops: Count = 1

    def model_config(self):
        config = super().model_config()
        layers = config.layers * self.num_loops  # each pass keeps its own keys and values
        options = config.options | {"num_loops": self.num_loops}
        cache = (AttentionLayers(tuple(range(layers))),)
        return replace(config, layers=layers, options=options, cache=cache)

    @staticmethod
    def forward(config, ops):
        saved_layers = config.layers // config.options["num_loops"]
        shape = config.vocab, config.hidden
        x = ops.embed(Weight("model.embed_tokens.weight", shape, "vocab"))
        for layer in range(config.layers):
            x = decoder_layer(config, ops, x, layer, f"model.layers.{layer % saved_layers}")
        x = ops.rms_norm(x, Weight("model.norm.weight", (config.hidden,)), config.norm_epsilon)
        return ops.linear(ops.take_pooled(x), Weight("lm_head.weight", shape, "vocab"))
