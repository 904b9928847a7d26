"""Requests wait, within bounds, while a model is held."""

import asyncio
from types import SimpleNamespace

import pytest

from baton.errors import RequestError
from baton.frontend import services as module
from baton.frontend.services import Services


def service(name, *adapters):
    model = SimpleNamespace(names=(name,), main_task="generate")
    return SimpleNamespace(
        name=name, model=model, adapters=adapters, metrics=SimpleNamespace(held=0)
    )


@pytest.fixture
def services():
    services = Services()
    services.add(service("a", "tuned"))
    services.add(service("b"))
    return services


async def test_a_held_request_goes_to_the_service_that_replaced_its_own(services):
    with services.hold("a"):
        waiting = [asyncio.create_task(services.find(name, None)) for name in ("tuned", None)]
        await asyncio.sleep(0)
        assert (await services.find("b", None)).name == "b"
        services.replace(services.first, new := service("a", "tuned"))
    assert all(found is new for found in await asyncio.gather(*waiting))


async def test_the_wait_is_bounded_in_count_and_time_and_by_a_shutdown(services, monkeypatch):
    monkeypatch.setattr(module, "MAX_HELD", 1)
    with services.hold("a"):
        waiting = asyncio.create_task(services.find("a", None))
        await asyncio.sleep(0)
        with pytest.raises(RequestError, match="try again shortly"):
            await services.find("a", None)
        monkeypatch.setattr(module, "MAX_HELD", 2)
        monkeypatch.setattr(module, "HOLD_SECONDS", 0)
        with pytest.raises(RequestError, match="was not ready within"):
            await services.find("a", None)
        services.close()
        with pytest.raises(RequestError, match="shutting down"):
            await waiting
