"""Removes the metadata of PNG and JPEG files. Viewers ignore malformed metadata, whereas Pillow rejects the file."""

import zlib

_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_PNG_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"IDAT", b"IEND")
_PNG_DISPLAY_CHUNKS = (b"tRNS", b"eXIf")
# APP1 to APP15 and comments. APP14 is kept, because it gives the color space of the samples.
_JPEG_METADATA_MARKERS = {*range(0xE0, 0xEE), 0xEF, 0xFE}
_JPEG_START_OF_SCAN = 0xDA


def _strip_png(content: bytes) -> bytes:
    parts, position = [_PNG_SIGNATURE], len(_PNG_SIGNATURE)
    while position < len(content):
        end = position + 12 + int.from_bytes(content[position : position + 4])
        chunk, position = content[position:end], end
        is_intact = chunk[4:8] in _PNG_DISPLAY_CHUNKS and zlib.crc32(chunk[4:-4]) == int.from_bytes(chunk[-4:])
        if chunk[4:8] in _PNG_PIXEL_CHUNKS or is_intact:
            parts.append(chunk)
        if not chunk[4:8].isalpha():
            break
    return b"".join(parts)


def _strip_jpeg(content: bytes, keep_exif: bool) -> bytes:
    parts, position = [content[:2]], 2
    while position + 4 <= len(content) and content[position] == 0xFF and content[position + 1] != _JPEG_START_OF_SCAN:
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4])
        segment, position = content[position:end], end
        if segment[1] not in _JPEG_METADATA_MARKERS or (keep_exif and segment[4:8] == b"Exif"):
            parts.append(segment)
    return b"".join([*parts, content[position:]])


def list_stripped_versions(content: bytes) -> list[bytes]:
    """Remove metadata from an image file.

    Args:
        content: The file's bytes.

    Returns:
        The distinct versions that differ from `content`, starting with the one that keeps the EXIF orientation. The
        list is empty for other formats.
    """
    versions = []
    if content.startswith(_PNG_SIGNATURE):
        versions = [_strip_png(content)]
    elif content.startswith(b"\xff\xd8"):
        versions = [_strip_jpeg(content, keep_exif) for keep_exif in (True, False)]
    return [version for version in dict.fromkeys(versions) if version != content]
