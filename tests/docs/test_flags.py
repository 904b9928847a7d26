"""The manual's flags and variables are the commands' own."""

import re
import sys

import pytest
import typer

from baton import log as logs
from baton.bench import rounds
from baton.cli import main
from baton.cli.flags.sources import Command
from baton.config.vllm_flags import RULES, spell
from baton.server import joiner
from baton.server import main as server
from tests.docs.pages import PAGES, split, write_files
from tests.support.tools import ROOT

FLAG = r"(?<![\w-])--[a-z][a-z0-9-]*(?![\w*-])"
# The pages that must name each command's flags.
HOMES = {
    "serve": ["serving.md", "cluster.md", "vllm.md"],
    "worker": ["serving.md", "cluster.md", "vllm.md"],
    "run-batch": ["batch.md", "serving.md", "cluster.md", "vllm.md"],
    "chat": ["serving.md"],
    "bench": ["bench.md"],
    "status": ["operating.md"],
    "scale": ["operating.md"],
    "verify": ["verify.md"],
}
OTHER_PROGRAMS = {
    "docker": ["--no-healthcheck", "--stop-timeout"],
    "vllm": ["--enable-scale-out", "--headless", "--profiler-config"],
}
NOT_FLAGS = {"BATON_ISA", "BATON_OVERLAP", "BATON_VLLM_ARGS", "BATON_FUZZ"}


def command_lines(page):
    """In a sentence, `baton serve --cluster` only names a flag."""
    spans = [s for s in page.spans if re.match(r"baton (?!(serve|worker) -)\w+ ", s)]
    return [line for line in page.commands + spans if split(line)[1][:1] == ["baton"]]


@pytest.fixture
def flags(monkeypatch):
    """By command, in both spellings of a switch."""
    apps = []
    monkeypatch.setattr(typer.Typer, "__call__", lambda app, **_: apps.append(app))
    main()
    return {
        name: [
            [*each.opts, *each.secondary_opts]
            for each in command.params
            if each.param_type_name == "option"
        ]
        for name, command in typer.main.get_command(apps[0]).commands.items()
    }


@pytest.mark.parametrize("line", sorted({line for page in PAGES for line in command_lines(page)}))
def test_a_command_line_is_accepted(line, monkeypatch, tmp_path):
    reached = []

    def stop(*_, **__):
        reached.append(line)
        sys.exit(0)

    variables, words = split(line)
    # The first three check their flags further, before they start or send anything.
    for module, name in [(server, "serve"), (joiner, "work"), (rounds, "compare")]:
        monkeypatch.setattr(module, name, stop)
    if words[1] not in ("serve", "worker", "bench"):
        monkeypatch.setattr(Command, "invoke", stop)
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    monkeypatch.setattr(sys, "argv", words)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    write_files(tmp_path)
    with pytest.raises(SystemExit) as ending:
        main()
    assert reached or (ending.value.code == 0 and "--help" in words), ending.value.code


def test_every_flag_is_in_the_manual(flags):
    assert flags.keys() == HOMES.keys()
    missing = []
    for command, names in HOMES.items():
        text = " ".join(" ".join(p.spans + p.commands) for p in PAGES if p.name in names)
        named = {"--config", *re.findall(FLAG, text)}  # serving.md has that one for every command
        missing += [f"{command} {each[0]}" for each in flags[command] if named.isdisjoint(each)]
    assert missing == []


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_every_flag_that_is_named_exists(page, flags):
    known = {
        "--help",
        "--version",
        *(flag for every in flags.values() for each in every for flag in each),
    }
    known |= {spell(prefix + name) for name in RULES for prefix in ("", "no_")}
    known |= {flag for each in OTHER_PROGRAMS.values() for flag in each}
    if page.name == "performance.md":
        scripts = " ".join(path.read_text() for path in ROOT.glob("benchmarks/*.py"))
        known |= set(re.findall(rf'add_argument\(\s*"({FLAG})"', scripts))
    spans = [span for span in page.spans if span.startswith(("--", "baton "))]
    assert set(re.findall(FLAG, " ".join(spans))) - known == set()


def test_every_variable_that_is_named_exists(flags):
    known = {
        f"BATON_{'' if command in ('serve', 'worker') else command + '_'}{each[0][2:]}"
        for command, every in flags.items()
        for each in every
    }
    known = {name.upper().replace("-", "_") for name in known} | NOT_FLAGS
    text = " ".join(page.path.read_text() for page in PAGES)
    assert set(re.findall(r"\bBATON_[A-Z_]*[A-Z]\b", text)) - known == set()
