import os

import pytest
from hypothesis import settings

from baton import _native
from baton.models.hub import find_folder
from tests.support.models import write_model
from tests.support.tools import SMOL

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the slow tests, as CI does")


def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        # xdist hands out files in this order. With the short ones last, no core idles at the end.
        long_files = {item.path for item in items if item.get_closest_marker("slow")}
        items.sort(key=lambda item: item.path not in long_files)
    if not (config.getoption("--slow") or os.environ.get("CI")):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(scope="session", autouse=True)
def cache_dir(tmp_path_factory):
    """Keeps packed weights out of the user's cache, and leaves the hub's cache where it is."""
    from huggingface_hub import constants

    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(home := tmp_path_factory.mktemp("cache"))
    return home / "baton"


@pytest.fixture(scope="session")
def smol():
    return find_folder(SMOL)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, smol):
    """Random weights with a real tokeniser, and an embedding table that is larger than it."""
    return write_model(tmp_path_factory.mktemp("tiny"), tokenizer=smol, vocab_size=49200)


@pytest.fixture(params=_native.supported_isas())
def isa(request, monkeypatch):
    monkeypatch.setenv("BATON_ISA", request.param)
    return request.param
