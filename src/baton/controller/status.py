"""A worker as /cluster and the log show it."""

import socket

from msgspec.structs import asdict

from baton.cluster.launch.supervisor import Seat
from baton.controller.plan.plan import Blueprint
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.workers import Load, WorkerStatus
from baton.router.worker_state import Member


def status_of(
    blueprint: Blueprint,
    name: str,
    seat: Seat | None,
    member: Member | None,
    load: Load,
    *,
    is_local: bool,
) -> WorkerStatus:
    """It has a seat if this process keeps it, and is a member once it is ready."""
    placed = seat.spec.placement if seat and is_local else None
    if member:
        info = member.info
        return WorkerStatus(
            id=name,
            role=seat.spec.role if seat else member.role,
            state="draining" if member.draining or (seat and seat.retired) else "ready",
            pid=info.pid,
            host=info.host,
            backend=info.backend,
            isa=info.isa,
            cpus=placed.cpus if placed else info.cpus,
            threads=placed.threads if placed else member.threads,
            ranks=seat.spec.ranks if seat else info.ranks,
            devices=placed.devices if placed else info.devices,
            url=info.url,
            **asdict(load),
        )
    assert seat
    backend, isa = blueprint.label(seat.spec)
    return WorkerStatus(
        id=name,
        role=seat.spec.role,
        state="draining" if seat.retired else "starting",
        pid=seat.handle.pid,
        host=socket.gethostname() if is_local else "",
        backend=backend,
        isa=isa,
        cpus=placed.cpus if placed else (),
        threads=placed.threads if placed else 0,
        ranks=seat.spec.ranks,
        devices=placed.devices if placed else (),
        url="",
        **asdict(load),
    )


def in_words(worker: WorkerStatus) -> str:
    if worker.url:
        engine = f"vLLM at {worker.url}"
    elif worker.backend == "torch":
        where = f"GPU(s) {','.join(worker.devices)}" if worker.devices else worker.isa
        engine = f"{worker.ranks} rank(s) of torch on {where}"
    else:
        engine = f"{worker.threads} thread(s) on {worker.isa} kernels"
    kv = f", KV for {worker.pages.total * PAGE_TOKENS} tokens" if worker.pages.total else ""
    return f"{worker.id}: role {worker.role}, pid {worker.pid}, {engine}{kv}"
