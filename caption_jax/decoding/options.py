"""The `decode` settings of a config, and the function that runs the decoder that they select."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jaxtyping import Array, Key

from caption_jax.common.errors import UserError, format_names
from caption_jax.decoding.beam import search_beams
from caption_jax.decoding.constraints import TokenConstraints, build_automaton, contains_phrase
from caption_jax.decoding.sampling import Sampler, decode_greedily, sample_captions
from caption_jax.decoding.steps import Hypotheses, create_step_function
from caption_jax.models.captioner import BoundCaptioner, Features
from caption_jax.models.noise import Noise
from caption_jax.text.tokenizer import Tokenizer

MAX_BEAM = 1000


@dataclass(frozen=True)
class DecodeOptions:
    """The `decode` settings of a config. Instances are hashable, so they can be static arguments of `jax.jit`.

    Attributes:
        method: `beam`, `greedy` or `sample`.
        beam: The beam width, from 1 to 1000.
        length_penalty: Beam search ranks captions by `log-probability / length ** length_penalty`.
        n_best: The number of captions per image: the best ones of the beam, or independent samples.
        block_ngrams: The size of the n-grams that must not repeat. 0 disables blocking.
        max_length: The maximum number of tokens, including the end token.
        temperature: See `Sampler`. A value other than the default requires the method `sample`.
        top_k: See `Sampler`. A value other than the default requires the method `sample`.
        top_p: See `Sampler`. A value other than the default requires the method `sample`.
        attention: How Show, Attend and Tell selects locations: `expectation`, `argmax` or `sample`.
        novel_bonus: LSTM-P's bonus for copying a novel object, from 0 to 50.
        seed: The seed from which callers derive the `key` argument of `decode`.
        beam_groups: The number of groups of diverse beam search. It must divide `beam`.
        diversity_penalty: The cost of a word for each beam of an earlier group that chose it in the same step.
        prefix: The text with which every caption starts.
        min_length: The minimum number of tokens before the end token.
        banned_words: Words or phrases that no caption contains.
        required_words: Words or phrases that every caption contains. Each word doubles the cost of the search.

    Raises:
        UserError: A value is out of range, or conflicts with `method`.
    """

    method: str = "beam"
    beam: int = 5
    length_penalty: float = 0.7
    n_best: int = 1
    block_ngrams: int = 0
    max_length: int = 65
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    attention: str = "expectation"
    novel_bonus: float = 0.0
    seed: int = 0
    beam_groups: int = 1
    diversity_penalty: float = 0.0
    prefix: str = ""
    min_length: int = 0
    banned_words: tuple[str, ...] = ()
    required_words: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        n_best_range = (
            f"from 1 to {MAX_BEAM}" if self.method == "sample" else f"from 1 to the beam width ({self.row_count})"
        )
        checks = [
            ("method", self.method in ("beam", "greedy", "sample"), "beam, greedy or sample"),
            ("beam", 1 <= self.beam <= MAX_BEAM, f"from 1 to {MAX_BEAM}"),
            ("n_best", 1 <= self.n_best <= min(self.row_count, MAX_BEAM), n_best_range),
            ("max_length", 1 <= self.max_length <= 1000, "from 1 to 1000"),
            ("block_ngrams", 0 <= self.block_ngrams <= self.max_length, f"from 0 to max_length ({self.max_length})"),
            ("length_penalty", 0 <= self.length_penalty <= 10, "from 0 to 10"),
            ("temperature", self.temperature >= 0, "at least 0"),
            ("top_k", self.top_k >= 0, "at least 0"),
            ("seed", self.seed >= 0, "at least 0"),
            ("novel_bonus", 0 <= self.novel_bonus <= 50, "from 0 to 50"),
            ("top_p", 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("min_length", 0 <= self.min_length < self.max_length, f"from 0 to below max_length ({self.max_length})"),
            ("beam_groups", self.beam_groups == 1 or self.method == "beam", "1 unless decode.method is beam"),
            ("beam_groups", self.beam_groups > 0 == self.beam % self.beam_groups, f"a divisor of beam ({self.beam})"),
            ("beam_groups", self.beam_groups == 1 or not self.required_words, "1 with decode.required_words"),
            ("diversity_penalty", 0 <= self.diversity_penalty <= 1000, "from 0 to 1000"),
            ("diversity_penalty", self.diversity_penalty > 0 or self.beam_groups == 1, "above 0 with several groups"),
            ("beam_groups", self.beam_groups > 1 or not self.diversity_penalty, "above 1 with a diversity_penalty"),
            ("method", self.method != "sample" or not self.required_words, "beam or greedy with required_words"),
        ]
        for name, is_valid, requirement in checks:
            if not is_valid:
                raise UserError(f"decode.{name} must be {requirement}, not {getattr(self, name)}.")
        if self.method != "sample" and self.sampler != Sampler():
            raise UserError(
                f"decode.temperature ({self.temperature}), decode.top_k ({self.top_k}) and decode.top_p ({self.top_p}) "
                f"need decode.method=sample, not {self.method}. Set decode.method=sample, or restore their defaults."
            )

    @property
    def sampler(self) -> Sampler:
        """The sampler with this `temperature`, `top_k` and `top_p`."""
        return Sampler(self.temperature, self.top_k, self.top_p)

    @property
    def row_count(self) -> int:
        """The number of captions of one image that are decoded in parallel."""
        return {"beam": self.beam, "sample": self.n_best}.get(self.method, 1)

    def encode_constraints(self, tokenizer: Tokenizer | None) -> TokenConstraints:
        """Tokenize the prefix and the banned and required words.

        Args:
            tokenizer: The model's tokenizer. It can be `None` if those options are empty.

        Returns:
            The constraints. A banned word that the model cannot generate, or a required one in the prefix, is omitted.

        Raises:
            UserError: A word is not in the vocabulary, or no caption can satisfy the constraints.
        """
        if not (self.prefix or self.banned_words or self.required_words):
            return TokenConstraints(min_length=self.min_length)
        if tokenizer is None:
            raise UserError("decode.prefix, decode.banned_words and decode.required_words need a tokenizer.")

        def is_known(text: str) -> bool:
            return tokenizer.special_tokens.unk_id not in (tokens := tokenizer.encode_text(text)) and bool(tokens)

        for name, texts in (("prefix", [self.prefix] if self.prefix else []), ("required_words", self.required_words)):
            if unknown := [text for text in texts if not is_known(text)]:
                words = [word for text in unknown for word in text.split() if not is_known(word)]
                raise UserError(f"decode.{name} has words that the model does not know: {format_names(words)}.")
        prefix = tuple(tokenizer.encode_text(self.prefix))
        banned = {ban: text for text in filter(is_known, self.banned_words) for ban in tokenizer.list_spellings(text)}
        phrases = dict.fromkeys(tuple(tokenizer.encode_text(text)) for text in self.required_words)
        if conflicts := [
            text for ban, text in banned.items() if any(contains_phrase(p, ban) for p in (prefix, *phrases))
        ]:
            names = format_names(dict.fromkeys(conflicts))
            raise UserError(f"decode.banned_words has {names}, which the prefix or required_words has.")
        required = tuple(phrase for phrase in phrases if not contains_phrase(prefix, phrase))
        if (length := len(prefix) + sum(map(len, required))) >= self.max_length:
            raise UserError(f"decode.max_length must exceed the {length} tokens of the prefix and the required words.")
        return TokenConstraints(prefix, self.min_length, tuple(banned), required)

    def count_rows(self, constraints: TokenConstraints) -> int:
        """Count the captions of one image that are decoded in parallel, including those for required words.

        Args:
            constraints: The result of `encode_constraints`.

        Returns:
            `row_count` times the number of the automaton's states.

        Raises:
            UserError: The result would exceed 1000.
        """
        if automaton := build_automaton(constraints.required, MAX_BEAM // self.row_count):
            return self.row_count * len(automaton.transitions)
        raise UserError(
            f"decode.required_words needs {self.row_count} beams for each subset of its words, which exceeds the limit "
            f"of {MAX_BEAM}. Require fewer words, or lower decode.beam."
        )


def decode(
    models: Sequence[BoundCaptioner],
    features: Sequence[Features],
    options: DecodeOptions,
    key: Key[Array, ""],
    tokenizer: Tokenizer | None = None,
) -> Hypotheses:
    """Caption a batch of images with one model or an ensemble.

    Args:
        models: One model, or several with the same vocabulary, whose probabilities are averaged.
        features: The features of the batch for each model, shaped `[image, ...]`.
        options: The decoder and its settings. It must be a static argument under `jax.jit`.
        key: The random key for sampled tokens and sampled attention locations.
        tokenizer: The models' tokenizer, if `options` has a prefix, or banned or required words.

    Returns:
        Hypotheses shaped `[image, n_best, ...]`, with the extras of the first model.

    Raises:
        UserError: A model does not support `options.attention`, or the constraints are invalid.
    """
    model_key, token_key = jax.random.split(key)
    noise = Noise(model_key)
    max_length, constraints = options.max_length, options.encode_constraints(tokenizer)
    row_count = options.count_rows(constraints)
    models = [
        model.replace(module=model.module.configure_decoding(options.attention, options.novel_bonus))
        for model in models
    ]
    encodings = [model.encode(model_features, noise) for model, model_features in zip(models, features, strict=True)]
    memories, initial_states = zip(*encodings, strict=True)
    step = create_step_function(models, memories, noise)
    state = tuple(
        model.init_decode_state(initial_state, row_count, max_length)
        for model, initial_state in zip(models, initial_states, strict=True)
    )
    rules = options.block_ngrams, models[0].module.special_tokens, constraints
    if options.method == "sample":
        return sample_captions(step, state, max_length, token_key, options.sampler, *rules)
    if row_count == 1:
        return decode_greedily(step, state, max_length, *rules)
    diversity = options.beam_groups, options.diversity_penalty
    return search_beams(step, state, max_length, options.length_penalty, options.n_best, *rules, *diversity)
