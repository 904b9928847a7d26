"""The entry point of the processor's process. preparer.py has the other side.

Its standard input is a socket, and it ends when that closes, however the frontend ends.
"""

import json
import os
import socket
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from msgspec.structs import replace

from baton.errors import RequestError, SetupError
from baton.media.processor.messages import (
    THREADS,
    Kind,
    Link,
    Prepared,
    ProcessRequest,
    Ready,
    Refused,
    Setup,
    Unable,
)
from baton.protocol.media import Item

Prepare = Callable[[Kind, bytes, bytes, Any, dict[str, Any]], Item]
_NICENESS = 10


def serve(load: Callable[[Setup], tuple[Ready, Prepare]]) -> None:
    link: Link[Any] = Link(socket.socket(fileno=os.dup(sys.stdin.fileno())), Setup | ProcessRequest)
    frames: SimpleQueue[tuple[Any, bytes]] = SimpleQueue()  # the frontend sends THREADS at most

    def listen() -> None:
        while frame := link.receive():
            frames.put(frame)
            del frame
        os._exit(0)

    def work() -> None:
        while True:
            link.send(*_answer(prepare, *frames.get()))

    threading.Thread(target=listen, daemon=True).start()
    try:
        ready, prepare = load(frames.get()[0])
    except (SetupError, RequestError) as error:
        link.send(Unable(str(error)))
        return
    except Exception as error:
        link.send(Unable(f"the model's media processor cannot be loaded: {error!r}"))
        return
    os.nice(_NICENESS)  # only now, so that it starts as fast as the workers do
    for _ in range(THREADS - 1):
        threading.Thread(target=work, daemon=True).start()
    link.send(ready)
    work()


def _answer(
    prepare: Prepare, order: ProcessRequest, data: bytes
) -> tuple[Prepared | Refused, bytes]:
    try:
        item = prepare(order.kind, data, order.key, order.detail, json.loads(order.options))
    except RequestError as error:
        return Refused(order.number, str(error), error.status, error.param, error.code), b""
    except Exception as error:  # decoders and processors fail in any way on what they dislike
        return Refused(order.number, f"it cannot be processed: {error!r:.300}"), b""
    return Prepared(order.number, replace(item, payload=b"")), item.payload


def _load(setup: Setup) -> tuple[Ready, Prepare]:
    from baton.media.processor.processor import Processor

    processor = Processor(Path(setup.folder), setup.limits, json.loads(setup.defaults))
    return Ready(processor.placeholders, processor.reserved), processor.prepare


if __name__ == "__main__":
    serve(_load)
