"""The shards of a TFDS data set, which contain `tf.train.Example` messages. None of them needs TensorFlow."""

import functools
import struct
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from caption_jax.common.errors import UserError
from caption_jax.data.images import MAX_IMAGE_BYTES
from caption_jax.data.records import Record
from caption_jax.data.shards.fields import derive_image_name
from caption_jax.data.shards.files import open_shard_file, read_range
from caption_jax.data.shards.parquet import ParquetRows
from caption_jax.data.shards.shard import Sample, Shard

_RECORDS_PER_READ = 64
# A TFRecord has its length and a checksum before it, and another checksum after it.
_TFRECORD_HEADER, _TFRECORD_FOOTER_BYTES = struct.Struct("<QI"), 4
_reader_lock = threading.Lock()


class FeatureKeys(NamedTuple):
    """The keys of a serialized example.

    Attributes:
        image: The key of the encoded image.
        captions: The key of the captions, or an empty string.
        name: The key of the image's file name, or an empty string.
    """

    image: str
    captions: str
    name: str


@functools.cache
def _import_example_class() -> tuple[Any, type[Exception]]:
    from google.protobuf.message import DecodeError
    from tensorflow_datasets.proto import tf_example_pb2

    return tf_example_pb2.Example, DecodeError


class ExampleShard(Shard):
    """The base class of shards of serialized examples.

    Attributes:
        keys: The features to read. They must be set before the first read.
    """

    keys: FeatureKeys

    def _iterate_messages(self, position: int) -> Iterator[tuple[bytes, Any, int] | Sample]:
        """Yield each message with its location and the next position, or a bad sample."""
        raise NotImplementedError

    def _read_message(self, location: Any) -> bytes:
        raise NotImplementedError

    def iterate_samples(self, position: int = 0) -> Iterator[Sample]:
        """Implement `Shard.iterate_samples`."""
        for item in self._iterate_messages(position):
            yield item if isinstance(item, Sample) else self._parse_sample(*item)

    def _parse_sample(self, message: bytes, location: Any, next_position: int) -> Sample:
        example_class, decode_error = _import_example_class()
        try:
            features = example_class.FromString(message).features.feature
        except decode_error:
            return self._create_bad_sample(f"(before position {next_position})", "it is corrupt", next_position)

        def read_texts(key: str) -> list[str]:
            # TFDS flattens nested sequences.
            values = features[key].bytes_list.value or features[f"{key}/ragged_flat_values"].bytes_list.value
            return [value.decode(errors="replace") for value in values]

        content = b"".join(features[self.keys.image].bytes_list.value)
        derived_name = derive_image_name(content)
        name = "".join(read_texts(self.keys.name)) or derived_name
        image_id = next(iter(features["image/id"].int64_list.value), name)
        record = Record(name, image_id, read_texts(self.keys.captions), alternative_id=derived_name)
        return self._create_sample(record, content, location, next_position)

    def read_image(self, location: Any) -> bytes:
        """Implement `Shard.read_image`."""
        return self._parse_sample(self._read_message(location), location, 0).content


class TFRecordShard(ExampleShard):
    """A TFRecord file, whose positions are byte offsets."""

    def _iterate_messages(self, position: int) -> Iterator[tuple[bytes, Any, int] | Sample]:
        with open_shard_file(self.path, self.size) as file:
            file.seek(position)
            while header := file.read(_TFRECORD_HEADER.size):
                size = _TFRECORD_HEADER.unpack(header.ljust(_TFRECORD_HEADER.size))[0]
                offset = position + _TFRECORD_HEADER.size
                if size > MAX_IMAGE_BYTES or offset + size + _TFRECORD_FOOTER_BYTES > self.size:
                    yield self._create_remainder_sample(position, "the file is truncated or corrupt")
                    return
                message, position = file.read(size), file.seek(offset + size + _TFRECORD_FOOTER_BYTES)
                yield message, (offset, size), position

    def _read_message(self, location: Any) -> bytes:
        return read_range(self.path, *location)


@functools.lru_cache(16)
def _open_array_record(shard: Shard) -> Any:
    from array_record.python.array_record_module import ArrayRecordReader

    if not (reader := ArrayRecordReader(shard.path, "readahead_buffer_size:0")).ok():
        raise UserError(f"{shard.path} is truncated or is not an ArrayRecord file. Prepare the data set again.")
    return reader


class ArrayRecordShard(ExampleShard):
    """An ArrayRecord file, whose positions are record indices."""

    @functools.cached_property
    def end_position(self) -> int:
        """The number of records."""
        with _reader_lock:
            return _open_array_record(self).num_records()

    def _read_records(self, start: int, stop: int) -> list[bytes]:
        try:
            with _reader_lock:
                return _open_array_record(self).read(start, stop)
        except RuntimeError as error:
            raise UserError(f"The shard {self.path} cannot be read ({error}).") from None

    def _iterate_messages(self, position: int) -> Iterator[tuple[bytes, Any, int] | Sample]:
        for start in range(position, self.end_position, _RECORDS_PER_READ):
            messages = self._read_records(start, min(start + _RECORDS_PER_READ, self.end_position))
            yield from ((message, index, index + 1) for index, message in enumerate(messages, start))

    def _read_message(self, location: Any) -> bytes:
        return self._read_records(location, location + 1)[0]


class ParquetExampleShard(ExampleShard, ParquetRows):
    """A Parquet file whose only column has the messages."""

    def _iterate_messages(self, position: int) -> Iterator[tuple[bytes, Any, int] | Sample]:
        for rows, group_index, first_index in self._iterate_rows(position):
            for row_index, row in enumerate(rows, first_index):
                [(column, message)], position = row.items(), position + 1
                yield message, (group_index, row_index, column), position

    def _read_message(self, location: Any) -> bytes:
        return self._read_cell(*location)
