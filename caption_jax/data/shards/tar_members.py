"""Reads the regular files of a tar archive from any member's offset."""

import re
import tarfile
from collections.abc import Iterator
from typing import IO, NamedTuple

from caption_jax.data.images import MAX_IMAGE_BYTES

_BLOCK_BYTES = tarfile.BLOCKSIZE
_PAX_PATH = re.compile(rb"(?:^|\n)\d+ path=(.*)\n")


class CorruptTarError(Exception):
    """A tar archive is truncated, or has an invalid header."""


class TarMember(NamedTuple):
    """A regular file of an archive.

    Attributes:
        name: Its path.
        content: Its bytes.
        content_offset: Their offset in the archive.
        end_offset: The offset of the next member.
    """

    name: str
    content: bytes
    content_offset: int
    end_offset: int


def _parse_content_size(header: bytes) -> int:
    try:
        checksum, size = (int(field.strip(b"\0 ") or b"0", 8) for field in (header[148:156], header[124:136]))
    except ValueError:
        raise CorruptTarError("a header is invalid") from None
    # The checksum counts its own field as eight spaces.
    if checksum != sum(header.translate(None, b"\0")) - sum(header[148:156]) + 8 * ord(" ") or size < 0:
        raise CorruptTarError("a header is invalid")
    if size > MAX_IMAGE_BYTES:
        raise CorruptTarError(f"a member exceeds the limit of {MAX_IMAGE_BYTES // 2**30} GiB")
    return size


def iterate_members(file: IO[bytes], offset: int) -> Iterator[TarMember]:
    """Read members in order, with the long names of the ustar, GNU and pax formats.

    Args:
        file: An uncompressed archive.
        offset: 0, or the `end_offset` of a member.

    Raises:
        CorruptTarError: The remainder of the archive cannot be read.
    """
    file.seek(offset)
    long_name = b""
    while (header := file.read(_BLOCK_BYTES)) != bytes(_BLOCK_BYTES):
        if len(header) < _BLOCK_BYTES:
            raise CorruptTarError("the file is truncated")
        size, kind = _parse_content_size(header), header[156:157]
        if len(content := file.read(size)) < size:
            raise CorruptTarError("the file is truncated")
        content_offset = offset + _BLOCK_BYTES
        offset = content_offset + size + len(file.read(-size % _BLOCK_BYTES))
        if kind == tarfile.XHDTYPE:
            long_name = match[1] if (match := _PAX_PATH.search(content)) else b""
        elif kind == tarfile.GNUTYPE_LONGNAME:
            long_name = content.rstrip(b"\0")
        else:
            if kind in (tarfile.REGTYPE, tarfile.AREGTYPE):
                name = header[:100].partition(b"\0")[0]
                if header[345] and header[257:265] == tarfile.POSIX_MAGIC:
                    name = header[345:500].partition(b"\0")[0] + b"/" + name
                yield TarMember((long_name or name).decode(errors="replace"), content, content_offset, offset)
            long_name = b""
