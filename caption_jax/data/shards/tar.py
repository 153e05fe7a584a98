"""WebDataset shards: tar archives in which consecutive members with the same key form a sample."""

import json
from collections.abc import Iterator
from typing import Any

from caption_jax.common.errors import UserError
from caption_jax.data.image_files import has_image_suffix
from caption_jax.data.records import NoCaptionsError, Record
from caption_jax.data.shards.fields import FieldParser
from caption_jax.data.shards.files import open_shard_file, read_range
from caption_jax.data.shards.shard import Sample, Shard
from caption_jax.data.shards.tar_members import CorruptTarError, TarMember, iterate_members
from caption_jax.data.split_names import infer_directory_split

_TEXT_EXTENSIONS = ("caption", "captions", "txt", "text")
_MAX_PARSER_COUNT = 64


class TarShard(Shard):
    """A `Shard` whose positions are byte offsets."""

    def iterate_samples(self, position: int = 0) -> Iterator[Sample]:
        """Implement `Shard.iterate_samples`."""
        if position >= self.size > 0:
            return
        members: dict[str, TarMember] = {}
        parsers: dict[Any, FieldParser] = {}
        current_key, end_offset = "", position
        with open_shard_file(self.path, self.size) as file:
            try:
                for member in iterate_members(file, position):
                    directory, separator, base_name = member.name.removeprefix("./").rpartition("/")
                    stem, _, extension = base_name.partition(".")
                    # Hidden files, such as the `._NAME` that macOS adds, have an empty stem.
                    if not (stem and extension):
                        continue
                    if (key := directory + separator + stem) != current_key or extension.lower() in members:
                        if members:
                            yield self._parse_sample(current_key, members, position := end_offset, parsers)
                        current_key, members = key, {}
                    members[extension.lower()], end_offset = member, member.end_offset
            except CorruptTarError as error:
                if not end_offset:
                    raise UserError(
                        f"{self.path} is not a complete, uncompressed tar file: {error}. Download or decompress it."
                    ) from None
                yield self._create_remainder_sample(position, str(error))
                return
        if members:
            yield self._parse_sample(current_key, members, self.size, parsers)

    def _parse_sample(self, key: str, members: dict[str, TarMember], next_position: int, parsers: Any) -> Sample:
        image_extension = self.options and self.options.image_column
        if not (image := members.get(image_extension or "")):
            image = next((member for member in members.values() if has_image_suffix(member.name)), None)
        if image is None:
            return self._create_bad_sample(key, "it has no image", next_position)
        name = image.name.removeprefix("./")
        try:
            record = self._parse_record(name, members, parsers)
        except (ValueError, RecursionError):
            return self._create_bad_sample(name, "its text is not valid UTF-8 or JSON", next_position)
        except NoCaptionsError as error:
            return self._create_bad_sample(name, str(error), next_position)
        if "/" in name:
            record.split_label = record.split_label or infer_directory_split(name.split("/")[:-1]) or ""
        return self._create_sample(record, image.content, (image.content_offset, len(image.content)), next_position)

    def _parse_record(self, name: str, members: dict[str, TarMember], parsers: dict[Any, FieldParser]) -> Record:
        record = Record(name, name)
        if not (options := self.options):
            return record
        extensions = (options.caption_column.lower(),) if options.caption_column else _TEXT_EXTENSIONS
        text = next((members[key].content.decode("utf-8-sig") for key in extensions if key in members), None)
        fields = json.loads(members["json"].content) if "json" in members else {}
        fields = fields if isinstance(fields, dict) else {"captions": fields}
        if fields:
            if (schema := (text is None, *fields)) not in parsers:
                if len(parsers) >= _MAX_PARSER_COUNT:
                    parsers.clear()
                parsers[schema] = FieldParser(self.path, [fields], options, has_captions=text is None)
            record = parsers[schema].parse_record(name, fields)
        if text is not None:
            # img2dataset writes one caption, which can contain line breaks, to both members.
            record.captions = [text] if fields.get("caption") == text else text.split("\n")
        return record

    def read_image(self, location: Any) -> bytes:
        """Implement `Shard.read_image` for an offset and a size."""
        return read_range(self.path, *location)
