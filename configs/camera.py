"""CAMERA (Qu et al., ACM Multimedia 2020). Scores are in docs/results.md."""

from ml_collections import ConfigDict

from caption_jax.config import base_config


def get_config() -> ConfigDict:
    """Return a config sized for training on Flickr8k on one small machine, with SigLIP's two encoders."""
    config = base_config(
        "camera",
        width=384,
        heads=6,
        views=4,
        summary_width=32,
        standardize=True,
        zero_shot=True,
        hub_penalty=0.35,
        channel_dropout=0.2,
    )
    config.update(encoder="siglip", text_encoder="siglip", epochs=8, batch_size=200, length_buckets=3)
    config.loss.update(negatives="softmax", temperature=0.01)
    config.optimizer.update(learning_rate=1e-3, warmup_steps=10, weight_decay=0.6)
    return config


def bert() -> ConfigDict:
    """Return the default config with BERT, the paper's text encoder."""
    config = get_config()
    config.update(text_encoder="bert", epochs=10, batch_size=96)
    config.loss.temperature = 0.05
    config.optimizer.update(learning_rate=2e-3, warmup_steps=30, weight_decay=0.1)
    return config


def faithful() -> ConfigDict:
    """Return a small model with a small BERT and the hardest-negative triplet loss, without zero-shot scores."""
    config = bert()
    config.model.update(zero_shot=False, hub_penalty=0.0, width=256, heads=8, summary_width=8, channel_dropout=0.1)
    config.update(text_weights="sentence-transformers/all-MiniLM-L6-v2", epochs=8, length_buckets=1)
    # Among the negatives of a larger batch, the hardest one slows the first epochs.
    config.batch_size = 20
    config.optimizer.learning_rate = 3e-3
    config.loss.negatives = "hardest"
    return config


def paper() -> ConfigDict:
    """Return the official implementation's COCO config, which uses bottom-up features."""
    config = base_config("camera")
    config.update(encoder="bottom_up", text_length=32, text_padding=True)
    config.update(epochs=40, patience=0, batch_size=128, captions_per_image=1)
    config.optimizer.update(
        learning_rate=1e-4,
        schedule="staircase",
        decay_every=20,
        decay_factor=0.1,
        warmup_steps=0,
        weight_decay=0.0,
        clip_norm=2.0,
    )
    return config
