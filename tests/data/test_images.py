"""Tests of image loading and directory expansion."""

import numpy as np
import pytest
from PIL import Image

from caption_jax.data.image_files import expand_directories
from caption_jax.data.images import BadImageError, compute_image_key, load_image

PIXELS = np.kron(np.array([[[255, 0, 0], [0, 255, 0], [255, 255, 255]]], np.uint8), np.ones((16, 16, 1), np.uint8))
IMAGE = Image.fromarray(PIXELS)


@pytest.mark.parametrize(
    ("name", "mode", "image_format"),
    [("a.png", "P", "PNG"), ("a.png", "RGBA", "PNG"), ("a.JPG", "CMYK", "JPEG"), ("a.jpg", "RGB", "PNG")],
)
def test_image_loads_in_any_mode_and_with_a_wrong_suffix(tmp_path, name, mode, image_format):
    IMAGE.convert(mode).save(tmp_path / name, image_format, quality=100)
    assert np.abs(np.asarray(load_image(tmp_path / name)).astype(int) - PIXELS).mean() < 2


def test_8_and_16_bit_grayscale_load_equally(tmp_path):
    for dtype, level in ((np.uint8, 100), (np.uint16, 100 * 257)):
        Image.fromarray(np.full((2, 2), level, dtype)).save(tmp_path / "a.png")
        assert load_image(tmp_path / "a.png").getpixel((0, 0)) == (100, 100, 100)


def test_transparency_is_composited_onto_white():
    assert load_image(Image.new("RGBA", (1, 1), (9, 9, 9, 0))).getpixel((0, 0)) == (255, 255, 255)


def test_exif_rotation_is_applied_once(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    IMAGE.rotate(90, expand=True).save(tmp_path / "phone.png", exif=exif)
    assert (np.asarray(load_image(tmp_path / "phone.png")) == PIXELS).all()
    with Image.open(tmp_path / "phone.png") as opened:
        assert (np.asarray(load_image(load_image(opened))) == PIXELS).all()


def test_valid_arrays_are_scaled_and_invalid_arrays_are_rejected():
    pixels = np.random.default_rng(0).integers(0, 256, (5, 6, 3), np.uint8)
    assert all((np.asarray(load_image(array)) == pixels).all() for array in (pixels, pixels / 255))
    for invalid_array in (
        pixels.astype(float),
        pixels.astype(int),
        pixels / 127 - 1,
        pixels.transpose(2, 0, 1),
        pixels * np.nan,
    ):
        with pytest.raises(BadImageError):
            load_image(invalid_array)


def test_truncated_and_oversized_files_are_rejected(tmp_path):
    Image.effect_noise((200, 200), 50).save(tmp_path / "a.jpg")
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:3000])
    (tmp_path / "huge.ppm").write_bytes(b"P6 100000 100000 255 ")
    for name, cause in (("a.jpg", "truncated"), ("huge.ppm", "300 million pixels")):
        with pytest.raises(BadImageError, match=cause):
            load_image(tmp_path / name)


def test_directory_expansion_skips_hidden_files_and_symlink_cycles(tmp_path):
    for name in ("b.JPG", "a/c.png", "._b.JPG", ".cache/d.jpg", "notes.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a/back").symlink_to(tmp_path)
    assert expand_directories([tmp_path]) == [tmp_path / "a/c.png", tmp_path / "b.JPG"]


def test_file_over_the_size_limit_is_rejected_before_reading(tmp_path):
    with (tmp_path / "huge.jpg").open("wb") as file:
        file.truncate(2**30 + 1)
    for read_file in (load_image, compute_image_key):
        with pytest.raises(BadImageError, match="limit of 1 GiB"):
            read_file(tmp_path / "huge.jpg")


def test_large_jpeg_is_decoded_at_a_reduced_scale(tmp_path):
    Image.new("L", (6400, 6000), 200).save(tmp_path / "large.jpg")
    image = load_image(tmp_path / "large.jpg")
    assert (image.size, image.getpixel((9, 9))) == ((3200, 3000), (200, 200, 200))
