import gc
import shutil

import numpy as np
import pytest

from baton import progress
from baton.errors import SetupError
from tests.support.models import all_logits, load, write_model


def test_weights_are_packed_once_for_each_node(tmp_path):
    folder, cache = write_model(tmp_path / "model"), tmp_path / "cache"
    load(folder, cache)
    [first] = cache.glob("*.v2.weights")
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
    assert len(list(cache.glob("*.weights"))) == 2, "a file stays while it is in use"
    del before, after
    gc.collect()
    load(write_model(folder, seed=2), cache)
    assert len(list(cache.glob("*.weights"))) == 1


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    copy = shutil.copytree(write_model(tmp_path / "a"), tmp_path / "b")
    assert load(copy, tmp_path).fingerprint == load(tmp_path / "a", tmp_path).fingerprint


def test_a_truncated_file_is_packed_again(tmp_path):
    expected = all_logits(load(write_model(tmp_path), tmp_path), [1, 2, 3])
    [file] = tmp_path.glob("*.weights")
    file.write_bytes(file.read_bytes()[:-100])
    assert np.array_equal(all_logits(load(tmp_path, tmp_path), [1, 2, 3]), expected)


@pytest.mark.parametrize("place", [0, 100_000, -20, -1])
def test_a_flipped_bit_is_found_and_packed_again(place, tmp_path, caplog):
    expected = all_logits(load(write_model(tmp_path), tmp_path), [1, 2, 3])
    [file] = tmp_path.glob("*.weights")
    damaged = bytearray(whole := file.read_bytes())
    damaged[place] ^= 0x40
    file.write_bytes(damaged)
    assert np.array_equal(all_logits(load(tmp_path, tmp_path), [1, 2, 3]), expected)
    assert file.read_bytes() == whole
    assert "is damaged" in caplog.text


def test_the_packed_file_of_other_weights_is_not_taken(tmp_path):
    first, second = (write_model(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    expected = load(first, first).fingerprint
    load(second, second)
    shutil.copyfile(*second.glob("*.weights"), *first.glob("*.weights"))
    assert load(first, first).fingerprint == expected


def test_only_its_owner_can_read_a_packed_file(tmp_path):
    load(write_model(tmp_path), tmp_path)
    [file] = tmp_path.glob("*.weights")
    assert file.stat().st_mode & 0o777 == 0o600


def test_a_long_load_logs_its_progress(tmp_path, caplog, monkeypatch):
    caplog.set_level("INFO", "baton")
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0)
    load(write_model(tmp_path), tmp_path)
    for job in ("model.safetensors", "loading the weights", "checking the packed weights"):
        assert f"{job}: 0.00 of 0.00 GB" in caplog.text


def test_a_cache_folder_that_cannot_be_made_is_named(tmp_path):
    with pytest.raises(SetupError, match=r"config\.json/cache.*--cache-dir"):
        load(write_model(tmp_path), tmp_path / "config.json" / "cache")


def test_packing_removes_the_files_of_earlier_format_versions(tmp_path):
    old, later = (tmp_path / f"0a-node0-1b.v{version}.weights" for version in (1, 99))
    old.touch()
    later.touch()
    load(write_model(tmp_path / "model"), tmp_path)
    assert (old.exists(), later.exists()) == (False, True)
