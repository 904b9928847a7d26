"""Stands in for `vllm serve`, and answers only what a real one was recorded answering.

A reply that was cut short stops at the same place, and waits for its client to leave.
"""

import argparse
import asyncio
import base64
import contextlib
import json
import os
import re
import sys
import threading
from collections import Counter
from pathlib import Path

import zmq
from aiohttp import web

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support.vllm_recording import items_of, load, plain

# Baton routes by how fast it finds a server to be. Instant answers would leave that to noise.
SECONDS_PER_PROMPT_TOKEN = 0.0005


class Replay:
    def __init__(self, arguments):
        self._exchanges, self._arguments = load(), arguments
        self._events = json.loads(arguments.kv_events_config or "null")
        self._running, self._batches, self._repeats = 0, [], Counter()
        self._has = {
            "POST /reset_prefix_cache": "VLLM_SERVER_DEV_MODE" in os.environ,
            "POST /start_profile": bool(arguments.profiler_config),
        }
        if self._events:
            self._publisher = zmq.Context.instance().socket(zmq.PUB)
            endpoint = self._events["endpoint"]
            attach = self._publisher.bind if "*" in endpoint else self._publisher.connect
            attach(endpoint)
            threading.Thread(target=self._replay_events, daemon=True).start()

    async def answer(self, request):
        route, body = f"{request.method} {request.path}", await request.text()
        wanted = plain(body)
        found = [e for e in self._exchanges if (e["route"], e["request"]) == (route, wanted)]
        found = [e for e in found if (e["status"] != 404) == self._has.get(route, True)]
        if not found:
            message = f"no such exchange was recorded: {route} {body[:2000]}"
            return web.json_response({"error": {"message": message}}, status=400)
        exchange = found[min(self._repeats[body], len(found) - 1)]
        self._repeats[body] += 1
        if route == "POST /v1/completions":
            await asyncio.sleep(len(json.loads(body).get("prompt", ())) * SECONDS_PER_PROMPT_TOKEN)
        for batch in exchange.get("events", []):
            self._publish(base64.b64decode(batch), exchange.get("items", []), items_of(body))
        response = web.StreamResponse(status=exchange["status"])
        response.headers["content-type"] = exchange["type"]
        await response.prepare(request)
        await response.write(self._as_now(route, exchange["reply"]).encode())
        if not exchange.get("whole"):
            self._running += 1
            try:
                await asyncio.Event().wait()
            finally:
                self._running -= 1
        return response

    def _as_now(self, route, reply):
        """What depends on this server's own flags and state."""
        if route == "GET /metrics":
            return re.sub(r"(num_requests_running\{.*\}) \S+", rf"\1 {self._running}", reply)
        if route == "GET /kv_event_sources":
            source = json.loads(reply)["0"] | self._events
            return json.dumps({"0": source})
        if route == "GET /v1/models":
            cards = json.loads(reply)
            cards["data"][0]["root"] = self._arguments.model
            return json.dumps(cards)
        return reply

    def _publish(self, payload, recorded, items):
        for former, item in zip(recorded, items, strict=True):
            payload = payload.replace(former.encode(), item.encode())
        if self._events:
            self._batches.append([b"", len(self._batches).to_bytes(8), payload])
            self._publisher.send_multipart(self._batches[-1])

    def _replay_events(self):
        replayer = zmq.Context.instance().socket(zmq.ROUTER)
        replayer.bind(self._events["replay_endpoint"])
        while True:
            client, _, first = replayer.recv_multipart()
            for frames in [*self._batches[int.from_bytes(first) :], [b"", b"\xff" * 8, b""]]:
                replayer.send_multipart([client, b"", *frames])


def main(kind=Replay):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    parser.add_argument("--port", type=int)
    parser.add_argument("--kv-events-config")
    parser.add_argument("--profiler-config")
    arguments, _ = parser.parse_known_args()
    app = web.Application()
    app.router.add_route("*", "/{path:.*}", kind(arguments).answer)
    with contextlib.suppress(KeyboardInterrupt):
        web.run_app(
            app,
            host="127.0.0.1",
            port=arguments.port,
            handler_cancellation=True,
            shutdown_timeout=0,
            print=None,
        )


if __name__ == "__main__":
    main()
