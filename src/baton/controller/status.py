"""Describes a worker for `GET /cluster` and for the log."""

import socket
from typing import Any

from msgspec.structs import asdict

from baton.cluster.launch.supervisor import SupervisedWorker
from baton.controller.plan.engine import EnginePlan
from baton.protocol.workers import Load, WorkerStatus
from baton.router.worker_state import WorkerState

_FROM_INFO = ("id", "pid", "host", "backend", "isa", "cpus", "ranks", "devices", "url")
_FROM_PLACEMENT = ("cpus", "threads", "devices")


def status_of(
    engine: EnginePlan,
    child: SupervisedWorker | None,
    worker: WorkerState | None,
    load: Load,
    is_local: bool,
) -> WorkerStatus:
    """`child` is given if this process started the worker, and `worker` once it is ready."""
    fields: dict[str, Any] = {"state": "starting", "cpus": (), "threads": 0}
    if worker:
        fields |= {name: getattr(worker.info, name) for name in _FROM_INFO}
        fields.update(state="ready", role=worker.role, threads=worker.threads)
        fields["kv_tokens"] = worker.shape.pool_tokens(load.pages.total)
        fields["speculates"] = worker.info.limits.speculate
    elif child:
        fields["backend"], fields["isa"] = engine.label(child.spec)
        fields.update(pid=child.handle.pid, host=socket.gethostname() if is_local else "")
    if child:  # the spec is more recent than what the worker has reported
        fields.update(id=child.spec.id, role=child.spec.role, ranks=child.spec.ranks)
        if is_local:
            fields |= {name: getattr(child.spec.placement, name) for name in _FROM_PLACEMENT}
    if (worker and worker.draining) or (child and child.retired):
        fields["state"] = "draining"
    return WorkerStatus(**fields, **asdict(load))


def log_line(worker: WorkerStatus) -> str:
    if worker.url:
        engine = f"vLLM at {worker.url}"
    elif worker.backend == "torch":
        where = f"GPU(s) {','.join(worker.devices)}" if worker.devices else worker.isa
        engine = f"{worker.ranks} rank(s) of torch on {where}"
    else:
        engine = f"{worker.threads} thread(s) on {worker.isa} kernels"
    kv = f", KV for {worker.kv_tokens} tokens" if worker.pages.total else ""
    return f"{worker.id}: role {worker.role}, pid {worker.pid}, {engine}{kv}"
