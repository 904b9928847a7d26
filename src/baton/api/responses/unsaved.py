"""`Unsaved`: the responses that were answered with `store: false`, because the store failed them.

A request that leaves `store` out is stored if that is possible, and is answered even if it is not.
"""

import logging
from collections import deque

from baton.store.base import EXPIRY_BATCH, Store, StoreError

log = logging.getLogger(__name__)

# The first ones are kept, since only those that ran as an outage began can be partly written.
_MAX_IDS = 8192


class Unsaved:
    def __init__(self) -> None:
        self._ids = deque[str]()
        self._logged: set[str | None] = set()

    def add(self, id: str, error: StoreError | None) -> None:
        """`error` is None if the response has gone from a store that works."""
        if len(self._ids) < _MAX_IDS:
            self._ids.append(id)
        if error and error.code not in self._logged:
            self._logged.add(error.code)
            log.warning(
                "the store of responses %s; meanwhile, a request that leaves `store` out "
                "is answered with `store: false`",
                error.problem,
            )

    async def delete_from(self, store: Store) -> None:
        """Removes whatever was written of them, so that `store: false` is true."""
        for _ in range(min(len(self._ids), EXPIRY_BATCH)):
            await store.delete(self._ids[0])
            self._ids.popleft()
