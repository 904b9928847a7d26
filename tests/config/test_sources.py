"""Flags that come from variables and from `--config`."""

import os
import re
import subprocess
import sys

import pytest

from baton.cli import conversation, main
from baton.config.schema import SETTINGS, help_texts
from baton.config.settings import Settings
from tests.support.tools import ROOT


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda text: (tmp_path / "c.yaml").write_bytes(text.encode(errors="surrogateescape"))


def test_the_manuals_file_means_what_its_flags_do(read, config):
    config(re.search(r"(?s)```yaml\n(.*?)```", (ROOT / "docs/serving.md").read_text())[1])
    assert read("--config c.yaml") == read(
        "HuggingFaceTB/SmolLM2-135M-Instruct --prefill 1 --decode 1 --max-model-len 4096 "
        "--no-lend-cores --served-model-name smol default "
        "--override-generation-config.temperature 0.2"
    )


def test_flags_outweigh_variables_and_those_the_file(read, config, monkeypatch):
    config("model: f\nport: 1\nhost: f\nworkers: 1\napi_key: [f, g]\nmedia-limits: {items: 1}")
    for name, value in {"CONFIG": "c.yaml", "PORT": "2", "WORKERS": "2", "API_KEY": "a,b"}.items():
        monkeypatch.setenv(f"BATON_{name}", value)
    expected = {"host": "f", "port": 2, "workers": 3, "api_key": ("a,b",)}
    settings = read("--model m --workers 3 --media-limits.bytes 9")
    assert settings == Settings("m", **expected, media_limits={"bytes": 9})
    assert "BATON_API_KEY" not in os.environ


def test_every_flag_in_the_help_has_a_variable(read, monkeypatch, capsys):
    monkeypatch.setenv("BATON_API_KEY", "hidden")
    assert read("--help") == 0
    text = capsys.readouterr().out
    assert "hidden" not in text
    names = set(re.findall(r"(?m)^  --([a-z-]+)", text)) - {"help"}
    assert len(names) > 60
    for name in names:
        variable = f"BATON_{name.upper().replace('-', '_')}"
        monkeypatch.setenv(variable, "1")
        read("m")
        assert variable not in os.environ


@pytest.mark.parametrize(
    "command", ["serve", "worker", "chat", "bench", "status", "scale", "verify"]
)
def test_the_help_has_a_topic_for_every_flag_and_fits_a_terminal(
    run_line, monkeypatch, capsys, command
):
    monkeypatch.setenv("COLUMNS", "80")
    assert run_line(f"{command} --help") == 0
    text = capsys.readouterr().out
    assert re.findall(r"(?m)^  (--\S+)", text.partition("\nGeneral:")[2]) == ["--config", "--help"]
    assert max(map(len, text.splitlines())) <= 80
    assert "…" not in text


def test_the_help_gives_shapes_choices_and_defaults(read, run_line, capsys):
    assert read("--help") == run_line("--version") == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "--port N 0 picks a free one. Default: 8000." in text
    assert "--backend native|torch " in text
    assert "--lend-cores, --no-lend-cores " in text
    assert re.search(r"baton \d+\.\d+\S*$", text)


@pytest.mark.parametrize(
    ("text", "flags"),
    [
        ("", ""),
        ("\ufeff---\r\n# none\r\nport: ~\r\nautoscale: 2:8\r\n", "--autoscale 2:8"),
        ("api-key: 0123\nrevision: 1e5\ncpus: 0", "--api-key 0123 --revision 1e5 --cpus 0"),
        ("max-num-batched-tokens: 1k\nenforce-eager: True\ndtype: auto", "--step-tokens 1000"),
        ("engine: vllm\nvllm-args: [--seed, 1]", "--engine vllm -- --seed 1"),
        ("engine: vllm\nvllm_args: --a 'b c'", "--engine vllm -- --a 'b c'"),
        ("""media-limits: '{"items": 2}'""", "--media-limits.items 2"),
        ("log-format: JSON\nquantization: Int8", "--log-format json --quantization int8"),
        (
            "override-generation-config: {min_p: 5e-2, top_k: '40', max_new_tokens: 1e3}",
            """--override-generation-config '{"min_p":0.05,"top_k":40,"max_new_tokens":1000}'""",
        ),
        (
            "mm-processor-kwargs: {size: {longest_edge: 1.5e3}, do_image_splitting: no}",
            """--mm-processor-kwargs '{"size":{"longest_edge":1500},"do_image_splitting":false}'""",
        ),
        ("draft-model: a/b\ndraft-revision: 1", "--draft-model a/b --draft-revision 1"),
        ("draft-model: none\nspeculate: false", "--draft-model none --no-speculate"),
        ("speculative-config: {model: a/b, num_speculative_tokens: 3}", "--draft-model a/b"),
        ("media-limits: {bytes: 1e6}", "--media-limits.bytes 1000000"),
        (
            "default-chat-template-kwargs: {build: 5e2}",
            """--default-chat-template-kwargs '{"build": "5e2"}'""",
        ),
    ],
)
def test_a_file_is_read_as_its_flags_are(read, config, text, flags):
    config(text)
    assert isinstance(settings := read("m --config=c.yaml"), Settings)
    assert settings == read(f"m {flags}")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (
            "port: 1\nmax-modle-len: 9",
            "line 2: baton serve has no 'max-modle-len'; try max-model-len",
        ),
        ("kv-tokens: 1\nkv_tokens: 2", "line 2: kv_tokens is given twice"),
        ("port: many", "line 1 (port): "),
        ("port: [1, 2]", "one value"),
        ("enforce-eager: maybe", "true or false"),
        ("enable-expert-parallel: true", "leave it out"),
        ("media-limits: 3", "JSON object"),
        ("- port", "must have lines"),
        ("api-key: 'secret", "not valid YAML"),
        ("port: 1\n---\nport: 2", "line 2"),
        ("host: &a b\ncpus: *a", "aliases"),
        ("host: " + "[" * 5000, "16 deep"),
        ("media-limits: {a: !!python/name:os.system }", "tags are not read"),
        ("api-key: !ENV secret", "tags are not read"),
        ("api-key: &secret", "aliases"),
        ("api-key: #secret", "line 1: api-key is empty"),
        ("api-key: []", "api-key is empty"),
        ("api-key: {secret}", "no nested value"),
        ("served-model-name: [a, b: c]", "no nested value"),
        ("prefil:", "try prefill"),
        ("host: a\nport:\xa01\ncpus: 0", "line 2 has a no-break space"),
        ("port:\xa01", "line 1 has a no-break space"),
        ("host: caf\udce9", "UTF-8"),
        pytest.param("#" * (2 << 20), "1 MiB", id="large"),
    ],
)
def test_a_bad_file_is_refused_with_the_place_and_the_cause(read, config, text, said):
    config(text)
    assert said in (error := read("m --config c.yaml"))
    assert "secret" not in error


def test_a_slip_in_a_variable_is_refused_and_other_programs_variables_are_not(
    read, monkeypatch, caplog
):
    assert "No such file" in read("m --config nowhere.yaml")
    others = {"PORT": "tcp://10.0.0.1:80", "SERVICE_HOST": "a", "PORT_80_TCP_ADDR": "a", "HOST": ""}
    for name, value in (others | {"JOIN": "a", "CHAT_URL": "a", "VERSION_TAG": "3"}).items():
        monkeypatch.setenv(f"BATON_{name}", value)
    assert read("m") == Settings("m")
    assert caplog.messages == ["these name no flag: BATON_VERSION_TAG"]
    monkeypatch.setenv("BATON_DECODE", "-1")
    assert read("m").startswith("baton: BATON_DECODE: ")
    monkeypatch.setenv("BATON_SERVE_PORT", "1")
    assert read("m") == "baton: BATON_SERVE_PORT is no setting; try BATON_PORT"
    monkeypatch.delenv("BATON_SERVE_PORT")
    monkeypatch.setenv("BATON_PREFIL", "1")
    assert read("m") == "baton: BATON_PREFIL is no setting; try BATON_PREFILL"


@pytest.mark.parametrize(
    "keys",
    [{"API_KEY": "k"}, {"API_KEY": '["k", "l"]'}, {"API_KEY": "l", "CHAT_API_KEY": "k"}],
)
def test_a_client_takes_only_the_key_and_the_variables_with_its_name(config, monkeypatch, keys):
    asked = []
    config("system: Be brief.")
    monkeypatch.setattr(conversation, "converse", lambda *given: asked.extend(given))
    for name, value in {"CHAT_URL": "u", **keys, "MAX_TOKENS": "1"}.items():
        monkeypatch.setenv(f"BATON_{name}", value)
    monkeypatch.setattr(sys, "argv", ["baton", "chat", "Hi", "--config", "c.yaml"])
    with pytest.raises(SystemExit, match="0"):
        main()
    assert asked == ["u", "k", "Hi", "Be brief.", {"temperature": None, "max_tokens": None}, None]


def test_the_command_line_loads_no_tokeniser_or_http_client():
    heavy = {"aiohttp", "jinja2", "llguidance", "numpy", "tokenizers"}
    code = f"import sys, baton.cli; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_setting_but_the_arguments_has_its_help():
    assert SETTINGS.keys() - help_texts().keys() == {"model", "vllm_args"}
