"""The benchmark of the input pipeline."""

import pytest
from shard_files import read_samples, write_webdataset
from support import needs_torch, require_module

from caption_jax.bench import input_pipeline
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.data.images import load_pixels
from caption_jax.data.shards.listing import find_shards


@pytest.mark.slow
@needs_torch
@require_module("webdataset")
def test_baseline_delivers_full_batches_of_the_same_pixels(scenes, tmp_path):
    samples = [(f"{index}.jpg", *sample[1:]) for index, sample in enumerate(read_samples(scenes)["train"] * 2)]
    shards = find_shards(write_webdataset(tmp_path, {"train": samples}), ReadOptions()).shards
    assert next(input_pipeline._stream_with_webdataset(shards, 0)) == 64
    pixels, _ = input_pipeline._decode_sample({"jpg": samples[0][1], "txt": b""})
    assert (pixels == load_pixels(samples[0][1], 224)).all()
