"""Run by test_nixl.py."""

import logging

import pytest

from baton.transfer import staging
from tests.worker.test_torch import PAIRS, hand_off


@pytest.mark.parametrize("slot_bytes", [1, 1 << 20])
@pytest.mark.parametrize(("holder", "taker"), PAIRS)
async def test_staged_pages_travel_by_nixl(
    holder, taker, slot_bytes, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(staging, "_SLOT_BYTES", slot_bytes)
    caplog.set_level(logging.INFO, "baton.transfer")
    await hand_off(tmp_path, holder, taker, "nixl")
    assert [m.split()[-1] for m in caplog.messages if m.startswith("pulling")] == ["nixl"]
