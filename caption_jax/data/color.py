"""Converts decoded images to 8-bit sRGB: bit depth, ICC profiles and transparency."""

import io
from functools import lru_cache

import numpy as np
from PIL import Image, ImageCms

# The white level of an image is the first that its values do not exceed. Cameras and scanners save 12-bit samples
# in 16-bit files without scaling them.
_WHITE_LEVELS = {"I;16": (4095, 65535), "I": (255, 4095, 65535), "F": (1, 255, 4095, 65535)}
_PROFILE_MODES = {"1": "L", "L": "L", "LA": "L", "I;16": "L", "I": "L", "F": "L", "CMYK": "CMYK"}


def _get_mode(image: Image.Image) -> str:
    return "I;16" if image.mode.startswith("I;16") else image.mode


@lru_cache(16)
def _build_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform to sRGB, or `None` if the profile is unusable or is itself sRGB."""
    try:
        transform = ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, OSError, ValueError):
        return None
    probe = Image.frombytes(mode, (32, 32), np.random.default_rng(0).bytes(32 * 32 * len(mode)))
    difference = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(difference).max() > 2 else None


def _find_transform(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    profile, mode = image.info.get("icc_profile"), _PROFILE_MODES.get(_get_mode(image), "RGB")
    return _build_transform(profile, mode) if profile and isinstance(profile, bytes) else None


def needs_color_conversion(image: Image.Image) -> bool:
    """Return whether an opened image has more than 8 bits per sample, or a profile other than sRGB."""
    return _get_mode(image) in _WHITE_LEVELS or _find_transform(image) is not None


def _reduce_to_8_bits(image: Image.Image) -> Image.Image:
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    black, white = min(float(values.min()), 0), float(values.max())
    if not black:
        white = next((level for level in _WHITE_LEVELS[_get_mode(image)] if white <= level), white)
    return Image.fromarray(np.rint((values - black) * (255 / (white - black or 1))).astype(np.uint8))


def convert_to_srgb(image: Image.Image) -> Image.Image:
    """Convert an image to 8-bit sRGB, and composite any transparency onto white.

    Args:
        image: An image in any mode. A malformed ICC profile is ignored, as viewers do.

    Returns:
        An RGB image, which may be `image` itself.
    """
    transform = _find_transform(image)
    if _get_mode(image) in _WHITE_LEVELS:
        image = _reduce_to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if transform:
        image = transform.apply(image.convert(transform.input_mode))
    if alpha:
        image = image.convert("RGB")
        image.putalpha(alpha)
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return image if image.mode == "RGB" else image.convert("RGB")
