"""A model folder's tokeniser and special tokens."""

from pathlib import Path
from typing import Any

import tokenizers

from baton.protocol.errors import SetupError
from baton.protocol.files import read_json, read_text


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        path = folder / "tokenizer.json"
        text = read_text(path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise SetupError(f"{path} is not a tokeniser: {error}") from error
        self._inner.no_truncation()
        self._inner.no_padding()

        self.config: dict[str, Any] = {}
        for name in ("special_tokens_map.json", "tokenizer_config.json"):
            if (folder / name).exists():
                self.config |= read_json(folder / name, dict[str, Any])
        # transformers 5 gives this class GPT-2's own splitting, whatever tokenizer.json says.
        if self.config.get("tokenizer_class") in ("GPT2Tokenizer", "GPT2TokenizerFast"):
            prefix = bool(self.config.get("add_prefix_space"))
            self._inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=prefix)

        self.special_tokens: dict[str, str] = {}
        for name, value in self.config.items():
            content = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(content, str):
                self.special_tokens[name] = content
        added = self._inner.get_added_tokens_decoder()
        self.vocab: int = max(self._inner.get_vocab_size(False) - 1, *added, 0) + 1

    @property
    def stop_ids(self) -> set[int]:
        token = self._inner.token_to_id(self.special_tokens.get("eos_token", ""))
        return set() if token is None else {token}

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL.
        [encoding] = self._inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: list[int]) -> str:
        """Special tokens have no text here."""
        text: str = self._inner.decode(ids, skip_special_tokens=True)
        return text

    def spell(self, token: int) -> str:
        """One token's text, special or not, with the leading space that a decoder may strip."""
        text: str = self._inner.decode([token], skip_special_tokens=False)
        stripped = (self._inner.id_to_token(token) or "").count("\u2581") > text.count(" ")
        return " " + text if stripped and "\u2581" not in text else text
