"""Maps a vocabulary entry to the bytes that it stands for.

Baton decodes by joining the tokens' bytes and reading them as UTF-8, so streamed text equals whole
text. The tokenizers library's byte fallback differs: one bad byte spoils the characters before it.
"""

import re
from collections.abc import Sequence

from baton.errors import SetupError
from baton.text.tokenizer.files import Stage

# A byte-level vocabulary writes a visible byte as itself, and the others from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_VISIBLE))
_BYTES = {chr(b): b for b in _VISIBLE} | {chr(0x100 + i): b for i, b in enumerate(_HIDDEN)}
_FALLBACK = re.compile("<0x([0-9A-Fa-f]{2})>")


class Spelling:
    def __init__(self, decoders: Sequence[Stage]) -> None:
        self._byte_level = self._fallback = False
        self._replacements: list[tuple[str, str]] = []
        self._gap = "" if decoders else " "  # with no decoder, tokens are words
        self._continuation = ""  # marks a piece that continues a word, and so gets no gap
        self.strips_space = not decoders  # whether decoding drops a leading space
        for step in decoders:
            match step:
                case {"type": "ByteLevel"}:
                    self._byte_level = True
                case {"type": "ByteFallback"}:
                    self._fallback = True
                case {"type": "Replace", "pattern": {"String": old}, "content": new}:
                    self._replacements.append((old, new))
                case {"type": "Metaspace", "replacement": old}:
                    self._replacements.append((old, " "))
                    self.strips_space = step.get("prepend_scheme") != "never"
                case {"type": "Strip", "content": " ", "start": 0 | 1 as count, "stop": 0}:
                    self.strips_space = bool(count)
                case {"type": "WordPiece"}:
                    self._continuation = step.get("prefix", "##")
                    self._gap, self.strips_space = " ", True
                case {"type": "Fuse"}:
                    pass
                case _:
                    raise SetupError(f"the tokeniser's decoder is not supported: {step}")

    def of(self, piece: str, *, added: bool) -> bytes:
        if self._fallback and (byte := _FALLBACK.fullmatch(piece)):
            return bytes.fromhex(byte[1])
        if self._byte_level and not added and all(char in _BYTES for char in piece):
            return bytes(_BYTES[char] for char in piece)
        for old, new in self._replacements:
            piece = piece.replace(old, new)
        if self._continuation and piece.startswith(self._continuation):
            return piece.removeprefix(self._continuation).encode()
        return (self._gap + piece).encode()
