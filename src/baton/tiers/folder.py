"""The folder of --kv-cache-dir, which must be private: its blocks hold users' text in another form.

Checksums find accidents only, so whoever can write a block can change an answer.
"""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

from baton.errors import SetupError

FORMAT_VERSION = 1
SUBFOLDER = f"baton-kv-v{FORMAT_VERSION}"
_CHECK_SECONDS = 5.0


@contextlib.contextmanager
def open_subfolder(folder: Path) -> Iterator[int]:
    """Gives a descriptor of Baton's own part of `folder`, and makes both if they are missing."""
    own = folder / SUBFOLDER
    if is_missing := not os.access(own, os.F_OK):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    _check_private(folder, folder.stat(), stat.S_IWGRP | stat.S_IWOTH, "go-w")
    if is_missing:
        own.mkdir(0o700, exist_ok=True)
    descriptor = os.open(own, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        _check_private(own, os.fstat(descriptor), stat.S_IRWXG | stat.S_IRWXO, "700")
        yield descriptor
    finally:
        os.close(descriptor)


def _check_private(path: Path, status: os.stat_result, forbidden: int, remedy: str) -> None:
    if status.st_uid != os.geteuid():
        raise PermissionError(f"{path} belongs to another account; name a new folder inside it")
    if status.st_mode & forbidden:
        raise PermissionError(
            f"{path} is open to other accounts; name a new folder inside it, or run "
            f"`chmod {remedy}` on it"
        )


def check_folder(folder: Path) -> None:
    """Raises SetupError if the folder cannot be used. A disk that hangs is left to the workers."""
    outcome: Future[OSError | None] = Future()

    def check() -> None:
        try:
            with open_subfolder(folder):
                outcome.set_result(None)
        except OSError as error:
            outcome.set_result(error)

    threading.Thread(target=check, name="baton-disk-check", daemon=True).start()
    with contextlib.suppress(TimeoutError):
        if error := outcome.result(_CHECK_SECONDS):
            raise SetupError(f"--kv-cache-dir cannot be used: {error}")
