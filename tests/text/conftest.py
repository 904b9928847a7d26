import functools

import pytest

from tests.text.families import Family


@pytest.fixture(scope="package")
def family(smol, tmp_path_factory):
    return functools.cache(lambda name: Family(name, smol, tmp_path_factory.mktemp(name)))
