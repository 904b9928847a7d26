"""A server whose answers can be held at an exact token, so that a fault lands where it is meant."""

import os
import re
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.drafts import DraftForcer
from tests.support.server import Server, events
from tests.support.tools import eventually

HELD_AT = 22  # tokens, which is inside one of the characters of four bytes
POISON = [13, 13, 13]  # a prompt that kills the worker that computes it

_STOP = "0123456789" * 4
_DIGITS = {"type": "string", "pattern": "^[0-9]{40}$"}
_SCHEMA = {"type": "object", "properties": {"pin": _DIGITS}, "required": ["pin"]}
_SCHEMA |= {"additionalProperties": False}
_TOOL = {"type": "function", "function": {"name": "dial", "parameters": _SCHEMA}}
# No lost or repeated token would fit this.
_LADDER = "".join(f"{letter}[0-9]" for letter in "abcdefghijklmnopqrstuvwxyz")
_FREE = {"ignore_eos": True, "max_tokens": 70}
KINDS = {
    "greedy": _FREE | {"temperature": 0},
    "penalties": _FREE | {"frequency_penalty": 1, "presence_penalty": 1, "repetition_penalty": 1.3},
    "choices": _FREE | {"n": 2, "logprobs": True, "top_logprobs": 2},
    "json": {"structured_outputs": {"json": _SCHEMA}},
    "tool": {"tools": [_TOOL], "tool_choice": "required", "parallel_tool_calls": False},
    "character": {"structured_outputs": {"regex": "🎻{12}"}},
    "stop": {"structured_outputs": {"regex": f"go{_STOP}on"}, "stop": _STOP},
    "unseeded": {"structured_outputs": {"regex": _LADDER}, "seed": None},
}


def _written(legs):
    return sum(leg["output_tokens"] for leg in legs)


class Crowd:
    """One stream of each kind."""

    def __init__(self, server, stack):
        self._server = server
        self._streams = {}
        for kind, fields in KINDS.items():
            messages = [{"role": "user", "content": f"{kind}: " + "tell me more, " * 6}]
            body = {"messages": messages, "stream": True, "seed": 3, "max_tokens": 200} | fields
            reply = stack.enter_context(server.open("/v1/chat/completions", body))
            assert reply.status == 200, reply.read()
            self._streams[kind] = events(reply)
        self._firsts = {kind: next(stream) for kind, stream in self._streams.items()}

    def paths(self):
        """The legs of each sequence."""
        paths = defaultdict(list)
        for kind, first in self._firsts.items():
            for leg in self._server.legs(first):
                paths[kind, leg["choice"]].append(leg)
        return list(paths.values())

    def is_held(self):
        return list(map(_written, self.paths())) == [HELD_AT] * (len(KINDS) + 1)

    def holders(self):
        return [path[-1]["worker"] for path in self.paths()]

    def after(self, worker):
        """The legs that took over from the worker in the middle of an answer. There are some."""
        legs = [
            path[number]
            for path in self.paths()
            for number in range(1, len(path))
            if path[number - 1]["worker"] == worker["id"] and _written(path[:number]) == HELD_AT
        ]
        assert legs, self.paths()
        return legs

    def answers(self):
        answers = defaultdict(lambda: {"text": "", "logprobs": [], "finish": []})
        for kind, stream in self._streams.items():
            for chunk in [self._firsts[kind], *stream]:
                assert "error" not in chunk, chunk
                for choice in chunk["choices"]:
                    answer, delta = answers[kind, choice["index"]], choice["delta"]
                    answer["text"] += delta.get("content") or ""
                    for call in delta.get("tool_calls") or []:
                        answer["text"] += "".join(filter(None, call["function"].values()))
                    answer["logprobs"] += (choice.get("logprobs") or {}).get("content") or []
                    answer["finish"] += filter(None, [choice.get("finish_reason")])
        assert re.fullmatch(_LADDER, answers.pop(("unseeded", 0))["text"])
        return dict(answers)


class Saboteur:
    """In processes that have its `env`, sabotage/sitecustomize.py reads the files it writes."""

    def __init__(self, folder):
        self._folder = folder
        self.env = {"PYTHONPATH": str(Path(__file__).parent / "sabotage"), "FAULTS": str(folder)}

    @contextmanager
    def fault(self, name, text=""):
        (self._folder / "draft").write_text(str(text))
        path = (self._folder / "draft").rename(self._folder / name)
        try:
            yield
        finally:
            path.unlink(missing_ok=True)

    @contextmanager
    def held_answer(self, server, body):
        """Gives a completion's first chunk, the rest, and a call that lets it go past HELD_AT."""
        with ExitStack() as hold:
            hold.enter_context(self.fault("hold", HELD_AT))
            with server.open("/v1/completions", body | {"stream": True}) as response:
                rest = events(response)
                first = next(rest)
                eventually(lambda: _written(server.legs(first)) == HELD_AT)
                yield first, rest, hold.close


class SabotagedServer(Server):
    def __init__(self, model, faults, *flags):
        saboteur = Saboteur(faults)
        self.faults, self.fault = faults, saboteur.fault
        self.drafts = DraftForcer(faults)
        env = os.environ | saboteur.env | self.drafts.env
        super().__init__(model, "--kv-tokens", 4096, *flags, env=env)


class FaultyServer(SabotagedServer):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        with ExitStack() as stack:
            self.expected = Crowd(self, stack).answers()

    def scale(self, both=0, prefill=0, decode=0):
        self.call("/cluster/scale", {"both": both, "prefill": prefill, "decode": decode})
        eventually(lambda: len(self.wait_ready()) == both + prefill + decode, 30)
        return self.wait_ready()

    @contextmanager
    def midway(self):
        """Holds a crowd in mid-answer. Afterwards its answers must be the undisturbed ones.

        Those had no drafts, and these have right and wrong ones.
        """
        self.call("/reset_prefix_cache", b"")
        with self.drafts.checking("random"), ExitStack() as stack:
            with self.fault("hold", HELD_AT):
                crowd = Crowd(self, stack)
                eventually(crowd.is_held)
                yield crowd
            assert crowd.answers() == self.expected
        if self.process.poll() is None and "finishing what is running" not in self.log:
            self.wait_idle()
