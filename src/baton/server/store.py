"""Chooses and opens a process's store of responses.

It is in SQLite with --state-dir, or else on the broker of a NATS cluster, or else in memory. Memory
cannot be shared, so before another process needs it, it moves to a file in shared memory. Each
process that uses that file holds a lock on its folder, and a folder that nobody locks is deleted.
"""

import asyncio
import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from baton.api.auth import users_by_key
from baton.api.openapi import Operation
from baton.api.responses import routes
from baton.api.responses.records import Records
from baton.api.responses.stored import StoredResponses
from baton.config.settings import Settings
from baton.errors import SetupError
from baton.frontend.services import Services
from baton.protocol.credentials import derive
from baton.protocol.sequence import OPERATOR
from baton.store.base import Limits, Store
from baton.store.memory import MemoryStore
from baton.store.sqlite import FILE_NAME, SqliteStore

_SHARED_FOLDER = "_BATON_RESPONSES"  # a variable that child processes and successors inherit
_SHARED_MEMORY = Path("/dev/shm")
_PREFIX = "baton-responses-"


class Responses:
    _stored: StoredResponses | None = None  # only in a frontend
    _sweeping: asyncio.Task[None] | None = None

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._limits = Limits(
            int(settings.response_store_gb * 2**30), settings.response_store_days * 86400
        )
        self._records = Records(MemoryStore(self._limits))
        self._owners: dict[str, str] = {}
        self._locks = contextlib.ExitStack()

    async def open(self) -> None:
        await asyncio.to_thread(_remove_unused_folders)
        self._owners = await asyncio.to_thread(_owners, self._settings)
        folder = self._settings.state_dir
        if not folder and self._settings.broker:
            self._records.store = _on_broker(self._settings, self._limits)
            return
        if not folder and (shared := os.environ.get(_SHARED_FOLDER)):
            with contextlib.suppress(FileNotFoundError):  # all who used it have ended
                self._lock(Path(shared))
                folder = Path(shared)
        if folder:
            await (store := SqliteStore(folder, self._limits)).open()
            self._records.store = store

    async def share(self) -> None:
        """Lets the processes that are started after this call use the same responses."""
        if not isinstance(memory := self._records.store, MemoryStore):
            return
        try:
            # A container's shared memory is often only 64 MB.
            has_room = shutil.disk_usage(_SHARED_MEMORY).free > 2 * self._limits.bytes
            folder = Path(tempfile.mkdtemp("", _PREFIX, _SHARED_MEMORY if has_room else None))
            self._lock(folder)
            self._records.store = store = SqliteStore(folder, self._limits)
            await store.open(memory.contents())
        except (OSError, SetupError) as error:
            self._records.store = memory
            raise SetupError(f"cannot share the stored responses: {error}") from None
        os.environ[_SHARED_FOLDER] = str(folder)

    def operations(self, services: Services) -> list[Operation]:
        self._stored = StoredResponses(services, self._records, self._owners, self._lasts)
        return routes.operations(self._stored)

    def start(self) -> None:
        """Begins to adopt background responses. Call it when the models are ready."""
        assert self._stored
        self._sweeping = asyncio.create_task(self._stored.sweep())

    async def finish(self) -> None:
        """Hands on the background responses, and waits for the streams that are open."""
        if self._stored:
            await self._stored.finish()

    async def close(self) -> None:
        if self._sweeping:
            self._sweeping.cancel()
        if self._stored:
            await self._stored.close()
        await self._records.store.close()
        self._locks.close()
        _remove_unused_folders()

    def _lasts(self) -> bool:
        return not isinstance(self._records.store, MemoryStore)

    def _lock(self, folder: Path) -> None:
        self._locks.callback(os.close, descriptor := os.open(folder, os.O_DIRECTORY))
        fcntl.flock(descriptor, fcntl.LOCK_SH)


@contextlib.asynccontextmanager
async def open_responses(settings: Settings) -> AsyncIterator[Responses]:
    """`settings` has the cluster token that is in use."""
    responses = Responses(settings)
    try:
        await responses.open()
        yield responses
    finally:
        await responses.close()


def _owners(settings: Settings) -> dict[str, str]:
    """Each user's name in the store. It depends on the key alone, not on its place in the list."""
    users = users_by_key(settings.api_key)
    owners = {user: derive(key, b"owner of responses").hex()[:32] for key, user in users.items()}
    return owners or {OPERATOR: "anyone"}


def _on_broker(settings: Settings, limits: Limits) -> Store:
    from baton.cluster.nats.connection import NatsConnection, read_options
    from baton.cluster.nats.responses import NatsStore

    assert settings.broker
    assert settings.cluster_token
    connection = NatsConnection(settings.broker, read_options(settings.nats_options))
    return NatsStore(connection, settings.cluster_token, settings.namespace, limits)


def _remove_unused_folders() -> None:
    """Also removes those of servers that were killed. A folder gets its file only once locked."""
    for parent in (_SHARED_MEMORY, Path(tempfile.gettempdir())):
        for folder in parent.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
                opened.callback(os.close, descriptor := os.open(folder, os.O_DIRECTORY))
                if os.fstat(descriptor).st_uid == os.getuid() and (folder / FILE_NAME).exists():
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(folder)
