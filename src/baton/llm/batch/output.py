"""A batch's output file, which is also the only record of its progress.

- Results are appended in the input's order, so N whole lines answer the first N requests.
- A result's `id` holds a digest of its request, and one of the model. A run continues a file only
  if every line has the id that the run would have given it.
- A killed run may leave half a line. Nothing else is ever removed.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from baton.errors import RequestError, SetupError
from baton.frontend.openai.common import error_body, to_json
from baton.llm.batch.input import Line

MODEL_DIGITS = 16
_ID_PREFIX = "batch_req_v1_"  # the number is the version of what the digests cover
_SUCCESS = b'"error":null}'
_SYNC_SECONDS = 5.0
_ADVICE = "give another --output-file, or remove this one to start again"


class Result(NamedTuple):
    request_id: str
    body: bytes
    error: RequestError | None = None

    @classmethod
    def failure(cls, request_id: str, error: RequestError) -> "Result":
        # The traceback would keep the whole request in memory.
        return cls(request_id, to_json(error_body(error)), error.with_traceback(None))


class OutputFile:
    def __init__(self, path: Path) -> None:
        """Opens or creates the file, and locks it. Nothing is changed until `start`."""
        self._path = path
        self.lines = self.errors = 0
        self._models: set[bytes] = set()  # the digests in the earlier results
        self._model = ""
        self._whole_bytes = 0
        self._synced = time.monotonic()
        with self._explaining_errors():
            if path.exists() and not path.is_file():
                raise SetupError(f"{path} is not a regular file; a run reads it back to resume")
            self._file = path.open("a+b")
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._file.close()
                raise SetupError(f"another run is writing {path}") from None

    def close(self) -> None:
        with self._explaining_errors(), self._file:
            os.fsync(self._file.fileno())

    def read_earlier(self, requests: Iterator[Line]) -> None:
        """Counts the results of earlier runs, and checks that they answer these requests."""
        self._file.seek(0)
        for request in requests:
            head = f'{{"id":"{_ID_PREFIX}{request.digest}'.encode()
            found = self._file.readline(len(head) + MODEL_DIGITS)
            if not found.startswith(head):
                # After a power cut, what had not reached the disk may read as zeros.
                if head.startswith(found.rstrip(b"\0")) and self._only_zeros_remain():
                    return
                raise SetupError(
                    f"line {self.lines + 1} of {self._path} is not the result of line "
                    f"{request.number} of this input; {_ADVICE}"
                )
            if len(model := found[len(head) :].rstrip(b"\0")) == MODEL_DIGITS:
                self._models.add(model)
            if not (rest := self._file.readline()).endswith(b"\n"):
                return
            if not _is_json(found + rest):
                raise SetupError(f"line {self.lines + 1} of {self._path} is damaged; {_ADVICE}")
            self.lines += 1
            self.errors += not rest.rstrip().endswith(_SUCCESS)
            self._whole_bytes = self._file.tell()
        if self._file.read(1):
            raise SetupError(f"{self._path} has more lines than this input has requests; {_ADVICE}")

    def start(self, model: str) -> None:
        """Checks the earlier results against the model's digest, and removes any half line."""
        if self._models - {model.encode()}:
            raise SetupError(
                f"{self._path} has results of another model, or of this one with another name, "
                f"template, quantization or defaults; {_ADVICE}"
            )
        self._model = model
        with self._explaining_errors():
            if self._file.seek(0, os.SEEK_END) > self._whole_bytes:
                self._file.truncate(self._whole_bytes)

    def append(self, request: Line, result: Result) -> None:
        error = result.error
        line = {
            "id": _ID_PREFIX + request.digest + self._model,
            "custom_id": request.custom_id,
            "response": {
                "status_code": error.status if error else 200,
                "request_id": result.request_id,
                "body": msgspec.Raw(result.body),
            },
            "error": error and {"code": error.code or "request_failed", "message": str(error)},
        }
        with self._explaining_errors():
            self._file.write(to_json(line) + b"\n")
            self._file.flush()
            self.lines += 1
            self.errors += bool(error)
            if time.monotonic() - self._synced > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced = time.monotonic()

    def _only_zeros_remain(self) -> bool:
        return not any(part.strip(b"\0") for part in iter(lambda: self._file.read(1 << 20), b""))

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(f"cannot write {self._path}: {error.strerror}") from None


def _is_json(line: bytes) -> bool:
    try:
        msgspec.json.decode(line, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True
