"""`export`: writes a self-contained model directory."""

from caption_jax.common import console
from caption_jax.common.errors import UserError
from caption_jax.common.files import PathLike
from caption_jax.common.outputs import check_output_directory
from caption_jax.common.paths import is_empty_directory
from caption_jax.storage.model_directory import ModelDirectory, find_model


def export(model: PathLike, out: PathLike, *, half: bool = False) -> None:
    """Write a model's best weights and its description to a new directory.

    Args:
        model: A run, an export or a Hugging Face repository.
        out: A new or empty directory, or a `gs://` URL.
        half: Whether to store matrices in float16. This halves the size, and rarely changes a caption.

    Raises:
        UserError: If the model cannot be read, or `out` is not empty or cannot be written.
    """
    source, target = find_model(model), ModelDirectory(out)
    check_output_directory(target.path)
    if not is_empty_directory(target.path):
        raise UserError(f"{target.path} is not empty. Export to a new directory.")
    description = source.read_description()
    description.data = source.open_training_data(description).build_export_metadata()
    byte_count = target.write_export(description, source.load_best_variables(), half)
    console.log_info(f"Exported {byte_count / 1e6:.1f} MB to {target.path}")
