"""Work on a GPU that must not hold up the steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch


class SideStream:
    """On a CPU it does nothing."""

    def __init__(self, device: torch.device) -> None:
        cuda: Any = torch.cuda
        self._stream = cuda.Stream(device) if device.type == "cuda" else None

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Sets the calling thread's device, stream and mode. The work has ended when it is left."""
        with torch.inference_mode():
            if self._stream is None:
                yield
                return
            with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
                try:
                    yield
                finally:
                    self._stream.synchronize()
