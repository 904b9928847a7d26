"""What the manual points to is there: pages, headings, files, scripts, targets and extras."""

import re
import tomllib
from urllib.parse import urlsplit

import pytest

from tests.docs.pages import PAGES
from tests.support.tools import ROOT

each_page = pytest.mark.parametrize("page", PAGES, ids=str)


def named(page, pattern):
    return {name for text in page.commands + page.spans for name in re.findall(pattern, text)}


@each_page
def test_links_lead_somewhere(page):
    anchors = {each.path: each.anchors for each in PAGES}

    def resolves(link):
        target = (page.path.parent / link.path).resolve() if link.path else page.path
        return link.fragment in anchors.get(target, ()) if link.fragment else target.exists()

    links = [link for link in map(urlsplit, page.links) if not link.scheme]
    assert [link.geturl() for link in links if not resolves(link)] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    linked = {ROOT / urlsplit(link).path for link in readme.links}
    assert [page for page in others if page.path not in linked] == []


@each_page
def test_files_exist(page):
    """A path may start at the root, the package or the benchmarks. A bare name is anywhere."""
    roots = [ROOT, ROOT / "src/baton", ROOT / "benchmarks"]
    paths = named(page, r"(?<![\w/.])(?:src|csrc|tests|benchmarks|deploy|docs)/[\w./-]*\w")
    paths |= named(page, r"(?<![\w/.])\w[\w/]*\.py\b")
    paths |= {f"{name.replace('.', '/')}.py" for name in named(page, r"-m (tests\.[\w.]+)")}
    missing = [path for path in paths if not any((root / path).exists() for root in roots)]
    assert [path for path in missing if "/" in path or not any(roots[1].rglob(path))] == []


@each_page
def test_scripts_take_the_flags_that_they_are_given(page):
    for script, rest in named(page, r"(\w+\.py)( .*)"):
        if (path := ROOT / "benchmarks" / script).exists():
            source = path.read_text()
            assert [f for f in re.findall(r" (--[\w-]+)", rest) if f'"{f}"' not in source] == []


@each_page
def test_make_targets_and_extras_exist(page):
    targets = re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(" ".join(named(page, r"^make ([a-z -]+)")).split()) <= set(targets)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = named(page, r"(?:\.\[|EXTRAS=)([a-z,]+)")
    assert {e for each in extras for e in each.split(",")} <= project[
        "optional-dependencies"
    ].keys()
