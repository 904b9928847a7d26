"""Injects faults, one at a time. After each, the pools are brought back to their sizes.

The seed fixes the kinds of fault, their order and the pauses between them. Which worker is hit, and
at which token, depends on timing.
"""

import asyncio
import contextlib
import random
import signal
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Literal, get_args

import psutil

from baton.bench.client import Client
from baton.protocol.workers import Role, WorkerStatus
from baton.verify import pools
from baton.verify.findings import Findings
from baton.verify.server import PrivateServer
from baton.verify.users import Users

Kind = Literal["kill", "freeze", "stall", "drain", "sigterm", "role", "scale", "frontend"]
KINDS: tuple[Kind, ...] = get_args(Kind)
SIZES: dict[Role, int] = {"prefill": 1, "decode": 2, "both": 0}
# For a model that is not split: one that generates nothing, or is not the first.
UNSPLIT_SIZES: dict[Role, int] = {"both": 2}
# The older one is never killed, so that its memory and descriptors can show a leak.
FRONTENDS = 2
# A fault may add one: a larger pool, or the successor of a worker that is still draining.
MOST_WORKERS = sum(SIZES.values()) + 1

_SETTLE_SECONDS = 900.0
_POLL_SECONDS = 0.05
_STALL_SECONDS = 0.5
# A prefill worker is often idle. After waiting this long for a busy one, any busy worker will do.
# A model that is not split may be too quick to be seen busy, and then any of its workers will do.
_VICTIM_SECONDS = 2.0


@dataclass
class Faults:
    server: PrivateServer
    client: Client
    users: Users
    findings: Findings
    sizes: dict[str, dict[Role, int]]  # of each model's pools

    async def run(self, draw: random.Random, seconds: float) -> None:
        """Injects faults for `seconds`, and in any case until the first model has had each kind.

        By then each other model has had a kill.
        """
        end, rest = time.monotonic() + seconds, min(1.0, seconds / 40)
        first = next(iter(self.sizes))
        faults = [
            (model, kind)
            for model, sizes in self.sizes.items()
            for kind in KINDS
            if (kind != "role" or sizes == SIZES) and (kind != "frontend" or model == first)
        ]
        owed = {(model, kind) for model, kind in faults if model == first or kind == "kill"}
        while owed or time.monotonic() < end:
            for model, kind in draw.sample(faults, len(faults)):
                if time.monotonic() > end and (model, kind) not in owed:
                    continue
                owed.discard((model, kind))
                if draw.random() < 0.5:
                    await self.client.post("/reset_prefix_cache")
                await asyncio.sleep(rest * draw.uniform(0.5, 1.5))
                role: Role = "prefill" if draw.random() < 0.25 else "decode"
                victim = await self._choose_victim(model, role)
                self.findings.faults[kind] += 1
                self.findings.latest_fault = kind
                await self._inject(kind, victim, draw.random() < 0.5, rest)
                # Wait for progress: three deaths with no token between rightly fail a request.
                recovered = time.monotonic()
                while not self.users.have_progressed(recovered):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    async def _choose_victim(self, model: str, role: Role) -> WorkerStatus:
        patience = time.monotonic() + _VICTIM_SECONDS
        while True:
            listed = await self._settle(model, self.sizes[model])
            late = time.monotonic() > patience
            if busy := [w for w in listed if w.running and (late or w.role in (role, "both"))]:
                return max(busy, key=lambda worker: worker.running)
            if late and self.sizes[model] != SIZES:
                return listed[0]
            await asyncio.sleep(_POLL_SECONDS)

    async def _inject(self, kind: Kind, victim: WorkerStatus, coin: bool, rest: float) -> None:
        route, model = f"/cluster/workers/{victim.id}", victim.model
        sizes = self.sizes[model]
        match kind:
            case "kill" | "freeze" | "sigterm":
                numbers = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
                self.server.signal(victim.pid, numbers.get(kind, signal.SIGTERM))
                await self._settle(model, sizes, gone=victim.id)
            case "stall":
                self.server.signal(victim.pid, signal.SIGSTOP)
                await asyncio.sleep(_STALL_SECONDS)
                self.server.signal(victim.pid, signal.SIGCONT)
            case "drain":
                await self.client.post(f"{route}/drain")
                await self._settle(model, {}, gone=victim.id)
                await self.scale(model, sizes)
            case "role":
                other = "both" if coin else "decode"
                role = "prefill" if victim.role == "decode" else other
                await self.client.post(f"{route}/role", {"role": role})
                await asyncio.sleep(rest)
                await self.scale(model, sizes)
            case "scale":
                pool = max(sizes, key=sizes.__getitem__)
                await self.scale(model, sizes | {pool: sizes[pool] + (1 if coin else -1)})
                await asyncio.sleep(rest)
                await self.scale(model, sizes)
            case "frontend":
                with self.users.losing_frontend():
                    async with self.without_younger_frontend():
                        pass

    @contextlib.asynccontextmanager
    async def without_younger_frontend(self) -> AsyncIterator[None]:
        """Kills that frontend, and waits after the block until it has been replaced."""
        victim = (await self.frontends())[-1]
        await self.server.kill(victim)
        yield
        await pools.settle_frontends(self.client, FRONTENDS, _SETTLE_SECONDS, gone=victim.pid)

    async def frontends(self) -> list[psutil.Process]:
        """The frontends' processes, oldest first."""
        pids = await pools.settle_frontends(self.client, FRONTENDS, _SETTLE_SECONDS)
        return sorted(self.server.members(pids), key=lambda each: (each.create_time(), each.pid))

    async def scale(self, model: str, sizes: dict[Role, int]) -> None:
        await self.client.post(
            "/cluster/scale", dict[str, object]([("model", model), *sizes.items()])
        )
        await self._settle(model, sizes)

    async def _settle(
        self, model: str, sizes: dict[Role, int], gone: str | None = None
    ) -> list[WorkerStatus]:
        return await pools.settle(self.client, sizes, _SETTLE_SECONDS, gone, model)
