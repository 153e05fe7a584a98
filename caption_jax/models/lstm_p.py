"""LSTM-P (Li et al., "Pointing Novel Objects in Image Captioning", CVPR 2019)."""

from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import linen as nn
from jaxtyping import Array, Float, Int

from caption_jax import ops
from caption_jax.models.captioner import Captioner, Extras, Features
from caption_jax.models.copying import SUPPRESSED_SCORE, OpenCopying, PaperCopying
from caption_jax.models.fields import FRACTION, POSITIVE, declare_field
from caption_jax.models.inputs import Projection
from caption_jax.models.layers import Dense, compute_masked_mean, update_lstm_state
from caption_jax.models.noise import Noise
from caption_jax.models.object_learners import NameMatches, select_learner
from caption_jax.text.special_tokens import FIRST_WORD_ID


class LSTMP(Captioner):
    """LSTM-P: a language model, a copying layer over object names, and a pointer that mixes their distributions.

    `f` is the image's feature vector, and `e(w)` is the frozen vector of word `w`. `copy_t` comes from `PaperCopying`
    or `OpenCopying`, and its softmax is over the object names only:

        h_0, c_0 = LSTM(Lin(f), 0, 0)
        h_t, c_t = LSTM(Lin(e(y_{t-1})), h_{t-1}, c_{t-1})
        gen_t(w) = e(w) . M_d Drop(h_t)
        pi_t     = sigmoid(g_s . e(y_{t-1}) + g_h . h_t + b)
        p_t      = (1 - pi_t) softmax(gen_t) + pi_t softmax(copy_t)

    No official code was found, and these equations were reconstructed from a summary of the paper.

    The object names are the first words of the vocabulary. The collection `lexicon` holds all untrained per-word data:
    the word vectors, the objects' counts in the training captions (0 for a novel object), and the learner's tables.

    Attributes:
        word_width: The width of the LSTM's input. The word vectors have the width of their table.
        state_width: The width of `h_t` and `c_t`.
        max_objects: The maximum number of object names to extract from the captions.
        copying: Whether the model has a copying layer and a pointer. Otherwise `p_t = softmax(gen_t)`.
        copy_layer: `paper` for `PaperCopying`, or `open` for `OpenCopying`, which accepts new names after training.
        standardize: Whether a `Projection` (standardization and layer normalization) replaces `Lin(f)`.
        dropout: The dropout rate on the projection of `f`. It applies only with `standardize`.
        output_dropout: The dropout rate on `h_t` in `gen_t`.
        channel_dropout: The dropout rate on the channels of `f`. It applies only with `standardize`.
        object_dropout: The probability that a training step masks the objects in `gen_t`, so that they must be copied.
        vector_dropout: The dropout rate on the word vectors that the LSTM and `OpenCopying` read.
        text_only: Whether the image is ignored, for training on unpaired text.
        novel_bonus: In `OpenCopying`, this times a novel object's score replaces the logarithm of its count.
        pointing: Whether `pi_t` depends on the word and the state. Otherwise it is the learned constant `sigmoid(b)`.
        copy_scale: In `PaperCopying`, the initial score of an object whose probability and gate are both 1.
    """

    word_width: int = declare_field(1024, POSITIVE)
    state_width: int = declare_field(1024, POSITIVE)
    max_objects: int = declare_field(471, POSITIVE)
    copying: bool = True
    copy_layer: Literal["paper", "open"] = "paper"
    standardize: bool = False
    dropout: float = declare_field(0.5, FRACTION)
    output_dropout: float = declare_field(0.5, FRACTION)
    channel_dropout: float = declare_field(0.0, FRACTION)
    object_dropout: float = declare_field(0.0, FRACTION)
    vector_dropout: float = declare_field(0.0, FRACTION)
    text_only: bool = False
    novel_bonus: float = 0.0
    pointing: bool = True
    copy_scale: float = declare_field(8.0, POSITIVE)

    def setup(self) -> None:
        """Create the submodules and the `lexicon` variables."""
        object_count = min(self.max_objects, self.vocab_size - FIRST_WORD_ID)
        # The table is named `kernel` so that it is cast with the other matrices. It is random unless pretrained
        # vectors replace it.
        self.vectors = self.variable(
            "lexicon", "kernel", lambda: jax.random.normal(self.make_rng("params"), (self.word_width, self.vocab_size))
        ).value
        self.counts = self.variable("lexicon", "counts", jnp.ones, object_count).value
        self.image: Any = (
            Projection(self.word_width, self.dropout, self.channel_dropout)
            if self.standardize
            else Dense(self.word_width)
        )
        self.word = Dense(self.word_width)
        self.input_gates, self.state_gates = Dense(4 * self.state_width), Dense(4 * self.state_width, use_bias=False)
        self.generator = Dense(len(self.vectors), use_bias=False)
        self.copier: Any = (
            PaperCopying(len(self.counts), self.copy_scale)
            if self.copy_layer == "paper"
            else OpenCopying(self.vector_dropout)
        )
        self.word_pointer, self.state_pointer = Dense(1), Dense(1, use_bias=False)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The features of `Captioner.feature_names`, and a detector's `object_scores`."""
        return (*super().feature_names, "object_scores")

    @property
    def _object_slice(self) -> slice:
        return slice(FIRST_WORD_ID, FIRST_WORD_ID + len(self.counts))

    @nn.nowrap
    def configure_decoding(self, attention: str, novel_bonus: float = 0.0) -> Captioner:
        """Set `novel_bonus`. See `Captioner.configure_decoding`."""
        return super().configure_decoding(attention).clone(novel_bonus=novel_bonus)

    @nn.nowrap
    def configure_warm_start(self) -> Captioner:
        """Return a copy that ignores the image."""
        return self.clone(text_only=True)

    @nn.compact
    def encode(self, features: Features, noise: Noise) -> tuple[Any, Any]:
        """Compute `h_0`, `c_0` and the memory of the copying layer. See `Captioner.encode`.

        With `copying`, the state has a third element, `[image, object]`, which is 1 for objects already mentioned.
        """
        zeros = jnp.zeros((len(features["mask"]), self.state_width))
        state = (zeros, zeros)
        log_odds = jnp.zeros((len(zeros), len(self.counts)))
        if not self.text_only:
            if "pooled" in features:
                image = features["pooled"]
            else:
                image = compute_masked_mean(features["regions"], features["mask"])
            image = self.image(image, noise) if self.standardize else self.image(image)
            state = update_lstm_state(self.input_gates(image), zeros)
        if not self.copying:
            return {}, state
        learner_class = select_learner(features)
        if not self.text_only:
            log_odds = learner_class(len(self.counts), name="learner")(features)
        novel_scores = self._normalize_novel_scores(log_odds) if learner_class is NameMatches else nn.sigmoid(log_odds)
        # A novel object is never a target in image-caption pairs, so training on them could only lower its score.
        novel_prior = SUPPRESSED_SCORE if noise.training and not self.text_only else self.novel_bonus * novel_scores
        name_vectors = self.vectors[:, self._object_slice]
        memory = self.copier.prepare_memory(name_vectors, log_odds, self.counts, novel_prior, noise)
        return memory, (*state, jnp.zeros_like(log_odds))

    def _normalize_novel_scores(self, log_odds: Float[Array, "image object"]) -> Float[Array, "image object"]:
        """Apply a softmax over the novel objects and a "no object" class with log-odds 0.

        Many names match an out-of-distribution image. With independent scores, novel names would replace every noun.
        """
        novel_log_odds = jnp.where(self.counts > 0, ops.MASKED_SCORE, log_odds)
        return jnp.exp(novel_log_odds - nn.softplus(nn.logsumexp(novel_log_odds, -1, keepdims=True)))

    def embed(self, tokens: Int[Array, "*batch"], noise: Noise) -> Any:
        """Compute the previous token's contributions to the LSTM gates and the pointer. See `Captioner.embed`."""
        vectors = jnp.asarray(self.vectors).T[tokens].astype(jnp.float32)
        vectors = noise.dropout(vectors, self.vector_dropout, "vectors")
        gates = self._compute_word_gates(vectors)
        return (gates, self.word_pointer(self.pointing * vectors), tokens) if self.copying else (gates,)

    def _compute_word_gates(self, vectors: Float[Array, "*batch width"]) -> Float[Array, "*batch gates"]:
        width = vectors.shape[-1]
        if self.is_initializing() or width >= self.word_width or vectors[..., 0].size < 4 * width:
            return self.input_gates(self.word(vectors))
        # No nonlinearity separates the two maps, so for many tokens it is cheaper to multiply their kernels first.
        word_params, gate_params = self.word.variables["params"], self.input_gates.variables["params"]
        kernel = ops.project_inputs(word_params["kernel"], gate_params["kernel"]).astype(gate_params["kernel"].dtype)
        return ops.project_inputs(vectors, kernel) + self.input_gates(word_params["bias"])

    def recur(self, memory: Any, state: Any, word: Any, noise: Noise) -> tuple[Any, Any, Extras]:
        """Compute the state and extras `pointer` (`pi_t`) and `copy_scores` (`copy_t`). See `Captioner.recur`."""
        hidden, cell = update_lstm_state(word[0] + self.state_gates(state[0]), state[1])
        if not self.copying:
            return (hidden, cell), (hidden,), {}
        _, word_pointer, tokens = word
        mentioned = jnp.maximum(state[2], nn.one_hot(tokens - FIRST_WORD_ID, len(self.counts)))
        copy_scores = self.copier(memory, hidden, mentioned)
        pointer_logit = word_pointer + self.state_pointer(self.pointing * hidden)
        copy_log_probs = nn.log_sigmoid(pointer_logit) + nn.log_softmax(copy_scores)
        extras = {"pointer": nn.sigmoid(pointer_logit[..., 0]), "copy_scores": copy_scores}
        return (hidden, cell, mentioned), (hidden, nn.log_sigmoid(-pointer_logit), copy_log_probs), extras

    def readout(self, output: Any, noise: Noise) -> Float[Array, "*batch vocab"]:
        """Compute `log p_t` by mixing the two distributions in log space. See `Captioner.readout`."""
        hidden = output[0]
        logits = ops.project_inputs(self.generator(noise.dropout(hidden, self.output_dropout, "output")), self.vectors)
        if not self.copying:
            return ops.compute_log_softmax(logits)
        _, log_generation_weight, copy_log_probs = output
        objects, token_ids = self._object_slice, jnp.arange(self.vocab_size)
        must_copy = noise.dropout(jnp.ones_like(hidden[..., :1]), self.object_dropout, "objects") == 0
        is_masked = must_copy & (token_ids >= objects.start) & (token_ids < objects.stop)
        logits = jnp.where(is_masked, ops.MASKED_SCORE, logits)
        generated = ops.compute_log_softmax(logits) + log_generation_weight
        mixture = jnp.logaddexp(generated[..., objects], copy_log_probs)
        return jnp.concatenate([generated[..., : objects.start], mixture, generated[..., objects.stop :]], axis=-1)

    def compute_report_extras(self, output: Any, log_probs: Float[Array, "*batch vocab"]) -> Extras:
        """Compute `copied_share`, `[..., object]`, the fraction of each object's probability that is due to copying."""
        return {"copied_share": jnp.exp(output[2] - log_probs[..., self._object_slice])} if self.copying else {}
