"""A worker as /cluster and the log show it."""

import socket

from msgspec.structs import asdict

from baton.cluster.launch.supervisor import SupervisedWorker
from baton.controller.plan.plan import LaunchPlan
from baton.protocol.model import PAGE_TOKENS
from baton.protocol.workers import Load, WorkerStatus
from baton.router.worker_state import WorkerState


def status_of(
    plan: LaunchPlan,
    name: str,
    child: SupervisedWorker | None,
    worker: WorkerState | None,
    load: Load,
    *,
    is_local: bool,
) -> WorkerStatus:
    """It has a seat if this process keeps it, and is a member once it is ready."""
    placed = child.spec.placement if child and is_local else None
    if worker:
        info = worker.info
        return WorkerStatus(
            id=name,
            role=child.spec.role if child else worker.role,
            state="draining" if worker.draining or (child and child.retired) else "ready",
            pid=info.pid,
            host=info.host,
            backend=info.backend,
            isa=info.isa,
            cpus=placed.cpus if placed else info.cpus,
            threads=placed.threads if placed else worker.threads,
            ranks=child.spec.ranks if child else info.ranks,
            devices=placed.devices if placed else info.devices,
            url=info.url,
            **asdict(load),
        )
    assert child
    backend, isa = plan.label(child.spec)
    return WorkerStatus(
        id=name,
        role=child.spec.role,
        state="draining" if child.retired else "starting",
        pid=child.handle.pid,
        host=socket.gethostname() if is_local else "",
        backend=backend,
        isa=isa,
        cpus=placed.cpus if placed else (),
        threads=placed.threads if placed else 0,
        ranks=child.spec.ranks,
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
