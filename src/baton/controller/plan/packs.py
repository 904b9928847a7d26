"""Keeps a model's packed weights for as long as it is served, and no longer if it was swapped in.

A worker locks the file that it maps, and only unlocked files are ever removed. That leaves a gap
between a worker's death and its replacement's start, so the controller locks the files too.
"""

import contextlib
import fcntl
from pathlib import Path

from baton.backends.native import cache
from baton.backends.ops import Checkpoint


class Packs:
    def __init__(
        self, cache_dir: Path, checkpoints: list[Checkpoint], *, is_temporary: bool
    ) -> None:
        self._is_temporary = is_temporary
        self._cache_dir, self._checkpoints = cache_dir, checkpoints
        self._locks = contextlib.ExitStack()

    def hold(self) -> None:
        """Locks the files that exist now. Call it whenever a worker has loaded."""
        with self._locks:
            self._locks = contextlib.ExitStack()
            for path in self._files():
                with contextlib.suppress(OSError):
                    file = self._locks.enter_context(path.open("rb"))
                    fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)

    def close(self) -> None:
        self._locks.close()
        if self._is_temporary:
            files = self._files()
            cache.remove_unmapped(files)
            # A file's name is its lock's, a dash, and a digest.
            gone = [path for path in files if not path.exists()]
            cache.remove_unmapped(Path(f"{str(path).rpartition('-')[0]}.lock") for path in gone)

    def _files(self) -> list[Path]:
        return [
            path for each in self._checkpoints for path in cache.files_of(each, self._cache_dir)
        ]
