"""The process that is a frontend's Ray driver. ray_launcher.py has the other side.

It ends when its socket closes, and so with the frontend, however that ends. Its groups and actors
are not detached, so Ray removes them even if this process is killed too.
"""

import asyncio
import contextlib
import logging
import os
import queue
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Coroutine
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.cluster.ray.actor import WorkerActor
from baton.cluster.ray.groups import Group, Groups
from baton.cluster.ray.messages import (
    Connected,
    Ended,
    FromDriver,
    Job,
    Logged,
    Note,
    Refused,
    Reserve,
    Reserved,
    Share,
    Start,
    Started,
    Stop,
    ToDriver,
)
from baton.cluster.ray.slices import Slice
from baton.errors import SetupError
from baton.protocol.workers import Part, WorkerSpec

_ACTOR_SECONDS = 120.0
_FAREWELL_SECONDS = 1.0
_CAUSE_SECONDS = 0.3  # for a slice's other nodes to say what they saw
_ENDING_SECONDS = 2.5
_EXIT_SECONDS = 10.0
_LINE_BYTES = 1 << 16
# Nothing of Baton's goes through the object store, and this is about the least that Ray takes.
_STORE_BYTES = 80 << 20
_Actor: Any = ray.remote(WorkerActor)


class Driver:
    def __init__(self, frontend: socket.socket) -> None:
        self._frontend = frontend
        self._lines = frontend.makefile("rb")
        self._job = msgspec.json.decode(self._lines.readline(), type=Job)
        # Bounded by the seats: each is started and stopped once before it is heard to have ended.
        self._orders: queue.SimpleQueue[ToDriver | None] = queue.SimpleQueue()
        self._is_connected = False
        self._keeping: dict[str, asyncio.Task[str]] = {}
        self._running: dict[str, Any] = {}  # the actors whose workers have been started

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        try:
            _connect(self._job)
        except Exception as error:  # Ray's have nothing narrower in common
            action = f"join Ray at {self._job.address}" if self._job.address else "start Ray"
            self._tell(Refused(f"cannot {action}: {_gist(error)}"))
            return
        self._is_connected = True
        # A SIGTERM to a whole service must leave the frontend its workers while it finishes.
        signal.signal(signal.SIGTERM, lambda *_: None)
        asyncio.new_event_loop().run_until_complete(self._serve())
        ray.shutdown()

    def _listen(self) -> None:
        with contextlib.suppress(OSError, msgspec.DecodeError):  # it died in mid-sentence
            for line in self._lines:
                self._orders.put(msgspec.json.decode(line, type=ToDriver))
        self._orders.put(None)
        time.sleep(_EXIT_SECONDS * self._is_connected)  # a call to Ray may never return
        _exit()

    def _tell(self, message: FromDriver) -> None:
        with contextlib.suppress(OSError):
            self._frontend.sendall(message.line())

    async def _serve(self) -> None:
        groups = Groups(self._job, lambda level, text: self._tell(Note(level, text)))
        self._tell(Connected(ray.util.get_node_ip_address()))  # type: ignore[no-untyped-call]
        tasks: set[asyncio.Task[Any]] = set()

        def begin(work: Coroutine[Any, Any, None]) -> None:
            tasks.add(task := asyncio.create_task(work))
            task.add_done_callback(tasks.discard)

        while order := await asyncio.to_thread(self._orders.get):
            match order:
                case Reserve():
                    begin(self._reserve(groups, order.slices))
                case Start():
                    keeping = asyncio.create_task(self._keep(groups, order.spec))
                    self._keeping[order.spec.id] = keeping
                    begin(self._report(order.spec.id, keeping))
                case Stop():
                    self._stop(order.worker, order.at_once)
        for at_once in (False, True):
            for worker in self._keeping:
                self._stop(worker, at_once)
            if tasks:
                await asyncio.wait(tasks, timeout=_ENDING_SECONDS)
        groups.close()

    def _stop(self, worker: str, at_once: bool) -> None:
        if worker in self._running and not at_once:
            self._running[worker].end.remote()
        elif (keeping := self._keeping.get(worker)) and not keeping.cancelling():
            keeping.cancel()

    async def _reserve(self, groups: Groups, slices: list[int]) -> None:
        try:
            await groups.reserve(slices)
        except Exception as error:
            self._tell(Refused(_gist(error)))
        else:
            self._tell(Reserved())

    async def _report(self, worker: str, keeping: asyncio.Task[str]) -> None:
        try:
            how = await keeping
        except asyncio.CancelledError:
            how = "it was stopped"
        except Exception as error:
            how = _gist(error)
        del self._keeping[worker]
        self._tell(Ended(worker, how))

    async def _keep(self, groups: Groups, spec: WorkerSpec) -> str:
        """Returns how the worker ended, once its group is free again."""
        group = await groups.claim(spec.id, spec.ranks)
        try:
            return await self._act(spec, group)
        except (RayError, TimeoutError) as error:
            return _loss(error, group.address)
        finally:
            groups.release(group)  # which ends the actor

    async def _act(self, spec: WorkerSpec, group: Group) -> str:
        """There is an actor on each node that has ranks. The end of any is the worker's."""
        parts = list(group.bundles.values())
        if len(parts) > 1 and spec.backend != "torch":
            text = (
                f"the slice of {spec.id} spans {len(parts)} nodes, but the native back end is one "
                f"process: it uses the {parts[0]} on {group.address}, and the rest is idle"
            )
            self._tell(Note(logging.WARNING, text))
            del parts[1:]
        actors = [_create(group, index, part) for index, part in enumerate(parts)]
        specs = [spec]
        if len(parts) > 1:
            async with asyncio.timeout(_ACTOR_SECONDS):
                port = await actors[0].reserve_port.remote()
            specs = _divide(spec, parts, f"{group.address}:{port}")
        holding = [
            asyncio.create_task(self._hold(*each))
            for each in zip(actors, specs, group.shares, strict=False)
        ]
        try:
            await asyncio.wait(holding, return_when="FIRST_COMPLETED")
            ended, _ = await asyncio.wait(holding, timeout=_CAUSE_SECONDS)
            return "; ".join(task.result() for task in holding if task in ended)
        finally:
            for task in holding:
                task.cancel()
            await asyncio.wait(holding)

    async def _hold(self, actor: Any, spec: WorkerSpec, share: Share) -> str:
        """Returns how its process ended."""
        try:
            how = await self._run(actor, spec, share)
        except (RayError, TimeoutError) as error:
            return _loss(error, share.address)
        if spec.rank and not how.startswith("its rank "):
            how = f"its rank {spec.rank} has ended: {how}"
        return f"{how} (on the Ray node {share.address})"

    async def _run(self, actor: Any, spec: WorkerSpec, share: Share) -> str:
        arguments = [*self._job.arguments, msgspec.json.encode(share).decode()]
        async with asyncio.timeout(_ACTOR_SECONDS):
            pid = await actor.start.remote(
                msgspec.json.encode(spec), arguments, self._job.environment, bool(share.devices)
            )
        if spec.rank == 0:
            self._running[spec.id] = actor
            self._tell(Started(spec.id, pid))
        seq = asyncio.create_task(self._relay_log(actor))
        try:
            how: str = await actor.wait.remote()
            return how
        finally:
            if spec.rank == 0:
                del self._running[spec.id]
            # One that is frozen would not notice the end of its actor.
            with contextlib.suppress(RayError, TimeoutError):
                async with asyncio.timeout(_FAREWELL_SECONDS):
                    await actor.kill.remote()
                    await seq
            seq.cancel()

    async def _relay_log(self, actor: Any) -> None:
        """Ray's own forwarding would add prefixes to lines of JSON, and lose the last ones."""
        rest = b""
        with contextlib.suppress(RayError):
            while more := await actor.read_log.remote():
                rest += more
                if end := len(rest) if len(rest) > _LINE_BYTES else rest.rfind(b"\n") + 1:
                    self._tell(Logged(rest[:end].decode(errors="replace")))
                    rest = rest[end:]
        if rest:
            self._tell(Logged(rest.decode(errors="replace") + "\n"))


def _create(group: Group, bundle: int, part: Slice) -> Any:
    where = PlacementGroupSchedulingStrategy(group.placement, placement_group_bundle_index=bundle)
    options = {"num_cpus": part.cpus, "num_gpus": part.gpus, "scheduling_strategy": where}
    return _Actor.options(**options, resources={"TPU": part.tpus} if part.tpus else {}).remote()


def _divide(spec: WorkerSpec, parts: list[Slice], meeting: str) -> list[WorkerSpec]:
    """The spec of each node's first rank. Every rank has as many CPUs."""
    cpus, first, specs = sum(part.cpus for part in parts) // spec.ranks, 0, []
    for count in (part.cpus // cpus for part in parts):
        specs.append(replace(spec, rank=first, part=Part(first, count, meeting)))
        first += count
    return specs


def _connect(job: Job) -> None:
    if job.address:
        host, _, port = job.address.rpartition(":")
        if port.isdigit() and host not in ("localhost", "127.0.0.1"):  # Ray rewrites those two
            socket.create_connection((host.strip("[]"), int(port)), 10).close()  # Ray would retry
        ray.init(job.address, log_to_driver=False)
        return
    ray.init(
        "local",
        num_cpus=job.local_cpus,
        object_store_memory=_STORE_BYTES,
        include_dashboard=False,
        log_to_driver=False,
    )


def _loss(error: RayError | TimeoutError, address: str) -> str:
    if isinstance(error, RayError):
        return f"its Ray actor on {address} was lost: {_gist(error)}"
    return f"Ray started no actor on {address} in {_ACTOR_SECONDS:.0f} s"


def _gist(error: Exception) -> str:
    """Ray's messages hold whole tracebacks, which end with the cause."""
    if isinstance(error, SetupError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1] if lines else type(error).__name__


def _exit() -> None:
    """It leads a process group, which holds whatever is left of a cluster that it started."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    try:
        _frontend = socket.socket(fileno=int(sys.argv[1]))
        _frontend.set_inheritable(False)
        Driver(_frontend).run()
    except BaseException:
        traceback.print_exc()
    _exit()
