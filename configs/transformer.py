"""A Transformer encoder-decoder. Scores are in docs/results.md."""

from ml_collections import ConfigDict

from caption_jax.config import base_config


def get_config() -> ConfigDict:
    """Return a config sized for training on Flickr8k on one small machine."""
    config = base_config(
        "transformer",
        width=256,
        heads=4,
        feed_forward_width=512,
        encoder_layers=1,
        decoder_layers=2,
        dropout=0.15,
        output_dropout=0.25,
        channel_dropout=0.4,
    )
    config.update(epochs=14, frequency_bias=True)
    config.optimizer.update(learning_rate=1.5e-3, warmup_steps=150)
    # Every step of a search copies the cache, whose size is proportional to this length.
    config.decode.max_length = 32
    return config


def paper() -> ConfigDict:
    """Return the sizes of the base model of Vaswani et al., on bottom-up features. The schedule has not been tuned."""
    config = base_config("transformer")
    config.update(encoder="bottom_up", epochs=15, patience=0, batch_size=10)
    config.vocabulary.update(min_count=5, max_words=16)
    config.loss.update(label_smoothing=0.1, word_dropout=0.0)
    config.optimizer.update(learning_rate=3e-4, warmup_steps=20_000, weight_decay=0.0)
    config.decode.max_length = 20
    return config
