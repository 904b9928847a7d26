"""Every operation of `Ops` in NumPy: the oracle that the kernels are compared with."""

import math

import numpy as np

from baton.backends.ops import Weight
from baton.models import rotary
from baton.models.arch import find_architecture
from baton.models.checkpoint import open_checkpoint
from baton.models.config import read_config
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
    if activation == "gelu_erf":
        return gate * (1 + np.vectorize(math.erf)(gate / np.sqrt(2))) / 2 * up
    if activation == "sigmoid":
        return sigmoid(gate) * up
    assert activation == "clamped"
    gate, up = np.minimum(gate, 7), np.clip(up, -7, 7)
    return gate * sigmoid(1.702 * gate) * (up + 1)


class PlainOps:
    """The operations in float64, on one sequence, with inputs rounded where the kernels round them.

    `tensors` has each weight's values by its name. By default they are `write_model`'s.
    `adapter` has a `Lora` for some of those names.
    """

    round = staticmethod(bf16)

    def __init__(self, config, tokens, tensors=None, *, second_segment=0, adapter=None):
        self.config, self.tokens = config, tokens
        self.second_segment, self.adapter = second_segment, adapter or {}
        self.tensors = random_tensors(config) if tensors is None else tensors
        self.kv = {}  # by layer, for the layers that share it

    def read(self, weight):
        return self.tensors[weight.name]

    def multiply(self, x, matrix):
        return self.round(x).astype(float) @ matrix.T

    def embed(self, table):
        return self.read(table)[self.tokens].astype(float)

    def embed_positions(self, table, offset):
        counts = np.array(self.tokens) != offset - 1
        return self.read(table)[offset - 1 + counts * counts.cumsum()].astype(float)

    def embed_segments(self, table):
        rows = np.arange(len(self.tokens)) >= (self.second_segment or len(self.tokens))
        return self.read(table)[rows * min(1, table.shape[0] - 1)].astype(float)

    def merge_media(self, x, depth):
        return x  # the sequence is all text

    def rms_norm(self, x, scale, epsilon):
        runs = x.reshape(*x.shape[:-1], -1, scale.shape[0] if scale else x.shape[-1])
        runs = runs / np.sqrt((runs * runs).mean(-1, keepdims=True) + epsilon)
        return (runs * (self.read(scale) if scale else 1)).reshape(x.shape)

    def layer_norm(self, x, scale, bias, epsilon):
        normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
        return normal * self.read(scale) + (self.read(bias) if bias else 0)

    def adapted(self, x, weight):
        product = self.multiply(x, self.read(weight))
        if lora := self.adapter.get(weight.name):
            return product + lora.scale * (x @ lora.a.T @ lora.b.T)
        return product

    def linear(self, x, *weights, biases=()):
        product = np.hstack([self.adapted(x, weight) for weight in weights])
        return product + (np.hstack([self.read(bias) for bias in biases]) if biases else 0)

    def add_linear(self, total, x, weight, biases=()):
        return total + self.linear(x, weight, biases=biases)

    def activated_linear(self, x, weight, biases, activation):
        return activate(self.linear(x, weight, biases=biases), 1, activation)

    def glu(self, x, gate, up, activation="silu"):
        return activate(self.linear(x, gate), self.linear(x, up), activation)

    def add(self, total, x, factor=1.0):
        return total + factor * x

    def scale(self, x, factor):
        return (self.read(factor) if isinstance(factor, Weight) else factor) * x

    def gate(self, x, gates, activation):
        return activate(gates, x, activation)

    def softcap(self, x, cap):
        return cap * np.tanh(x / cap)

    def columns(self, x, start, stop):
        return x[:, start:stop]

    def experts(
        self, x, scores, experts, *, chosen, renormalise=True, activation="silu", scales=None
    ):
        places = np.argsort(np.argsort(-scores, axis=-1, kind="stable"), axis=-1)
        picked = places < chosen
        shares = softmax(np.where(picked, scores, -np.inf) if renormalise else scores)
        shares = shares * (self.read(scales) if scales else 1)
        total = np.zeros((len(x), experts[0].down.shape[0]))
        for i, (gate, up, down, biases) in enumerate(experts):
            if (rows := picked[:, i]).any():
                both = self.linear(x[rows], gate, up, biases=biases[:2])
                gated = activate(*np.split(both, 2, axis=-1), activation)
                total[rows] += shares[rows, i, None] * self.linear(gated, down, biases=biases[2:])
        return total

    def attention(self, qkv, layer, *, wanted_only, norms, scale=None, sinks=None, shares_kv=False):
        count, heads, group = len(qkv), self.config.heads, self.config.attention_of(layer)
        by_head = qkv.reshape(count, -1, group.head_dim).transpose(1, 0, 2)
        q, k, v = np.split(by_head, [heads, heads + group.kv_heads])
        if norms:
            q = self.rms_norm(q, norms.query, norms.epsilon)
        if shares_kv:
            assert wanted_only
            assert not k.size
        else:
            k = self.rms_norm(k, norms.key, norms.epsilon) if norms else k
            v = self.rms_norm(v, None, norms.epsilon) if norms and norms.values else v
            self.kv[layer] = self.rotate(k, group.rope), self.round(v)
        k, v = (x.repeat(heads // group.kv_heads, 0) for x in self.kv[layer])
        scale = group.head_dim**-0.5 if scale is None else scale
        scores = self.rotate(q, group.rope) @ k.transpose(0, 2, 1) * scale
        seen = np.tri(count) > np.tri(count, k=-(group.window or count))
        sink = np.full((heads, count, 1), self.read(sinks)[:, None, None] if sinks else -np.inf)
        weights = softmax(np.concatenate([np.where(seen, scores, -np.inf), sink], -1))[..., :-1]
        return (weights @ v).transpose(1, 0, 2).reshape(count, -1)

    def bidirectional_attention(self, qkv, *, wanted_only, rope, window):
        count = len(qkv)
        q, k, v = np.split(qkv.reshape(count, -1, self.config.head_dim).transpose(1, 0, 2), 3)
        q, k = (self.rotate(x, rope) if rope else self.round(x).astype(float) for x in (q, k))
        scores = q @ k.transpose(0, 2, 1) * self.config.head_dim**-0.5
        seen = np.abs(np.arange(count)[:, None] - np.arange(count)) <= (window or count)
        weights = softmax(np.where(seen, scores, -np.inf))
        return (weights @ self.round(v)).transpose(1, 0, 2).reshape(count, -1)

    def rotate(self, x, rope):
        """x is [head][token][dimension]."""
        frequencies = rotary.frequencies(rope, x.shape[-1])
        angles = np.arange(x.shape[1])[:, None] * frequencies
        low, high, still = np.split(x, [len(frequencies), 2 * len(frequencies)], axis=-1)
        z = (low + 1j * high) * rope.amplitude * np.exp(1j * angles)
        return self.round(np.concatenate([z.real, z.imag, still], -1)).astype(float)

    def delta_net(self, qkv, betas, steps, layer, weights):
        group, count = self.config.recurrent, len(qkv)
        taps = np.vstack([self.read(part) for part in weights.conv])
        padded = np.pad(qkv, [(group.conv_width - 1, 0), (0, 0)])
        mixed = sum(padded[i : i + count] * taps[:, i] for i in range(group.conv_width))
        keys = group.key_heads * group.key_dim
        q, k, v = np.split(mixed * sigmoid(mixed), [keys, 2 * keys], axis=-1)

        def unit_heads(x):
            x = x.reshape(count, group.key_heads, -1)
            x = x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)
            return x.repeat(group.value_heads // group.key_heads, 1)

        q, k = unit_heads(q) / np.sqrt(group.key_dim), unit_heads(k)
        v, betas = v.reshape(count, group.value_heads, -1), sigmoid(betas)
        steps = np.logaddexp(0, steps + self.read(weights.step_biases))
        decays = np.exp(-np.exp(self.read(weights.log_rates)) * steps)
        state, rows = np.zeros((group.value_heads, group.key_dim, group.value_dim)), []
        for t in range(count):
            state *= decays[t, :, None, None]
            change = betas[t, :, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
            state += k[t, :, :, None] * change[:, None]
            rows.append(np.einsum("hk,hkv->hv", q[t], state).ravel())
        return np.array(rows)

    def keep_wanted(self, x):
        return x

    take_pooled = keep_wanted


class CheckpointOps(PlainOps):
    """Reads a model's folder as a back end does, and rounds nothing."""

    round = staticmethod(np.asarray)

    def __init__(self, folder, tokens, **sequence):
        super().__init__(read_config(folder), tokens, {}, **sequence)
        self.checkpoint = open_checkpoint(folder)

    def read(self, weight):
        values = self.checkpoint.read(weight.name, 0, weight.shape[0])
        assert values.shape == weight.shape, weight.name
        return values


def exact_logits(folder, tokens, **sequence):
    """Or, for a model that does not generate, its hidden states. `sequence` goes to `PlainOps`."""
    ops = CheckpointOps(folder, tokens, **sequence)
    return find_architecture(ops.config.architecture).forward(ops.config, ops)


def int8(rows):
    padded = np.pad(rows, [(0, 0), (0, -rows.shape[1] % 64)]).reshape(len(rows), -1, 64)
    step = np.abs(padded).max(-1, keepdims=True) / 127
    return (np.rint(padded / step) * step).reshape(len(rows), -1)[:, : rows.shape[1]]


class PlainInt8Ops(PlainOps):
    def embed(self, table):
        return int8(self.read(table))[self.tokens]

    def multiply(self, x, matrix):
        return int8(x) @ int8(matrix).T
