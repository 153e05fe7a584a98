"""Show, Attend and Tell with soft attention (Xu et al., ICML 2015). Scores are in docs/results.md."""

from ml_collections import ConfigDict

from caption_jax.config import base_config


def get_config() -> ConfigDict:
    """Return a config sized for training on Flickr8k on one small machine."""
    config = base_config(
        "show_attend_tell",
        feature_width=384,
        word_width=256,
        state_width=384,
        attention_width=128,
        key_layers=1,
        initializer_layers=1,
        dropout=0.2,
        output_dropout=0.4,
        channel_dropout=0.4,
        small_weights=False,
    )
    config.loss.doubly_stochastic = 0.01
    return config


def faithful() -> ConfigDict:
    """Return a small model with the paper's loss: no label smoothing and no word dropout."""
    config = get_config()
    config.model.update(feature_width=256, word_width=128, state_width=256, attention_width=64)
    config.model.update(dropout=0.1, output_dropout=0.1, channel_dropout=0.2)
    config.loss.update(label_smoothing=0.0, word_dropout=0.0)
    config.update(epochs=8, frequency_bias=True)
    config.optimizer.warmup_steps = 30
    return config


def paper() -> ConfigDict:
    """Return the official implementation's COCO config."""
    config = base_config("show_attend_tell")
    config.update(encoder="vgg19", epochs=30, patience=10, batch_size=13)
    config.vocabulary.update(min_count=1, max_size=10_000)
    # The official weight of 1 applies to a sum over 64 captions and a mean over 196 locations.
    config.loss.update(label_smoothing=0.0, word_dropout=0.0, per_caption=True, doubly_stochastic=64 / 196)
    config.optimizer.update(learning_rate=2e-4, schedule="constant", warmup_steps=0, weight_decay=0.0, clip_norm=0.0)
    config.scst.temperature = 1.0
    config.decode.length_penalty = 0.0
    return config
