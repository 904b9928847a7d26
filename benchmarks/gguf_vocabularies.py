"""Compares Baton's token ids with the test vectors in llama.cpp's models/ folder.

python benchmarks/gguf_vocabularies.py LLAMA_CPP/models

It fails if any text's ids differ, or do not decode to the text.
"""

import sys
import tempfile
from pathlib import Path

from baton.errors import SetupError
from baton.models.gguf.header import read_header
from baton.models.gguf.tokenizer import tokenizer_files
from baton.text.tokenizer.tokenizer import Tokenizer

SEPARATOR = "\n__ggml_vocab_test__\n"


def read_tokenizer(file: Path) -> Tokenizer:
    metadata = read_header(file).metadata
    with tempfile.TemporaryDirectory() as folder:
        for name, text in tokenizer_files(metadata, file.name).items():
            Path(folder, name).write_bytes(text.encode())
        return Tokenizer(Path(folder))


def main(folder: str) -> None:
    matches = total = 0
    for inputs in sorted(Path(folder).glob("ggml-vocab-*.gguf.inp")):
        try:
            tokenizer = read_tokenizer(inputs.with_suffix(""))
        except SetupError as error:
            print(f"refused {str(error).partition(';')[0]}")
            continue
        texts = inputs.read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
        lines = inputs.with_suffix(".out").read_text().splitlines()
        vectors = [[int(word) for word in line.split()] for line in lines]
        same = sum(
            tokenizer.encode(text, add_special_tokens=False) == ids
            and tokenizer.decode(ids) == text
            for text, ids in zip(texts, vectors, strict=True)
        )
        print(f"{same} of {len(texts)} match in {inputs.stem}")
        matches, total = matches + same, total + len(texts)
    print(f"{matches} of {total} match in all")
    sys.exit(not total or matches < total)


if __name__ == "__main__":
    main(*sys.argv[1:])
