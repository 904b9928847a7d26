"""Makes Triton's interpreter round and add as a GPU does, and spares it work that has no effect.

By itself it multiplies bf16 as if the bits were integers, rounds to bf16 downwards, and adds a
product's terms in an order that follows the tile's shape.
"""

import dataclasses
import gc
import threading
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle


def teach_bf16():
    """So that the kernels run here with the very types that they have on a GPU."""
    cast, launch, lock = InterpreterBuilder.cast_impl, GridExecutor.__call__, threading.Lock()
    if cast.__module__ == __name__:
        return

    def widened(x):
        if x.dtype.scalar != tl.bfloat16:
            return x
        return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def cast_impl(self, x, kind):
        if kind.scalar != tl.bfloat16:
            return cast(self, widened(x), kind)
        rounded = torch.tensor(widened(x).data).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)

    def create_dot(self, a, b, sums, *_):
        """A tensor core adds 16 exact products at a time to its fp32 sum."""
        a, b, result = widened(a).data.astype(float), widened(b).data.astype(float), sums.data
        for k in range(0, len(b), 16):
            result = (result + a[:, k : k + 16] @ b[k : k + 16]).astype(np.float32)
        return TensorHandle(result, tl.float32)

    def launch_alone(*arguments, **options):
        """The interpreter keeps its state in globals, and a test's ranks may be threads."""
        with lock:
            return launch(*arguments, **options)

    GridExecutor.__call__ = launch_alone
    InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot = cast_impl, create_dot
    _skip_idle_work()


def shorten_loops():
    """For tests of whole servers. The kernels' own tests keep the sizes that a GPU has."""
    from baton.backends.torch import kernels, step
    from baton.backends.torch.kernels import attention, lora, rows

    step.SPAN_KEYS = 64  # so that a prompt that is quick to interpret fills a span
    kernels.PARTS = lora.PARTS = attention._MERGED_AT_ONCE = 2
    rows._PARTS_AT_ONCE = tl.constexpr(2)


def _skip_idle_work():
    """That is over half of the interpreter's time."""
    gc.freeze()  # or its many small objects have the collector walk torch's modules over and over

    # It repeats each integer operation in 64 bits, for an assertion that only debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches `triton.language` for each call of a function. Here nothing needs that undone.
    patch, patched = interpreter._patch_lang, set()
    kept = SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
        return kept

    interpreter._patch_lang = patch_once

    # It builds and checks the same few types again for each operation.
    interpreter._get_np_dtype = _cached(interpreter._get_np_dtype, lambda kind: kind.name)
    block = tl.block_type
    block.to_ir = _cached(block.to_ir, lambda self, _: self.name)
    block.with_element_ty = _cached(block.with_element_ty, lambda self, of: (self.name, of.name))
    initialise = tl.tensor.__init__

    def fields_of(kind):
        initialise(blank := object.__new__(tl.tensor), None, kind)
        return vars(blank)

    fields = _cached(fields_of, lambda kind: kind.name)
    tl.tensor.__init__ = lambda self, handle, type: vars(self).update(fields(type), handle=handle)


def _cached(function, key_of):
    """For functions of Triton's types, most of which cannot be hashed."""
    results = {}

    def call(*arguments):
        if (key := key_of(*arguments)) not in results:
            results[key] = function(*arguments)
        return results[key]

    return call
