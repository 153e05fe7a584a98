"""LSTM-P (Li et al., CVPR 2019). Scores are in docs/results.md."""

from ml_collections import ConfigDict

from caption_jax.config import base_config


def get_config() -> ConfigDict:
    """Return a config sized for training on Flickr8k on one small machine, with eight held-out objects."""
    config = base_config(
        "lstm_p",
        word_width=256,
        state_width=384,
        copy_layer="open",
        standardize=True,
        dropout=0.1,
        output_dropout=0.3,
        channel_dropout=0.2,
        object_dropout=0.5,
        vector_dropout=0.2,
    )
    motorcycle = "motorcycle/motorcycles/motorbike/motorbikes"
    held_out = ("bench", "boat", "car", "frisbee", "horse", motorcycle, "skateboard", "surfboard")
    config.update(encoder="siglip", held_out=held_out, epochs=10, warm_epochs=2)
    config.loss.update(coverage_scores="softmax", label_smoothing=0.1)
    config.optimizer.learning_rate = 2e-3
    config.decode.novel_bonus = 10.0
    return config


def faithful() -> ConfigDict:
    """Return a small model with the paper's copying layer and coverage loss, and no bonus for novel objects."""
    config = get_config()
    config.model.update(copy_layer="paper", copy_scale=24.0, max_objects=256, word_width=128, state_width=128)
    config.model.update(object_dropout=0.0, vector_dropout=0.0, output_dropout=0.1)
    config.update(epochs=2, length_buckets=2)
    config.vocabulary.max_size = 1200
    config.loss.update(coverage_scores="raw", label_smoothing=0.0, word_dropout=0.0)
    config.optimizer.update(learning_rate=6e-3, warmup_steps=30)
    config.decode.novel_bonus = 0.0
    return config


def paper() -> ConfigDict:
    """Return the config for held-out COCO, with the word forms that the benchmark's scorer accepts for each object.

    There is no official implementation, and the layer sizes have not been verified against the paper.
    """
    config = base_config("lstm_p")
    config.held_out = (
        "bottle",
        "bus/busses",
        "couch/couches/sofa/sofas",
        "microwave",
        "pizza",
        "racket/rackets/racquet/racquets",
        "suitcase/suitcases/luggage/luggages",
        "zebra",
    )
    config.update(encoder="vgg16", epochs=50, warm_epochs=5, batch_size=102)
    config.objects.text = "captions"
    config.vocabulary.min_count = 5
    config.loss.update(label_smoothing=0.0, word_dropout=0.0, per_caption=True)
    config.optimizer.update(learning_rate=5e-4, schedule="constant", warmup_steps=0, weight_decay=0.0)
    config.scst.temperature = 1.0
    config.decode.update(beam=1, length_penalty=0.0)
    return config
