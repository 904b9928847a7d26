"""The folder in which vLLM's encoders leave embeddings, with a folder for each item.

vLLM never removes an item, and fails if one disappears between its check and its read. So Baton
removes an item only when no request has named it for KEPT_SECONDS.
"""

import contextlib
import os
import re
import shutil
import time
from pathlib import Path

from baton.errors import SetupError

KEPT_SECONDS = 600.0


class EncoderCacheDir:
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise SetupError(f"--encoder-cache-dir {folder}: {error.strerror}") from error

    def touch(self, key: bytes) -> bool:
        """Restarts the item's time to live. Returns whether the item is there."""
        with contextlib.suppress(OSError):
            os.utime(self._folder / key.hex())
            return any((self._folder / key.hex()).iterdir())
        return False

    def expire(self) -> None:
        for item in self._folder.glob("*"):
            with contextlib.suppress(OSError):
                is_ours = re.fullmatch("[0-9a-f]{64}", item.name)
                if is_ours and time.time() - item.stat().st_mtime > KEPT_SECONDS:
                    shutil.rmtree(item)
