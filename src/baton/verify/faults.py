"""The faults, one at a time. After each, the pools are brought back to their sizes.

The seed fixes the kinds, their order and the rests between them. Which worker is busy, and at which
token it is struck, is up to the machine.
"""

import asyncio
import random
import signal
import time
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

_SETTLE_SECONDS = 900.0
_POLL_SECONDS = 0.05
_STALL_SECONDS = 0.5
# A prefill worker is often idle. After so long, any busy worker will do.
_AIM_SECONDS = 2.0


class Faults:
    def __init__(
        self, server: PrivateServer, client: Client, users: Users, findings: Findings
    ) -> None:
        self._server = server
        self._client = client
        self._users = users
        self._findings = findings

    async def run(self, draw: random.Random, seconds: float) -> None:
        """For so long, and in any case until there has been one of each kind."""
        end, rest = time.monotonic() + seconds, min(1.0, seconds / 40)
        while True:
            for kind in draw.sample(KINDS, len(KINDS)):
                if time.monotonic() > end and len(self._findings.faults) == len(KINDS):
                    return
                if draw.random() < 0.5:
                    await self._client.post("/reset_prefix_cache")
                await asyncio.sleep(rest * draw.uniform(0.5, 1.5))
                victim = await self._aim("prefill" if draw.random() < 0.25 else "decode")
                self._findings.faults[kind] += 1
                self._findings.latest_fault = kind
                await self._strike(kind, victim, draw.random() < 0.5, rest)
                # Three deaths with no token between would rightly fail a request.
                recovered = time.monotonic()
                while not self._users.have_progressed(recovered):  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)

    async def _aim(self, role: Role) -> WorkerStatus:
        patience = time.monotonic() + _AIM_SECONDS
        while True:
            listed = await self._settle(SIZES)
            late = time.monotonic() > patience
            if busy := [w for w in listed if w.running and (late or w.role == role)]:
                return max(busy, key=lambda worker: worker.running)
            await asyncio.sleep(_POLL_SECONDS)

    async def _strike(self, kind: Kind, victim: WorkerStatus, coin: bool, rest: float) -> None:
        route = f"/cluster/workers/{victim.id}"
        match kind:
            case "kill" | "freeze" | "sigterm":
                numbers = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}
                self._server.signal(victim.pid, numbers.get(kind, signal.SIGTERM))
                await self._settle(SIZES, gone=victim.id)
            case "stall":
                self._server.signal(victim.pid, signal.SIGSTOP)
                await asyncio.sleep(_STALL_SECONDS)
                self._server.signal(victim.pid, signal.SIGCONT)
            case "drain":
                await self._client.post(f"{route}/drain")
                await self._settle({}, gone=victim.id)
                await self._scale(SIZES)
            case "role":
                other = "both" if coin else "decode"
                role = "prefill" if victim.role == "decode" else other
                await self._client.post(f"{route}/role", {"role": role})
                await asyncio.sleep(rest)
                await self._scale(SIZES)
            case "scale":
                await self._scale(SIZES | {"decode": SIZES["decode"] + (1 if coin else -1)})
                await asyncio.sleep(rest)
                await self._scale(SIZES)

    async def _scale(self, sizes: dict[Role, int]) -> None:
        await self._client.post("/cluster/scale", sizes)
        await self._settle(sizes)

    async def _settle(self, sizes: dict[Role, int], gone: str | None = None) -> list[WorkerStatus]:
        return await pools.settle(self._client, sizes, _SETTLE_SECONDS, gone)
