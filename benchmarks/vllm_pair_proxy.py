"""The smallest proxy that splits completions over a vLLM prefill server and a decode server.

python benchmarks/vllm_pair_proxy.py PORT PREFILL_URL DECODE_URL
"""

import contextlib
import sys

from aiohttp import ClientSession, web

port, prefill, decode = int(sys.argv[1]), sys.argv[2], sys.argv[3]
REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False}


async def models(_: web.Request) -> web.Response:
    async with ClientSession() as session, session.get(f"{decode}/v1/models") as reply:
        return web.json_response(await reply.json())


async def completions(request: web.Request) -> web.StreamResponse:
    body = await request.json()
    first = body | {"max_tokens": 1, "stream": False, "kv_transfer_params": REMOTE_DECODE}
    first.pop("stream_options", None)
    async with ClientSession(raise_for_status=True) as session:
        async with session.post(f"{prefill}/v1/completions", json=first) as reply:
            body["kv_transfer_params"] = (await reply.json())["kv_transfer_params"]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        async with session.post(f"{decode}/v1/completions", json=body) as reply:
            with contextlib.suppress(ConnectionError):
                await response.prepare(request)
                async for data in reply.content.iter_any():
                    await response.write(data)
    return response


app = web.Application()
app.add_routes([web.get("/v1/models", models), web.post("/v1/completions", completions)])
web.run_app(app, host="127.0.0.1", port=port)
