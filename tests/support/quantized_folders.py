"""Saves a model's layers as AWQ, GPTQ, compressed-tensors or FP8, by rounding to nearest.

A format is its quantization_config, and a function from a matrix to (tensors, the values that they
stand for). benchmarks/quantized_formats.py checks Baton against the makers' own tools instead.
"""

import json
import shutil
from functools import partial

import numpy as np

from baton.backends.native.packing import to_bf16
from baton.backends.quantized import from_bf16
from baton.models.weights.safetensors import Safetensors

# uint16 holds bf16, and uint8 holds fp8.
DTYPES = {"f4": "F32", "f2": "F16", "u2": "BF16", "u1": "F8_E4M3", "i1": "I8"}
DTYPES |= {"i4": "I32", "i8": "I64"}
E4M3 = np.array([(c % 8 + 8 * (c > 7)) * 2.0 ** (max(c // 8, 1) - 10) for c in range(127)], "f4")


def save(tensors, path):
    header, size = {}, 0
    for name, array in tensors.items():
        kind, offsets = DTYPES[array.dtype.str[1:]], [size, size := size + array.nbytes]
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    content = [array.tobytes() for array in tensors.values()]
    path.write_bytes(b"".join([len(text).to_bytes(8, "little"), text, *content]))


def pack(codes, bits):
    """Each row's codes, one after another from the lowest bit up."""
    stream = np.unpackbits(codes.astype("u1")[..., None], axis=2, count=bits, bitorder="little")
    stream = stream.reshape(len(codes), -1)
    stream = np.pad(stream, [(0, 0), (0, -stream.shape[1] % 32)])
    return np.ascontiguousarray(np.packbits(stream, axis=1, bitorder="little")).view("i4")


def round_blocks(weight, bits, block, *, symmetric=True, shuffled=False, dtype="f2"):
    """Returns codes, scales, zero points, each input's group, and the values."""
    height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    rows, groups = np.arange(len(weight)) // height, np.arange(weight.shape[1]) // width
    if shuffled:
        groups = np.random.default_rng(len(groups)).permutation(groups)
    peaks = np.stack([abs(weight[:, groups == g]).max(axis=1) for g in range(groups.max() + 1)], 1)
    peaks = np.maximum.reduceat(peaks, np.arange(0, len(weight), height))
    scales = peaks / np.float32(448 if bits == "fp8" else 2 ** (bits - 1) - 0.5)
    scales = to_bf16(np.ascontiguousarray(scales)) if dtype == "u2" else scales.astype(dtype)
    each = (from_bf16(scales) if dtype == "u2" else scales.astype("f4"))[rows][:, groups]
    if bits == "fp8":
        codes = np.searchsorted((E4M3[1:] + E4M3[:-1]) / 2, abs(weight) / each)
        values = np.copysign(E4M3[codes], weight) * each
        return (codes + 128 * (weight < 0)).astype("u1"), scales, None, groups, values
    zeros = np.full(scales.shape, 2 ** (bits - 1), "i2")
    if not symmetric:
        zeros = np.random.default_rng(bits).integers(0, 2**bits, scales.shape, "i2")
    middle = zeros[rows][:, groups]
    codes = (np.rint(weight / each) + middle).clip(0, 2**bits - 1)
    return codes.astype("i2"), scales, zeros, groups, (codes - middle) * each


def _gptq(weight, bits, group, version, **options):
    codes, scales, zeros, groups, values = round_blocks(weight, bits, (1, max(group, 0)), **options)
    qzeros = pack(zeros.T, bits)
    if version == 1:  # as GPTQModel converts them
        ones = pack(np.ones_like(zeros.T), bits)
        qzeros = pack((zeros.T - 1) % 8, 3) if bits == 3 else qzeros - ones
    tensors = {"qweight": pack(codes, bits).T, "qzeros": qzeros, "scales": scales.T}
    return tensors | {"g_idx": groups.astype("i4")}, values


def gptq(bits=4, group=32, version=1, **options):
    config = {"quant_method": "gptq", "bits": bits, "group_size": group}
    config |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    return config, partial(_gptq, bits=bits, group=group, version=version, **options)


def awq(group=32):
    def interleave(codes):
        words = codes.T.reshape(codes.shape[1], -1, 8)[:, :, [0, 2, 4, 6, 1, 3, 5, 7]]
        return pack(words.reshape(len(words), -1), 4)

    def write(weight):
        codes, scales, zeros, _, values = round_blocks(weight, 4, (1, group), symmetric=False)
        tensors = {"qweight": interleave(codes), "qzeros": interleave(zeros), "scales": scales.T}
        return tensors, values

    return {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}, write


def compressed(bits, block, *, packed=False, symmetric=True, shuffled=False, dtype="u2"):
    """In `block`, 0 stands for all the outputs or all the inputs."""

    def write(weight):
        codes, scales, zeros, groups, values = round_blocks(
            weight, bits, block, symmetric=symmetric, shuffled=shuffled, dtype=dtype
        )
        tensors = {"weight_scale": scales.ravel() if block == (0, 0) else scales}
        if packed:
            tensors |= {"weight_packed": pack(codes, bits), "weight_shape": np.array(weight.shape)}
        else:
            signed = codes if bits == "fp8" else (codes - 2 ** (bits - 1)).astype("i1")
            tensors |= {"weight": signed, "input_scale": np.ones(1, "f4")}
        if not symmetric:
            signed = (zeros - 2 ** (bits - 1)).astype("i1")
            tensors["weight_zero_point"] = pack(zeros.T, bits).T if packed else signed
        return tensors | ({"weight_g_idx": groups.astype("i4")} if shuffled else {}), values

    weights = {"type": "float", "num_bits": 8} if bits == "fp8" else {"num_bits": bits}
    weights |= {"symmetric": symmetric} | {
        (0, 0): {"strategy": "tensor"},
        (1, 0): {"strategy": "channel"},
    }.get(block, {"group_size": block[1]} if block[0] == 1 else {})
    weights |= {"strategy": "block", "block_structure": block} if block[0] > 1 else {}
    form = "pack" if packed else "float" if bits == "fp8" else "int"
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = {"quant_method": "compressed-tensors", "format": f"{form}-quantized"}
    return config | {"config_groups": groups}, write


def fp8(block=None):
    def write(weight):
        codes, scales, _, _, values = round_blocks(weight, "fp8", block or (0, 0), dtype="f4")
        scale = {"weight_scale_inv": scales} if block else {"weight_scale": scales.reshape(())}
        return {"weight": codes} | scale, values

    return {"quant_method": "fp8", "weight_block_size": block}, write


def write_quantized(source, folder, form, *, only="_proj.weight", edit=None):
    """Quantizes the tensors whose names end with `only`. Returns every tensor's values."""
    config, write = form
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    original, tensors, values = Safetensors(source), {}, {}
    for name, shape in original.shapes.items():
        values[name] = original.read(name, 0, shape[0]).reshape(shape)
        if name.endswith(only):
            parts, values[name] = write(values[name])
            tensors |= {name.removesuffix("weight") + part: each for part, each in parts.items()}
        else:
            tensors[name] = to_bf16(values[name])
    if edit:
        edit(tensors)
    save(tensors, folder / "model.safetensors")
    fields = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(fields))
    return values
