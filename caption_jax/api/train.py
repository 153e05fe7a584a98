"""`train`: trains a model from a config and a dataset, and writes a run directory."""

import errno
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from ml_collections import ConfigDict

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import PathLike, write_json
from caption_jax.common.paths import read_stored_json
from caption_jax.config.builders import get_task_name
from caption_jax.config.items import FILE_SETTINGS, flatten_config, serialize_config
from caption_jax.data.formats.columns import ReadOptions
from caption_jax.features.extraction import Extraction, ImageFeatureSource
from caption_jax.features.factory import (
    apply_tuned_layers,
    create_feature_source,
    create_language_model,
    get_source_identity,
)
from caption_jax.runtime.compilation import configure_process
from caption_jax.runtime.hosts import HostGroup, open_host_group
from caption_jax.runtime.mesh import DeviceMesh
from caption_jax.runtime.precision import get_device_name, resolve_precision
from caption_jax.storage.checkpoints import Checkpoints, CorruptCheckpointError
from caption_jax.storage.model_directory import ModelDescription, ModelDirectory, find_model
from caption_jax.storage.run_directory import RunDirectory
from caption_jax.training.captioning import StoredCaptioningTask
from caption_jax.training.data_preparation import DataSource, check_encoder_outputs, prepare_training_data
from caption_jax.training.fine_tuning import FineTuningTask
from caption_jax.training.inheritance import resolve_run_config
from caption_jax.training.initial_state import create_train_state
from caption_jax.training.initialization import InitializationSource
from caption_jax.training.loop import Task, Trainer
from caption_jax.training.matching import MatchingTask
from caption_jax.training.novel_objects import NovelObjectTask
from caption_jax.training.pixel_objective import PixelTask
from caption_jax.training.stopping import StopRequest
from caption_jax.training.stream_preparation import StreamedData, find_streamed_shards, prepare_streamed_data

_TASK_CLASSES: dict[str, Callable[..., Task]] = {
    "captioning": StoredCaptioningTask,
    "novel_objects": NovelObjectTask,
    "matching": MatchingTask,
}


def train(
    config: PathLike | ConfigDict,
    data: PathLike,
    out: PathLike,
    *,
    images: PathLike | None = None,
    init: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    image_column: str | None = None,
    caption_column: str | None = None,
    split_column: str | None = None,
) -> dict[str, Any]:
    """Extract features, train, validate and save the best checkpoint. Repeat the call to resume.

    Args:
        config: A name such as `sat_soft` or `sat_soft:paper`, a config file, or a config.
        data: A directory, a caption file, shards, `tfds:NAME` or `shapes`.
        out: The run directory, or a `gs://` URL.
        images: The directory of the images or region features, if they are not next to the captions.
        init: A model whose best weights initialize the run. With a built-in config, its encoder and sizes apply too.
        overrides: Config values by dotted key, as for `--set`.
        image_column: The name or number of a table's image column, if it is unclear. The run remembers it.
        caption_column: Likewise, its caption column.
        split_column: Likewise, its split column.

    Returns:
        The best validation scores, and `resumed_from_step`. A streamed run adds the number of training `samples` that
        it has read, and of `skipped_samples`.

    Raises:
        UserError: If the config or data is invalid, `out` contains a different run, training diverges, or the disk is
            full.
        SystemExit: On SIGTERM. During training, a checkpoint is saved first.
        KeyboardInterrupt: On Ctrl-C. During training, a checkpoint is saved first.
    """
    configure_process()
    run = RunDirectory(out)
    parent = None if init is None else str(find_model(init).path)
    settings = resolve_run_config(config, dict(overrides or {}), data, *_read_origin(run, parent))
    try:
        with StopRequest().install_handlers() as stop_request, open_host_group() as hosts, run.claim_directory(hosts):
            data_source = DataSource(data, images, ReadOptions(image_column, caption_column, split_column))
            return _run_training(settings, data_source, run, parent, stop_request, hosts)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"The disk is full ({error.strerror}: {error.filename or f'{run.path} or the cache'}). "
            "Saved checkpoints are intact. Free some space, and run the same command to resume."
        ) from None


def _read_origin(run: RunDirectory, init: str | None) -> tuple[ModelDescription | None, bool]:
    """Return the description whose settings the run inherits, and whether it is the run's own."""
    # A resumed run has the inherited settings itself, and its parent may have been deleted.
    if run.has_description and run.has_checkpoint:
        resumed = run.read_description()
        return resumed if resumed.init else None, True
    return ModelDirectory(init).read_description() if init else None, False


def _run_training(
    config: ConfigDict,
    data_source: DataSource,
    run: RunDirectory,
    init: str | None,
    stop_request: StopRequest,
    hosts: HostGroup,
) -> dict[str, Any]:
    # A directory without a checkpoint contains no progress, so a run with any settings may restart in it.
    resumed = run.read_description() if run.has_checkpoint else None
    if resumed:
        run.check_resume_settings(resumed, config, init)
        init = resumed.init
    elif config.stage == "scst" and init is None:
        raise UserError("stage=scst requires a trained model. Add --init RUN.")
    settings = {key: value for key, value in flatten_config(serialize_config(config)) if key not in FILE_SETTINGS}
    hosts.check_agreement("settings", settings)
    source = create_feature_source(config)
    # A wrong encoder or a failed download must be reported before feature extraction, which is slow.
    if language_model := create_language_model(config):
        language_model.read_constants()
    initialization = InitializationSource.from_run(run, resumed, init)
    encoder_identity = get_source_identity(source)
    initialization.check_parent(config, encoder_identity)
    check_encoder_outputs(config, source)
    previous_data = run.open_training_data(resumed) if resumed else None
    if init and initialization.parent and not previous_data:
        previous_data = ModelDirectory(init).open_training_data(initialization.parent)
    data_source = data_source.merge_options(previous_data, resumed is not None)
    data: Extraction | StreamedData
    if shard_set := find_streamed_shards(config, data_source, resumed):
        data, data_metadata = prepare_streamed_data(config, data_source, shard_set, previous_data, resumed, hosts)
    else:
        stored_source = source if config.stage == "finetune" else apply_tuned_layers(source, initialization.variables)
        data, data_metadata = prepare_training_data(
            config, data_source, stored_source, previous_data, resumed is not None, hosts
        )
    hosts.check_agreement("captions or encoder weights", [data_metadata["digest"], encoder_identity])
    if resumed and (resumed.data["digest"], resumed.encoder) != (data_metadata["digest"], encoder_identity):
        raise UserError(
            f"{run.path} contains a run on other captions, images or encoder weights (its data was "
            f"{resumed.data['path']}). Use a different --out, and add --init to start from this run."
        )
    mesh = DeviceMesh(hosts=hosts)
    task = _create_task(config, data, source, mesh, initialization)
    if hosts.is_primary:
        feature_width = data.features.width if isinstance(data, Extraction) else task.feature_width
        metadata = task.get_description_fields() | {"encoder": encoder_identity, "feature_width": feature_width}
        run.write_description(ModelDescription(config, data=data_metadata, init=init, **metadata))
        write_json(run.skipped_images, data.failures if isinstance(data, Extraction) else {})

    with closing(Trainer(task, config, run, mesh, stop_request)) as trainer:
        hosts.run_on_primary(lambda: _verify_best_checkpoint(trainer, run))
        if trainer.is_finished:
            key = "train_steps" if config.train_steps else "epochs"
            console.log_info(f"{run.path} is finished at step {trainer.step}. To continue, increase {key} with --set.")
        else:
            tail = source.encoder.get_tail_parameters() if isinstance(source, ImageFeatureSource) else {}
            variables = task.initialize_variables(tail, initialization)
            precision = resolve_precision(config.precision)
            console.log_info(f"Training on {mesh.device_count} x {get_device_name()} in {precision.name}.")
            lengths = task.steps_per_epoch, trainer.timeline.total_steps
            trainer.run_training(create_train_state(config, variables, task.objective, task.frozen, *lengths))
    scores = hosts.run_on_primary(lambda: _resolve_final_scores(task, trainer.best_result, run, config))
    return scores | trainer.stream_counts | {"resumed_from_step": trainer.resumed_from_step}


def _create_task(
    config: ConfigDict,
    data: Extraction | StreamedData,
    source: Any,
    mesh: DeviceMesh,
    initialization: InitializationSource,
) -> Any:
    if isinstance(data, StreamedData):
        # Importing Grain takes most of a second.
        from caption_jax.training.streaming import StreamingTask

        return PixelTask(StreamingTask(config, data, mesh, initialization, source), config, source.encoder)
    task = _TASK_CLASSES[get_task_name(config)](config, data, mesh, initialization)
    return FineTuningTask(task, config, source.encoder, mesh.hosts) if config.stage == "finetune" else task


def _verify_best_checkpoint(trainer: Trainer, run: RunDirectory) -> None:
    """Check that the best checkpoint loads before the run resumes or reports its scores."""
    timeline, step = trainer.timeline, trainer.step
    completed_epochs = step // timeline.steps_per_epoch
    longer_run = f"train_steps above {step}" if timeline.is_in_steps else f"epochs above {completed_epochs}"
    if trainer.best_result is not None:
        try:
            Checkpoints(run.best).restore_arrays()
        except CorruptCheckpointError as error:
            raise UserError(
                f"{error} Or delete {run.best} and resume with {longer_run}, "
                "to select a new best checkpoint from the remaining epochs."
            ) from error
    elif timeline.count_intervals(step) > timeline.warm_steps // timeline.interval_steps:
        message = f"The best checkpoint is missing from {run.best}."
        if step >= timeline.total_steps:
            raise UserError(f"{message} Restore it, or set {longer_run} to select a new one.")
        console.log_warning(f"{message} Selecting a new one from the epochs after {completed_epochs}.")


def _resolve_final_scores(task: Task, best: Any, run: RunDirectory, config: ConfigDict) -> dict[str, Any]:
    path = run.result
    cache_key = {"step": best["step"], "epoch": best["epoch"], "meteor": config.get("meteor")}
    # result.json only caches the scores, so a missing or malformed one is computed again.
    with suppress(FileNotFoundError, UserError, AttributeError, KeyError):
        if cache_key.items() <= (stored := read_stored_json(path)).items():
            return stored["scores"]
    write_json(path, {**cache_key, "scores": task.compute_final_scores(best)})
    return read_stored_json(path)["scores"]
