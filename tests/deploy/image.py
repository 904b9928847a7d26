"""What the Dockerfile says."""

import json
import re

from tests.support.tools import ROOT

_TEXT = re.sub(r"(?m)^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text())


def instructions(name):
    return re.findall(rf"(?m)^{name} (.*)", _TEXT)


def command(name):
    """It must be in exec form: a shell would keep SIGTERM to itself."""
    [text] = instructions(name)
    return json.loads(text[text.index("[") :])


def environment(programs, volume):
    """With these folders in place of the image's own."""
    pairs = dict(pair.split("=") for line in instructions("ENV") for pair in line.split())
    folders = {"/opt/baton/bin": programs, "$PATH": "/usr/bin:/bin", "/cache": volume}
    return {
        name: ":".join(str(folders.get(part, part)) for part in value.split(":"))
        for name, value in pairs.items()
    }
