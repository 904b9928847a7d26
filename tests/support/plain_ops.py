"""Every operation of `Ops` in NumPy: the oracle that the kernels are compared with."""

import numpy as np

from baton.models import rotary
from tests.support.models import bf16, random_tensors


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def activate(gate, up, activation):
    if activation == "silu":
        return gate * sigmoid(gate) * up
    if activation == "gelu":
        return gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2 * up
    assert activation == "clamped"
    gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
    return gate * sigmoid(1.702 * gate) * (up + 1)


class PlainOps:
    """The operations in float64, on one sequence, with inputs rounded where the kernels round them.

    `tensors` has each weight's values by its name. By default they are `write_model`'s.
    """

    round = staticmethod(bf16)

    def __init__(self, config, tokens, tensors=None):
        self.config, self.tokens = config, tokens
        self.tensors = random_tensors(config) if tensors is None else tensors

    def read(self, weight):
        return self.tensors[weight.name]

    def multiply(self, x, matrix):
        return self.round(x).astype(float) @ matrix.T

    def embed(self, table):
        return self.read(table)[self.tokens].astype(float)

    def merge_media(self, x, depth):
        return x  # the sequence is all text

    def rms_norm(self, x, scale, epsilon):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + epsilon) * self.read(scale)

    def linear(self, x, *weights, biases=()):
        product = np.hstack([self.multiply(x, self.read(weight)) for weight in weights])
        return product + (np.hstack([self.read(bias) for bias in biases]) if biases else 0)

    def add_linear(self, total, x, weight, biases=()):
        return total + self.linear(x, weight, biases=biases)

    def glu(self, x, gate, up, activation="silu"):
        return activate(self.linear(x, gate), self.linear(x, up), activation)

    def add(self, total, x, factor=1.0):
        return total + factor * x

    def scale(self, x, factor):
        return factor * x

    def experts(self, x, scores, experts, *, chosen, renormalise=True, activation="silu"):
        places = np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1)
        picked = places < chosen
        shares = softmax(np.where(picked, scores, -np.inf) if renormalise else scores)
        total = np.zeros((len(x), experts[0].down.shape[0]))
        for i, (gate, up, down, biases) in enumerate(experts):
            if (rows := picked[:, i]).any():
                both = self.linear(x[rows], gate, up, biases=biases[:2])
                gated = activate(*np.split(both, 2, axis=-1), activation)
                total[rows] += shares[rows, i, None] * self.linear(gated, down, biases=biases[2:])
        return total

    def attention(self, qkv, layer, *, wanted_only, window, norms, scale=None, sinks=None):
        c, count, rope = self.config, len(qkv), self.config.rope_of(layer)
        heads = qkv.reshape(count, -1, c.head_dim).transpose(1, 0, 2)
        q, k, v = np.split(heads, [c.heads, c.heads + c.kv_heads])
        if norms:
            q = self.rms_norm(q, norms.query, norms.epsilon)
            k = self.rms_norm(k, norms.key, norms.epsilon)
        angles = np.arange(count)[:, None] * rotary.frequencies(rope, c.head_dim)

        def rotated(x):
            low, high = np.split(x, 2, axis=-1)
            z = (low + 1j * high) * rope.amplitude * np.exp(1j * angles)
            return self.round(np.concatenate([z.real, z.imag], -1)).astype(float)

        k, v = (x.repeat(c.heads // c.kv_heads, 0) for x in (rotated(k), self.round(v)))
        scores = rotated(q) @ k.transpose(0, 2, 1) * (c.head_dim**-0.5 if scale is None else scale)
        seen = np.tri(count) > np.tri(count, k=-(window or count))
        sink = np.full((c.heads, count, 1), self.read(sinks)[:, None, None] if sinks else -np.inf)
        weights = softmax(np.concatenate([np.where(seen, scores, -np.inf), sink], -1))[..., :-1]
        return (weights @ v).transpose(1, 0, 2).reshape(count, -1)

    def keep_wanted(self, x):
        return x

    take_pooled = keep_wanted


def int8(rows):
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 64)]).reshape(len(rows), -1, 64)
    step = np.abs(padded).max(-1, keepdims=True) / 127
    return (np.rint(padded / step) * step).reshape(len(rows), -1)[:, : rows.shape[1]]


class PlainInt8Ops(PlainOps):
    def embed(self, table):
        return int8(self.read(table))[self.tokens]

    def multiply(self, x, matrix):
        return int8(x) @ int8(matrix).T
