"""Middleware for a real vLLM, which writes its exchanges and KV events to $VLLM_RECORD/PID.

It runs in vLLM's environment. tests/support/vllm_recording.py makes a recording of what it writes.
"""

import base64
import itertools
import json
import os
import sys
import threading
import time
from pathlib import Path

import zmq


class Tap:
    def __init__(self, app):
        self._app = app
        self._numbers = itertools.count()
        self._file = Path(os.environ["VLLM_RECORD"], str(os.getpid())).open("ab", buffering=0)  # noqa: SIM115
        if "--kv-events-config" in sys.argv:
            config = json.loads(sys.argv[sys.argv.index("--kv-events-config") + 1])
            threading.Thread(target=self._follow, args=[config], daemon=True).start()

    async def __call__(self, scope, receive, send):
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        number = next(self._numbers)
        self._write(number=number, route=f"{scope['method']} {scope['path']}", time=time.time())

        async def tapped_receive():
            message = await receive()
            self._write(number=number, request=message.get("body", b"").decode())
            return message

        async def tapped_send(message):
            await send(message)
            if "status" in message:
                kind = dict(message["headers"]).get(b"content-type", b"").decode()
                self._write(number=number, status=message["status"], type=kind)
            else:
                reply, more = message.get("body", b"").decode(), message.get("more_body")
                self._write(number=number, reply=reply, whole=not more)

        # Compressed metrics could not be read.
        scope["headers"] = [each for each in scope["headers"] if each[0] != b"accept-encoding"]
        return await self._app(scope, tapped_receive, tapped_send)

    def _follow(self, config):
        asker, wanted = zmq.Context().socket(zmq.DEALER), 0
        asker.connect(config["replay_endpoint"].replace("*", "127.0.0.1"))
        while True:
            asker.send_multipart([b"", wanted.to_bytes(8)])
            while (frames := asker.recv_multipart())[-1]:
                self._write(events=base64.b64encode(frames[-1]).decode())
                wanted += 1

    def _write(self, **fields):
        self._file.write(json.dumps(fields).encode() + b"\n")
