"""Copies pages between the KV cache and staging memory, on a GPU in streams of its own."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from baton.backends.torch.backend import TorchBackend
from baton.backends.torch.streams import SideStream
from baton.errors import SetupError


class _CopyStream:
    """Runs one copy at a time, which bounds the temporary memory that copies need."""

    def __init__(self, device: torch.device) -> None:
        self._lock, self._stream = threading.Lock(), SideStream(device)

    @contextlib.contextmanager
    def taken(self) -> Iterator[None]:
        with self._lock, self._stream.current():
            yield


class TorchPageCopier:
    """Thread-safe. A copy is complete when its call returns."""

    def __init__(self, backend: TorchBackend) -> None:
        self._backend, device = backend, backend.device
        self.gpu: int | None = device.index if device.type == "cuda" else None
        self.cuda = None if self.gpu is None else torch.version.cuda
        self._out, self._in, self._within = (
            _CopyStream(device),
            _CopyStream(device),
            _CopyStream(device),
        )

    def pin(self, memory: memoryview) -> None:
        """torch's own pinned memory would not do, because shm needs a file behind it."""
        if self.gpu is None:
            return
        cuda: Any = torch.cuda
        runtime, address = cuda.cudart(), _tensor(memory).data_ptr()
        with torch.cuda.device(self.gpu):
            if code := int(runtime.cudaHostRegister(address, len(memory), 0)):
                raise SetupError(f"cannot pin {len(memory) >> 20} MB of memory: CUDA error {code}")
        weakref.finalize(self, lambda _kept: runtime.cudaHostUnregister(address), memory)

    def allot(self, size: int) -> tuple[Tensor, int]:
        memory = torch.empty(size, dtype=torch.uint8, device=self._backend.device)
        return memory, memory.data_ptr()

    def view(self, mapping: object) -> Tensor:
        """`mapping` has a `__cuda_array_interface__`, and the tensor keeps it alive."""
        return torch.as_tensor(mapping, device=self._backend.device)

    def read_pages(self, pages: list[int], target: memoryview | Tensor) -> None:
        with self._out.taken():
            data = self._backend.read_pages(pages)
            _tensor(target).copy_(data.flatten(), non_blocking=True)

    def write_pages(self, pages: list[int], source: memoryview | Tensor) -> None:
        with self._in.taken():
            data = _tensor(source).to(self._backend.device, non_blocking=True)
            self._backend.write_pages(pages, data.view(len(pages), -1))

    def copy(self, target: Tensor, source: Tensor) -> None:
        with self._within.taken():
            target.copy_(source)


def _tensor(memory: memoryview | Tensor) -> Tensor:
    return memory if isinstance(memory, Tensor) else torch.frombuffer(memory, dtype=torch.uint8)
