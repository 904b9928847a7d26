"""Downloads from a small hub on loopback."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save

from baton.models.gguf.checkpoint import Gguf
from baton.models.hub import commit_of
from baton.models.pooling import read_pooling
from tests.support.gguf_models import write_gguf
from tests.support.models import TINY

# The hub's library reads its settings when it is imported, so each setting needs a process.
FIND = """
import json, logging, os, sys
from baton.models.config import parameter_count
from baton.models.hub import find_files, find_folder, find_small_files
from baton import progress
from baton.errors import SetupError

logging.basicConfig()
logging.getLogger("baton").setLevel("INFO")
progress.INTERVAL_SECONDS = 0

def check(folder, config):
    if parameter_count(config) > 1e9:
        raise SetupError("too large")

def find(name):
    try:
        if "FILES" in os.environ:
            return str(find_files(name, os.environ["FILES"].split()))
        if "SMALL_FILES" in os.environ:
            return str(find_small_files(name))
        return str(find_folder(*name.split("@"), check=check))
    except SetupError as error:
        return str(error)

print(json.dumps({name: find(name) for name in sys.argv[1:]}))
"""
MODEL = {"config.json": TINY, "tokenizer.json": {}, "model.safetensors": "weights"}
MODULES = [
    {"type": "sentence_transformers.models.Transformer", "path": ""},
    {"type": "sentence_transformers.models.Pooling", "path": "1_Pooling"},
]
DENSE = {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}
BERT = TINY | {"model_type": "bert", "architectures": ["BertModel"]}
PROCESSOR = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
REPOS = {
    "org/plain@main": MODEL | {"pytorch_model.bin": "copy", "original/weights.pth": "copy"},
    "org/plain@v2": MODEL | {"model.safetensors": "newer"},
    "org/embedder@main": {
        "config.json": TINY,
        "tokenizer.json": {},
        "model.safetensors.index.json": {"weight_map": {"x": "a.safetensors"}},
        "a.safetensors": "shard",
        "consolidated.safetensors": "copy",
        "generation_config.json": {},
        "modules.json": MODULES,
        "1_Pooling/config.json": {"pooling_mode": "max"},
    },
    "org/seeing@main": MODEL
    | {"config.json": {"model_type": "llava", "text_config": TINY}}
    | {name: {} for name in PROCESSOR},
    "org/bert@main": MODEL
    | {"config.json": BERT, "modules.json": [*MODULES, DENSE], "1_Pooling/config.json": {}}
    | {"2_Dense/config.json": {"in_features": 64, "out_features": 8, "bias": False}}
    | {"2_Dense/model.safetensors": save({"linear.weight": np.ones((8, 64), np.float32)})}
    | dict.fromkeys(["onnx/model.onnx", "pytorch_model.bin", "2_Dense/pytorch_model.bin"], "copy"),
    "org/sparse@main": MODEL | {"config.json": BERT, "modules.json": [{"type": "own.Splade"}]},
    "org/gated@main": MODEL,
    "org/huge@main": MODEL | {"config.json": TINY | {"intermediate_size": 1 << 24}},
    "org/hqq@main": MODEL
    | {"config.json": TINY | {"quantization_config": {"quant_method": "hqq"}}},
    "org/ggufs@main": {"config.json": TINY, "Q8/model.gguf": "weights"},
    "org/old@main": {"config.json": TINY, "tokenizer.json": {}, "pytorch_model.bin": "weights"},
    "org/slow@main": {"config.json": TINY, "tokenizer.model": "", "model.safetensors": "weights"},
    "org/lora@main": {"adapter_config.json": {}, "adapter_model.safetensors": "weights"},
}
SERVED = ["org/plain", "org/plain@v2", "org/embedder", "org/seeing", "org/bert"]
REFUSED = {
    "org/gated": ("is gated", "HF_TOKEN"),
    "org/plian": ("spelling", "Did you mean org/plain?"),
    "org/not a name": ("spelling",),
    "org/plain@v3": ("no revision v3",),
    "org/sparse": ("own.Splade",),
    "org/huge": ("too large",),
    "org/hqq": ("hqq", "--quantization int8"),
    "org/ggufs": ("GGUF", "org/ggufs:Q8"),
    "org/ggufs:Q4_K_M": ("its tags are Q8",),
    "org/old": ("pytorch_model.bin", "save_pretrained"),
    "org/slow": ("tokenizer.model", "save_pretrained"),
    "org/lora": ("LoRA", "--lora-modules NAME=org/lora"),
}


def encode(content):
    return content if isinstance(content, bytes) else json.dumps(content).encode()


def digest(content):
    return hashlib.sha1(encode(content)).hexdigest()


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0].removeprefix("/api/models")
        org, name, route, revision, *file = [*path[1:].split("/", 4), "", "", ""][:5]
        repo, file = f"{org}/{name}", "".join(file)
        if f"{repo}@main" not in REPOS:
            return self.reply({}, 401, {"X-Error-Code": "RepoNotFound"})
        keys = [key for key in REPOS if digest(key) == revision]
        key = keys[0] if keys else f"{repo}@{revision or 'main'}"
        if key not in REPOS:
            return self.reply({}, 404, {"X-Error-Code": "RevisionNotFound"})
        files = {name: encode(content) for name, content in REPOS[key].items()}
        if route == "tree":
            entries = [{"path": n, "size": len(t), "oid": digest(t)} for n, t in files.items()]
            return self.reply([entry | {"type": "file"} for entry in entries])
        if route != "resolve":
            siblings = [{"rfilename": name} for name in files]
            # A mirror may list a commit whose files it does not have.
            commit = digest("unmirrored" if name == "embedder" else key)
            return self.reply({"id": repo, "sha": commit, "siblings": siblings})
        if name == "gated":
            return self.reply({}, 401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.reply({}, 404, {"X-Error-Code": "EntryNotFound"})
        self.server.fetched.add((key, file))
        headers = {"X-Repo-Commit": digest(key), "ETag": f'"{digest(files[file])}"'}
        return self.reply(REPOS[key][file], 200, headers)

    do_HEAD = do_GET

    def reply(self, content, status=200, headers=None):
        body = encode(content)
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def find(home, port, *names, **settings):
    env = {"PATH": os.environ["PATH"], "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}
    env |= {"XDG_CACHE_HOME": str(home)}
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "TQDM_POSITION": "-1", **settings}
    done = subprocess.run([sys.executable, "-c", FIND, *names], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout), done.stderr.decode()


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Has been asked for every model once."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        server.fetched, server.home = set(), tmp_path_factory.mktemp("hub")
        server.found, server.shown = find(server.home, server.server_port, *SERVED, *REFUSED)
        yield server
        server.shutdown()


def test_a_revision_chooses_the_weights(hub):
    files = [Path(hub.found[name], "model.safetensors") for name in SERVED[:2]]
    assert [json.loads(file.read_text()) for file in files] == ["weights", "newer"]


def test_a_download_shows_its_progress(hub):
    assert "100%" in hub.shown


def test_a_download_logs_its_progress_where_no_bar_is_drawn(hub, tmp_path):
    _, shown = find(tmp_path, hub.server_port, "org/plain", TQDM_POSITION="0")
    assert "downloading org/plain: 0.00 of 0.00 GB" in shown


def test_the_small_files_that_a_cached_model_lacks_are_fetched(hub, tmp_path):
    folder = Path(find(tmp_path, hub.server_port, "org/embedder")[0]["org/embedder"])
    files = [
        folder / n for n in ("generation_config.json", "modules.json", "1_Pooling/config.json")
    ]
    for file in files:
        file.resolve().unlink()
        file.unlink()
    found, _ = find(tmp_path, hub.server_port, "org/embedder", HF_HUB_OFFLINE="1")
    assert "does not hold all of it" in found["org/embedder"]
    shutil.rmtree(folder.parents[1] / "trees")  # not every program saves the list of files
    find(tmp_path, hub.server_port, "org/embedder")
    assert all(file.exists() for file in files)


def test_a_whole_model_with_no_list_of_files_starts_without_retries(hub, tmp_path):
    expected, _ = find(tmp_path, hub.server_port, "org/plain")
    shutil.rmtree(Path(expected["org/plain"]).parents[1] / "trees")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        found, shown = find(tmp_path, closed.getsockname()[1], "org/plain")
    assert found == expected
    assert "Retrying" not in shown


def test_a_tag_fetches_only_the_parts_of_that_gguf(hub, tmp_path, monkeypatch):
    write_gguf(tmp_path / "Q8_0/m-Q8_0.gguf", types={"attn": "Q8_0"}, split=12)
    parts = {f"Q8_0/{file.name}": file.read_bytes() for file in tmp_path.glob("Q8_0/m*")}
    others = dict.fromkeys(["m-Q4_K_M.gguf", "m-Q4_K.gguf", "mmproj-Q8_0.gguf"], b"other")
    monkeypatch.setitem(REPOS, "org/m-GGUF@main", parts | others)
    monkeypatch.setattr(hub, "fetched", set())
    names = "org/m-GGUF:q8_0", "org/m-GGUF", "org/m-GGUF:Q5_K", "org/plain:Q8_0"
    found, shown = find(tmp_path, hub.server_port, *names, TQDM_POSITION="0")
    folder, untagged, unknown, plain = found.values()
    assert {file for _, file in hub.fetched} == parts.keys()
    assert [f"downloading {part}: 0.00 of 0.00 GB" in shown for part in parts] == [True, True]
    assert Gguf(Path(folder)).types() == ["F32", "Q8_0"]
    assert commit_of(Path(folder)) == digest("org/m-GGUF@main")
    assert "org/m-GGUF:Q4_K_M; its tags are Q8_0, Q4_K, Q4_K_M" in untagged
    assert "no GGUF with the tag Q5_K; its tags are Q8_0, Q4_K, Q4_K_M" in unknown
    assert "has no GGUF files" in plain
    cached = "org/m-GGUF:Q8_0", f"org/m-GGUF:Q8_0@{commit_of(Path(folder))}"
    assert set(find(tmp_path, hub.server_port, *cached, HF_HUB_OFFLINE="1")[0].values()) == {folder}


def test_a_frontend_asks_for_a_tag_only_if_it_lacks_the_small_files(hub, tmp_path, monkeypatch):
    monkeypatch.setitem(REPOS, "org/bare@main", {"m-Q4_0.gguf": b"weights"})
    monkeypatch.setitem(REPOS, "org/both@main", REPOS["org/old@main"] | REPOS["org/bare@main"])
    names = "org/bare", "org/ggufs", "org/slow", "org/both"
    bare, with_config, slow, both = find(tmp_path, hub.server_port, *names, SMALL_FILES="1")[
        0
    ].values()
    assert "its tags are Q4_0" in bare
    assert "its tags are Q8" in with_config
    assert "has no tokenizer.json" in slow
    assert Path(both, "tokenizer.json").exists()


def test_an_adapter_is_fetched_and_then_works_offline(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(hub, "fetched", set())
    names = "adapter_config.json adapter_model.safetensors"
    found, _ = find(tmp_path, hub.server_port, "org/lora", "org/plain", FILES=names)
    assert sorted(file.name for file in Path(found["org/lora"]).iterdir()) == names.split()
    assert found["org/plain"] == "org/plain has no adapter_config.json"
    again, _ = find(tmp_path, hub.server_port, "org/lora", FILES=names, HF_HUB_OFFLINE="1")
    assert again["org/lora"] == found["org/lora"]


def test_pooling_comes_with_the_model(hub):
    assert read_pooling(Path(hub.found["org/embedder"])).mode == "max"


def test_a_processor_is_fetched_even_if_the_rest_is_cached(hub):
    files = [Path(hub.found["org/seeing"], name) for name in PROCESSOR]
    for file in files:
        file.unlink()
    find(hub.home, hub.server_port, "org/seeing")
    assert all(file.exists() for file in files)


def test_no_weights_are_fetched_but_those_that_are_served(hub):
    assert {(key, file) for key, file in hub.fetched if not file.endswith(".json")} == {
        ("org/plain@main", "model.safetensors"),
        ("org/plain@v2", "model.safetensors"),
        ("org/embedder@main", "a.safetensors"),
        ("org/seeing@main", "model.safetensors"),
        ("org/bert@main", "model.safetensors"),
        ("org/bert@main", "2_Dense/model.safetensors"),
    }


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_says_why_and_what_to_do(hub, name):
    for words in REFUSED[name]:
        assert words in hub.found[name]


@pytest.mark.parametrize(
    ("settings", "words"), [({"HF_HUB_OFFLINE": "1"}, "HF_HUB_OFFLINE"), ({}, "Check the network")]
)
def test_only_cached_models_are_found_offline(hub, settings, words):
    commit, absent = f"org/plain@{digest('org/plain@v2')}", ["org/new", "org/plain@v3", "org/huge"]
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        found, _ = find(hub.home, closed.getsockname()[1], *SERVED, commit, *absent, **settings)
    assert [found[name] for name in SERVED] == [hub.found[name] for name in SERVED]
    assert found[commit] == found["org/plain@v2"]
    for name in absent:
        assert words in found[name]
