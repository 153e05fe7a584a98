"""Loads images as upright 8-bit sRGB, with transparency composited onto white."""

import io
import os
import warnings
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pillow_heif
from jaxtyping import UInt8
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from caption_jax.common.errors import UserError
from caption_jax.common.files import hash_bytes, hash_file
from caption_jax.data.color import convert_to_srgb, needs_color_conversion
from caption_jax.data.embedded import EmbeddedImage
from caption_jax.data.image_metadata import list_stripped_versions

type ImageLike = str | os.PathLike | Image.Image | np.ndarray | EmbeddedImage

# Other formats are excluded because Pillow decodes some of them, such as PostScript, with an external program.
_FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "HEIF", "BMP", "GIF", "TIFF", "PPM")
pillow_heif.register_heif_opener()

MAX_IMAGE_PIXELS = 300_000_000
MAX_IMAGE_BYTES = 2**30
_PIXEL_LIMIT_MESSAGE = f"it exceeds the limit of {MAX_IMAGE_PIXELS // 10**6} million pixels"
# Pillow's default limits are below the 200 million pixels of some phone cameras, and the size of some ICC profiles.
Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS and max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS)
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, 32 * 2**20)
# Pillow's warnings about malformed metadata do not name the file, and the metadata is ignored.
warnings.filterwarnings("ignore", category=UserWarning, module=r"PIL\.(Tiff|Jpeg)ImagePlugin")
# A large JPEG is decoded at a reduced scale, provided that both sides keep at least this many pixels.
_MIN_DRAFT_SIZE = 3000
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Version 0.1.0 ignored ICC profiles, and scaled deep samples differently. Its features of such images are stale.
_CONVERTED_KEY_SUFFIX = ".srgb"


class BadImageError(UserError):
    """An image cannot be used. The message states only the cause; the caller adds the image's name."""


def capture_image_error[Result](function: Callable[[Any], Result], location: Any) -> Result | BadImageError:
    """Call a function and return its image error as a value, so that callers can report all bad images together.

    Args:
        function: A function that reads one image.
        location: Its argument, usually a path.

    Returns:
        The function's result, or a `BadImageError` if it raised `BadImageError` or `OSError`.
    """
    try:
        return function(location)
    except BadImageError as error:
        return error
    except FileNotFoundError:
        return BadImageError("the file is missing")
    except OSError as error:
        return BadImageError(error.strerror or str(error))


def _check_file_size(path: Path) -> Path:
    if path.stat().st_size > MAX_IMAGE_BYTES:
        raise BadImageError(f"it exceeds the limit of {MAX_IMAGE_BYTES // 2**30} GiB for an image file")
    return path


def compute_image_key(path: Path) -> str:
    """Compute the key of an image file in a feature store.

    Args:
        path: The image file.

    Returns:
        A hexadecimal digest of its bytes, with a suffix if its colors must be converted.

    Raises:
        BadImageError: The file is larger than `MAX_IMAGE_BYTES`.
        OSError: The file cannot be read.
    """
    return hash_file(_check_file_size(path)) + _get_key_suffix(path)


def compute_content_key(content: bytes) -> str:
    """Return the `compute_image_key` of a file with these bytes."""
    return hash_bytes(content) + _get_key_suffix(io.BytesIO(content))


def _get_key_suffix(file: Path | io.BytesIO) -> str:
    # A file that does not open is reported when it is decoded.
    with suppress(Exception), Image.open(file, formats=_FORMATS) as image:
        return _CONVERTED_KEY_SUFFIX * needs_color_conversion(image)
    return ""


def get_content_digest(key: str) -> str:
    """Return the part of a feature store's key that depends only on the file's bytes."""
    return key.removesuffix(_CONVERTED_KEY_SUFFIX)


def read_image_file(path: Path) -> bytes:
    """Return the bytes of an image file. It raises `BadImageError` for a file over `MAX_IMAGE_BYTES`."""
    return _check_file_size(path).read_bytes()


def _decode_image(content: bytes, min_size: int) -> Image.Image:
    with Image.open(io.BytesIO(content), formats=_FORMATS) as image:
        if image.width * image.height > MAX_IMAGE_PIXELS:
            raise Image.DecompressionBombError
        image.draft(None, (min_size, min_size))
        return _convert_to_upright_rgb(image, is_shared=False)


def _decode_file(content: bytes, min_size: int) -> Image.Image:
    try:
        return _decode_image(content, min_size)
    except (OSError, SyntaxError, ValueError, TypeError, IndexError):
        for stripped_content in list_stripped_versions(content):
            with suppress(Exception):
                return _decode_image(stripped_content, min_size)
        raise


def load_image(image: ImageLike | bytes, min_size: int = _MIN_DRAFT_SIZE) -> Image.Image:
    """Load an image as sRGB, apply its EXIF orientation and composite any transparency onto white.

    Args:
        image: A path, a file's bytes, a Pillow image, or an array `[height, width]` or `[height, width, channel]` with
            1, 3 or 4 channels. An array must contain `uint8` values, or floats from 0 to 1.
        min_size: A JPEG file is decoded at a reduced scale if both sides then keep this many pixels.

    Returns:
        An RGB image without metadata.

    Raises:
        BadImageError: The image is missing, corrupt, too large, or in an unsupported format.
    """
    # A shard that cannot be read is not a bad image, so its error must stop the command.
    if isinstance(image, EmbeddedImage):
        image = image.read_bytes()
    try:
        if isinstance(image, str | os.PathLike):
            image = read_image_file(Path(image).expanduser())
        if isinstance(image, bytes):
            return _decode_file(image, min_size)
        return _convert_to_upright_rgb(image if isinstance(image, Image.Image) else _convert_array(np.asarray(image)))
    except FileNotFoundError:
        raise BadImageError("the file is missing") from None
    except UnidentifiedImageError:
        raise BadImageError(f"it is empty or not an image in one of the formats {', '.join(_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise BadImageError(_PIXEL_LIMIT_MESSAGE) from None
    except Exception as error:
        # Each decoder reports corrupt data with its own exceptions, such as RuntimeError for AVIF.
        raise BadImageError(str(error).strip() or type(error).__name__) from None


def load_pixels(image: ImageLike | bytes, size: int) -> UInt8[np.ndarray, "size size 3"]:
    """Load an image and resize it to a square.

    The image is not cropped, because that could remove an object that a caption mentions.

    Args:
        image: Any input of `load_image`.
        size: The height and width of the result, in pixels.

    Returns:
        RGB values, `[size, size, 3]`.

    Raises:
        BadImageError: The image cannot be loaded.
    """
    loaded = load_image(image)
    return np.asarray(loaded if loaded.size == (size, size) else loaded.resize((size, size), Image.Resampling.BICUBIC))


def format_image_label(image: ImageLike) -> str:
    """Format the name of an image for messages and reports.

    Args:
        image: A path or an in-memory image.

    Returns:
        The path, or a fixed placeholder for an in-memory image.
    """
    return str(image) if isinstance(image, str | os.PathLike | EmbeddedImage) else "an image in memory"


def _convert_to_upright_rgb(image: Image.Image, is_shared: bool = True) -> Image.Image:
    image.load()
    transpose = None
    # Malformed EXIF data raises many kinds of exceptions, and viewers then show the stored orientation.
    with suppress(Exception):
        transpose = _TRANSPOSE_BY_ORIENTATION.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    converted = convert_to_srgb(image)
    upright = converted if transpose is None else converted.transpose(transpose)
    if is_shared and upright is image:
        upright = image.copy()
    upright.info = {}
    return upright


def _convert_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (3, 4))):
        raise BadImageError(f"the array must have shape (height, width) or (height, width, 3 or 4), not {array.shape}")
    if array.dtype != np.uint8:
        if array.dtype.kind != "f" or not (array.min() >= 0 and array.max() <= 1):
            raise BadImageError(
                f"pixels must be uint8, or floats from 0 to 1, not {array.dtype} from {array.min()} to {array.max()}"
            )
        array = np.rint(array * 255).astype(np.uint8)
    return Image.fromarray(array)
