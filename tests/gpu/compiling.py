"""`python -m tests.gpu.compiling 80` compiles for sm_80 what a worker would, with no GPU.

It runs a worker's trial steps and then other steps, and prints a line of JSON for each kernel.
"""

import json
import re
import subprocess
import sys
from functools import partial

import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget

from baton.backends.batch import Chunk, flatten
from baton.backends.torch import kernels
from baton.backends.torch.kernels import layout
from baton.backends.torch.packed import Packed
from baton.backends.torch.reference import Norms
from baton.backends.torch.warmup import trial_batches
from baton.models.arch.bert import Bert
from baton.models.arch.llama import Llama
from baton.protocol.model import RecurrentLayers
from baton.protocol.workers import Limits
from tests.gpu import sampling_cases
from tests.gpu.cases import (
    META,
    delta_inputs,
    llama_8b_layers,
    load_adapter,
    meta_runner,
    normal,
    paged,
    random_loras,
    recurrent_step,
    text_step,
    windowed_step,
)
from tests.support.quantized import FORMATS

# Heads as in Phi-3 and Gemma 2, and with int8 KV: their count, KV heads, size, window and cap.
OTHER_HEADS = [
    (4, 4, 96, 0, 0.0, "bfloat16"),
    (8, 4, 256, 4096, 50.0, "bfloat16"),
    (32, 8, 128, 4096, 0.0, "int8"),
]
# Rows and length of each sequence. Triton likes to compile again for counts of 1 and 16.
STEPS = [[(1, 600)], [(16, 512)], [(1, 4096)] * 16, [(1, 9)] * 70, [(300, 999), *[(1, 7)] * 33]]


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def run_attention(sequences, heads, kv_heads, dim, window, softcap, kv_type):
    rows = sum(rows for rows, _ in sequences)
    pages, scale = paged(META, sequences, kv_heads, dim, kv_type), normal(META, dim)
    qkv, turns = normal(META, rows, heads + 2 * kv_heads, dim), normal(META, rows, dim).float()
    if softcap:  # Gemma's windows have a table of their own, and its pictures are bidirectional
        pages = *pages[:2], windowed_step(META, sequences, window)[0]
    rotation = (turns, Norms(scale, scale, 1e-6)) if window else ()
    queries = kernels.rotate_and_store(qkv, *pages, *rotation)
    sinks = normal(META, heads) if dim == 96 else None
    kernels.attend(queries, *pages, dim**-0.5, window, softcap, sinks)


def run_recurrent_and_wide_layers(sequences):
    """Qwen3.5's DeltaNet and gate, and Gemma 4's full attention, with its second page table."""
    rows, group = sum(rows for rows, _ in sequences), RecurrentLayers((0, 1), 16, 32, 128, 128, 4)
    state, step = recurrent_step(META, group, sequences)
    for layer in group.layers:
        out = kernels.delta_net(*delta_inputs(META, group, rows), state, step, group, layer)
    kernels.gate(out, out, "sigmoid")
    step, _ = windowed_step(META, sequences, 512)
    pages, scale = normal(META, 2, 2, 1, 32, 512), normal(META, 512)
    rotation = normal(META, rows, 128).float(), Norms(scale, scale, 1e-6, True)
    queries = kernels.rotate_and_store(normal(META, rows, 10, 512), *pages, step, *rotation, 1)
    kernels.attend(queries, *pages, step, 1.0, table=1)


def run_packed_products():
    """Each kind of codes, scales and offsets, each ending, and tiles for few and many rows."""

    def factors(name, rows, inputs=range(4096)):
        return normal(META, rows, len(inputs)), Packed(FORMATS[name], 8192, inputs, META)

    kernels.glu(*factors("Q5_K", 300))
    kernels.linear(*factors("IQ4_NL", 1))
    kernels.gated_linear(*factors("FP8", 300), normal(META, 300, 8192).float())
    kernels.partial_products(*factors("AWQ", 64, range(1376, 2752)), None, 1)
    kernels.add_linear(normal(META, 300, 8192), *factors("Q6_K", 300, range(11008)), None, 8)


def run_experts(rows):
    """At gpt-oss's size. The first stack is packed and the second is not."""
    x = torch.empty(rows, 2880, dtype=torch.bfloat16, device=META)
    routing = kernels.route(x.new_empty(rows, 32).float(), 4, True, range(32))
    gate_up = Packed(FORMATS["MXFP4"], 32 * 2 * 2880, range(2880), META)
    gated = kernels.glu(x, gate_up, "clamped", x.new_empty(len(gate_up)), routing)
    kernels.mix(kernels.linear(gated, x.new_empty(32 * 2880, 2880), None, None, routing), routing)


def run_adapters(runner, config, sequences, slot, rank):
    """The gate and up have a product in fp32 of their own, and the down one in parts."""
    loras = random_loras(partial(Llama.forward, config), rank, ("up_proj", "down_proj"))
    load_adapter(runner, slot, loras)
    runner.compute(replace(text_step(sequences), adapters=[slot] * len(sequences)))


def describe(kernel):
    [cubin] = (path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx, source = kernel.asm["ptx"], kernel.src
    constants = {source.fn.arg_names[path[0]]: value for path, value in source.constants.items()}
    return {
        "name": kernel.name,
        "dim": constants.get("DIM"),
        "steps": constants.get("STEPS"),
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": sorted(set(re.findall(r"\b(wgmma|mma)\.(?:mma_async|sync)", ptx))),
        "prefetches": "cp.async" in ptx,
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    layout.capability = lambda: capability
    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps(describe(kernel) | {"is_trial": is_trial}), flush=True)

    triton.JITFunction.run = compile_only
    is_trial, config = True, llama_8b_layers(2)
    runner = meta_runner(config)
    # MiniLM's sizes. Its texts are short, since a longer one would only add tiles of products.
    bert = Bert(30522, 384, 1536, 1, 12, max_position_embeddings=16).model_config()
    bert = replace(bert, architecture="bert")
    for batch in trial_batches(config, Limits(0, 2048, 256)):
        runner.compute(batch.inputs)
    for heads in OTHER_HEADS:
        run_attention([(2, 2), (1, 1)], *heads)
    run_recurrent_and_wide_layers([(2, 2), (1, 1)])
    sampling_cases.launch_all(3)
    run_packed_products()
    kernels.add_parts(normal(META, 3, 4096), normal(META, 8, 3, 4096))  # a slice uses this
    for rows in (1, 2048) if capability == 90 else ():
        run_experts(rows)
    # Adapters have no trial steps. These are the sizes for which their first steps compile.
    for sequences in STEPS[0], STEPS[-1]:
        run_adapters(runner, config, sequences, 0, 8)
    encoder = meta_runner(bert, forward=partial(Bert.forward, bert))
    for batch in trial_batches(bert, Limits(0, 16, 16)):
        encoder.compute(batch.inputs)
    is_trial = False
    for sequences in STEPS[1], STEPS[2], [(1, 9), (999, 999)]:
        run_adapters(runner, config, sequences, 5, 40)
    for sizes in [1], [16], [3, 1, 7]:
        encoder.compute(flatten([Chunk([0] * n, 0, []) for n in sizes], bert, [1] * len(sizes)))
    for sequences in STEPS:
        runner.compute(text_step(sequences))
        for heads in OTHER_HEADS:
            run_attention(sequences, *heads)
        run_recurrent_and_wide_layers(sequences)
        sampling_cases.launch_all(len(sequences))
        if capability == 90:
            run_experts(sum(rows for rows, _ in sequences))


if __name__ == "__main__":
    main(int(sys.argv[1]))
