"""`baton run-batch`: its files, and what a second run does with the first one's output."""

import json
import subprocess

import pytest

from baton.config.options import read_settings
from baton.errors import RequestError, SetupError
from baton.llm.batch import input as batch_input
from baton.llm.batch.input import count_requests, open_input, read_lines
from baton.llm.batch.output import OutputFile, Result
from baton.llm.batch.run import run_batch
from tests.support.clients import user
from tests.support.models import write_model
from tests.support.server import BATON
from tests.support.tools import eventually

MODEL = "0123456789abcdef"


def line(name, route="completions", **body):
    return json.dumps({"custom_id": name, "method": "POST", "url": f"/v1/{route}", "body": body})


def lines_of(path, data):
    path.write_bytes(data)
    with open_input(path) as file:
        count_requests(file)
        return list(read_lines(file))


def test_a_killed_run_resumes_and_only_with_its_own_input_and_model(tiny, smol, tmp_path):
    source, target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    text = {"prompt": "Hi", "seed": 1, "ignore_eos": True, "max_tokens": 200}
    requests = [
        line("chat", "chat/completions", messages=[user("Hi")], max_tokens=3, n=2, stream=True),
        line("embed", "embeddings", input=["a", "b", "c"]),
        line("response", "responses", input="Hi", max_output_tokens=16),
        line("hot", prompt="Hi", temperature=9),
        line("image", "images/generations"),
        "{oops",
        *(line(number, **text) for number in range(24)),
    ]
    source.write_text("\n".join(requests))
    command = [*BATON, "run-batch", "-i", source, "--output_file", target, "--model", tiny]
    with subprocess.Popen([*command, "--max-num-seqs", "2", "--kv-tokens", "4096"]) as first:
        try:
            eventually(lambda: target.exists() and target.read_bytes().count(b"\n") > 6, 120)
            with pytest.raises(SetupError, match="another run"):
                OutputFile(target)
        finally:
            first.kill()
    kept = target.read_bytes().rpartition(b"\n")[0]
    assert kept.count(b"\n") + 1 < len(requests)

    def run(model=tiny, **options):
        options |= {"served_model_name": str(tiny), "launcher": "thread", "kv_tokens": 8192}
        run_batch(read_settings({"model": model, **options}), source, target)

    run()
    whole = target.read_bytes()
    assert whole.startswith(kept)
    results = list(map(json.loads, whole.splitlines()))
    names = ["chat", "embed", "response", "hot", "image", None, *range(24)]
    assert [result["custom_id"] for result in results] == names
    assert [r["response"]["status_code"] for r in results] == [200] * 3 + [400] * 3 + [200] * 24
    chat, embed, response, hot, _, _, *texts = (r["response"]["body"] for r in results)
    assert (len(chat["choices"]), len(embed["data"]), response["object"]) == (2, 3, "response")
    assert hot["error"]["param"] == "temperature"
    assert results[5]["error"]["message"].startswith("line 6: ")
    assert len({each["choices"][0]["text"] for each in texts}) == 1

    run()
    other = write_model(tmp_path / "other", tokenizer=smol, vocab_size=49200, seed=1)
    for options in ({"model": other}, {"kv_cache_dtype": "int8"}):
        with pytest.raises(SetupError, match="another model"):
            run(**options)
    source.write_text("\n".join(requests).replace("Hi", "Ho"))
    with pytest.raises(SetupError, match="not the result of line 1 of this input"):
        run()
    assert target.read_bytes() == whole


def test_an_output_that_is_cut_short_is_completed_and_any_other_file_is_left_alone(tmp_path):
    source, target = tmp_path / "in", tmp_path / "out"
    requests = lines_of(source, f"{line('a')}\n{line('b')}".encode())
    results = [Result.failure("r", RequestError("no")), Result("r", b"{}")]

    def resume(earlier):
        target.unlink(missing_ok=True)
        target.write_bytes(earlier)
        output = OutputFile(target)
        try:
            output.read_earlier(iter(requests))
            output.start(MODEL)
            for index in range(output.lines, 2):
                output.append(requests[index], results[index])
        finally:
            output._file.close()  # without waiting for the disk
        assert (output.lines, output.errors) == (2, 1)
        return target.read_bytes()

    whole = resume(b"")
    for size in [*range(120), *range(whole.index(b"\n") - 2, len(whole))]:
        assert resume(whole[:size]) == resume(whole[:size] + b"\0" * 99) == whole
    first, second = whole.splitlines(keepends=True)
    for foreign in (
        b"notes",
        source.read_bytes(),
        second,
        whole + second,
        first[:90] + b"\n",
        first.replace(MODEL.encode(), b"f" * 16)[:-1],
    ):
        with pytest.raises(SetupError, match="give another --output-file"):
            resume(foreign)
        assert target.read_bytes() == foreign


def test_files_as_people_save_them(tmp_path, caplog, monkeypatch):
    path, a, b = tmp_path / "in", line("a", prompt="x"), line("b", prompt="y")
    clean = [each[1:] for each in lines_of(path, f"{a}\n{b}\n".encode())]
    for text in (f"\ufeff{a}\r\n{b}\r\n", f"\n{a} \n\n{b}", f"{a}\r\ufeff{b}\n\n"):
        assert [each[1:] for each in lines_of(path, text.encode())] == clean
    assert not caplog.text
    assert len({each.digest for each in lines_of(path, f"{a}\n{b}\n{a}".encode())}) == 3
    assert "repeat an earlier custom_id, from line 3" in caplog.text
    for data, cause in [
        (f"{a}\n".encode("utf-16"), "save the file as UTF-8"),
        (f"[{a}, {b}]".encode(), "one JSON object"),
        (b"\n", "empty"),
    ]:
        with pytest.raises(SetupError, match=cause):
            lines_of(path, data)
    monkeypatch.setattr(batch_input, "MAX_LINE_CHARACTERS", 200)
    long, latin, last = lines_of(path, b"x" * 999 + b"\ncaf\xe9\n" + a.encode())
    assert ("over 200" in long.content, "UTF-8" in latin.content, last.number) == (True, True, 3)
