"""Extraction of text features into the feature store. A frozen encoder runs once on each distinct text."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from caption_jax.common.errors import UserError
from caption_jax.common.files import hash_json
from caption_jax.encoders.text import TextEncoder
from caption_jax.features.extraction import populate_store
from caption_jax.features.feature_set import Arrays, FeatureSet, open_feature_set
from caption_jax.features.partition import select_own_keys
from caption_jax.features.store import FeatureStore
from caption_jax.runtime.hosts import SINGLE_HOST, HostGroup


@dataclass
class TextFeatureSource:
    """A source of text features.

    Attributes:
        encoder: The text encoder.
    """

    encoder: TextEncoder

    @property
    def origin(self) -> Mapping[str, Any]:
        """The encoder's identity and precision, which select the feature store."""
        return {**self.encoder.identity, "precision": self.encoder.precision.name}

    def compute_features(self, texts: Sequence[str]) -> Iterator[Arrays]:
        """Encode texts without using the feature store.

        Args:
            texts: The texts to encode.

        Returns:
            An iterator over the arrays of each text. `regions` is `[token, width]`.
        """
        return self.encoder(texts)

    def extract_features(
        self, texts: Sequence[str], description: str = "captions", hosts: HostGroup = SINGLE_HOST
    ) -> FeatureSet:
        """Encode the texts that the feature store lacks, and warn about all truncated texts, including stored ones.

        Args:
            texts: The texts to encode.
            description: A plural noun for the texts in the warning.
            hosts: The hosts that share the work.

        Returns:
            The stored states, in the order of `texts`.

        Raises:
            UserError: The encoder's output for a text is unusable.
        """
        self.encoder.warn_about_truncation(texts, description)
        store = FeatureStore(self.origin)
        array_names = self.encoder.network.outputs
        keys = [hash_json(text) for text in texts]
        texts_by_key = dict(zip(keys, texts, strict=True))
        store.verify_shards(own_keys := select_own_keys(keys, hosts))
        missing = {key: texts_by_key[key] for key in own_keys if not store.get_array_names(key)}
        # Sorting by token count reduces the padding in each batch.
        sequences = self.encoder.tokenize_texts(list(missing.values())) if missing else []
        token_counts = dict(zip(missing, map(len, sequences), strict=True))
        pending = {key: missing[key] for key in sorted(missing, key=token_counts.__getitem__)}
        for key, error in populate_store(store, self, pending, array_names, "texts", hosts).items():
            raise UserError(f"The text {texts_by_key[key]!r} cannot be used: {error}. Check text_weights.")
        return open_feature_set(store, keys, array_names, hosts)
