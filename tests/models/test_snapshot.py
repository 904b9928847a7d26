"""A snapshot gives the model as it was, or says that it cannot."""

import gc
import os
import shutil

import numpy as np
import pytest
import safetensors.numpy

from baton.errors import SetupError
from baton.models.snapshot import Snapshot
from baton.models.weights import tensor_files
from baton.models.weights.safetensors import EMBEDDING, Safetensors
from tests.models.test_media_folders import TOWER, write_llava
from tests.support.models import write_model

WEIGHTS = "model.safetensors"


@pytest.fixture
def model(tmp_path):
    return write_model(tmp_path / "model")


@pytest.fixture
def other(tmp_path):
    return write_model(tmp_path / "other", seed=1) / WEIGHTS


def take(model, **options):
    snapshot = Snapshot(model.parent / "cache")
    snapshot.fill(model, weights=True, **options)
    return snapshot


def rows(folder):
    return Safetensors(folder).read(EMBEDDING, 0, 1000)


def test_weights_that_are_replaced_or_deleted_stay_readable(model, other):
    expected, snapshot = rows(model), take(model)
    other.replace(model / WEIGHTS)
    assert np.array_equal(rows(snapshot.folder), expected)
    shutil.rmtree(model)
    assert np.array_equal(rows(snapshot.folder), expected)


def test_weights_that_are_written_in_place_are_never_read(model, other):
    snapshot, before = take(model), (model / WEIGHTS).stat()
    (reading := Safetensors(snapshot.folder)).read(EMBEDDING, 0, 1)
    shutil.copyfile(other, model / WEIGHTS)
    with pytest.raises(SetupError, match="has changed since the server started"):
        reading.read(EMBEDDING, 1, 2)
    os.utime(model / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(SetupError, match="has changed since the server started"):
        rows(snapshot.folder)


def test_copied_weights_outlast_a_write_in_place(model, other):
    expected, digest, snapshot = rows(model), Safetensors(model).digest, take(model, copy_all=True)
    shutil.copyfile(other, model / WEIGHTS)
    assert np.array_equal(rows(snapshot.folder), expected)
    assert Safetensors(snapshot.folder).digest == digest


def test_a_tower_is_always_copied(tmp_path):
    model = write_llava(tmp_path / "model")
    digest, snapshot = Safetensors(model).tower, take(model)
    (model / WEIGHTS).write_bytes(b"")
    np.testing.assert_equal(safetensors.numpy.load_file(snapshot.folder / WEIGHTS), TOWER)
    assert Safetensors(snapshot.folder).tower == digest
    assert snapshot.folder.stat().st_mode & 0o777 == 0o700


def test_saved_digests_are_reused_unless_they_are_damaged(model):
    def digest():
        tensor_files._scan.cache_clear()  # as in a new process
        snapshot = take(model)
        return Safetensors(snapshot.folder).digest

    expected = digest()
    [saved] = model.parent.glob("cache/digests/*")
    written = saved.stat().st_mtime_ns
    assert (digest(), saved.stat().st_mtime_ns) == (expected, written)
    saved.write_bytes(bytes(1) + saved.read_bytes()[:-1])
    assert digest() == expected
    write_model(model, seed=1)
    assert digest() != expected


def test_only_snapshots_that_nobody_holds_are_removed(model):
    held, abandoned = take(model), take(model).folder
    gc.collect()
    take(model).close()
    assert not abandoned.exists()
    assert list(model.parent.glob("cache/snapshots/*/")) == [held.folder]
