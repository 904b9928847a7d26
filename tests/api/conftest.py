"""Three split servers that all of these modules share."""

import json
import os
from contextlib import contextmanager

import pytest

from baton.text.tokenizer.tokenizer import Tokenizer
from tests.support.models import LLAMA2_TEMPLATE, write_llama2_tokenizer, write_model, write_pooling
from tests.support.server import SPLIT, Server
from tests.support.tools import SMOL

# Before any framework is imported, so that none reports to its makers.
os.environ |= {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


@contextmanager
def split(model, *flags, **options):
    with Server(model, *SPLIT, *flags, **options) as server:
        pids = [worker["pid"] for worker in server.workers()]
        yield server
        assert [worker["pid"] for worker in server.workers()] == pids


@pytest.fixture(scope="session")
def server(tiny):
    flags = ["--step-tokens", 64, "--allowed-hosts", "proxy.example"]
    with split(tiny, *flags, "--worker-timeout", 600) as server:  # tests pause its workers
        yield server


@pytest.fixture(scope="session")
def smol_server(smol):
    with split(SMOL, "--kv-tokens", 8192) as server:
        yield server


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """SentencePiece-style, with a BOS, three EOS tokens, tags, and mean pooling."""
    folder = tmp_path_factory.mktemp("llama")
    write_llama2_tokenizer(
        folder,
        special=["<think>", "</think>", "<tool_call>", "</tool_call>", "<eot>", "<eom>"],
        add_bos_token=True,
        chat_template=LLAMA2_TEMPLATE + "{{ '<think>' if enable_thinking }}",
    )
    write_model(folder, eos_token_id=2)
    ends = list(map(Tokenizer(folder).token_id, ["<eot>", "<eom>"]))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return write_pooling(folder, "mean")


@pytest.fixture(scope="session")
def llama_server(llama):
    """It has a key, and admits the pages of one origin."""
    flags = ["--max-model-len", 768, "--allowed-origins", '["http://localhost:3000"]']
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # or it would look up the fuzzer's model names
    with split(llama, *flags, key="sesame", env=offline) as server:
        yield server
