"""Tests of the feature store's index, and of listing and pruning the cache."""

import json
import os
import time

import numpy as np
import pytest

import caption_jax
from caption_jax import UserError
from caption_jax.data.digests import hash_files_cached
from caption_jax.features import store as store_module
from caption_jax.features.store import FeatureStore

ORIGIN = {"name": "numbers"}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("CAPTION_JAX_CACHE", str(tmp_path))
    return tmp_path


def fill_store(numbers):
    store = FeatureStore(ORIGIN)
    for number in numbers:
        store.add_shard({f"key{number}": {"regions": np.full((1, 1), number)}})
    return store


def read_number(store, number):
    return store.read_arrays(f"key{number}", ["regions"])["regions"].item()


def test_indexed_store_opens_only_the_shards_that_it_reads(monkeypatch):
    fill_store(range(20))
    fill_store(range(20, 40))
    FeatureStore(ORIGIN)
    opened_paths, safe_open = set(), store_module.safe_open
    monkeypatch.setattr(store_module, "safe_open", lambda path, kind: opened_paths.add(path) or safe_open(path, kind))
    store = FeatureStore(ORIGIN)
    assert (read_number(store, 3), read_number(store, 33), store.get_array_names("key40")) == (3, 33, set())
    assert len(opened_paths) == 2


@pytest.mark.parametrize("kept_bytes", [0, 100, -8])
def test_store_with_a_truncated_index_is_complete(kept_bytes):
    fill_store(range(20))
    index = FeatureStore(ORIGIN).directory / "index.npy"
    index.write_bytes(index.read_bytes()[:kept_bytes])
    store = FeatureStore(ORIGIN)
    assert [read_number(store, number) for number in range(20)] == list(range(20))


def test_prune_keeps_recently_used_shards():
    for path in fill_store(range(20)).directory.iterdir():
        os.utime(path, (time.time() - 40 * 24 * 3600,) * 2)
    read_number(FeatureStore(ORIGIN), 7)
    [entry] = caption_jax.list_cache()
    assert caption_jax.prune_cache(dry_run=True) and caption_jax.list_cache() == [entry]
    [deleted] = caption_jax.prune_cache()
    assert deleted["bytes"] + caption_jax.list_cache()[0]["bytes"] == entry["bytes"]
    store = FeatureStore(ORIGIN)
    assert [number for number in range(20) if store.get_array_names(f"key{number}")] == [7]
    assert read_number(fill_store([3]), 3) == 3


def test_prune_deletes_only_cached_data(cache, run_command):
    directory = fill_store([0]).directory
    own_files = ["features/mine/a.safetensors", "predictions/test-1.json", "compiled/notes.txt", "digests/a.json"]
    for name in [*own_files, "compiled/jit_f-1-cache", "compiled/jit_f-1-atime"]:
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_text("1234")
    entries = list(map(json.loads, run_command("cache", "list", "--json")[1].splitlines()))
    assert [entry["name"] for entry in entries] == [f"features/{directory.name}", "compiled"]
    assert entries[1]["bytes"] == 8
    with pytest.raises(UserError, match=r"no entry \.\."):
        caption_jax.prune_cache([".."])
    assert run_command("cache", "prune")[1] == ""
    assert "compiled" in run_command("cache", "prune", "compiled")[1] and directory.exists()
    run_command("cache", "prune", "--all")
    assert {path for path in cache.rglob("*") if path.is_file()} == {cache / name for name in own_files}


def test_cached_digest_is_reused_until_the_file_changes(cache):
    hashed_paths = []

    def read_text(path):
        hashed_paths.append(path)
        return path.read_text()

    (path := cache / "a").write_text("one")
    time.sleep(0.05)
    assert [hash_files_cached([path], "scope", read_text) for _ in range(2)] == [["one"]] * 2
    assert len(hashed_paths) == 1
    for text in ("two", "six"):
        path.write_text(text)
        assert hash_files_cached([path], "scope", read_text) == [text]
