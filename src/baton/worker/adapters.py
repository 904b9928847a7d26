"""Loads the adapters that a worker has fetched.

Each is checked and unpacked on a thread of its own, so streams pause only for the back end's copy.
Whatever goes wrong fails only the sequences that wait for that adapter.
"""

import logging
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

from baton.backends.backend import Backend
from baton.backends.ops import Lora
from baton.engine.adapters import LoadAdapter
from baton.engine.engine import Engine
from baton.errors import SetupError
from baton.models.lora import adapter_weights
from baton.protocol.adapters import adapter_digest
from baton.protocol.model import ModelConfig

log = logging.getLogger(__name__)


class AdapterLoader:
    def __init__(
        self,
        config: ModelConfig,
        folder: Path,
        changing: Callable[[], AbstractContextManager[Engine]],
        start_thread: Callable[..., None],
    ) -> None:
        self._config, self._folder = config, folder
        self._changing = changing
        self._start_thread = start_thread
        self._unpacked: deque[tuple[LoadAdapter, Mapping[str, Lora]]] = deque()  # one a slot

    @property
    def has_unpacked(self) -> bool:
        return bool(self._unpacked)

    def begin(self, load: LoadAdapter) -> None:
        self._start_thread("baton-adapter", self._unpack, load)

    def install_next(self, backend: Backend) -> None:
        """The step thread calls this between steps, without the worker's lock."""
        load, weights = self._unpacked.popleft()
        try:
            backend.load_adapter(load.slot, weights)
        except Exception as error:
            self._fail(load, error)
        else:
            with self._changing() as engine:
                engine.adapter_loaded(load)

    def _unpack(self, load: LoadAdapter) -> None:
        try:
            data = b"".join(load.pieces)  # which, like hashing, lets other threads run
            load.pieces.clear()
            if adapter_digest(data) != load.digest:
                raise SetupError("its content does not match its digest")
            weights = adapter_weights(data, self._config, self._folder)
        except Exception as error:
            self._fail(load, error)
        else:
            with self._changing():  # which wakes the step thread
                self._unpacked.append((load, weights))

    def _fail(self, load: LoadAdapter, error: Exception) -> None:
        """If an error ended the worker, the adapter would go on to end every other in turn."""
        trace = None if isinstance(error, SetupError) else error
        log.error("cannot load adapter %.12s: %s", load.digest, error, exc_info=trace)
        with self._changing() as engine:
            engine.adapter_failed(load, str(error) or type(error).__name__)
