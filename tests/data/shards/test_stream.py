"""The order, the coverage and the state of the training stream, with simulated hosts."""

import itertools
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_servers import Bucket, configure_bucket_client, serve_requests
from shard_files import read_samples, write_webdataset
from support import require_module

from caption_jax import UserError
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.images import load_pixels
from caption_jax.data.shards import files
from caption_jax.data.shards.decoding import ImageDecoderPool
from caption_jax.data.shards.listing import find_shards
from caption_jax.data.shards.skipping import SkipCounter
from caption_jax.data.shards.stream import StreamSettings, build_image_stream
from caption_jax.data.shards.survey import survey_shards
from caption_jax.runtime.hosts import HostGroup


@dataclass(frozen=True)
class ThreadHost(HostGroup):
    barrier: threading.Barrier = None
    values: dict = field(default_factory=dict)

    def gather_values(self, value):
        self.values[self.index] = value
        self.barrier.wait(20)
        gathered = [self.values[index] for index in range(self.count)]
        self.barrier.wait(20)
        return gathered

    def broadcast_bytes(self, content, source_index):
        return self.gather_values(content)[source_index]


class NoDecoding:
    worker_count = 1

    def submit_images(self, contents, row_count):
        return lambda: (None, [""] * len(contents))


def create_samples(**counts):
    return {
        split: [(f"{split}{index}.jpg", f"{split}{index}".encode(), ["a"]) for index in range(count)]
        for split, count in counts.items()
    }


def survey_on_hosts(data, host_count, limit=0):
    """Return each host's survey, in which every shard counts how often that host opens it."""
    barrier, values = threading.Barrier(host_count), {}

    def survey_on_host(index):
        shards = find_shards(data, ReadOptions()).shards
        for shard in shards:
            shard.open_count = 0

            def iterate_samples(position=0, shard=shard):
                shard.open_count += 1
                return type(shard).iterate_samples(shard, position)

            shard.iterate_samples = iterate_samples
        limits = dict.fromkeys(("train", "val", "test"), limit)
        survey = survey_shards(shards, limits, lambda _: False, 0.05, ThreadHost(index, host_count, barrier, values))
        survey.remove_leaks()
        return survey

    with ThreadPoolExecutor(host_count) as pool:
        return list(pool.map(survey_on_host, range(host_count)))


def open_stream(survey, host_index=0, batch_size=3, window_size=7, seed=0, pool=None):
    stream_settings = StreamSettings(survey, host_index, batch_size, window_size, seed, lambda _: False)
    return closing(iter(build_image_stream(stream_settings, pool or NoDecoding(), batch_size)))


def read_names(iterator, batch_count):
    return [[record.image for record in batch.records] for batch in itertools.islice(iterator, batch_count)]


@settings(max_examples=15)
@given(st.integers(1, 60), st.lists(st.integers(1, 30), min_size=1, max_size=4), st.integers(1, 5), st.integers(1, 6))
def test_each_epoch_has_every_sample_once(tmp_path_factory, sample_count, shard_sizes, host_count, batch_size):
    samples = create_samples(train=sample_count, val=5)
    surveys = survey_on_hosts(write_webdataset(tmp_path_factory.mktemp("shards"), samples, shard_sizes), host_count)
    epochs, step_count = [Counter(), Counter()], surveys[0].count_batches(batch_size)
    for index, survey in enumerate(surveys):
        assert [record.image for record in survey.records["val"]] == [name for name, *_ in samples["val"]]
        with open_stream(survey, index, batch_size) as iterator:
            for counts in epochs:
                counts.update(itertools.chain.from_iterable(read_names(iterator, step_count)))
    assert epochs == [Counter(name for name, *_ in samples["train"])] * 2
    if sum(shard.split == "train" for shard in surveys[0].shards) >= host_count:
        for shards in zip(*(survey.shards for survey in surveys), strict=True):
            assert sum(shard.open_count > 0 for shard in shards) == 1


def test_state_resumes_at_every_batch_and_order_depends_on_pass_and_seed(tmp_path):
    [survey] = survey_on_hosts(write_webdataset(tmp_path, create_samples(train=29, val=2), (9, 4)), 1)
    with open_stream(survey) as iterator:
        states, batches = zip(*((iterator.get_state(), read_names(iterator, 1)[0]) for _ in range(24)), strict=True)
    for index, state in enumerate(states):
        with open_stream(survey) as iterator:
            iterator.set_state(state)
            assert read_names(iterator, 24 - index) == list(batches[index:])
    with open_stream(survey, seed=1) as iterator:
        assert list(batches[:10]) != read_names(iterator, 10) and batches[:10] != batches[10:20]


def test_bounded_survey_is_independent_of_hosts_and_estimates_the_size(tmp_path):
    data = write_webdataset(tmp_path, {"": create_samples(all=3000)["all"]}, (500, 250))
    [single], several = survey_on_hosts(data, 1, limit=40), survey_on_hosts(data, 3, limit=40)
    assert [shard.open_count > 0 for shard in single.shards] == [True] + [False] * 7
    for survey in (single, *several):
        assert {"train", "val"} <= survey.truncated_splits
        assert sum(survey.training_counts) == pytest.approx(2400, rel=0.1)
        for split in ("train", "val"):
            assert [record.id for record in survey.records[split]] == [record.id for record in single.records[split]]
    # The host with the fewest bytes pads its pass, so that it does not repeat its samples before the others end.
    counts, step_count = Counter(), int(0.9 * several[0].count_batches(10))
    for index, survey in enumerate(several):
        with open_stream(survey, index, batch_size=10) as iterator:
            counts.update(itertools.chain.from_iterable(read_names(iterator, step_count)))
    assert set(counts.values()) == {1}


def test_copies_of_validation_images_and_bad_samples_are_skipped(tmp_path):
    samples = create_samples(train=6, val=2)
    samples["train"] += [("copy.jpg", samples["val"][0][1], ["a"]), ("empty.jpg", b"?", [" "])]
    [survey] = survey_on_hosts(write_webdataset(tmp_path, samples), 1)
    with open_stream(survey) as iterator:
        batches = list(itertools.islice(iterator, survey.count_batches(3)))
    assert sorted(record.image for batch in batches for record in batch.records) == [f"train{i}.jpg" for i in range(6)]
    assert [batch.failures for batch in batches] == [["train/00000.tar/empty.jpg (it has no caption)"], []]
    counter = SkipCounter(0.05)
    counter.add_samples(380, ["a"] * 20)
    with pytest.raises(UserError, match=r"21 of 401.*stream.max_bad_fraction"):
        counter.add_samples(0, ["a"])


@pytest.mark.slow
def test_worker_processes_decode_as_the_feature_store_does(scenes, tmp_path):
    samples = read_samples(scenes)
    samples["train"].append(("bad.jpg", b"not an image", ["a"]))
    [survey] = survey_on_hosts(write_webdataset(tmp_path, samples), 1)
    with closing(ImageDecoderPool(32, 2)) as pool, open_stream(survey, batch_size=48, pool=pool) as iterator:
        batch = next(iterator)
    assert batch.pixels.shape == (48, 32, 32, 3) and len(batch.records) == 41 and "bad.jpg" in batch.failures[0]
    for record, pixels in zip(batch.records, batch.pixels, strict=False):
        np.testing.assert_array_equal(pixels, load_pixels(scenes / "images" / record.image, 32) if record else 0)


@pytest.mark.slow
@require_module("gcsfs")
def test_bucket_reads_survive_dropped_connections(scenes, tmp_path, monkeypatch):
    samples, bucket = read_samples(scenes), Bucket()
    for path in write_webdataset(tmp_path / "shards", samples).rglob("*.tar"):
        bucket.objects[str(path.relative_to(tmp_path))] = path.read_bytes(), 1
    drops = itertools.cycle([True, False, False])

    def drop_downloads(method, path, query, headers, body):
        status, content, response_headers = bucket(method, path, query, headers, body)
        if query.get("alt") == "media" and next(drops):
            return status, content[: len(content) // 2], response_headers | {"Content-Length": len(content)}
        return status, content, response_headers

    monkeypatch.setattr(files, "RETRY_DELAYS_SECONDS", (0, 0))
    with serve_requests(drop_downloads) as address, configure_bucket_client(address, monkeypatch):
        # With the client's own retries disabled, only ours can recover.
        monkeypatch.setattr("gcsfs.core.GCSFileSystem._request", files.get_file_system("gs://")._request.__wrapped__)
        assert read_samples("gs://bucket/shards") == samples
        assert len(find_shards("gs://bucket/shards/train/{00000..00001}.tar", None).shards) == 2
        drops = itertools.repeat(True)
        with pytest.raises(UserError, match="cannot be read"):
            read_samples("gs://bucket/shards")
