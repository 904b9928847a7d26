"""What `LLM.get_tokenizer` returns: Baton's tokeniser, under the names that transformers uses."""

import operator
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from baton.text.template.template import ChatTemplate
from baton.text.tokenizer.tokenizer import Tokenizer
from baton.text.traced import plain

_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
# transformers' keywords of `apply_chat_template` that must not pass as the template's variables.
_UNSUPPORTED = ("return_tensors", "padding", "return_assistant_tokens_mask", "tokenizer_kwargs")


class Encoded(dict[str, Any]):
    """`input_ids` and `attention_mask`, as keys and as attributes."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class ModelTokenizer:
    """As in transformers, and unlike in a chat request, any text may spell a control token."""

    def __init__(self, folder: Path, name: str, template: str | None, max_length: int) -> None:
        self._folder = folder
        self._tokenizer = tokenizer = Tokenizer(folder)
        self._template = ChatTemplate(folder, tokenizer, template)
        self.name_or_path = name
        self.model_max_length = max_length
        self.vocab_size = tokenizer.base_vocab
        self.special_tokens_map = dict(tokenizer.special_tokens)
        self.all_special_ids = sorted(tokenizer.special_ids)
        self.all_special_tokens = list(map(tokenizer.piece, self.all_special_ids))
        for role in _ROLES:
            setattr(self, f"{role}_token", tokenizer.special_tokens.get(f"{role}_token"))

    def __getattr__(self, name: str) -> Any:
        """`eos_token_id` and the like, which follow a script's `pad_token = eos_token`."""
        if name.removesuffix("_token_id") not in _ROLES or not name.endswith("_token_id"):
            raise AttributeError(
                f"Baton's tokeniser has no {name}; transformers' AutoTokenizer may have it"
            )
        token = getattr(self, name.removesuffix("_id"))
        return None if token is None else self._tokenizer.token_id(token)

    def __len__(self) -> int:
        return self._tokenizer.vocab

    @property
    def chat_template(self) -> str | None:
        return self._template.source

    def __call__(self, text: str | Sequence[str], **options: Any) -> Encoded:
        """Takes the keywords of `encode`."""
        if isinstance(text, str):
            ids = self.encode(text, **options)
            return Encoded(input_ids=ids, attention_mask=[1] * len(ids))
        rows = [self.encode(each, **options) for each in text]
        return Encoded(input_ids=rows, attention_mask=[[1] * len(ids) for ids in rows])

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool = True,
        truncation: bool = False,
        max_length: int | None = None,
    ) -> list[int]:
        tokenizer = self._tokenizer
        ids = tokenizer.encode(text, add_special_tokens=False)
        before = tokenizer.prefix_ids if add_special_tokens else []
        after = tokenizer.suffix_ids if add_special_tokens else []
        if truncation:
            limit = self.model_max_length if max_length is None else max_length
            ids = ids[: max(0, limit - len(before) - len(after))]
        return before + ids + after

    def decode(self, token_ids: Any, skip_special_tokens: bool = False) -> str:
        """Takes one id, or a list or array of them."""
        ids = _plain(token_ids)
        ids = map(operator.index, [ids] if isinstance(ids, int) else ids)
        return self._tokenizer.decode(ids, keep_special=not skip_special_tokens)

    def batch_decode(self, sequences: Any, skip_special_tokens: bool = False) -> list[str]:
        return [self.decode(ids, skip_special_tokens) for ids in sequences]

    def tokenize(self, text: str, add_special_tokens: bool = False) -> list[str]:
        ids = self.encode(text, add_special_tokens=add_special_tokens)
        return list(map(self._tokenizer.piece, ids))

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        if not isinstance(tokens, str):
            return list(map(self.convert_tokens_to_ids, tokens))
        token = self._tokenizer.token_id(tokens)
        return self.unk_token_id if token is None else token

    def convert_ids_to_tokens(self, ids: Any, skip_special_tokens: bool = False) -> Any:
        if isinstance(ids := _plain(ids), int):
            return self._tokenizer.piece(ids)
        skipped = self._tokenizer.special_ids if skip_special_tokens else ()
        return [self._tokenizer.piece(token) for token in ids if token not in skipped]

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        return self.decode(self.convert_tokens_to_ids(tokens))

    def get_vocab(self) -> dict[str, int]:
        return {piece: i for i in range(len(self)) if (piece := self._tokenizer.piece(i))}

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: list[dict[str, Any]] | None = None,
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        tokenize: bool = True,
        truncation: bool = False,
        max_length: int | None = None,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """The prompt of a conversation, or of each in a list, as token ids or as text."""
        for name in _UNSUPPORTED:
            if variables.pop(name, None):
                raise TypeError(f"Baton's tokeniser does not take {name}; it returns plain lists")
        template = self._template
        if chat_template is not None:
            template = ChatTemplate(self._folder, self._tokenizer, chat_template)

        def render(messages: Sequence[Any]) -> str:
            text = template.render(
                list(messages),
                tools,
                kwargs=variables,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
            )
            return plain(text)

        is_batch = bool(conversation) and not isinstance(conversation[0], Mapping)
        text = list(map(render, conversation)) if is_batch else render(conversation)
        if not tokenize:
            return text
        encoded = self(text, add_special_tokens=False, truncation=truncation, max_length=max_length)
        return encoded if return_dict else encoded.input_ids


def _plain(ids: Any) -> Any:
    return ids.tolist() if hasattr(ids, "tolist") else ids
