"""The models, as Flax modules. They do not depend on data loading, training or files.

The equations in the docstrings use this notation. Where a paper and its official code differ, they follow the code.

    Lin(x)         an affine map; each occurrence has separate parameters
    W x            a linear map without a bias
    [a; b]         concatenation
    a * b, a . b   the elementwise product and the dot product
    unit(x)        x divided by its L2 norm
    Drop(x)        dropout
    y_t, p_t       token t of a caption, and its predicted distribution
    LSTM(x, h, c)  see `layers.update_lstm_state`
    MHA(Q, K, V)   see `attention.attend_with_heads`
"""

from caption_jax.models.aoanet import AoANet
from caption_jax.models.camera import CAMERA
from caption_jax.models.captioner import BoundCaptioner, Captioner
from caption_jax.models.kv_cache import KVCache
from caption_jax.models.lstm_p import LSTMP
from caption_jax.models.noise import Noise
from caption_jax.models.registry import register
from caption_jax.models.sca_cnn import SCACNN
from caption_jax.models.show_attend_tell import ShowAttendTell
from caption_jax.models.smolvlm import SmolVLM
from caption_jax.models.transformer import Transformer
from caption_jax.models.up_down import UpDown

__all__ = [
    "CAMERA",
    "LSTMP",
    "SCACNN",
    "AoANet",
    "BoundCaptioner",
    "Captioner",
    "KVCache",
    "Noise",
    "ShowAttendTell",
    "SmolVLM",
    "Transformer",
    "UpDown",
    "register",
]
