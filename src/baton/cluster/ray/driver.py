"""The entry point of a frontend's Ray driver process, which launcher.py starts.

The driver exits when the frontend does. Its placement groups and actors are not detached, so Ray
removes them even if the driver is killed too.
"""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
import traceback
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.cluster.ray.actor import WorkerActor
from baton.cluster.ray.groups import Group, Groups
from baton.cluster.ray.messages import DriverCalls, Job, LauncherCalls, Share
from baton.cluster.ray.slices import Slice
from baton.errors import SetupError
from baton.ipc import DisconnectedError, Rpc, RpcMessage, connect_to_parent
from baton.protocol.workers import Part, WorkerSpec

_ACTOR_SECONDS = 120.0
_KILL_SECONDS = 1.0
_CAUSE_SECONDS = 0.3  # for a slice's other nodes to report why they ended
_STOP_SECONDS = 2.5
_EXIT_SECONDS = 10.0
_LINE_BYTES = 1 << 16
# Nothing of Baton's goes through the object store, and this is about the least that Ray takes.
_STORE_BYTES = 80 << 20
_Actor: Any = ray.remote(WorkerActor)


class Driver(DriverCalls):
    def __init__(self) -> None:
        self._has_ray = False
        self._opened = asyncio.Event()  # the first workers have room, and a control port to dial
        self._tasks: dict[str, asyncio.Task[str]] = {}  # by worker
        self._running: dict[str, Any] = {}  # the actors whose workers have been started

    async def serve(self) -> None:
        channel = connect_to_parent(RpcMessage)
        self._frontend = Rpc(channel, self)
        channel.ended.add_done_callback(self._exit_soon)
        await self._frontend.closed.wait()
        for at_once in (False, True):
            for worker in self._tasks:
                await self.stop_worker(worker, at_once)
            if self._tasks:
                await asyncio.wait(self._tasks.values(), timeout=_STOP_SECONDS)
        if self._has_ray:
            self._groups.close()
            ray.shutdown()

    def _log(self, level: int, text: str) -> None:
        self._frontend.notify(LauncherCalls.log_message, level, text)

    def _exit_soon(self, _: object) -> None:
        """Runs on the channel's thread, since a call to Ray may block the event loop for ever."""
        time.sleep(_EXIT_SECONDS * self._has_ray)
        _exit()

    async def connect(self, job: Job, first: list[int]) -> None:
        try:
            _connect(job)
            self._job, self._groups, self._has_ray = job, Groups(job, self._log), True
        except Exception as error:  # Ray's errors have no narrower base class
            action = f"join Ray at {job.address}" if job.address else "start Ray"
            raise SetupError(f"cannot {action}: {_cause(error)}") from error
        # A SIGTERM to a whole service must leave the frontend its workers while it finishes.
        signal.signal(signal.SIGTERM, lambda *_: None)
        await self._reserve(first)
        node = ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]
        self._control_address = await self._frontend.call(LauncherCalls.open_control_port, node)
        self._opened.set()

    async def reserve(self, slices: list[int]) -> None:
        await self._opened.wait()
        await self._reserve(slices)

    async def run_worker(self, spec: WorkerSpec) -> str:
        self._tasks[spec.id] = task = asyncio.create_task(self._run_in_group(spec))
        try:
            return await task
        except asyncio.CancelledError:
            return "it was stopped"
        except Exception as error:
            return _cause(error)
        finally:
            del self._tasks[spec.id]

    async def stop_worker(self, worker: str, at_once: bool) -> None:
        if worker in self._running and not at_once:
            self._running[worker].end.remote()
        elif (task := self._tasks.get(worker)) and not task.cancelling():
            task.cancel()

    async def _reserve(self, slices: list[int]) -> None:
        try:
            await self._groups.reserve(slices)
        except Exception as error:
            raise SetupError(_cause(error)) from error

    async def _run_in_group(self, spec: WorkerSpec) -> str:
        await self._opened.wait()
        group = await self._groups.claim(spec.id, spec.ranks)
        try:
            return await self._run_actors(replace(spec, frontends=(self._control_address,)), group)
        except (RayError, TimeoutError) as error:
            return _loss(error, group.address)
        finally:
            self._groups.release(group)  # which ends the actors

    async def _run_actors(self, spec: WorkerSpec, group: Group) -> str:
        """Runs an actor on each node that has ranks. The worker ends when any of them does."""
        parts = list(group.bundles.values())
        if len(parts) > 1 and spec.backend != "torch":
            text = (
                f"the slice of {spec.id} spans {len(parts)} nodes, but the native back end is one "
                f"process: it uses the {parts[0]} on {group.address}, and the rest is idle"
            )
            self._log(logging.WARNING, text)
            del parts[1:]
        actors = [_create(group, index, part) for index, part in enumerate(parts)]
        specs = [spec]
        if len(parts) > 1:
            async with asyncio.timeout(_ACTOR_SECONDS):
                port = await actors[0].reserve_port.remote()
            specs = _divide(spec, parts, f"{group.address}:{port}")
        tasks = [
            asyncio.create_task(self._run_on_node(*each))
            for each in zip(actors, specs, group.shares, strict=False)
        ]
        try:
            await asyncio.wait(tasks, return_when="FIRST_COMPLETED")
            ended, _ = await asyncio.wait(tasks, timeout=_CAUSE_SECONDS)
            return "; ".join(task.result() for task in tasks if task in ended)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _run_on_node(self, actor: Any, spec: WorkerSpec, share: Share) -> str:
        """Returns how the actor's process ended, naming the node."""
        try:
            how = await self._run_process(actor, spec, share)
        except (RayError, TimeoutError) as error:
            return _loss(error, share.address)
        if spec.rank and not how.startswith("its rank "):
            how = f"its rank {spec.rank} has ended: {how}"
        return f"{how} (on the Ray node {share.address})"

    async def _run_process(self, actor: Any, spec: WorkerSpec, share: Share) -> str:
        arguments = [*self._job.arguments, msgspec.json.encode(share).decode()]
        async with asyncio.timeout(_ACTOR_SECONDS):
            pid = await actor.start.remote(
                msgspec.json.encode(spec), arguments, self._job.environment, bool(share.devices)
            )
        if spec.rank == 0:
            self._running[spec.id] = actor
            self._frontend.notify(LauncherCalls.worker_started, spec.id, pid)
        forwarding = asyncio.create_task(self._forward_log(actor))
        try:
            how: str = await actor.wait.remote()
            return how
        finally:
            if spec.rank == 0:
                del self._running[spec.id]
            # A frozen worker would not notice the end of its actor.
            with contextlib.suppress(RayError, TimeoutError):
                async with asyncio.timeout(_KILL_SECONDS):
                    await actor.kill.remote()
                    await forwarding
            forwarding.cancel()

    async def _forward_log(self, actor: Any) -> None:
        """Ray's own forwarding would add prefixes to lines of JSON, and lose the last ones."""
        rest = b""
        with contextlib.suppress(RayError, DisconnectedError):
            while more := await actor.read_log.remote():
                rest += more
                if end := len(rest) if len(rest) > _LINE_BYTES else rest.rfind(b"\n") + 1:
                    lines = rest[:end].decode(errors="replace")
                    await self._frontend.call(LauncherCalls.print_worker_log, lines)
                    rest = rest[end:]
        if rest:
            last_line = rest.decode(errors="replace") + "\n"
            self._frontend.notify(LauncherCalls.print_worker_log, last_line)


def _create(group: Group, bundle: int, part: Slice) -> Any:
    where = PlacementGroupSchedulingStrategy(group.placement, placement_group_bundle_index=bundle)
    options = {"num_cpus": part.cpus, "num_gpus": part.gpus, "scheduling_strategy": where}
    return _Actor.options(**options, resources={"TPU": part.tpus} if part.tpus else {}).remote()


def _divide(spec: WorkerSpec, parts: list[Slice], meeting: str) -> list[WorkerSpec]:
    """The spec of each node's first rank. Every rank has the same number of CPUs."""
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
        return f"its Ray actor on {address} was lost: {_cause(error)}"
    return f"Ray started no actor on {address} in {_ACTOR_SECONDS:.0f} s"


def _cause(error: Exception) -> str:
    """Ray's messages hold whole tracebacks, which end with the cause."""
    if isinstance(error, SetupError):
        return str(error)
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return lines[-1] if lines else type(error).__name__


def _exit() -> None:
    """Kills the driver's process group, which holds what is left of a local cluster."""
    os.killpg(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    try:
        asyncio.new_event_loop().run_until_complete(Driver().serve())
    except BaseException:
        traceback.print_exc()
    _exit()
