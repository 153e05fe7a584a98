"""Show, Attend and Tell with hard attention (Xu et al., ICML 2015). Scores are in docs/results.md."""

from ml_collections import ConfigDict

from caption_jax.config import load_config


def get_config() -> ConfigDict:
    """Return a config sized for training on Flickr8k on one small machine."""
    config = load_config("sat_soft")
    config.model.update(hard=True, location_gate=True)
    config.loss.update(reinforce=0.02, entropy=0.001)
    # The first epochs use soft attention: sampling from the first step lowers validation BLEU-4 by about one point.
    config.warm_epochs = 11
    return config


def faithful() -> ConfigDict:
    """Return `sat_soft:faithful` with hard attention from the first step, and in decoding.

    The paper introduces the gate and the doubly stochastic penalty for soft attention only.
    """
    config = load_config("sat_soft:faithful")
    config.model.update(hard=True, gate=False)
    config.loss.update(doubly_stochastic=0.0, reinforce=0.1, entropy=0.002)
    config.decode.attention = "sample"
    return config


def paper() -> ConfigDict:
    """Return `sat_soft:paper` with hard attention and the official REINFORCE and entropy weights.

    The official implementation has no config for hard attention.
    """
    config = load_config("sat_soft:paper")
    config.model.hard = True
    # The official weights, 0.1 and 0.002, apply to sums over 64 captions. The first multiplies a per-token loss, and a
    # caption has about 12 tokens.
    config.loss.update(doubly_stochastic=0.0, reinforce=0.1 * 64 / 12, entropy=0.002 * 64)
    return config
