"""Runs a few operations on the native kernels, with no model around them."""

import itertools

import numpy as np

from baton import _native
from baton.backends.native.tracing import Trace
from baton.backends.ops import Weight, trace_weights

TOKENS = 150  # more rows than one item of work takes


class Layer:
    """An embedding table, and whatever `forward` does with its rows."""

    def __init__(self, checkpoint, depth, forward, isa, threads=1, config=None):
        self.machine = _native.Machine(isa, threads)
        table = Weight("a.table.weight", (TOKENS, depth))

        checkpoint.require(
            {
                each.name: each.shape
                for each in trace_weights(lambda ops: forward(ops, ops.embed(table)))
            }
        )

        def layout_of(weight):
            return checkpoint.layout(weight.name)

        trace = Trace(self.machine, config, layout_of)
        forward(trace, trace.embed(table))
        packed = {each: np.zeros(each.nbytes, np.uint8) for each in trace.tensors}
        for tensor, data in packed.items():
            for offset, piece in tensor.pack(checkpoint):
                data[offset : offset + piece.nbytes] = piece.reshape(-1).view(np.uint8)
        trace.build({tensor: data.view(tensor.dtype) for tensor, data in packed.items()})
        self.products = trace.products

    def load_adapter(self, slot, weights):
        loras = [(*at, *lora) for name, lora in weights.items() for at in self.products[name]]
        self.machine.load_adapter(slot, loras)

    def step(self, tokens, chunks, rotary=(), **lists):
        tokens, rotary = np.array(tokens, "i4"), np.array(rotary, "f4").ravel()
        return self.machine.run(tokens, rotary, chunks, np.zeros(0, "i4"), **lists).copy()

    def run(self, sizes=(TOKENS,), adapters=(-1,) * TOKENS):
        """Takes every token through, in batches of these sizes. `adapters` has each one's slot."""
        tokens, results = np.arange(TOKENS, dtype=np.int32), []
        for size in itertools.cycle(sizes):
            batch, tokens = tokens[:size], tokens[size:]
            if not len(batch):
                return np.concatenate(results)
            chunks = [(0, 1, 0, False)] * len(batch)
            results.append(self.step(batch, chunks, adapters=[adapters[i] for i in batch]))
