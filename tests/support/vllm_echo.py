"""Stands in for `vllm serve`, and answers each request with what it was sent.

A body's `act` may ask for a `status`, a stream that `hangs` after its events, or a reply that
never begins.
"""

import asyncio
import json
import sys
from pathlib import Path

from aiohttp import web

sys.path.insert(0, str(Path(__file__).parents[2]))

from tests.support import vllm_replay

USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 2}}
EVENT = b'event: odd\ndata: {"id":"%b", "usage":null}\n\n'


class Echo(vllm_replay.Replay):
    def __init__(self, arguments):
        super().__init__(arguments)
        self._seen = []

    async def answer(self, request):
        if request.path == "/seen":
            return web.json_response({"requests": self._seen, "running": self._running})
        is_passed = request.method == "POST" and "x-request-id" in request.headers
        if not (is_passed or request.path.endswith(("_profile", "_adapter"))):
            return await super().answer(request)
        body = (await request.read()).decode("latin-1")
        headers = {name.lower(): value for name, value in request.headers.items()}
        self._seen.append(seen := {"path": request.path_qs, "headers": headers, "body": body})
        act = json.loads(body).get("act", {}) if '"act"' in body else {}
        name = "cmpl-" + headers.get("x-request-id", "")
        if not act.keys() & {"events", "hangs"}:
            reply = {"id": name, **seen, "usage": USAGE}
            return web.json_response(reply, status=act.get("status", 200))
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        if "events" in act:
            await response.prepare(request)
            await response.write(EVENT % name.encode() * act["events"])
        if act.get("hangs"):
            self._running += 1
            try:
                await asyncio.Event().wait()
            finally:
                self._running -= 1
        return response


if __name__ == "__main__":
    vllm_replay.main(Echo)
