"""SCA-CNN (Chen et al., CVPR 2017). Scores are in docs/results.md."""

from ml_collections import ConfigDict

from caption_jax.config import base_config


def get_config() -> ConfigDict:
    """Return a config sized for training on Flickr8k on one small machine.

    The attention layers are narrow, the CNN layers inside the model (`tail`) are frozen, and the first `warm_epochs`
    attend only to the top layer.
    """
    config = base_config(
        "sca_cnn",
        order="spatial_channel",
        word_width=256,
        state_width=384,
        attention_width=64,
        channel_width=8,
        feature_width=384,
        context_shortcut=True,
        dropout=0.2,
        output_dropout=0.4,
        channel_dropout=0.4,
        small_weights=False,
    )
    config.update(epochs=8, warm_epochs=7, frequency_bias=True, frozen=("tail",))
    return config


def faithful() -> ConfigDict:
    """Return a small model with two layers of channel and then spatial attention from the first step."""
    config = get_config()
    config.model.update(order="channel_spatial", context_shortcut=False)
    config.model.update(feature_width=256, word_width=128, state_width=256, attention_width=32)
    config.model.update(dropout=0.1, output_dropout=0.1, channel_dropout=0.2)
    config.loss.update(label_smoothing=0.0, word_dropout=0.0)
    config.update(epochs=6, warm_epochs=0)
    # Each caption has its own maps, so grouping the captions of an image would only add padding.
    config.update(batch_size=64, captions_per_image=1)
    config.optimizer.warmup_steps = 30
    return config


def paper() -> ConfigDict:
    """Return the official implementation's COCO config."""
    config = base_config("sca_cnn")
    config.update(encoder="resnet152", epochs=50, patience=8, batch_size=13)
    config.vocabulary.min_count = 5
    config.loss.update(label_smoothing=0.0, word_dropout=0.0, per_caption=True)
    config.optimizer.update(
        name="adadelta",
        learning_rate=1.0,
        schedule="constant",
        warmup_steps=0,
        weight_decay=0.0,
        l2=1e-4,
        clip_norm=0.0,
    )
    config.scst.temperature = 1.0
    config.decode.update(length_penalty=0.0, max_length=50)
    config.scst_stage.optimizer.learning_rate = 0.1
    return config
