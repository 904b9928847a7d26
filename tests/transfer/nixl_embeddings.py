"""Run by test_nixl.py."""

import logging

from tests.support.media_models import write_media_model
from tests.support.rig import running
from tests.worker.test_media import generate, prepare, start


async def test_embeddings_and_pages_travel_by_nixl(tmp_path, caplog):
    folder = write_media_model(tmp_path / "model", "llava")
    sequence, payloads, _ = prepare(folder, "llava")
    async with running(tmp_path / "whole") as rig:
        await start(rig, folder, "both")
        whole, _ = await generate(rig, sequence, payloads)
    caplog.set_level(logging.INFO, "baton.transfer")
    caplog.clear()
    async with running(tmp_path / "split") as rig:
        roles = ["encode", "prefill", "decode"]
        workers = [await start(rig, folder, role, "nixl") for role in roles]
        assert await generate(rig, sequence, payloads) == (whole, roles)
    for holder in workers[:2]:
        assert f"pulling from {holder._holder.endpoint.address} over nixl" in caplog.messages
