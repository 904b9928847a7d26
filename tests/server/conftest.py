import pytest

from tests.support.faults import FaultyServer
from tests.support.models import write_llama2_tokenizer, write_model


@pytest.fixture(scope="session")
def bytewise(tmp_path_factory):
    """Its tokeniser spells digits and rare characters a byte at a time."""
    folder = tmp_path_factory.mktemp("bytewise")
    write_llama2_tokenizer(folder, special=["<tool_call>", "</tool_call>"])
    return write_model(folder, eos_token_id=2)


@pytest.fixture(scope="session")
def faulty(bytewise, tmp_path_factory):
    """It starts as one quiet worker. Each test scales it to the pools that it needs."""
    flags = ["--split", "always", "--worker-timeout", 1.5]
    with FaultyServer(bytewise, tmp_path_factory.mktemp("faults"), *flags) as server:
        yield server
