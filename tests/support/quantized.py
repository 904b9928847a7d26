"""Random quantized matrices in the layout of each file format, and a checkpoint that holds them."""

import numpy as np

from baton.backends.quantized import F16, FP8, SUPER_GROUP, Layout, Quantized

_IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
_IQ4_LEVELS = tuple(128 + level for level in _IQ4)
_FP4_LEVELS = tuple(12 + sign * level for sign in (1, -1) for level in (0, 1, 2, 3, 4, 6, 8, 12))

FORMATS = {
    "Q4_0": Layout("int", 4, 32, "f16", zero=8),
    "Q4_1": Layout("int", 4, 32, "f16", "stored"),
    "Q5_0": Layout("int", 5, 32, "f16", zero=16),
    "Q8_0": Layout("int", 8, 32, "f16", zero=128),
    "Q2_K": Layout("int", 2, 16, "int8", "stored"),
    "Q3_K": Layout("int", 3, 16, "int8", zero=4),
    "Q4_K": Layout("int", 4, 32, "int8", "stored"),
    "Q5_K": Layout("int", 5, 32, "int8", "stored"),
    "Q6_K": Layout("int", 6, 16, "int8", zero=32),
    "IQ4_NL": Layout("int", 4, 32, "f16", zero=128, levels=_IQ4_LEVELS),
    "IQ4_XS": Layout("int", 4, 32, "int8", zero=128, levels=_IQ4_LEVELS),
    "MXFP4": Layout("int", 4, 32, "bf16", zero=12, levels=_FP4_LEVELS),
    "AWQ": Layout("int", 4, 128, "f16", "zero_points"),
    "GPTQ": Layout("int", 4, 64, "f16", "zero_points", zero=8, reordered=True),
    "W8A8": Layout("int", 8, 128, "f32", zero=128),
    "FP8": FP8,
    "F16": F16,
}
LAYOUTS = list(FORMATS.values())


def random_quantized(layout, rows, inputs, rng):
    """Its values are around `inputs ** -0.5` in size, as a model's are. Scales have either sign.

    With int8 scales, `inputs` must be whole super groups, as in a GGUF.
    """
    size = inputs**-0.5
    if layout.codes == "f16":
        return Quantized(layout, rng.normal(0, size, (rows, inputs)).astype(np.float16))
    codes = rng.integers(1 << layout.bits, size=(rows, inputs), dtype=np.uint8)
    groups, supers = ((rows, -(-inputs // each)) for each in (layout.group, SUPER_GROUP))

    def factors(largest):
        """One for each group, and those of the super groups if the layout has them."""
        if layout.scales == "int8":
            of_supers = rng.uniform(0.5, 1, supers) * largest / 128
            return rng.integers(-128, 128, groups, np.int8), of_supers.astype(np.float16)
        drawn = rng.uniform(-largest, largest, groups).astype(np.float32)
        if layout.scales == "bf16":
            return (drawn.view(np.uint32) >> 16).astype(np.uint16), None
        return drawn.astype(np.float16 if layout.scales == "f16" else np.float32), None

    if layout.codes == "fp8":
        codes[codes & 0x7F == 0x7F] = 0  # that code is NaN
        return Quantized(layout, codes, factors(size / 64)[0])
    levels = np.array(layout.levels or range(1 << layout.bits)) - layout.zero
    scales, super_scales = factors(3 * size / np.abs(levels).max())
    offsets = super_offsets = None
    if layout.offsets == "stored":
        offsets, super_offsets = factors(size)
    elif layout.offsets == "zero_points":
        offsets = rng.integers(levels.min(), levels.max() + 1, groups, np.int8)
    return Quantized(layout, codes, scales, offsets, super_scales, super_offsets)


class RandomCheckpoint:
    """A `Checkpoint` in memory, which draws its tensors when it is told their shapes.

    `choose` gives the layout for a matrix's name, or None for fp32.
    """

    def __init__(self, choose, seed=0):
        self.name = self.digest = f"random{seed}"
        self.tensors, self._orders = {}, {}
        self._choose, self._rng = choose, np.random.default_rng(seed)

    def require(self, shapes):
        for name, shape in shapes.items():
            if name in self.tensors:
                continue
            if layout := len(shape) == 2 and self._choose(name):
                self.tensors[name] = random_quantized(layout, *shape, self._rng)
                if layout.reordered:
                    self._orders[name] = self._rng.permutation(shape[1]).astype(np.int32)
            else:
                mean = float(len(shape) == 1 and not name.endswith("bias"))
                values = self._rng.normal(mean, shape[-1] ** -0.5, shape)
                self.tensors[name] = values.astype(np.float32)

    def layout(self, name):
        return getattr(self.tensors[name], "layout", None)

    def read(self, name, start, stop):
        if not (layout := self.layout(name)):
            return self.tensors[name][start:stop]
        values = self.read_quantized(name, start, stop).values()
        return values[:, np.argsort(self._orders[name])] if layout.reordered else values

    def read_quantized(self, name, start, stop):
        layout, *arrays = self.tensors[name]
        return Quantized(layout, *(None if each is None else each[start:stop] for each in arrays))

    def input_order(self, name):
        return self._orders[name]

    def mapped(self, name):
        tensor = self.tensors[name]
        return (tensor.codes, "F16") if self.layout(name) == F16 else (tensor, "F32")

    def confirm(self, name):
        """Nothing else writes to it."""
