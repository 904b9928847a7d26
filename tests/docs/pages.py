"""The manual's pages, as their blocks, commands, code spans, links and anchors."""

import re
import shlex
from collections import Counter
from typing import NamedTuple

from markdown_it import MarkdownIt

from tests.support.tools import ROOT


class Block(NamedTuple):
    language: str
    text: str

    @property
    def commands(self):
        """Each on one line, without its comment."""
        lines = re.sub(r"\s*\\\n\s*", " ", self.text).splitlines() if self.language == "sh" else []
        return [command for line in lines if (command := re.sub(r"(^|\s+)#.*", "", line))]


class Page:
    def __init__(self, path):
        self.path, self.name = path, path.name
        tokens = MarkdownIt().enable("table").parse(path.read_text())
        inline = [child for token in tokens for child in token.children or ()]
        fenced = [token for token in tokens if token.type in ("fence", "code_block")]
        self.blocks = [Block(token.info, token.content) for token in fenced]
        self.commands = [command for block in self.blocks for command in block.commands]
        self.spans = [token.content for token in inline if token.type == "code_inline"]
        self.links = [link for t in inline if (link := t.attrGet("href") or t.attrGet("src"))]
        headings = [tokens[i + 1] for i, token in enumerate(tokens) if token.type == "heading_open"]
        self.anchors = _anchors(heading.content for heading in headings)

    def __repr__(self):
        return self.name


def _anchors(headings):
    """As GitHub makes them."""
    slugs = Counter(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)
    return {f"{slug}-{n}" if n else slug for slug, count in slugs.items() for n in range(count)}


def split(command):
    """Its variables, and its words. A program in `.venv` goes by its name."""
    words, variables = shlex.split(command), {}
    while words and re.match(r"[A-Z_]+=", words[0]):
        name, _, variables[name] = words.pop(0).partition("=")
    return variables, [word.removeprefix(".venv/bin/") for word in words[:1]] + words[1:]


PAGES = [
    Page(path)
    for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md")))
]
# A page's first block in each of these languages stands for a file that a command reads.
FILES = {
    ("serving.md", "yaml"): "baton.yaml",
    ("bench.md", "json"): "trace.jsonl",
    ("batch.md", "json"): "requests.jsonl",
}


def write_files(folder):
    for (name, language), file in FILES.items():
        [page] = [page for page in PAGES if page.name == name]
        text = next(block.text for block in page.blocks if block.language == language)
        (folder / file).write_text(text)
