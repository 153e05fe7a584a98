"""A smoke test of an installed wheel and its pretrained text encoders. `.ci/run` runs it outside the checkout."""

import sys
from pathlib import Path

import numpy as np
import tokenizers

import caption_jax
from caption_jax.encoders.text import TextEncoder
from caption_jax.encoders.word_vectors import DEFAULT_VECTORS

assert Path(caption_jax.__file__).is_relative_to(sys.prefix), caption_jax.__file__
assert caption_jax.load_config("camera").text_encoder == "siglip"
assert caption_jax.load("pretrained:aoanet").vocabulary.vocab_size > 2000
assert caption_jax.load().vocabulary.encode_text("A cup of coffee") == [330, 7118, 282, 6728]

for name, weights in [("bert", DEFAULT_VECTORS), ("siglip", "")]:
    outputs = TextEncoder(name, weights, precision="float32")(["a dog runs", "a puppy is running", "a red teapot"])
    vectors = np.array([arrays.get("pooled", arrays["regions"].mean(0)) for arrays in outputs], np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    related, unrelated = vectors[1:] @ vectors[0]
    print(f"{name}, tokenizers {tokenizers.__version__}: cosine {related:.2f} if related, {unrelated:.2f} if not")
    assert related > unrelated + 0.1
