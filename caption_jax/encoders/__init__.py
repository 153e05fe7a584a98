"""Pretrained image and text networks in Flax."""

from caption_jax.encoders.architectures import ENCODERS, Architecture, register_encoder
from caption_jax.encoders.encoder import Encoder
from caption_jax.encoders.network import Network

__all__ = ["ENCODERS", "Architecture", "Encoder", "Network", "register_encoder"]
