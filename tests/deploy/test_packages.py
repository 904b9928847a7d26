"""What a user installs: the sdist, the wheel that is built from it, and the image's sources."""

import os
import re
import subprocess
import sys
import tarfile
import zipfile
from email import message_from_bytes
from urllib.parse import urljoin

import pytest

from tests.deploy import image
from tests.support.server import SPLIT, Server
from tests.support.tools import ROOT

# In HTML, CSS and JavaScript. Links that a reader follows are not the page's files.
REFERENCE = re.compile(
    r"""(?:<(?:script|link|img)\b[^>]*\b(?:src|href)=|\bfrom\s*|\bimport\s*\(?)["']([^"'\s]+)["']"""
    r"""|\burl\(["']?([^"')\s]+)"""
)


def run(*command, cwd):
    env = {k: v for k, v in os.environ.items() if k not in ("PIP_NO_CACHE_DIR", "PYTHONPATH")}
    subprocess.run(command, check=True, cwd=cwd, env=env)


def install(package, folder, cache):
    run(sys.executable, "-m", "venv", folder, cwd=cache.parent)
    pip = [folder / "bin/pip", "install", "--quiet", "--no-compile", "--cache-dir", cache]
    run(*pip, package, cwd=folder)  # unpinned, as users get it
    return folder


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, ROOT, cwd=folder)
    [made] = folder.glob("*.tar.gz")
    return made


@pytest.fixture(scope="module")
def from_sdist(sdist):
    return install(sdist, sdist.with_name("from-sdist"), sdist.with_name("pip"))


@pytest.fixture(scope="module")
def wheel(sdist, from_sdist):
    """The one that pip built on its way, so that the kernels are compiled only once."""
    [made] = sdist.with_name("pip").rglob("baton_serve-*.whl")
    return made


@pytest.fixture(scope="module")
def from_wheel(sdist, wheel):
    return install(wheel, sdist.with_name("from-wheel"), sdist.with_name("pip"))


def sources(*folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    kept = [path for path in paths if path.parent.name != "__pycache__" and path.suffix != ".so"]
    return {str(path.relative_to(ROOT)) for path in kept}


def page_files(server):
    """The page, and all that it refers to, by route."""
    files, wanted = {}, {"/"}
    while wanted:
        with server.open(route := wanted.pop()) as response:
            assert response.status == 200, route
            files[route] = response.read()
        named = map("".join, REFERENCE.findall(files[route].decode(errors="replace")))
        wanted |= {urljoin(route, each) for each in named if not each.startswith(("data:", "#"))}
        wanted -= files.keys()
        assert all(re.match("/(?!/)", each) for each in wanted), wanted
    return files


@pytest.mark.slow
@pytest.mark.parametrize("source", ["from_sdist", "from_wheel"])
def test_it_serves_outside_the_checkout_without_torch(source, tiny, request):
    folder = request.getfixturevalue(source)
    assert not list(folder.glob("lib/*/site-packages/torch"))
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    with Server(tiny, *SPLIT, command=[folder / "bin/baton"], cwd=folder, env=env) as server:
        assert server.legs(server.complete("Hello there"))[1]["fetched_tokens"] == 2
        files = page_files(server)
    assert b"<title>Baton" in files["/"]
    assets = [ROOT / name for name in sources("src") if name.endswith((".js", ".css"))]
    assert assets
    assert [path for path in assets if path.read_bytes() not in files.values()] == []


@pytest.mark.slow
def test_the_sdist_has_the_sources_and_nothing_that_was_built(sdist):
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert names >= sources("src", "csrc", "docs", "deploy") | {"LICENSE", "CMakeLists.txt"}
    built = re.compile(r"^(\.venv|\.git|build|dist)/|_cache/|\.(so|pyc)$")
    assert list(filter(built.search, names)) == []


@pytest.mark.slow
def test_the_wheel_has_the_package_its_kernels_and_its_metadata(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
        [info] = {name.partition("/")[0] for name in names} - {"baton"}
        metadata = message_from_bytes(archive.read(f"{info}/METADATA"))
    [kernels] = [name for name in names if name.endswith(".so")]
    package = {f"src/{name}" for name in names - {kernels} if name.startswith("baton/")}
    assert package == sources("src")
    assert {f"{info}/licenses/{name}" for name in metadata.get_all("License-File")} <= names
    assert "Apache-2.0" in metadata["License-Expression"]
    assert metadata["Description-Content-Type"] == "text/markdown"


def test_the_image_is_sent_just_what_it_copies():
    lines = [line.split() for line in image.instructions("COPY") if "--from" not in line]
    copied = {name for *names, _ in lines for name in names}
    assert copied == set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text()))
    assert all((ROOT / name).exists() for name in copied)
