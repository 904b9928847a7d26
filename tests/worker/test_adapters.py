import pytest
from msgspec.structs import replace

from baton.errors import RequestError
from baton.models.config import read_config
from baton.models.lora import read_adapter
from baton.protocol.adapters import Adapter, adapter_digest
from baton.protocol.sequence import Scope
from baton.router import adapters
from tests.support.adapters import write_adapter
from tests.support.rig import answer, running, sequence


async def generate(rig, adapter):
    item = replace(sequence(40, 6), scope=Scope(adapter=adapter.digest))
    return await answer(rig.frontend, rig.frontend.submit([[item]], adapter=adapter))


async def test_a_bad_adapter_fails_only_its_own_request(tmp_path, monkeypatch):
    monkeypatch.setattr(adapters, "PIECE_BYTES", 1000)
    async with running(tmp_path) as rig:
        worker = await rig.start(rig.build("a", "both"))
        folder = write_adapter(tmp_path / "adapter", rig.folder)
        sound = read_adapter(str(folder), read_config(rig.folder), rig.folder)
        plain, _ = await rig.generate(sequence(40, 6))

        with pytest.raises(RequestError, match="does not match its digest"):
            await generate(rig, replace(sound, data=sound.data[:-1] + b"\xff"))
        with pytest.raises(RequestError, match="its adapter did not load"):
            await generate(rig, Adapter(adapter_digest(b"junk"), b"junk", 1))
        assert worker.engine.status().adapters == ()

        assert await generate(rig, sound) != plain
        assert (await rig.generate(sequence(40, 6)))[0] == plain
