"""The entry point of a worker or of one of its ranks. cluster/launch/processes.py starts it."""

import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable

from baton import log as logs
from baton.cluster.host import topology as host
from baton.errors import SetupError
from baton.ipc import Channel, connect_to_parent
from baton.protocol.workers import WorkerSpec
from baton.worker.ranks import Ranks, follow

_EXIT_SECONDS = 2.5  # more than the KV tiers get to finish writing, less than a supervisor waits


def main(settle: Callable[[WorkerSpec], WorkerSpec]) -> int:
    owner: Channel[WorkerSpec] = connect_to_parent(WorkerSpec)
    if not (message := owner.receive()):
        return 0
    spec, _ = message
    # Pin first, so that every thread inherits the CPUs and memory comes from their NUMA node.
    host.pin(spec.placement.cpus)
    logs.configure(f"{spec.id} rank {spec.rank}" if spec.rank else spec.id, spec.log_format)
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: sys.exit())
    threading.Thread(target=_end_with_owner, args=[owner], daemon=True).start()
    try:
        _work(settle(spec), owner)
    except SetupError as error:
        owner.send(str(error))
        return 1
    except SystemExit:
        pass
    return 0


def _work(spec: WorkerSpec, owner: Channel[WorkerSpec]) -> None:
    if spec.vllm:
        from baton.models.stamp import check_unchanged
        from baton.worker.vllm.worker import serve

        check_unchanged(spec.vllm.model, spec.vllm.stamp)
        serve(spec, spec.vllm)
        return
    with (ranks := Ranks(spec, owner)).running():
        if spec.rank:
            follow(spec)
        else:
            from baton.worker.worker import Worker

            worker = Worker(ranks.spec, ranks.pin)
            signal.signal(signal.SIGTERM, lambda *_: worker.leave())
            # A worker that is stopping already is left to finish its writes.
            signal.signal(signal.SIGHUP, lambda *_: worker.is_stopping or sys.exit())
            worker.run()


def _end_with_owner(owner: Channel[WorkerSpec]) -> None:
    """The owner is the process that started this one. It sends nothing after the spec."""
    owner.listen()
    # A signal unwinds the main thread, which removes any file that is half written.
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGHUP)
    time.sleep(_EXIT_SECONDS)
    os._exit(1)


def run(settle: Callable[[WorkerSpec], WorkerSpec] = lambda spec: spec) -> None:
    """`settle` completes a spec that was written on another host."""
    # The step thread may be in a kernel, and an orderly exit would free the kernel's memory.
    try:
        code = main(settle)
    except Exception:
        logging.getLogger("baton").exception("the worker has failed")
        code = 1
    os._exit(code)


if __name__ == "__main__":
    run()
