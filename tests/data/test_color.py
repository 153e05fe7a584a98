"""Tests of ICC profiles, deep samples, HEIC and malformed metadata."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image, ImageCms

from caption_jax.common.files import hash_file
from caption_jax.data.images import BadImageError, compute_image_key, load_image

SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
# Exchanging the names of two primaries gives a profile whose red samples are blue.
SWAPPED_PROFILE = SRGB_PROFILE.replace(b"rXYZ", b"TEMP").replace(b"bXYZ", b"rXYZ").replace(b"TEMP", b"bXYZ")
RED = Image.new("RGB", (32, 16), (255, 0, 0))


def encode_image(image, image_format, **options):
    image.save(content := io.BytesIO(), image_format, **options)
    return content.getvalue()


def load_bytes(directory, content):
    (directory / "image").write_bytes(content)
    return load_image(directory / "image")


def insert_png_chunk(kind, data, checksum=None):
    png = encode_image(RED, "PNG")
    checksum = zlib.crc32(kind + data) if checksum is None else checksum
    return png[:33] + struct.pack(">I", len(data)) + kind + data + struct.pack(">I", checksum) + png[33:]


def insert_jpeg_segment(marker, data):
    jpeg = encode_image(RED, "JPEG", quality=100)
    return jpeg[:2] + bytes([0xFF, marker]) + struct.pack(">H", len(data) + 2) + data + jpeg[2:]


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [("RGB", "PNG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "JPEG"), ("RGB", "TIFF"), ("RGB", "HEIF"), ("RGB", "WEBP")],
)
def test_icc_profile_is_applied_once(tmp_path, mode, image_format):
    image = load_bytes(tmp_path, encode_image(RED.convert(mode), image_format, icc_profile=SWAPPED_PROFILE))
    assert load_image(image).getpixel((8, 8)) == pytest.approx((0, 0, 255), abs=5)


def test_only_converted_images_get_a_new_store_key(tmp_path):
    for image, profile, is_converted in [
        (RED, None, False),
        (RED, SRGB_PROFILE, False),
        (RED, SWAPPED_PROFILE, True),
        (Image.new("I;16", (2, 2)), None, True),
    ]:
        image.save(tmp_path / "a.png", icc_profile=profile)
        assert (compute_image_key(tmp_path / "a.png") != hash_file(tmp_path / "a.png")) == is_converted


@pytest.mark.parametrize(
    "content",
    [
        insert_png_chunk(b"iCCP", b"x\0\0" + zlib.compress(bytes(2 * 2**20))),
        insert_png_chunk(b"zTXt", b"x\0\0" + zlib.compress(bytes(40 * 2**20))),
        insert_png_chunk(b"iCCP", b"x\0\7bad"),
        insert_png_chunk(b"eXIf", b"not a TIFF header"),
        insert_png_chunk(b"tEXt", b"a\0b", checksum=0),
        insert_png_chunk(b"pHYs", b"1"),
        insert_jpeg_segment(0xE1, b"Exif\0\0not a TIFF header"),
        insert_jpeg_segment(0xE1, b"Exif\0\0II*\0\xff\xff\xff\x7f"),
        insert_jpeg_segment(0xE2, b"ICC_PROFILE\0"),
        insert_jpeg_segment(0xE2, b"MPF\0broken"),
        insert_jpeg_segment(0xE0, b"JFIF"),
    ],
    ids=range(11),
)
def test_malformed_metadata_is_ignored(tmp_path, content):
    assert load_bytes(tmp_path, content).getpixel((8, 8)) == pytest.approx((255, 0, 0), abs=2)


@pytest.mark.parametrize(
    ("dtype", "white", "image_format"),
    [(np.uint16, 4095, "PNG"), (np.uint16, 65535, "TIFF"), (np.int32, 65535, "TIFF"), (np.float32, 1, "TIFF")],
)
def test_deep_samples_are_scaled_to_8_bits(tmp_path, dtype, white, image_format):
    levels = np.array([[0, 51, 204, 255]])
    image = load_bytes(tmp_path, encode_image(Image.fromarray((levels * white / 255).astype(dtype)), image_format))
    np.testing.assert_array_equal(np.asarray(image)[..., 0], levels)


@pytest.mark.parametrize("image_format", ["HEIF", "AVIF", "JPEG", "TIFF"])
def test_rotated_photo_is_upright(tmp_path, image_format):
    stored = Image.new("RGB", (64, 32), "blue")
    stored.paste("red", (0, 0, 32, 32))
    exif = Image.Exif()
    exif[0x0112] = 6
    image = load_bytes(tmp_path, encode_image(stored, image_format, exif=exif.tobytes()))
    assert image.size == (32, 64) and image.getpixel((16, 8)) == pytest.approx((255, 0, 0), abs=8)


@pytest.mark.parametrize("image_format", ["AVIF", "HEIF"])
def test_corrupt_file_is_a_bad_image(tmp_path, image_format):
    content = encode_image(Image.effect_noise((64, 64), 50).convert("RGB"), image_format)
    start = content.index(b"mdat") + 4
    for corrupted in (content[: start + 20], content[:start] + bytes(len(content) - start), content[:60]):
        with pytest.raises(BadImageError):
            load_bytes(tmp_path, corrupted)
