"""Checks that Baton reads each safetensors format as its makers' own code does.

python benchmarks/quantized_formats.py TOOL...

Each tool packs the layers of a small random Llama, and dequantizes them again. Baton's values must
be equal to the tool's, once they are rounded to the tool's type. It runs on a CPU, and needs the
torch extra. The tools pin other packages, so keep them in a folder on PYTHONPATH:

pip install --no-deps --target tools autoawq auto-gptq compressed-tensors loguru \
    accelerate gptqmodel logbar pypcre device-smi threadpoolctl

Only older releases of compressed-tensors, such as 0.12.2, can write activation order.
"""

import importlib.metadata
import importlib.util
import inspect
import itertools
import json
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from transformers import FineGrainedFP8Config, LlamaConfig, LlamaForCausalLM

from baton.models.config import read_config
from baton.models.weights.safetensors import Safetensors

HIDDEN, INNER = 256, 384


def new_model(dtype):
    torch.manual_seed(0)
    sizes = {"hidden_size": HIDDEN, "intermediate_size": INNER, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes)).to(dtype)


def layers(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def save_layers(folder, settings, convert, dtype=torch.float16):
    """`convert` gives a layer's tensors, and the tool's values for them."""
    model, expected = new_model(dtype), {}
    tensors = model.state_dict()
    for name, layer in layers(model).items():
        del tensors[f"{name}.weight"]
        parts, expected[name] = convert(layer)
        tensors |= {f"{name}.{part}": each.contiguous() for part, each in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    fields = model.config.to_dict() | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(fields))
    return expected


def skip_init(*packages):
    """Imports packages without running their __init__.py, which needs far more than is used."""
    for name in packages:
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))


def calibrate(layer, bits, size, *, symmetric, shuffled, lowest_zero=0):
    """Draws scales, zero points and groups, and clips the layer's weights to what they can hold."""
    outputs, inputs = layer.weight.shape
    groups = torch.arange(inputs, dtype=torch.int32) // (inputs if size == -1 else size)
    groups = groups[torch.randperm(inputs)] if shuffled else groups
    scales = ((1 + torch.rand(outputs, int(groups.max()) + 1)) * 0.05 / 2**bits).half().float()
    zeros = torch.randint(lowest_zero, 2**bits, scales.shape).float()
    zeros = zeros.fill_(2 ** (bits - 1)) if symmetric else zeros
    scale, zero = scales[:, groups], zeros[:, groups]
    codes = (layer.weight / scale + zero).round().clamp(0, 2**bits - 1)
    layer.float().weight.data = (codes - zero) * scale
    return scales, zeros, groups


def autoawq(folder):
    skip_init("awq", "awq.modules", "awq.modules.linear")
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    for size in (32, 64, 128):

        def convert(layer, size=size):
            scales, zeros, _ = calibrate(layer, 4, size, symmetric=False, shuffled=False)
            made = WQLinear_GEMM.from_linear(layer, 4, size, scales=scales.T, zeros=zeros.T)
            values = dequantize_gemm(made.qweight, made.qzeros, made.scales.float(), 4, size)
            return made.state_dict(), values.T

        settings = {"quant_method": "awq", "bits": 4, "group_size": size, "version": "gemm"}
        yield f"groups of {size}", save_layers(folder, settings, convert)


def gptq_cases():
    for bits, size, symmetric in itertools.product((2, 3, 4, 8), (32, 128, -1), (True, False)):
        settings = {"bits": bits, "group_size": size, "sym": symmetric, "desc_act": size == 32}
        yield settings, {"symmetric": symmetric, "shuffled": settings["desc_act"]}


def auto_gptq(folder):
    skip_init("auto_gptq", "auto_gptq.nn_modules")
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear

    for settings, options in gptq_cases():

        def convert(layer, bits=settings["bits"], size=settings["group_size"], options=options):
            made = QuantLinear(bits, size, layer.in_features, layer.out_features, bias=True)
            # AutoGPTQ overwrites its neighbours when it packs a zero point of 0.
            made.pack(layer, *calibrate(layer, bits, size, lowest_zero=1, **options))
            parts = made.state_dict() | {"scales": made.scales.half()}
            return parts, made(torch.eye(layer.in_features)).T

        yield settings, save_layers(folder, settings | {"quant_method": "gptq"}, convert)


def gptqmodel(folder):
    skip_init("gptqmodel", "gptqmodel.models", "gptqmodel.nn_modules")
    vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None)
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.config import FORMAT, QuantizeConfig
    from gptqmodel.utils import model as formats

    for (settings, options), form in itertools.product(gptq_cases(), (FORMAT.GPTQ, FORMAT.GPTQ_V2)):
        config = QuantizeConfig(**settings, format=form, offload_to_disk=False)

        def convert(layer, config=config, settings=settings, options=options):
            sizes = {"in_features": layer.in_features, "out_features": layer.out_features}
            made = TorchLinear(**settings, **sizes, bias=False, register_buffers=True)
            made.pack_original(layer, *calibrate(layer, config.bits, config.group_size, **options))
            if config.format == FORMAT.GPTQ:
                formats.convert_gptq_v2_to_v1_format_module(made, config)
            parts = {name: each.clone() for name, each in made.state_dict().items()}
            if config.format == FORMAT.GPTQ:
                formats.convert_gptq_v1_to_v2_format_module(made, config.bits, torch.int32)
            made.scales = made.scales.float()
            made.post_init()
            return parts, made.dequantize_weight().T

        yield f"{settings} {form.value}", save_layers(folder, config.to_dict(), convert)


def compressed_tensors(folder):
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams

    names = ["W4A16", "W4A16_ASYM", "W8A16", "W8A8", "W4A8", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
    schemes = {name: quantization.preset_name_to_scheme(name, ["Linear"]) for name in names}
    is_old = "g_idx" in inspect.signature(quantization.dequantize).parameters
    if is_old:  # only these releases have activation order
        ordered = {"num_bits": 4, "group_size": 64, "actorder": "group"}
        more = {"W4A16 in activation order": ordered}
        del schemes["W4A16_ASYM"]  # which they cannot decompress
    else:
        more = {
            "W4A16 by channel": {"num_bits": 4, "strategy": "channel", "symmetric": False},
            "W8A16_ASYM": {"num_bits": 8, "group_size": 32, "symmetric": False},
            **{f"W{bits}A16": {"num_bits": bits, "group_size": 32} for bits in (2, 3, 5, 6)},
        }
    for name, weights in more.items():
        schemes[name] = quantization.QuantizationScheme(targets=["Linear"], weights=weights)
    for name, scheme in schemes.items():
        model, arguments = new_model(torch.bfloat16), scheme.weights
        config = quantization.QuantizationConfig(config_groups={"0": scheme}, ignore=["lm_head"])
        quantization.apply_quantization_config(model, config)
        for layer in layers(model).values():
            peaks = 0.03 + 0.05 * torch.rand(2, *layer.weight_scale.shape)
            scales, zeros = calculate_qparams(-peaks[0], peaks[1], arguments)
            layer.weight_scale.copy_(scales)
            if hasattr(layer, "weight_zero_point"):
                layer.weight_zero_point.copy_(zeros)
            if hasattr(layer, "weight_g_idx"):
                layer.weight_g_idx.copy_(torch.randperm(layer.in_features) // arguments.group_size)
            layer.quantization_status = quantization.QuantizationStatus.FROZEN
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        tensors = {key: each.contiguous() for key, each in model.state_dict().items()}
        save_file(tensors, folder / "model.safetensors")
        model.config.save_pretrained(folder)
        compressor.update_config(folder)
        compressor.decompress_model(model)
        yield name, {module: layer.weight for module, layer in layers(model).items()}


def transformers(folder):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    for block in ((128, 128), None):
        config = FineGrainedFP8Config(weight_block_size=block)
        quantizer = SimpleNamespace(quantization_config=config)

        def convert(layer, quantizer=quantizer):
            made = Fp8Quantize(quantizer).convert({"layer.weight": layer.weight})
            weight, scales = made.values()
            values = Fp8Dequantize(quantizer)._dequantize_one(weight, scales, torch.float32)
            return {"weight": weight, "weight_scale_inv": scales}, values

        yield f"FP8 in blocks of {block}", save_layers(folder, config.to_dict(), convert)


TOOLS = {
    check.__name__.replace("_", "-"): check
    for check in (autoawq, auto_gptq, gptqmodel, compressed_tensors, transformers)
}


@torch.no_grad()
def main(*tools):
    shapes = {name: tuple(t.shape) for name, t in new_model(torch.half).state_dict().items()}
    failures = 0
    for tool in tools or TOOLS:
        with tempfile.TemporaryDirectory() as name:
            for case, expected in TOOLS[tool](folder := Path(name)):
                read_config(folder)
                (checkpoint := Safetensors(folder)).require(shapes)
                wrong = 0
                for module, values in expected.items():
                    ours = torch.from_numpy(checkpoint.read(f"{module}.weight", 0, len(values)))
                    assert checkpoint.layout(f"{module}.weight").bits <= 8
                    wrong += int((ours.to(values.dtype) != values).sum())
                verdict = f"{wrong} values DIFFER" if wrong else f"equal in {values.dtype}"
                print(f"{tool} {importlib.metadata.version(tool)}, {case}: {verdict}", flush=True)
                failures += bool(wrong)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main(*sys.argv[1:])
