"""A message's content as a template wants it: a text, or for a multimodal model a list of parts."""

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
        self._lists = False
        if not template.placeholders:
            return
        probe = self._probe(_text("probe"))
        self._lists = "probe" in probe and "'type'" not in probe  # else it prints the list
        written = template.placeholders.written
        # Templates tell a part by its type or by its keys.
        self._parts = {modality: {"type": trust(modality), modality: ""} for modality in written}
        probes = {modality: self._probe(part) for modality, part in self._parts.items()}
        known = {modality for modality in written if written[modality] in probes[modality]}
        # A template may know pictures and not clips, as SmolVLM2's does. If it writes nothing
        # around a placeholder, then the one that it lacks can be given to it as text.
        if any(probes[each] == self._probe(_text(written[each])) for each in known):
            self._parts |= {each: _text(trust(written[each])) for each in written.keys() - known}

    def write(self, content: Content) -> str | list[_Part]:
        if not self._lists:
            return text_of(content)
        parts = parts_of(content)
        return [_text(p) if isinstance(p, str) else self._parts[p.modality] for p in parts]

    def _probe(self, part: _Part) -> str:
        """A prompt with this part, less its whitespace."""
        try:
            return "".join(self._template.render([{"role": "user", "content": [part]}]).split())
        except RequestError:
            return ""


def _text(text: str) -> _Part:
    return {"type": "text", "text": Traced(text)}
