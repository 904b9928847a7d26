"""Runs a worker's pulls, of pages and of embeddings, each on a thread of its own."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from baton.engine.cache.pulls import Fetch
from baton.engine.engine import Engine
from baton.engine.media.inputs import EmbeddingFetch
from baton.protocol.model import PAGE_TOKENS, Fingerprint
from baton.protocol.pages import pages_for
from baton.transfer.arena import Arena
from baton.transfer.selection import Transports
from baton.transfer.store import Store
from baton.transfer.taker import Taker
from baton.transfer.wire import Denial, TransferError

log = logging.getLogger(__name__)


class Transfers:
    """Call its methods with the worker's lock held. Its threads take the lock by `changing`."""

    def __init__(
        self,
        pages: Store,
        fingerprint: Fingerprint,
        transports: Transports,
        changing: Callable[[], AbstractContextManager[Engine]],
        start_thread: Callable[..., None],
    ) -> None:
        self._pages = pages
        self._digest, self._media_digest = fingerprint.digest(), fingerprint.media_digest()
        self._block_bytes = fingerprint.config.embedding_block_bytes
        self._transports = transports
        self._changing = changing
        self._start_thread = start_thread
        self._takers: dict[Fetch | EmbeddingFetch, Taker] = {}

    def fetch(self, fetch: Fetch) -> None:
        taker = Taker(self._transports, fetch.source, self._pages, self._digest, fetch.selection)
        self._takers[fetch] = taker
        self._start_thread("baton-pull", self._fetch, fetch, taker)

    def fetch_embeddings(self, fetch: EmbeddingFetch) -> None:
        arena = Arena(pages_for(fetch.rows), self._block_bytes, shared=False)
        taker = Taker(self._transports, fetch.source, arena, self._media_digest)
        self._takers[fetch] = taker
        self._start_thread("baton-pull", self._fetch_embeddings, fetch, taker, arena.memory)

    def abandon(self, pull: Fetch | EmbeddingFetch) -> None:
        if taker := self._takers.pop(pull, None):
            taker.abandon()

    def close(self) -> None:
        for pull in list(self._takers):
            self.abandon(pull)

    def _fetch(self, fetch: Fetch, taker: Taker) -> None:
        with self._noting_failure(fetch):
            for rows in taker.pull(0, fetch.pages):
                with self._changing() as engine:
                    engine.fetched(fetch, rows // PAGE_TOKENS, taker.seconds)
        with self._changing() as engine:
            self._takers.pop(fetch, None)
            engine.fetch_ended(fetch)

    def _fetch_embeddings(self, fetch: EmbeddingFetch, taker: Taker, memory: memoryview) -> None:
        with self._noting_failure(fetch):
            for rows in taker.pull(0, list(range(pages_for(fetch.rows)))):
                with self._changing() as engine:
                    engine.encoder_inputs.fill(fetch, rows, memory)
        with self._changing() as engine:
            self._takers.pop(fetch, None)
            engine.encoder_inputs.stopped(fetch)

    @contextmanager
    def _noting_failure(self, pull: Fetch | EmbeddingFetch) -> Iterator[None]:
        try:
            yield
        except TransferError as error:
            if pull in self._takers:
                # A lease ends in the ordinary way when a sequence's first token is its last.
                level = logging.DEBUG if isinstance(error, Denial) else logging.INFO
                log.log(level, "a pull stopped, and what it lacks will be recomputed: %s", error)
