"""Learns a model's format from its chat template.

The template renders replies whose names, keys and texts are known. What stands around those is the
markup. A format counts as learned only if the parser reads such a reply back.
"""

import json
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Literal, Protocol

from baton.text.conversation import Call, Function, Turn, as_json
from baton.text.tools import markup
from baton.text.tools.formats import LLAMA, Markers, Parameter, Parameters, ToolCallFormat, type_of
from baton.text.tools.markup import ID, INDEX, KEY, NAME, TAG, common_end, common_start, landmark
from baton.text.tools.parser import CallArguments, CallStart, OutputParser
from baton.text.traced import plain

_QUESTION, _CONTENT, _THOUGHT = "probe_question", "probe_content", "probe_thought"
_NAMES, _IDS = ("probe_first", "probe_second"), ("probeidaa", "probeidab")
_KEYS, _TEXTS, _NUMBER = ("probe_ka", "probe_kb"), ("probe_va", "probe_vb"), 7357
_STRINGS = dict(zip(_KEYS, _TEXTS, strict=True))
_AWKWARD = f'{_TEXTS[0]}<"\\\n{_TEXTS[1]}'
_SLOTS = dict.fromkeys(_NAMES, NAME) | dict.fromkeys(_IDS, ID) | dict.fromkeys(_KEYS, KEY)
_ANY_SLOT = f"[{NAME}{ID}{INDEX}]"
_JSON = re.compile(rf'\{{\s*"{KEY}"(:\s*)"{_TEXTS[0]}"(,\s*)"{KEY}":\s*"{_TEXTS[1]}"\s*\}}')
# A value of each other type, and a pattern for the ways in which templates spell it.
_VALUES: list[tuple[object, str]] = [
    (_NUMBER, str(_NUMBER)),
    (_NUMBER + 0.5, rf"{_NUMBER}\.5"),
    (True, "[Tt]rue"),
    (None, "null|None"),
    ([_NUMBER], rf"\[\s*{_NUMBER}\s*\]"),
    ({_KEYS[1]: _NUMBER}, rf"\{{[^{{}}]*{_NUMBER}\s*\}}"),
]
# Templates differ in the name of this switch, and in its default.
_SWITCHES: list[dict[str, Any]] = [{}] + [
    {"enable_thinking": on, "thinking": on} for on in (True, False)
]


class Render(Protocol):
    """Renders turns with the template. Returns "" if the template refuses them."""

    def __call__(
        self, turns: list[Turn], functions: list[Function], kwargs: dict[str, Any], prompt: bool
    ) -> str: ...


class Learner:
    def __init__(self, render: Render, stops: Collection[str]) -> None:
        """`stops` are the spellings of the tokens that end a reply."""
        self._render, self._stops = render, stops
        self._ids: Literal["any", "short", "named"] = "any"
        # Only the switches that leave the question's turn as it is. GLM's adds a word to it.
        asked = self._after_question([], {})
        self._switches = [each for each in _SWITCHES if self._after_question([], each) == asked]
        self._header = self._find_header()
        self._ending = self._reply(_CONTENT).partition(_CONTENT)[2]
        self.reasoning = self._find_reasoning()
        self.writes_calls = _TEXTS[0] in self._calls([_STRINGS])

    def markers(self, call_format: ToolCallFormat | None) -> Markers:
        opening = self._content_opening()
        if not (TAG.search(opening) or (opening.strip() and call_format and call_format.bridge)):
            opening = ""
        if (self.reasoning or Markers()).think.strip() in opening:  # it takes this for a prefill
            opening = ""
        before_call, found, _ = self._reply(_CONTENT, [_STRINGS]).partition(_CONTENT)
        other = self._without_thought(before_call) if found else ""  # it may have another channel
        called = self._calls([_STRINGS])
        closing = self._without_ending(self._ending, called or self._ending)
        return replace(
            self.reasoning or Markers(),
            content=tuple(dict.fromkeys([opening, other or opening])) if opening else (),
            end_content=closing if TAG.match(closing.lstrip()) else "",
        )

    def call_format(self) -> ToolCallFormat | None:
        text = self._calls([_STRINGS])
        if NAME not in text and ID in text:
            self._ids = "named"
        elif text and not self._calls([_STRINGS], id_suffix="_long"):
            self._ids = "short"
        try:
            found = self._read_calls()
        except ValueError:  # some text is not where it was expected
            return None
        arguments = {_KEYS[0]: _TEXTS[0], _KEYS[1]: _NUMBER}
        text = self._without_thought(self._calls([arguments], slots=False))
        return found if reads(found, text, _NAMES[0], arguments) else None

    def _find_header(self) -> str:
        """The text between a question and any reply to it."""
        prompts = [self._after_question([], each, prompt=True) for each in self._switches]
        answer = Turn("assistant", _CONTENT)
        starts = [
            start
            for turns in ([answer], [answer, Turn("user", "Next.")])
            for kwargs in self._switches
            if _CONTENT in (text := self._after_question(turns, kwargs))
            for start in [text.partition(_CONTENT)[0]]
        ]
        if not starts:
            return ""
        shared = common_start(*starts)
        header = common_start(shared, *filter(None, prompts))
        # The template has no generation prompt, or puts a turn of its own before it.
        is_ignored = prompts[0] == self._after_question([], {}) and not prompts[0].strip()
        return shared if is_ignored or prompts[0].endswith(shared[len(header) :]) else header

    def _find_reasoning(self) -> Markers | None:
        for kwargs in _SWITCHES[:2]:
            for content, calls in (_CONTENT, []), ("", [_STRINGS]):
                text = self._reply(content, calls, _THOUGHT, kwargs)
                opening, found, rest = text.partition(_THOUGHT)
                anchor = _CONTENT if content else _ANY_SLOT
                between = re.split(anchor, rest)[0]
                if not found or between == rest or not TAG.match(between.lstrip()):
                    continue
                usual = min(
                    (
                        re.split(anchor, self._reply(content, calls, None, k))[0]
                        for k in self._switches
                    ),
                    key=len,
                )
                # What also stands there without reasoning opens the content or the calls.
                first, mark, others = between.partition(landmark(between))
                shared = common_end(others, usual)
                end = first + mark + (others.removesuffix(shared) if shared.strip() else others)
                if not opening.strip():
                    opening = self._opened_by_prompt(kwargs, mark) + opening
                if opening.strip():
                    return Markers(opening, end)
        return None

    def _opened_by_prompt(self, kwargs: dict[str, Any], end: str) -> str:
        """The marker that opens reasoning, for a template whose every reply begins after it."""
        prompt = self._after_question([], kwargs, prompt=True).partition(end)[0]
        if (added := prompt.removeprefix(common_start(prompt, self._header))).strip():
            return added
        tags = list(TAG.finditer(prompt))
        return prompt[tags[-1].start() :] if tags else ""

    def _content_opening(self) -> str:
        texts = [self._reply(_CONTENT, kwargs=kwargs) for kwargs in self._switches]
        openings = [text.partition(_CONTENT)[0] for text in texts if _CONTENT in text]
        return min(map(self._without_thought, openings), key=len, default="")

    def _read_calls(self) -> ToolCallFormat:
        text = self._one_call(_STRINGS)
        parameters, separators = None, (", ", ": ")
        if found := _JSON.search(text):
            before, body, after = text[: found.start()], found[0], text[found.end() :]
            if "\n" not in body:
                separators = found[2], found[1]
        else:
            before, parameters, after = self._read_parameters(text)
            body = text[len(before) : len(text) - len(after)]
        # The head begins at the first slot, or at the brace of a JSON object that holds the slot.
        first = re.search(rf'(\{{\s*"[^{{}}]*?)?{_ANY_SLOT}', before)
        if not first or NAME not in before:
            raise ValueError
        start, head = before[: first.start()], before[first.start() :]
        is_object = not parameters and "{" in head
        closing = re.match(r"[^}]*\}" if is_object else rf".*{_ANY_SLOT}[^\s<]*", after, re.DOTALL)
        tail = closing[0] if closing else ""
        call = head + body + tail
        two = self._calls([_STRINGS] * 2).split(call)
        bridge, opener, lead = self._read_opening(start, call)
        call_format = ToolCallFormat(
            opener,
            head,
            tail,
            two[1] if len(two) == 3 else None,
            after.removeprefix(tail),
            parameters,
            separators,
            bridge,
            lead,
            ids=self._ids,
        )
        if call_format.object_keys and not (opener + bridge).strip():
            # Llama's template takes one call, and shows no way to follow text. The model has both.
            return replace(
                call_format, separator=call_format.separator or LLAMA.separator, bridge=LLAMA.bridge
            )
        return call_format

    def _read_opening(self, alone: str, call: str) -> tuple[str, str, str]:
        """Splits what precedes the first call into the bridge, the opener and the lead."""
        text, has_call, _ = self._reply(_CONTENT, [_STRINGS]).partition(call)
        _, has_content, between = text.partition(_CONTENT)
        if not (has_content and has_call) or any(stop in between for stop in self._stops):
            opener = alone.lstrip("\n")
            return "", opener, alone.removesuffix(opener)
        opener = common_end(alone, between).lstrip("\n")
        return between.removesuffix(opener), opener, alone.removesuffix(opener)

    def _read_parameters(self, text: str) -> tuple[str, Parameters, str]:
        """Returns what precedes the parameters, their description, and what follows them."""
        start, middle, end = re.split("|".join(_TEXTS), text)
        empty = self._one_call({})
        head = common_start(start, empty)
        before = start.removeprefix(head)
        if KEY not in before or not middle.endswith(before):
            raise ValueError
        between = middle.removesuffix(before)
        after = common_start(between, end.removesuffix(common_end(end, empty.removeprefix(head))))
        rest = end.removeprefix(after)

        def written(value: object) -> str:
            text = self._one_call({_KEYS[0]: value})
            fits = text.startswith(head) and text.endswith(rest)
            return text[len(head) : len(text) - len(rest)] if fits else ""

        forms: dict[tuple[str, str], set[str]] = {}
        awkward = written(_AWKWARD)
        if _AWKWARD in awkward:
            forms[before, after] = {"string"}
            left, _, right = awkward.partition(_AWKWARD)  # perhaps in CDATA
            forms.setdefault((left, right), {"string"})
        elif after in ("'", '"'):  # escaped
            forms[before.removesuffix(after), ""] = {"string"}
        else:
            raise ValueError
        spelled = {}
        for value, pattern in _VALUES:
            one = written(value)
            if found := [*re.finditer(pattern, one)]:
                last = found[-1]
                spelled[type_of(value)] = last[0]
                forms.setdefault((one[: last.start()], one[last.end() :]), set()).add(
                    type_of(value)
                )
        true = spelled.get("boolean", "true")
        constants = true, "False" if true == "True" else "false", spelled.get("null", "null")
        quoted = re.search(rf"\[(.+){_TEXTS[0]}\1\]", written([_TEXTS[0]]))
        nested, item = None, ""
        if "object" not in spelled:
            inner = written({_KEYS[1]: _NUMBER}).removeprefix(before).removesuffix(after)
            left, right = inner.split(str(_NUMBER))
            nested = Parameter(left, right)
            member = re.escape(left).replace(KEY, r"(\w+)") + str(_NUMBER)
            item = "".join(re.findall(member, written([_NUMBER]))[:1])
        reordered = self._one_call(dict(reversed(_STRINGS.items())))
        parameters = Parameters(
            tuple(Parameter(*around, frozenset(types)) for around, types in forms.items()),
            between.removeprefix(after),
            constants,
            quoted[1] if quoted and TAG.fullmatch(quoted[1]) else "",
            nested,
            item,
            sorted=reordered == text,
        )
        return head, parameters, rest

    def _one_call(self, arguments: dict[str, Any]) -> str:
        text = self._without_thought(self._calls([arguments]))
        return self._without_ending(text, self._ending)

    def _calls(self, calls: list[dict[str, Any]], slots: bool = True, id_suffix: str = "") -> str:
        return self._reply("", calls, slots=slots, id_suffix=id_suffix)

    def _reply(
        self,
        content: str,
        calls: Collection[dict[str, Any]] = (),
        reasoning: str | None = None,
        kwargs: dict[str, Any] | None = None,
        slots: bool = True,
        id_suffix: str = "",
    ) -> str:
        """What the model would write, through the end of its turn."""
        turn = Turn("assistant", content, reasoning=reasoning, calls=[])
        for index, arguments in enumerate(calls):
            name = _NAMES[index]
            call_id = f"functions.{name}:{index}" if self._ids == "named" else _IDS[index]
            turn.calls.append(Call(call_id + id_suffix, name, as_json(arguments)))
        text = self._after_question([turn], kwargs or {})
        text = text.removeprefix(common_start(text, self._header))
        if slots:
            text = re.sub("|".join(_SLOTS), lambda found: _SLOTS[found[0]], text)
            text = re.sub(r'(?<=[":=])\d(?![\w.])', INDEX, text)
        return text

    def _after_question(
        self, turns: list[Turn], kwargs: dict[str, Any], prompt: bool = False
    ) -> str:
        properties = {key: {"type": "string", "description": "A text."} for key in _KEYS}
        schema = {"type": "object", "properties": properties, "required": []}
        functions = [Function(name, "A probe.", schema) for name in _NAMES]
        text = plain(self._render([Turn("user", _QUESTION), *turns], functions, kwargs, prompt))
        return text.rpartition(_QUESTION)[2] if _QUESTION in text else ""

    def _without_thought(self, text: str) -> str:
        """Removes the empty reasoning with which a template may begin a reply."""
        markers = self.reasoning or Markers()
        think, end = (
            r"\s*".join(map(re.escape, markup.words(each)))
            for each in (markers.think, markers.end_think)
        )
        blanks = "".join(f"{blank}?" for blank in markup.trailing(markers.end_think))
        return re.sub(rf"\A\s*({think})?\s*{end}{blanks}", "", text)

    def _without_ending(self, text: str, other: str) -> str:
        """Removes the end of the turn, which a reply of another kind, `other`, has too."""
        last = max(text.rfind(known) for known in (NAME, *_TEXTS, str(_NUMBER))) + 1
        if found := [at for stop in self._stops if (at := text.find(stop, last)) >= 0]:
            return text[: min(found)].rstrip()
        return text.removesuffix(common_end(text, other)).rstrip()


def reads(call_format: ToolCallFormat, text: str, name: str, arguments: dict[str, Any]) -> bool:
    """Whether the parser finds just this call in `text`."""
    schema = {"properties": {key: {"type": type_of(value)} for key, value in arguments.items()}}
    parser = OutputParser("never", call_format, {name}, schemas={name: schema})
    deltas = parser.add(text) + parser.flush()
    try:
        read = json.loads("".join(d.text for d in deltas if isinstance(d, CallArguments)))
    except ValueError:
        return False
    return read == arguments and [d.name for d in deltas if isinstance(d, CallStart)] == [name]
