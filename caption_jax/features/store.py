"""The feature store, which holds named arrays per key in memory-mapped shards that are written atomically."""

import os
import re
import threading
import time
import zlib
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import describe_os_error, get_cache_directory, hash_json, write_bytes, write_json
from caption_jax.common.outputs import translate_write_errors
from caption_jax.common.prefetch import READER_THREAD_COUNT, prefetch_map
from caption_jax.features.shard_index import ShardIndex

FORMAT_VERSION = 1

_PARTIAL_FILE_MAX_AGE_SECONDS = 24 * 3600
_CHUNK_BYTES = 1024**2
_MAX_UNINDEXED_SHARDS = 16
# The CRC-32 is stored in the file name so that it also covers the header. Shards of version 0.1.0 have no checksum.
_CHECKSUM_SUFFIX = re.compile(r"-([0-9a-f]{8})\.safetensors$")
_CACHE_REMEDY = "Fix the cause, or set CAPTION_JAX_CACHE to another directory; the same command then resumes."


class FeatureStore:
    """An on-disk cache of the features of one source, keyed by a digest of each image or text.

    Shards are immutable, so several runs can read and extend a store concurrently. A shard is opened and
    its checksum is verified when one of its keys is first used.

    Args:
        origin: JSON-serializable metadata of the source, including its `name`. Its hash selects the directory.

    Attributes:
        directory: The store's directory in the cache.

    Raises:
        UserError: The directory cannot be created.
    """

    def __init__(self, origin: Mapping[str, Any]) -> None:
        description = {"format_version": FORMAT_VERSION, **origin}
        name = re.sub(r"[^\w.-]", "--", origin["name"])
        self.directory = get_cache_directory() / "features" / f"{name}-{hash_json(description)[:16]}"
        if not (self.directory / "store.json").exists():
            with translate_write_errors(self.directory, _CACHE_REMEDY):
                write_json(self.directory / "store.json", description)
        # Maps a key and an array name to the file name of a shard.
        self._index: dict[str, dict[str, str]] = {}
        self._open_shards: dict[str, Any] = {}
        self._verified_shards: set[str] = set()
        self._verification_lock = threading.Lock()
        self._located_keys: set[str] = set()
        self._scan_directory()

    def _scan_directory(self) -> None:
        """Load the index, and open the shards that it does not cover yet."""
        names = os.listdir(self.directory)  # noqa: PTH208 (Path objects are slow for thousands of shards.)
        for path in (self.directory / name for name in names if name.endswith(".partial")):
            with suppress(OSError):
                if time.time() - path.stat().st_mtime > _PARTIAL_FILE_MAX_AGE_SECONDS:
                    path.unlink()
        shard_names = [name for name in names if name.endswith(".safetensors")]
        self._shard_index = ShardIndex(self.directory / "index.npy", shard_names)
        self._open_shards_once(unindexed := self._shard_index.unindexed_shards)
        if len(unindexed) >= _MAX_UNINDEXED_SHARDS:
            entries = {name: self._open_shards[name].keys() for name in unindexed if name in self._open_shards}
            keys_by_shard = {name: {entry.partition("/")[0] for entry in names} for name, names in entries.items()}
            self._shard_index.write_extended(keys_by_shard)

    def _open_shards_once(self, file_names: Iterable[str]) -> None:
        for name in sorted(set(file_names) - self._open_shards.keys()):
            # If a shard is malformed or was just deleted, its keys count as missing and are extracted again.
            with suppress(SafetensorError, FileNotFoundError):
                self._open_shard(name)

    def _open_shard(self, file_name: str) -> None:
        self._open_shards[file_name] = safe_open(self.directory / file_name, "numpy")
        self._index_shard(file_name, self._index)

    def _index_shard(self, file_name: str, index: dict[str, dict[str, str]]) -> None:
        for entry in self._open_shards[file_name].keys():  # noqa: SIM118
            key, _, name = entry.partition("/")
            index.setdefault(key, {}).setdefault(name, file_name)

    def _write_shard(self, file_name: str, content: bytes) -> None:
        with translate_write_errors(self.directory, _CACHE_REMEDY):
            write_bytes(self.directory / file_name, content)
        self._open_shard(file_name)

    def _list_shards(self, keys: Iterable[str]) -> set[str]:
        return {file_name for key in keys for file_name in self._index.get(key, {}).values()}

    def _verify_shard(self, file_name: str) -> bool:
        """Return whether the shard is usable, and delete it if its checksum does not match."""
        path = self.directory / file_name
        # `cache prune` reads the time of the last use from the modification time.
        with suppress(OSError):
            os.utime(path)
        if not (match := _CHECKSUM_SUFFIX.search(file_name)):
            return True
        checksum = 0
        try:
            with path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    checksum = zlib.crc32(chunk, checksum)
            if checksum == int(match[1], 16):
                # Another process may have replaced a corrupt file since this one mapped it.
                self._open_shards[file_name] = safe_open(path, "numpy")
                return True
            console.log_warning(f"The feature shard {path} is corrupt (checksum mismatch). Discarding it.")
            path.unlink()
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                console.log_warning(f"Ignoring the feature shard {path}: {describe_os_error(error)}.")
        return False

    def verify_shards(self, keys: Collection[str]) -> None:
        """Verify in parallel the shards that hold `keys`, and remove the corrupt ones from the store.

        Each instance verifies a shard once. The other methods call this one for the keys that they use.

        Args:
            keys: Digests of images or texts. Those that the store lacks are ignored.
        """
        if self._located_keys.issuperset(keys) and self._list_shards(keys) <= self._verified_shards:
            return
        with self._verification_lock:
            self._open_shards_once(self._shard_index.find_shards(set(keys) - self._located_keys))
            self._located_keys.update(keys)
            # Removing a shard can expose another shard with the same keys.
            while unverified := sorted(self._list_shards(keys) - self._verified_shards):
                results = prefetch_map(self._verify_shard, unverified, READER_THREAD_COUNT, READER_THREAD_COUNT)
                usable = dict(zip(unverified, results, strict=True))
                self._verified_shards.update(file_name for file_name in usable if usable[file_name])
                if not all(usable.values()):
                    self._open_shards = {
                        name: shard for name, shard in self._open_shards.items() if usable.get(name, True)
                    }
                    index: dict[str, dict[str, str]] = {}
                    for file_name in self._open_shards:
                        self._index_shard(file_name, index)
                    self._index = index

    def _get_shards(self, key: str, names: Iterable[str]) -> dict[str, Any]:
        """Return the verified shard of each of the named arrays that `key` has."""
        indexed = self._index.get(key)
        self.verify_shards([key])
        verified = self._index.get(key, {})
        present_names = [name for name in names if name in (indexed or verified)]
        if not verified or any(name not in verified for name in present_names):
            raise UserError(
                f"The features of {key} in {self.directory} are corrupt or missing. "
                "Run the same command again to extract them."
            )
        return {name: self._open_shards[verified[name]] for name in present_names}

    def get_array_names(self, key: str) -> set[str]:
        """List the arrays of a key that are in intact shards.

        Callers recompute the other arrays, which repairs the store.

        Args:
            key: The digest of an image or a text.

        Returns:
            The array names. The set is empty if the key is unknown.
        """
        self.verify_shards([key])
        return set(self._index.get(key, ()))

    def get_shape(self, key: str, name: str) -> tuple[int, ...]:
        """Read the shape of an array from its shard's header.

        Args:
            key: The digest of an image or a text.
            name: The name of an array that `key` has.

        Returns:
            The shape.

        Raises:
            UserError: The key is missing, or its shard is corrupt.
        """
        return tuple(self._get_shards(key, [name])[name].get_slice(f"{key}/{name}").get_shape())

    def read_arrays(self, key: str, names: Iterable[str]) -> dict[str, np.ndarray]:
        """Read arrays of one key.

        Args:
            key: The digest of an image or a text.
            names: The arrays to read. Those that the key lacks are ignored.

        Returns:
            The arrays by name.

        Raises:
            UserError: The key is missing, or one of its shards is corrupt.
        """
        return {name: shard.get_tensor(f"{key}/{name}") for name, shard in self._get_shards(key, names).items()}

    def add_shard(self, items: Mapping[str, Mapping[str, np.ndarray]]) -> None:
        """Write the arrays that the store lacks as one shard. If it lacks none, no file is written.

        Args:
            items: Arrays by key and name.

        Raises:
            UserError: The shard cannot be written.
        """
        entries = {
            f"{key}/{name}": np.ascontiguousarray(array)
            for key, arrays in items.items()
            for name, array in arrays.items()
            if name not in self.get_array_names(key)
        }
        if entries:
            content = save(entries)
            file_name = f"{hash_json(sorted(entries))}-{zlib.crc32(content):08x}.safetensors"
            self._write_shard(file_name, content)
            self._verified_shards.add(file_name)
