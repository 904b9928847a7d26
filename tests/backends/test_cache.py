import shutil

import numpy as np
import pytest

from baton.protocol.errors import SetupError
from tests.support.models import all_logits, load, write_model


def test_weights_are_packed_once_for_each_node(tmp_path):
    folder, cache = write_model(tmp_path / "model"), tmp_path / "cache"
    load(folder, cache)
    [first] = cache.glob("*.v1.weights")
    written = first.stat().st_mtime_ns
    load(folder, cache)
    load(folder, cache, node=1)
    assert first.stat().st_mtime_ns == written
    assert len(list(cache.glob("*.weights"))) == 2


def test_changed_weights_replace_the_packed_ones(tmp_path):
    folder, cache = write_model(tmp_path / "model"), tmp_path / "cache"
    before = load(folder, cache)
    after = load(write_model(folder, seed=1), cache)
    assert "weights is" in after.fingerprint.mismatch(before.fingerprint)
    assert len(list(cache.glob("*.weights"))) == 1


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    copy = shutil.copytree(write_model(tmp_path / "a"), tmp_path / "b")
    assert load(copy, tmp_path).fingerprint == load(tmp_path / "a", tmp_path).fingerprint


def test_a_truncated_file_is_packed_again(tmp_path):
    expected = all_logits(load(write_model(tmp_path), tmp_path), [1, 2, 3])
    [file] = tmp_path.glob("*.weights")
    file.write_bytes(file.read_bytes()[:-100])
    assert np.array_equal(all_logits(load(tmp_path, tmp_path), [1, 2, 3]), expected)


def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"config\.json/cache.*--cache-dir"):
        load(write_model(tmp_path), tmp_path / "config.json" / "cache")
