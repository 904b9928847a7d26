"""Injects faults, one at a time. After each, the pools are brought back to their sizes.

The seed fixes the kinds of fault, their order and the pauses between them. Which worker is hit, and
at which token, depends on timing.
"""

import asyncio
import random
import signal
import time
from dataclasses import dataclass
from typing import Literal, get_args

from baton.bench.client import Client
from baton.protocol.workers import Role, WorkerStatus
from baton.verify import pools
from baton.verify.findings import Findings
from baton.verify.server import PrivateServer
from baton.verify.users import Users

Kind = Literal["kill", "freeze", "stall", "drain", "sigterm", "role", "scale"]
KINDS: tuple[Kind, ...] = get_args(Kind)
SIZES: dict[Role, int] = {"prefill": 1, "decode": 2, "both": 0}
# A fault may add one: a larger pool, or the successor of a worker that is still draining.
MOST_WORKERS = sum(SIZES.values()) + 1

_SETTLE_SECONDS = 900.0
_POLL_SECONDS = 0.05
_STALL_SECONDS = 0.5
# A prefill worker is often idle. After waiting this long for a busy one, any busy worker will do.
_VICTIM_SECONDS = 2.0


@dataclass
class Faults:
    server: PrivateServer
    client: Client
    users: Users
    findings: Findings

    async def run(self, draw: random.Random, seconds: float) -> None:
        """Injects faults for `seconds`, and in any case until there has been one of each kind."""
        end, rest = time.monotonic() + seconds, min(1.0, seconds / 40)
        while True:
            for kind in draw.sample(KINDS, len(KINDS)):
                if time.monotonic() > end and len(self.findings.faults) == len(KINDS):
                    return
                if draw.random() < 0.5:
                    await self.client.post("/reset_prefix_cache")
                await asyncio.sleep(rest * draw.uniform(0.5, 1.5))
                victim = await self._choose_victim("prefill" if draw.random() < 0.25 else "decode")
                self.findings.faults[kind] += 1
                self.findings.latest_fault = kind
                await self._inject(kind, victim, draw.random() < 0.5, rest)
                # Wait for progress: three deaths with no token between rightly fail a request.
                recovered = time.monotonic()
                while not self.users.have_progressed(recovered):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    async def _choose_victim(self, role: Role) -> WorkerStatus:
        patience = time.monotonic() + _VICTIM_SECONDS
        while True:
            listed = await self._settle(SIZES)
            late = time.monotonic() > patience
            if busy := [w for w in listed if w.running and (late or w.role == role)]:
                return max(busy, key=lambda worker: worker.running)
            await asyncio.sleep(_POLL_SECONDS)

    async def _inject(self, kind: Kind, victim: WorkerStatus, coin: bool, rest: float) -> None:
        route = f"/cluster/workers/{victim.id}"
        match kind:
            case "kill" | "freeze" | "sigterm":
                numbers = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
                self.server.signal(victim.pid, numbers.get(kind, signal.SIGTERM))
                await self._settle(SIZES, gone=victim.id)
            case "stall":
                self.server.signal(victim.pid, signal.SIGSTOP)
                await asyncio.sleep(_STALL_SECONDS)
                self.server.signal(victim.pid, signal.SIGCONT)
            case "drain":
                await self.client.post(f"{route}/drain")
                await self._settle({}, gone=victim.id)
                await self._scale(SIZES)
            case "role":
                other = "both" if coin else "decode"
                role = "prefill" if victim.role == "decode" else other
                await self.client.post(f"{route}/role", {"role": role})
                await asyncio.sleep(rest)
                await self._scale(SIZES)
            case "scale":
                await self._scale(SIZES | {"decode": SIZES["decode"] + (1 if coin else -1)})
                await asyncio.sleep(rest)
                await self._scale(SIZES)

    async def _scale(self, sizes: dict[Role, int]) -> None:
        await self.client.post("/cluster/scale", sizes)
        await self._settle(sizes)

    async def _settle(self, sizes: dict[Role, int], gone: str | None = None) -> list[WorkerStatus]:
        return await pools.settle(self.client, sizes, _SETTLE_SECONDS, gone)
