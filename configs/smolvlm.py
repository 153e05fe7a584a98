"""SmolVLM-256M with LoRA adapters, for fine-tuning on a hundred images or more. See docs/fine-tuning.md."""

from ml_collections import ConfigDict

from caption_jax.config import base_config


def get_config() -> ConfigDict:
    """Return the config of the packaged adapter."""
    config = base_config("smolvlm")
    config.update(encoder="smolvlm", epochs=1, batch_size=4, length_buckets=2, log_every=10)
    config.loss.update(label_smoothing=0.0, word_dropout=0.0)
    config.optimizer.update(learning_rate=5e-4, warmup_steps=10, weight_decay=0.0)
    config.scst.update(max_words=23, temperature=0.7)
    config.scst_stage.epochs = 1
    config.scst_stage.optimizer.learning_rate = 2e-4
    # Every step of a search copies the cache, whose size is proportional to max_length.
    config.decode.update(beam=3, max_length=40)
    return config
