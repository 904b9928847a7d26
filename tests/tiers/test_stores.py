"""The tiers' stores, on real files."""

import hashlib
import os
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.config import read_config, read_fingerprint
from baton.tiers import disk, namespace
from baton.tiers.disk import DiskTier
from baton.tiers.folder import SUBFOLDER, check_folder
from baton.tiers.host import HostTier
from tests.support.tools import ROOT, eventually

PAGE = 4000
ON_DISK = 4096 + 512  # what such a page takes of the bound
OURS, THEIRS = b"a" * 16, b"b" * 16


def key(number):
    return hashlib.sha256(str(number).encode()).digest()


def content(number, size=PAGE):
    return hashlib.shake_128(key(number)).digest(size)


class Client:
    """Uses a tier by numbers, and follows its changes as a worker does."""

    def __init__(self, tier):
        self.tier, self._known = tier, set()

    def write(self, *numbers):
        self.tier.write([(key(n), memoryview(content(n))) for n in numbers])

    def read(self, number, size=PAGE):
        target = bytearray(size)
        return bytes(target) if self.tier.read(key(number), memoryview(target)) else None

    def known(self):
        while True:
            changes = self.tier.changes()
            self._known = set() if changes.cleared else self._known - set(changes.removed)
            self._known |= set(changes.stored)
            if not changes.has_more:
                return self._known

    def assert_has(self, *numbers):
        assert self.known() == set(map(key, numbers))
        assert [self.read(n) for n in numbers] == list(map(content, numbers))


def on_disk(folder, blocks=100, space=OURS, warn=pytest.fail):
    return Client(DiskTier(Path(folder), blocks * ON_DISK, space, warn))


def files(folder):
    return sorted(Path(folder).rglob("*.kv"))


NUMBERS = st.lists(st.integers(0, 11), max_size=4, unique=True)
CALLS = st.lists(st.tuples(st.sampled_from(["write"] * 4 + ["touch", "remove", "clear"]), NUMBERS))


@pytest.mark.parametrize("kind", ["host", "disk"])
@settings(max_examples=30)
@given(calls=CALLS)
def test_a_tier_keeps_the_most_recently_used(kind, calls):
    with tempfile.TemporaryDirectory() as folder:
        client = on_disk(folder, 5) if kind == "disk" else Client(HostTier(5 * PAGE, PAGE // 2))
        order = []
        for call, numbers in calls:
            others = [n for n in order if n not in numbers]
            if call == "write":
                client.write(*numbers)
                order = (others + numbers[::-1])[-5:]
            elif call == "touch":
                client.tier.touch(list(map(key, numbers)))
                order = others + [n for n in numbers if n in order]
            elif call == "remove":
                client.tier.remove(list(map(key, numbers)))
                order = others
            else:
                client.tier.clear()
                order = []
            client.assert_has(*order)
            assert not any(client.read(n) for n in range(12) if n not in order)
            assert client.tier.used_bytes * 5 == len(order) * client.tier.capacity_bytes


def test_workers_share_blocks_and_all_models_share_the_bound(tmp_path):
    first, second, other = on_disk(tmp_path, 4), on_disk(tmp_path, 4), on_disk(tmp_path, 4, THEIRS)
    second.assert_has()
    first.write(1, 2, 3)
    second.assert_has(1, 2, 3)
    other.assert_has()
    assert other.read(1) is None
    other.write(7, 8)
    second.assert_has(1, 2)
    on_disk(tmp_path, 3).assert_has(1)  # a restart with a lower bound
    assert len(files(tmp_path)) == 3


def test_a_long_list_comes_in_parts_and_a_worker_that_fell_behind_lists_again(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(disk, "_LISTED_KEYS", 4)
    monkeypatch.setattr("baton.tiers.index._KEPT_CHANGES", 5)
    writer, reader = on_disk(tmp_path), on_disk(tmp_path)
    writer.write(*range(10))
    first = reader.tier.changes()
    assert (len(first.stored), first.has_more) == (4, True)
    writer.tier.remove(list(map(key, range(6))))
    reader.assert_has(6, 7, 8, 9)


def test_clearing_deletes_every_block_and_nothing_else(tmp_path):
    ours, theirs = on_disk(tmp_path), on_disk(tmp_path, space=THEIRS)
    ours.write(1)
    theirs.write(2)
    theirs.assert_has(2)
    kept = [tmp_path / files(tmp_path)[0].name, tmp_path / SUBFOLDER / "notes.kv"]
    for path in kept:
        path.write_text("mine")
    ours.tier.clear()
    assert files(tmp_path) == sorted(kept)
    theirs.assert_has()


def test_a_clearing_that_was_cut_short_is_finished(tmp_path):
    on_disk(tmp_path).write(1, 2)
    (tmp_path / SUBFOLDER / "clearing").touch()
    on_disk(tmp_path).assert_has()
    assert not files(tmp_path)


@pytest.mark.parametrize("damage", ["flip", "cut", "swap"])
def test_a_damaged_block_is_never_given(tmp_path, damage):
    (client := on_disk(tmp_path)).write(1, 2)
    path, other = (tmp_path / SUBFOLDER / f"{(OURS + key(n)).hex()}.kv" for n in (1, 2))
    data = path.read_bytes()
    flipped = bytes([data[0] ^ 1]) + data[1:]
    path.write_bytes({"flip": flipped, "cut": data[:PAGE], "swap": other.read_bytes()}[damage])
    with pytest.raises(OSError, match="damaged"):
        client.read(1)
    client.tier.remove([key(1)])
    client.write(1)
    client.assert_has(1, 2)


@pytest.mark.parametrize("kept", [0, 50, 5000])
def test_a_damaged_index_is_made_again_from_the_files(tmp_path, kept):
    (client := on_disk(tmp_path)).write(1, 2)
    client.assert_has(1, 2)
    index = tmp_path / SUBFOLDER / "index.sqlite"
    index.write_bytes(index.read_bytes()[:kept].ljust(index.stat().st_size, b"x"))
    client.tier.close()  # SQLite may have all of so small a file in its cache
    with pytest.raises(OSError, match="index"):
        client.write(3)
    client.assert_has(1, 2)
    assert client.tier.used_bytes == 2 * ON_DISK


def test_a_folder_that_is_deleted_is_made_again(tmp_path):
    (client := on_disk(folder := tmp_path / "kv")).write(1)
    client.assert_has(1)
    shutil.rmtree(folder)
    assert client.read(1) is None
    client.write(2)
    client.assert_has(2)


def test_a_write_that_fails_leaves_nothing_behind(tmp_path):
    (client := on_disk(tmp_path, 1000)).write(1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="space"):
            client.tier.write([(key(2), memoryview(bytes(2 << 20)))])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    client.assert_has(1)
    assert len(files(tmp_path)) == 1


def test_on_a_full_file_system_new_blocks_replace_old_ones(tmp_path, monkeypatch):
    (client := on_disk(tmp_path, warn=(warnings := []).append)).write(1, 2, 3)
    monkeypatch.setattr(disk, "_SPARE_BYTES", 0)
    monkeypatch.setattr(os, "fstatvfs", lambda _: os.statvfs_result([4096, 4096, 1000] + [0] * 7))
    client.write(4)
    client.assert_has(1, 2, 4)
    assert "less room" in warnings[0]


WRITER = """
import os, pathlib, sys
from baton.tiers.disk import DiskTier
tier = DiskTier(pathlib.Path(sys.argv[1]), int(sys.argv[2]), b"a" * 16, print)
while True:
    keys = [os.urandom(32) for _ in range(4)]
    tier.write([(key, memoryview(key * 125)) for key in keys])
"""


def test_it_opens_after_writers_are_killed(tmp_path):
    command = [sys.executable, "-c", WRITER, tmp_path, str(40 * ON_DISK)]
    writers, client = [subprocess.Popen(command) for _ in range(3)], on_disk(tmp_path, 40)
    try:
        for writer in writers:
            before = set(client.known())
            eventually(lambda: len(client.known() - before) == 40)  # noqa: B023
            writer.kill()
            assert writer.wait() == -signal.SIGKILL
    finally:
        for writer in writers:
            writer.kill()
    client, target, sound = on_disk(tmp_path, 40), memoryview(bytearray(PAGE)), 0
    assert {bytes.fromhex(path.stem)[16:] for path in files(tmp_path)} <= client.known()
    for each in client.known():
        try:
            sound += client.tier.read(each, target) and target == each * 125
        except OSError:
            continue
    assert sound >= 36  # all but one write's
    client.write(*range(40))
    client.assert_has(*range(40))
    assert len(files(tmp_path)) == 40


def test_only_the_owner_can_use_the_folder(tmp_path, monkeypatch):
    check_folder(folder := tmp_path / "new" / "kv")
    on_disk(folder).write(1)
    assert not any(p.stat().st_mode & 0o077 for p in [folder, folder / SUBFOLDER, *files(folder)])
    for path, mode in [(folder, 0o770), (folder, 0o1777), (folder / SUBFOLDER, 0o755)]:
        path.chmod(mode)
        with pytest.raises(SetupError, match="open to other accounts"):
            check_folder(folder)
        with pytest.raises(PermissionError):
            on_disk(folder).write(2)
        path.chmod(0o700)
    with pytest.raises(SetupError, match="--kv-cache-dir cannot be used"):
        check_folder(files(folder)[0])
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(SetupError, match="another account"):
        check_folder(folder)
    with pytest.raises(PermissionError):
        on_disk(folder).read(1)


def test_the_namespace_covers_weights_arithmetic_and_code(tiny, tmp_path, monkeypatch):
    ours = read_fingerprint(tiny, read_config(tiny), "none")
    others = [replace(ours, checkpoint="x"), replace(ours, weights="x")]
    others += [replace(ours, config=replace(ours.config, kv_type="int8"))]
    names = [namespace.namespace(each, "native-1") for each in [ours, *others]]
    names.append(namespace.namespace(ours, "cuda-sm90"))
    assert all(any(namespace._PACKAGE.glob(pattern)) for pattern in namespace._SOURCES)
    copy = shutil.copytree(namespace._PACKAGE, tmp_path / "b", ignore=lambda *_: ["__pycache__"])
    monkeypatch.setattr(namespace, "_PACKAGE", copy)
    (copy / "api" / "routes.py").write_text("")
    assert namespace.namespace(ours, "native-1") == names[0]
    (copy / "backends" / "torch" / "ops.py").write_text("")
    assert len({*names, namespace.namespace(ours, "native-1")}) == len(names) + 1


def test_format_1_still_opens(tmp_path):
    """Never write this sample again: users have folders like it."""
    shutil.copytree(ROOT / "tests" / "tiers" / "format_1", tmp_path / "baton-kv-v1").chmod(0o700)
    client = on_disk(tmp_path, 3)
    assert client.known() == {key(1), key(2)}
    assert [client.read(n, 64) for n in (1, 2)] == [content(n, 64) for n in (1, 2)]
    client.write(4, 5)  # evicts the other model's block, and then 2
    assert client.known() == {key(1), key(4), key(5)}
