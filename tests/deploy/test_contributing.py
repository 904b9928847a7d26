"""CONTRIBUTING.md writes "`Name` in `path`", or "`Name` there" for the path before."""

import re

from tests.support.tools import ROOT

TEXT = " ".join((ROOT / "CONTRIBUTING.md").read_text().split())
PATH = r"[\w.]+/[\w./]*|\w+\.txt"


def test_the_paths_exist():
    paths = re.findall(rf"`({PATH})`", TEXT) + re.findall(r"\]\(([^#)]+)", TEXT)
    assert len(paths) > 40
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_names_are_defined_where_it_says():
    named, path = [], None
    for names, given in re.findall(rf"((?:`\w+`(?: and | or )?)+) (?:in `({PATH})`|there)", TEXT):
        path = given or path
        named += [(name, path) for name in re.findall(r"`(\w+)`", names)]
    assert len(named) > 30
    for name, path in named:
        definition = rf"(?m)^(?:(?:class|def) {name}\b|{name}(?::| =))"
        assert re.search(definition, (ROOT / path).read_text()), f"{path} has no {name}"
