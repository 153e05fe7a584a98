"""The captioning task: its batches, objective, initial variables and validation."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int
from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.common.errors import UserError, format_names
from caption_jax.config.builders import build_model, get_batch_layout
from caption_jax.data.held_out import HeldOutObject, find_excluded_records, parse_held_out_objects
from caption_jax.data.records import Record
from caption_jax.decoding.options import DecodeOptions
from caption_jax.evaluation.scores import compute_record_scores
from caption_jax.features.extraction import Extraction
from caption_jax.features.factory import create_language_model
from caption_jax.features.feature_set import Arrays, FeatureSet
from caption_jax.features.row_reader import RowReader
from caption_jax.inference.batch_decoder import BatchDecoder
from caption_jax.models import Captioner
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import resolve_precision
from caption_jax.text.special_tokens import FIRST_WORD_ID, WORD_SPECIAL_TOKENS, SpecialTokens
from caption_jax.text.subwords import SubwordTokenizer
from caption_jax.text.tokenizer import Tokenizer
from caption_jax.text.vocabulary import WordTokenizer, split_words
from caption_jax.training.batch_sources import BatchSource, CaptionBatchSource
from caption_jax.training.coverage import Coverage
from caption_jax.training.initialization import InitializationSource, initialize_variables, sample_features
from caption_jax.training.objective_base import Objective
from caption_jax.training.objectives import CaptionObjective, CrossEntropy, HardAttention
from caption_jax.training.reward import CiderReward
from caption_jax.training.self_critical import SelfCritical
from caption_jax.training.subword_captions import build_subword_tokenizer, encode_subword_captions
from caption_jax.training.subword_reward import SubwordReward

Captions = Sequence[Sequence[Sequence[int]]]


def build_objective(
    config: ConfigDict,
    module: Captioner,
    captions: Captions,
    steps_per_epoch: int,
    subwords: SubwordTokenizer | None = None,
) -> CaptionObjective:
    """Create the objective for the config's stage and model.

    Args:
        config: The run's config.
        module: The captioner.
        captions: Training token ids without EOS, indexed by image and then by caption. Only the CIDEr-D reward uses
            them.
        steps_per_epoch: Converts `loss.sampling_every` from epochs to steps.
        subwords: The tokenizer of `captions`, unless they are words.

    Returns:
        `SelfCritical` in the `scst` stage, and otherwise `HardAttention`, `Coverage` or `CrossEntropy`.
    """
    precision, loss = resolve_precision(config.precision), config.loss.to_dict()
    if config.stage == "scst":
        eos_id, scst = module.special_tokens.eos_id, config.scst
        reward = (
            SubwordReward.from_captions(captions, subwords) if subwords else CiderReward.from_captions(captions, eos_id)
        )
        greedy_baseline = scst.baseline == "greedy"
        return SelfCritical(
            module, precision, reward, scst.samples, scst.max_words + 1, greedy_baseline, scst.temperature
        )
    loss["sampling_every"] *= steps_per_epoch
    hard_settings = {name: loss.pop(name) for name in ("reinforce", "entropy", "baseline_decay")}
    if config.model.get("hard"):
        return HardAttention(module, precision, **loss, **hard_settings)
    return (Coverage if "coverage" in loss else CrossEntropy)(module, precision, **loss)


def build_batch_source(
    config: ConfigDict,
    captions: Captions,
    read_features: Any,
    mesh: DeviceMesh,
    special_tokens: SpecialTokens = WORD_SPECIAL_TOKENS,
) -> CaptionBatchSource:
    """Create the source of training batches for the config's stage.

    Args:
        config: The run's config.
        captions: Token ids without EOS, indexed by image and then by caption.
        read_features: Returns the features of this host's part of an array of image indices.
        mesh: The devices that train.
        special_tokens: The ids that end and pad a caption.

    Returns:
        The batch source.
    """
    layout = get_batch_layout(config, mesh)
    if config.stage == "scst":
        # The reward needs all references of an image in one row. Padding them is cheap, so one bucket is enough.
        layout = layout | {"captions_per_row": max(map(len, captions)), "bucket_count": 1}
    return CaptionBatchSource(captions, read_features, special_tokens, mesh.hosts, **layout)


def _count_tokens(captions: Captions, tokenizer: Tokenizer) -> Int[np.ndarray, " vocab"]:
    eos_id = tokenizer.special_tokens.eos_id
    tokens = np.fromiter((token for image in captions for caption in image for token in (*caption, eos_id)), int)
    return np.bincount(tokens, minlength=tokenizer.vocab_size)


def _compute_log_frequencies(token_counts: Int[np.ndarray, " vocab"], smoothing: float) -> Float[np.ndarray, " vocab"]:
    counts = token_counts + 1
    return np.log((1 - smoothing) * len(counts) * counts / counts.sum() + smoothing).astype(np.float32)


def _set_output_bias(variables: Any, bias: Float[np.ndarray, " vocab"]) -> Any:
    """Set the bias of the vocabulary projection.

    With a zero bias, the first steps learn word frequencies by saturating the LSTM, which recovers slowly.
    """
    return jax.tree.map_with_path(
        lambda path, leaf: bias if [part.key for part in path[-2:]] == ["logits", "bias"] else leaf, variables
    )


class CaptioningTask:
    """The base class of a captioner's `Task`. It builds the vocabulary, the objectives and the decoder.

    Args:
        config: The run's config.
        training_records: The records from which the vocabulary and the reward's statistics are computed.
        validation_records: The records to score.
        mesh: The devices that train.
        initialization: The resumed run or parent model, whose vocabulary is reused.

    Raises:
        UserError: If the training captions contain no words.
    """

    def __init__(
        self,
        config: ConfigDict,
        training_records: Sequence[Record],
        validation_records: Sequence[Record],
        mesh: DeviceMesh,
        initialization: InitializationSource,
    ) -> None:
        self._config, self._mesh = config, mesh
        self._held_out = parse_held_out_objects(config.held_out)
        self._training_records, self._validation_records = training_records, validation_records
        # CIDEr is undefined on a single image.
        self.selection_metric = "CIDEr" if len(validation_records) > 1 else "ROUGE-L"

        texts, language_model = [record.captions for record in training_records], create_language_model(config)
        self._base_variables = language_model.variables if language_model else {}
        subwords = (
            language_model.tokenizer if language_model else build_subword_tokenizer(config, texts, initialization)
        )
        if subwords:
            self.vocabulary: Any = subwords
            captions: Captions = encode_subword_captions(subwords, texts, config.vocabulary.max_words)
        else:
            words = [[split_words(text) for text in image_texts] for image_texts in texts]
            self.vocabulary = self._build_vocabulary([caption for row in words for caption in row], initialization)
            captions = self._encode_training_captions(words)
        self._token_counts = _count_tokens(captions, self.vocabulary)
        special_tokens = self.vocabulary.special_tokens
        self.module = build_model(config, self.vocabulary.vocab_size, special_tokens)
        self.batch_source = self._create_batch_source(captions)
        self.warm_batch_source: BatchSource[Any] = self.batch_source
        self.steps_per_epoch = self.batch_source.steps_per_epoch
        objective = build_objective(config, self.module, captions, self.steps_per_epoch, subwords)
        base_variables = mesh.replicate_tree(self._base_variables)
        objective = objective.replace(rematerialize=config.rematerialize, base_variables=base_variables)
        self.objective: Objective = objective
        self.warm_epochs = initialization.count_warm_epochs(config)
        self.warm_objective: Objective = objective.replace(module=self.module.configure_warm_start())
        self.frozen = config.frozen
        self.validates_initial_weights = initialization.parent is not None
        precision = resolve_precision(config.precision)
        self._decoder = BatchDecoder(
            [self.module], [precision], DecodeOptions(**config.decode), DeviceMesh(), tokenizer=self.vocabulary
        )

    def _create_batch_source(self, captions: Captions) -> BatchSource[Any]:
        """Create the training batches, given the token ids of the training records."""
        raise NotImplementedError

    def _sample_features(self) -> Arrays:
        """Return the features for data-dependent initialization, which must be equal on all hosts."""
        raise NotImplementedError

    def _build_vocabulary(
        self, captions: Sequence[Sequence[str]], initialization: InitializationSource
    ) -> WordTokenizer:
        origin = initialization.resumed or initialization.parent
        base_vocabulary = origin.vocabulary if origin else WordTokenizer()
        assert isinstance(base_vocabulary, WordTokenizer)
        if initialization.resumed:
            return base_vocabulary
        settings = self._config.vocabulary
        return base_vocabulary.extend_vocabulary(captions, settings.min_count, settings.max_size)

    def _encode_caption(self, words: Sequence[str]) -> list[int]:
        return self.vocabulary.encode_words(words[: self._config.vocabulary.max_words])

    def _encode_training_captions(self, words: Sequence[Sequence[Sequence[str]]]) -> Captions:
        all_captions = [caption for image_captions in words for caption in image_captions]
        max_words = self._config.vocabulary.max_words
        if not any(all_captions) or self.vocabulary.vocab_size == FIRST_WORD_ID:
            raise UserError(
                "The training captions contain no words. Check the caption column with `caption-jax inspect`."
            )
        console.log_info(
            f"{len(words)} training images, {len(all_captions)} captions, {self.vocabulary.vocab_size} words "
            f"({self.vocabulary.compute_unknown_rate(all_captions):.1%} of the text is unknown words)."
        )
        if truncated_count := sum(len(caption) > max_words for caption in all_captions):
            console.log_warning(
                f"{truncated_count} training captions are truncated to vocabulary.max_words ({max_words})."
            )
        return [[self._encode_caption(caption) for caption in image_captions] for image_captions in words]

    def get_description_fields(self) -> dict[str, Any]:
        """Return the vocabulary, as a field of `ModelDescription`."""
        return {"vocabulary": self.vocabulary}

    def _build_preset_variables(self, tail: Mapping[str, Any]) -> dict[str, Any]:
        """Return the variables that are not initialized randomly."""
        return self.module.get_pretrained_variables(tail) | self._base_variables

    def initialize_variables(self, tail: Mapping[str, Any], initialization: InitializationSource) -> dict[str, Any]:
        """Implement `Task.initialize_variables`."""
        features = self._sample_features()
        variables = initialize_variables(self.module, [features], self._build_preset_variables(tail), self._config.seed)
        if self._config.frequency_bias:
            bias = _compute_log_frequencies(self._token_counts, self._config.loss.label_smoothing)
            variables = _set_output_bias(variables, bias)
        return initialization.inherit_variables(variables, self.vocabulary.vocab_size)

    def compute_final_scores(self, best: Mapping[str, Any]) -> dict[str, Any]:
        """Implement `Task.compute_final_scores`. Add METEOR, which is too slow to compute in every epoch."""
        return self.score_captions(best["captions"], meteor=True) if self._config.meteor else best["scores"]

    def score_captions(self, captions: Sequence[str | None], meteor: bool) -> dict[str, Any]:
        """Score captions against the original text of the validation references.

        Args:
            captions: One caption per validation image, or `None` to omit the image.
            meteor: Whether to compute METEOR.

        Returns:
            The scores by metric name.
        """
        records = [record for record, text in zip(self._validation_records, captions, strict=True) if text is not None]
        return compute_record_scores([text for text in captions if text is not None], records, self._held_out, meteor)


class StoredCaptioningTask(CaptioningTask):
    """The `Task` of a captioner on stored features.

    Args:
        config: The run's config.
        images: The training and validation records, with their features.
        mesh: The devices that train.
        initialization: The resumed run or parent model, whose vocabulary is reused.

    Raises:
        UserError: If every training image is held out, or the training captions contain no words.
    """

    def __init__(
        self, config: ConfigDict, images: Extraction, mesh: DeviceMesh, initialization: InitializationSource
    ) -> None:
        self._unfiltered_training, self.validation = images.select_split("train"), images.select_split("val")
        self._training = _exclude_held_out(self._unfiltered_training, parse_held_out_objects(config.held_out))
        super().__init__(config, self._training.records, self.validation.records, mesh, initialization)

    def _create_batch_source(self, captions: Captions) -> BatchSource[Any]:
        reader = RowReader(self._training.features, self._mesh, self._config.feature_memory_fraction)
        return build_batch_source(self._config, captions, reader, self._mesh, self.vocabulary.special_tokens)

    def _sample_features(self) -> Arrays:
        return sample_features(self._training.features, self._config.seed)

    def validate_model(self, variables: Any, features: FeatureSet | None = None) -> Callable[[], dict[str, Any]]:
        """Implement `Task.validate_model`, with `captions` in the result. `features` replaces the stored ones."""
        variables, features = variables | self._base_variables, features or self.validation.features
        captions = self._decoder.decode_captions([variables], [features], self.vocabulary)
        return lambda: {"scores": self.score_captions(captions, meteor=False), "captions": captions}


def _exclude_held_out(images: Extraction, held_out: Sequence[HeldOutObject]) -> Extraction:
    is_excluded = find_excluded_records(held_out, images.records)
    names = format_names(item.name for item in held_out) or "the benchmark's objects"
    if all(is_excluded):
        raise UserError(
            f"Every training image mentions a held-out object ({names}). List fewer with --set held_out=..."
        )
    if any(is_excluded):
        console.log_info(
            f"Holding out {sum(is_excluded)} of {len(is_excluded)} training images, which mention {names}."
        )
    return images.select_records([not excluded for excluded in is_excluded])
