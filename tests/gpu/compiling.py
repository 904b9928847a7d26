"""`python -m tests.gpu.compiling 80` compiles for sm_80 what the launchers ask for, with no GPU.

It prints a line of JSON for each kernel that is compiled.
"""

import json
import re
import subprocess
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from baton.backends.torch import kernels
from tests.gpu.cases import normal, paged, projected

CPU = torch.device("cpu")
# Heads, KV heads, their size, the window and the cap: as in Llama 3, Phi-3 and Gemma 2.
SHAPES = [(32, 8, 128, 0, 0.0), (4, 4, 96, 0, 0.0), (8, 4, 256, 4096, 50.0)]
# A worker's trial step, and then counts of 1 and 16, for which Triton likes to compile again.
STEPS = [[(2, 2), (1, 1)], [(1, 600)], [(16, 512)], [(1, 4096)] * 16]


class AbsentGpu:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda _: 0


def run_layer(sequences, heads, kv_heads, dim, window, softcap):
    rows = sum(rows for rows, _ in sequences)
    queries, keys, values = projected(CPU, rows, heads, kv_heads, dim)
    pages, scale = paged(CPU, sequences, kv_heads, dim), normal(CPU, dim)
    kernels.rms_norm(normal(CPU, rows, 4096), normal(CPU, 4096), 1e-5)
    kernels.silu_mul(normal(CPU, rows, 2 * 14336))
    kernels.rotate(queries, keys, torch.ones(rows, dim), (scale, scale, 1e-6) if window else None)
    kernels.write_kv(keys, values, *pages)
    kernels.attend(queries, *pages, dim**-0.5, window, softcap)


def describe(kernel):
    [cubin] = (path for name, path in kernel.metadata_group.items() if name.endswith(".cubin"))
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", cubin]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return {
        "name": kernel.name,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": "mma" in kernel.asm["ptx"],
        "prefetches": "cp.async" in kernel.asm["ptx"],
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    run, seen = triton.JITFunction.run, set()

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            print(json.dumps(describe(kernel) | {"dim": shape[2], "step": number}), flush=True)

    triton.JITFunction.run = compile_only
    for shape in SHAPES:
        for number, sequences in enumerate(STEPS):  # noqa: B007
            run_layer(sequences, *shape)


if __name__ == "__main__":
    main(int(sys.argv[1]))
