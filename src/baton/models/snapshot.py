"""A server's private view of a model's folder, as it was at the start.

Workers and other child processes start at any time. They read the snapshot, so saving over the
model's own folder changes nothing that is served.

- The small files are copied.
- The weight files are kept open, so they survive being deleted or replaced by a rename.
- A file could still be overwritten in place, so tensors that are read after the start are copied:
  the tower's, a classifier's, and on request the language model's. Native workers use the packed
  weights instead.
- A manifest records every tensor's digest, so bytes that have changed are never loaded.

A process that uses a snapshot holds a shared lock in it. The next start removes unlocked snapshots.
"""

import contextlib
import fcntl
import os
import secrets
import shutil
import socket
import weakref
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from baton.errors import SetupError
from baton.model_files import SINGLE, weight_files
from baton.models.checkpoint import classifier_name
from baton.models.hub import small_files
from baton.models.multimodal import family_of, in_tower, optional_tower_of, read_fields
from baton.models.weights.tensor_files import (
    MANIFEST,
    Manifest,
    WeightFile,
    copy_tensors,
    read_manifest,
    scan,
    stamp_of,
)

_IN_USE, _CHANGING = "in-use.lock", "changing.lock"


class Snapshot:
    def __init__(self, cache_dir: Path, name: str | None = None) -> None:
        """Opens this host's snapshot of that name, or creates an empty one."""
        self.name = name or secrets.token_hex(8)
        self._cache_dir = cache_dir = cache_dir.absolute()
        self.folder = cache_dir / "snapshots" / f"{self.name}-{socket.gethostname()}"
        self._held = contextlib.ExitStack()
        self._release = weakref.finalize(self, self._held.close)
        with self._explain_errors():
            self.folder.parent.mkdir(0o700, parents=True, exist_ok=True)
            with _locked(self.folder.parent / _CHANGING, fcntl.LOCK_EX):
                self.folder.mkdir(0o700, exist_ok=True)
                self._held.enter_context(_locked(self.folder / _IN_USE, fcntl.LOCK_SH))
                _remove_unused(self.folder.parent)

    @property
    def is_filled(self) -> bool:
        return (self.folder / MANIFEST).exists()

    def fill(
        self,
        source: Path,
        *,
        weights: bool,
        writable: bool = True,
        copy_all: bool = False,
        tower: bool = True,
        save_digests: bool = True,
    ) -> None:
        """`writable` is false for the hub's cache, whose files are never written in place.

        `tower` is false if the model's tower will not be loaded. `save_digests` spares the next
        start from reading the weights.
        """
        with self._explain_errors(), _locked(self.folder / _CHANGING, fcntl.LOCK_EX):
            if self.is_filled:
                return
            for file in small_files(source):
                (copy := self.folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, copy)
            if not (manifest := read_manifest(source)):  # the source may be a snapshot itself
                files = []
                if weights:
                    cache_dir = self._cache_dir if save_digests else None
                    scanned = [scan(path, cache_dir) for path in weight_files(source)]
                    files = self._keep_weights(source, scanned, writable, copy_all, tower)
                manifest = Manifest(str(source), files)
            elif not (source / _IN_USE).exists():  # or the folder that was derived from a GGUF
                keep = self._copy_whole if writable and copy_all else self._keep_open
                manifest = replace(manifest, files=list(map(keep, manifest.files)))
            (partial := self.folder / f"{MANIFEST}.partial").write_bytes(
                msgspec.json.encode(manifest)
            )
            partial.replace(self.folder / MANIFEST)

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._release()

    def _keep_weights(
        self, source: Path, scanned: list[WeightFile], writable: bool, copy_all: bool, tower: bool
    ) -> list[WeightFile]:
        files = list(map(self._keep_open, scanned))
        if not writable:
            for path in weight_files(source):  # a tower is loaded by the files' usual names
                (link := self.folder / path.relative_to(source)).parent.mkdir(exist_ok=True)
                link.unlink(missing_ok=True)
                link.symlink_to(path)
            return files
        fields = read_fields(self.folder)
        family = family_of(fields) or optional_tower_of(fields)
        chosen = [
            (file, name)
            for file in files
            for name in file.tensors
            if copy_all
            or classifier_name(fields, name)
            or (tower and family and in_tower(family, name))
        ]
        if not chosen:
            return files
        copy = copy_tensors(chosen, self.folder / SINGLE)
        rest = []
        for file in files:
            file.check_unwritten()
            if tensors := {n: t for n, t in file.tensors.items() if n not in copy.tensors}:
                rest.append(replace(file, tensors=tensors))
        return [*rest, copy]

    def _copy_whole(self, file: WeightFile) -> WeightFile:
        original = Path(file.paths[-1])
        copy = shutil.copyfile(original, self.folder / original.name)
        file.check_unwritten()
        return replace(file, paths=(str(copy),), stamp=stamp_of(copy))

    def _keep_open(self, file: WeightFile) -> WeightFile:
        """Other processes read the file through this descriptor, even after it is deleted."""
        descriptor = self._held.enter_context(Path(file.paths[-1]).open("rb")).fileno()  # noqa: SIM115
        return replace(file, paths=(f"/proc/{os.getpid()}/fd/{descriptor}", *file.paths))

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SetupError(
                f"cannot copy the model's files to {self._cache_dir}: {error}. "
                "--cache-dir chooses another folder."
            ) from error


@contextlib.contextmanager
def _locked(path: Path, mode: int) -> Iterator[None]:
    with path.open("a+b") as file:
        fcntl.flock(file, mode)
        yield


def _remove_unused(snapshots: Path) -> None:
    for lock in snapshots.glob(f"*/{_IN_USE}"):
        with contextlib.suppress(OSError), _locked(lock, fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(lock.parent)
