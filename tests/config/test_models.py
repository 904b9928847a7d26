"""Several models, and adapters, on the command line and in a config file."""

import re

import msgspec
import pytest

from baton.config.settings import Settings
from tests.support.tools import ROOT

MODELS = """\
port: 9000
api-key: secret
max-num-seqs: 7
models:
  - model: chat
    prefill: 1
    decode: 2
    lora-modules:
      sql: /adapters/sql
      1.10: /adapters/new
  - embedder
  - model: reranker
    served-model-name: [rank, 007]
    workers: 3
    max_model_len: 1k
    speculate: no
    max-num-batched-tokens: 512
    override-generation-config: {temperature: 0.5}
"""


@pytest.fixture
def read_file(read, tmp_path):
    def read_file(text, flags=""):
        (path := tmp_path / "c.yaml").write_text(text)
        return read(f"{flags} --config {path}")

    return read_file


def test_flags_apply_to_the_first_model_but_for_the_server_s_own(read):
    first, second, third = read("a b c --port 9 --cpus 0 --workers 2 -q int8").each_model()
    assert [each.model for each in (first, second, third)] == ["a", "b", "c"]
    assert (first.roles, first.quantization) == (["both", "both"], "int8")
    assert third == Settings("c", port=9, cpus="0")
    assert first.each_model() == [first]


def test_each_model_in_a_file_has_its_own_settings(read_file):
    settings = read_file(MODELS, "--decode 1")
    chat, embedder, reranker = settings.each_model()
    assert (chat.model, chat.roles, chat.max_num_seqs) == ("chat", ["prefill", "decode"], 7)
    assert dict(chat.lora_modules) == {"sql": "/adapters/sql", "1.10": "/adapters/new"}
    assert embedder == Settings("embedder", port=9000, api_key=("secret",))
    assert reranker == Settings(
        "reranker",
        port=9000,
        api_key=("secret",),
        served_model_name=("rank", "007"),
        workers=3,
        max_model_len=1000,
        speculate=False,
        step_tokens=512,
        override_generation_config={"temperature": 0.5},
    )
    # Frontend replicas are sent the settings.
    decoder = msgspec.msgpack.Decoder(Settings, dec_hook=lambda kind, text: kind(text))
    assert decoder.decode(msgspec.msgpack.encode(settings, enc_hook=str)) == settings


def test_the_manual_s_list_of_models_is_read(read_file):
    text = re.findall(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/serving.md").read_text())[1]
    models = [(each.model_names[0], len(each.roles)) for each in read_file(text).each_model()]
    assert models == [("chat", 1), ("embed", 2), ("cross-encoder/ms-marco-MiniLM-L6-v2", 1)]


@pytest.mark.parametrize(
    ("text", "flags", "error"),
    [
        ("models:\n- a\n- model: b\n  port: 1", "", "line 4 (port) is a setting of the whole"),
        ("models:\n- model: a\n  api-key: k", "", "line 3 (api-key) is a setting of the whole"),
        ("models:\n- a\n- workers: 2", "", "line 3: this item of models has no `model"),
        ("models:\n- a\n- model: b\n  wrokers: 2", "", "line 4: baton serve has no 'wrokers'"),
        ("models:\n- a\n- model: b\n  workers: two", "", "b: --workers takes a whole number"),
        ("models:\n- a\n-", "", "an item of models must be"),
        ("models: a b", "", "models takes a list"),
        ("models: []", "", "models takes a list"),
        ("model: a\nmodels: [b]", "", "not both"),
        ("models: [a]\nmodels: [b]", "", "given twice"),
        ("workers: 1\nmodels:\n- model: a\n  workers: 2", "", "line 4: workers is given twice"),
        ("models: [a, b]", "c", "give none outside the file"),
        ("models: [a, b]", "--model c", "give none outside the file"),
        ("models: [a, a]", "", "have the name 'a'"),
        ("", "a b --served-model-name b", "have the name 'b'"),
        ("", "a b --lora-modules b=x", "rename the adapter"),
        ("", "a --lora-modules x=1 x=2", "rename the adapter"),
        ("lora-modules: {x: a, x: b}", "a", "given twice"),
        ("", "a --lora-modules x=", "a path is empty"),
        ("", """a --lora-modules '{"name": "x"}'""", "missing required field `path`"),
        ("", "a b --engine vllm", "--engine vllm cannot go with several models"),
        ("", "a b --launcher ray", "--launcher ray cannot go with several models"),
        ("", "a b --cluster nats://127.0.0.1:1", "--cluster cannot go with several models"),
        ("", "a b c --data-ports 9100-9101", "3 workers need one each"),
        ("", "a --engine vllm --lora-modules x=y", "put it after `--`"),
    ],
)
def test_a_mistake_is_refused_by_name(read_file, text, flags, error):
    assert error in read_file(text, flags)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("", "--enable-lora --max-lora-rank 64 --lora-modules a=/x=1 b=org/y"),
        ("", """--lora-modules '{"name": "a", "path": "/x=1", "base_model_name": "m"}' b=org/y"""),
        ("lora-modules: [a=/x=1, b=org/y]", ""),
        ("lora_modules:\n- name: a\n  path: /x=1\n  base_model_name:\n- b=org/y", ""),
        ("lora-modules:\n  a: /x=1\n  b: org/y", ""),
    ],
)
def test_adapters_are_read_in_each_spelling(read_file, text, flags):
    settings = read_file(text, f"m --max-loras 3 {flags}")
    assert (settings.lora_modules, settings.max_loras) == ((("a", "/x=1"), ("b", "org/y")), 3)
