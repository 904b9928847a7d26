import asyncio
import base64
import io
import json
import sys

from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import Image

ENCODING = 0.15  # seconds for a new picture, during which the mock's streams stall


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


class Mock:
    def __init__(self):
        self.questions = {}  # by picture
        self.busy = asyncio.Lock()

    async def models(self, request):
        return web.json_response({"data": [{"id": "m"}]})

    async def complete(self, request):
        tokens = (await request.json())["max_tokens"]
        await (response := web.StreamResponse()).prepare(request)
        for _ in range(tokens):
            await asyncio.sleep(0.005)
            async with self.busy:
                await response.write(event(choices=[{"text": "x"}]))
        await response.write(b"data: [DONE]\n\n")
        return response

    async def chat(self, request):
        body = await request.json()
        picture, text = body["messages"][0]["content"]
        await (response := web.StreamResponse()).prepare(request)
        await response.write(event(choices=[{"delta": {"role": "assistant", "content": ""}}]))
        asked = self.questions.setdefault(picture["image_url"]["url"], [])
        if not asked:
            async with self.busy:
                await asyncio.sleep(ENCODING)
        asked.append(text["text"])
        await response.write(event(choices=[{"delta": {"content": "A cat."}}]))
        usage = {"prompt_tokens": 900, "completion_tokens": body["max_tokens"]}
        await response.write(event(choices=[], usage=usage) + b"data: [DONE]\n\n")
        return response


async def test_the_images_workload_tells_new_pictures_from_known_ones_and_from_none(tmp_path):
    mock, app = Mock(), web.Application()
    app.router.add_get("/v1/models", mock.models)
    app.router.add_post("/v1/completions", mock.complete)
    app.router.add_post("/v1/chat/completions", mock.chat)
    async with TestServer(app) as server:
        bench = await asyncio.create_subprocess_exec(
            *[sys.executable, "-m", "baton", "bench", str(server.make_url("/"))],
            *["--workload=images", "--rounds=2", f"--json={tmp_path / 'out.json'}"],
            stdout=asyncio.subprocess.PIPE,
        )
        table, _ = await bench.communicate()
    assert b"second question" in table
    (result,) = json.loads((tmp_path / "out.json").read_text())["results"]
    assert result["errors"] == {}
    best = {name: spread["low"] for name, spread in result["figures"].items() if spread}
    assert best["second_ttft_p50_ms"] < 1000 * ENCODING <= best["ttft_p50_ms"]
    assert best["quiet_gap_p99_ms"] < 1000 * ENCODING <= best["gap_max_ms"]

    assert [len(set(asked)) for asked in mock.questions.values()] == [2, 2, 1, 1] * 2
    png = base64.b64decode(next(iter(mock.questions)).removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(png)).convert("RGB").size == (1024, 768)
