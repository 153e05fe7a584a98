"""The directory of a training run, and the checks that precede writing to it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ml_collections import ConfigDict

from caption_jax.common.errors import UserError, format_names
from caption_jax.common.files import PathLike
from caption_jax.common.outputs import check_output_directory, translate_write_errors
from caption_jax.common.paths import is_empty_directory
from caption_jax.config.items import INCIDENTAL_SETTINGS, flatten_config, serialize_config
from caption_jax.runtime.hosts import HostGroup
from caption_jax.storage.checkpoints import list_saved_steps
from caption_jax.storage.locks import LOCK_FILE, acquire_lock
from caption_jax.storage.model_directory import ModelDescription, ModelDirectory

# Besides the incidental settings, a resumed run may change when it stops and how it divides a batch.
_KEYS_MUTABLE_ON_RESUME = ("epochs", "patience", "train_steps", "microbatches", *INCIDENTAL_SETTINGS)


class RunDirectory(ModelDirectory):
    """The output directory of `train`.

    Args:
        path: A local directory or a `gs://` URL. It need not exist.

    Attributes:
        latest: The directory of the checkpoints from which training resumes.
        metrics: The path of the metrics log, in JSON Lines.
        result: The path of the JSON file with the final scores.
    """

    def __init__(self, path: PathLike) -> None:
        super().__init__(path)
        self.latest = self.path / "checkpoints" / "latest"
        self.metrics = self.path / "metrics.jsonl"
        self.result = self.path / "result.json"

    @property
    def has_checkpoint(self) -> bool:
        """Whether the run has a complete best or latest checkpoint."""
        return bool(list_saved_steps(self.best) or list_saved_steps(self.latest))

    @contextmanager
    def claim_directory(self, hosts: HostGroup) -> Iterator[None]:
        """Lock the directory for one training job, for the duration of the block. Call this on every host.

        Args:
            hosts: The hosts of the job. The primary host holds the lock.

        Raises:
            UserError: The directory is neither empty nor a run, is not writable, is locked by another process, or is
                not accessible from every host.
        """

        def lock_directory() -> None:
            if self.is_export or not (self.has_description or is_empty_directory(self.path)):
                raise UserError(f"{self.path} is not empty and is not a run. Set --out to a new or empty directory.")
            if self.has_description:
                self.read_description()
            check_output_directory(self.path)
            with translate_write_errors(self.path):
                stack.enter_context(acquire_lock(self.path))

        with ExitStack() as stack:
            hosts.run_on_primary(lock_directory)
            if not all(hosts.gather_values((self.path / LOCK_FILE).exists())):
                raise UserError(f"Not every host can access --out ({self.path}). Use a bucket or a shared file system.")
            yield

    def check_resume_settings(self, description: ModelDescription, config: ConfigDict, init: str | None) -> None:
        """Check that the run can be resumed with the given settings.

        Args:
            description: The description that the run stored.
            config: The requested config.
            init: The requested initial model. `None` matches any stored value.

        Raises:
            UserError: A setting that affects the trained weights differs from the stored one.
        """
        stored_settings = dict(flatten_config(serialize_config(description.config)))
        new_settings = dict(flatten_config(serialize_config(config)))
        changes = [
            f"{key} was {stored_settings.get(key)}"
            for key, value in new_settings.items()
            if key not in _KEYS_MUTABLE_ON_RESUME and stored_settings.get(key) != value
        ]
        if init not in (None, description.init):
            changes.append(f"--init was {description.init or 'not given'}")
        if changes:
            raise UserError(
                f"{self.path} contains a run with other settings: {format_names(changes, 6)}. "
                "Use the same settings to resume it, or use another --out."
            )
