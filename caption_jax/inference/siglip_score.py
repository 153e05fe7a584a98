"""A reference-free score: the similarity of an image and its caption under SigLIP."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from caption_jax.data.records import Record
from caption_jax.encoders.encoder import Encoder
from caption_jax.encoders.text import TextEncoder
from caption_jax.features.extraction import ImageFeatureSource, extract_features
from caption_jax.features.inputs import identify_inputs
from caption_jax.runtime.compilation import configure_process


def compute_siglip_score(captions: Sequence[str], records: Sequence[Record], image_directory: Path) -> float:
    """Compute 100 times the mean cosine similarity. Unlike CLIPScore, it is neither rescaled nor clipped at 0.

    Args:
        captions: One caption per record.
        records: The images.
        image_directory: The directory of their files.

    Returns:
        The score.

    Raises:
        UserError: The weights cannot be downloaded, or an image cannot be read.
    """
    configure_process()
    source = ImageFeatureSource(Encoder("siglip"))
    features = extract_features(
        source, identify_inputs(source, records, image_directory), ("regions", "pooled")
    ).features
    images = features.gather_vectors("pooled").astype(np.float32)
    texts = np.stack([arrays["pooled"] for arrays in TextEncoder("siglip")(captions)]).astype(np.float32)
    return float(
        100 * np.mean((images * texts).sum(1) / np.linalg.norm(images, axis=1) / np.linalg.norm(texts, axis=1))
    )
