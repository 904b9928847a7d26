"""Each page is followed from top to bottom. What is not run is listed here, with the reason."""

import json
import re
import shutil
import tomllib

import pytest

from baton.models.hub import find_folder
from tests.docs.pages import FILES, PAGES, split, write_files
from tests.docs.terminal import BIN, Terminal
from tests.support.adapters import write_adapter
from tests.support.gguf_models import WIDE, write_gguf
from tests.support.media_files import photograph
from tests.support.media_models import write_media_model
from tests.support.tools import ROOT

# Patterns of "page: command". test_flags.py still parses those of `baton`, and test_names.py finds
# the scripts, targets and extras of the others.
NOT_RUN = {
    r"^performance.md: (baton|python benchmarks/|.*vllm serve|llama-server)": "slow measurements",
    r"^speculation.md: python benchmarks/": "a slow measurement",
    r"-GGUF:Q4_K_M": "it is a large download; tests/models/test_hub.py fetches from a stand-in",
    r"^vllm.md: baton|--engine vllm": "it needs vLLM; `make test-vllm` runs the like",
    r": pip install": "it would change this environment; tests/deploy installs the packages",
    r": (make (test|format)|\.ci/run)": "it is what runs these tests, or their like on a GPU",
    r"^deploying.md: (docker|kubectl|export)": "it needs Docker or a cluster; see tests/deploy",
    r"--decode-slices 2x2": "eight ranks each load torch; tests/server/test_torch.py runs fewer",
    r"RAY_ADDRESS=auto": "it needs 96 CPUs; tests/server/test_ray.py has a small cluster",
    r"--launcher ray": "Ray is slow to start, and tests/server/test_ray.py runs the same",
    r": baton verify": "it takes a minute, and tests/verify runs the same",
    r"--ssl-certfile|https://llm": "it needs a certificate; tests/server/test_tls.py runs the like",
    r": baton run-batch": "it prints only a log, and tests/llm/test_batch.py runs the like",
    r"--workload images": "the tiny media model has too few token ids; see tests/bench",
}
# The starts of the blocks that are not code.
PROSE = {
    "          frontend process": "a diagram",
    "frontend  ": "a diagram",
    "host    | plan": "a diagram",
    "handing off would be slower": "a leg's reason",
    'data: {"id":': "an event of a stream",
    "tool calls: ": "a line of the log",
}
# What a page takes to be running already, if that is not the README's server.
ASSUMED = {"bench.md": ["baton serve MODEL", "baton serve MODEL --port 9000"]}
# All that is changed in a command. Models are stood in for by folders of the same names.
EDITS = {
    r"//(frontend|broker):": "//127.0.0.1:",
    r"TOKEN=\.\.\.": "TOKEN=0123456789abcdef",
    "fd00::1": "::1",
}
REAL_MODELS = [
    "openai-community/gpt2",
    "sentence-transformers/all-MiniLM-L6-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
]
BRIEFLY = {
    "BATON_BENCH_ROUNDS": "1",
    "BATON_BENCH_REQUESTS": "2",
    "BATON_BENCH_OUTPUT_TOKENS": "4",
}
RUNNABLE = r"baton |make serve|curl |nats-server |export "
NEEDS_A_SERVER = r"baton (chat|bench|status|scale)|curl |127\.0\.0\.1:8000"


def is_run(page, command):
    return not any(re.search(pattern, f"{page}: {command}") for pattern in NOT_RUN)


def steps(page):
    for block in page.blocks:
        if block.language == "python":
            yield "python", block.text
        yield from (("sh", command) for command in block.commands if is_run(page, command))


@pytest.mark.parametrize("page", PAGES, ids=str)
def test_every_block_is_run_or_parsed_or_listed(page):
    for language, text in page.blocks:
        if language == "json":
            assert json.loads(text if text.startswith("{") else f"{{{text}}}")
        elif language == "toml":
            assert tomllib.loads(text)
        elif language not in ("sh", "python") and (page.name, language) not in FILES:
            assert text.startswith(tuple(PROSE)), f"nothing checks this block:\n{text}"
    for command in page.commands:
        is_known = re.match(RUNNABLE, " ".join(split(command)[1]))
        assert is_known or not is_run(page, command), f"run this, or list it: {command}"


def test_nothing_is_listed_in_vain():
    commands = [f"{page}: {command}" for page in PAGES for command in page.commands]
    assert [each for each in NOT_RUN if not any(re.search(each, c) for c in commands)] == []
    texts = [block.text for page in PAGES for block in page.blocks]
    assert [start for start in PROSE if not any(text.startswith(start) for text in texts)] == []


@pytest.fixture(scope="module")
def clone(tmp_path_factory, tiny):
    """A folder in which `make` finds Baton installed. Models that it lacks are the real ones."""
    folder = tmp_path_factory.mktemp("clone")
    shutil.copy(ROOT / "Makefile", folder)
    (folder / ".venv").mkdir()
    (folder / ".venv/bin").symlink_to(BIN)
    for name in ("pyproject.toml", "constraints.txt", "CMakeLists.txt", ".venv/.serve"):
        (folder / name).touch()
    write_media_model(folder / "HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3")
    for name in ("MODEL", "HuggingFaceTB/SmolLM2-1.7B-Instruct"):
        (folder / name).symlink_to(tiny)
    for name in ("MODEL", "SmolLM2-1.7B-Instruct"):
        write_gguf(folder / f"{name}-Q4_K_M.gguf", types={"": "Q4_K"}, vocab_size=300, **WIDE)
    for name in REAL_MODELS:
        find_folder(name)
    write_adapter(folder / "adapters/support", tiny)
    shutil.copytree(tiny, folder / "checkpoints/step-100")
    (folder / "photo.jpg").write_bytes(photograph())
    write_files(folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if any(not text.startswith("export") for _, text in steps(p))],
    ids=str,
)
def test_a_reader_can_follow(page, clone):
    with Terminal(clone, BRIEFLY) as terminal:
        for language, text in steps(page):
            for pattern, replacement in EDITS.items():
                text = re.sub(pattern, replacement, text)
            if re.search(NEEDS_A_SERVER, text) and not terminal.has_server:
                for command in ASSUMED.get(page.name, ["make serve"]):
                    terminal.enter(command)
            printed = terminal.python(text) if language == "python" else terminal.enter(text)
            assert printed is None or printed.strip()
            assert not re.search(r"failures.* [1-9]\d* of ", printed or "")  # in bench's table
            for promised in re.findall(r"print\(.*\)  # (.*)", text):
                assert promised in printed
