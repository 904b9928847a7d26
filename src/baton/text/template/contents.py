"""Gives a template each message's content in the form it expects: a text or a list of parts."""

from baton.errors import RequestError
from baton.protocol.media import Modality
from baton.text.conversation import Content, parts_of, text_of
from baton.text.template.template import ChatTemplate
from baton.text.traced import Traced, trust

_Part = dict[str, str]


class ContentWriter:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._parts: dict[Modality, _Part] = {}
        self._lists = self._joins_texts = False
        if not template.placeholders:
            return
        self._joins_texts = template.placeholders.joins_texts
        probe = self._probe(_text("probe"))
        # A template that expects a text prints the list.
        self._lists = "probe" in probe and "'type'" not in probe
        written = template.placeholders.written
        # Some templates recognise a part by its `type`, and others by its keys, so give both.
        self._parts = {modality: {"type": trust(modality), modality: ""} for modality in written}
        probes = {modality: self._probe(part) for modality, part in self._parts.items()}
        known = {modality for modality in written if written[modality] in probes[modality]}
        # A template may handle images but not videos, as SmolVLM2's does. If it writes nothing
        # around its placeholders, the missing placeholder can be passed to it as text.
        if any(probes[each] == self._probe(_text(written[each])) for each in known):
            self._parts |= {each: _text(trust(written[each])) for each in written.keys() - known}

    def write(self, content: Content) -> str | list[_Part]:
        parts = parts_of(content)
        if not self._lists or (self._joins_texts and all(isinstance(p, str) for p in parts)):
            return text_of(content)
        return [_text(p) if isinstance(p, str) else self._parts[p.modality] for p in parts]

    def _probe(self, part: _Part) -> str:
        """Renders a message with just this part, and removes the whitespace."""
        try:
            return "".join(self._template.render([{"role": "user", "content": [part]}]).split())
        except RequestError:
            return ""


def _text(text: str) -> _Part:
    return {"type": "text", "text": Traced(text)}
