"""ESPnet's omniio archives: a Parquet index of byte ranges, which hold audio or zstd text."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.extras import needs_extra
from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.columnar import ParquetFile, arrow_errors
from speechlm.formats.audio.resolver import Resolver, first_rows
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import DIALOGUE_FILE
from speechlm.formats.datadir.dialogues import clips_in, located
from speechlm.formats.datadir.messages import Turn, parse_messages
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.readers.entries import Entry, as_id
from speechlm.formats.readers.fields import scalar
from speechlm.formats.readers.times import seconds
from speechlm.text_files import MAX_LINE_CHARACTERS, note_input, parse_json

COLUMNS = "utt_id", "path", "start_byte_offset", "file_size_bytes"


def audio_entries(path: Path) -> Iterator[Entry]:
    for number, row in _rows(path):
        location = f"{row['path']}:{row['start_byte_offset']}+{row['file_size_bytes']}"
        start, end = (seconds(row.get(name), name) for name in ("start_time", "end_time"))
        yield Entry(str(path), number, row["utt_id"], AudioSource(location, start or 0.0, end))


def text_entries(path: Path) -> Iterator[Entry]:
    for number, row in _rows(path):
        try:
            yield Entry(str(path), number, row["utt_id"], text=_text(row))
        except UserError as error:
            yield Entry(str(path), number, row["utt_id"], fault=str(error))


def read_dialogue_index(path: Path) -> Corpus:
    def turns_of(numbered: tuple[int, dict[str, Any]]) -> list[Turn]:
        number, row = numbered
        return parse_messages(parse_json(_text(row), f"{path}, row {number}"))

    first, rows = first_rows(_rows(path))
    resolver = Resolver.for_index(path.parent, locations=clips_in(first, turns_of))
    corpus = Corpus()

    def dialogues() -> Iterator[tuple[str, list[Turn]]]:
        for number, row in rows:
            try:
                yield row["utt_id"], located(turns_of((number, row)), resolver)
            except UserError as error:
                corpus.rejected.append(Rejection(row["utt_id"], DIALOGUE_FILE, str(error)))

    corpus.tables[DIALOGUE_FILE] = DiskTable(dialogues())
    return corpus


def _records(path: Path) -> Iterator[dict[str, Any]]:
    with needs_extra("omniio"):
        import zstandard  # noqa: F401

    note_input(path)
    try:
        with closing(ParquetFile(path)) as file:
            present = file.schema.names
            wanted = [name for name in (*COLUMNS, "start_time", "end_time") if name in present]
            for group in range(len(file.sizes)):
                for batch in file.batches(group, wanted or present, 512):
                    yield from batch.to_pylist()
    except arrow_errors() as error:
        raise UserError(f"{path} is not a readable Parquet file ({error}).") from None


def _rows(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    first, records = first_rows(_records(path))
    resolver = Resolver.for_index(path.parent, locations=(str(row.get("path")) for row in first))
    for number, row in enumerate(records, 1):
        byte_range = [row.get(name) for name in COLUMNS[2:]]
        if not all(row.get(name) for name in COLUMNS[:2]) or not all(
            isinstance(value, int) and value >= 0 for value in byte_range
        ):
            raise UserError(f"{path}: row {number} needs a value for each of {', '.join(COLUMNS)}.")
        name = scalar(row["path"], "path")
        archive = resolver.find(name) or resolver.resolve(name)
        yield number, row | {"utt_id": as_id(str(row["utt_id"])), "path": archive}


def _text(row: dict[str, Any]) -> str:
    import zstandard as zstd

    note_input(Path(row["path"]))
    try:
        if not Path(row["path"]).is_file():
            raise UserError(f"the text archive does not exist ({row['path']})")
        with open(row["path"], "rb") as archive:
            archive.seek(row["start_byte_offset"])
            packed = archive.read(min(row["file_size_bytes"], MAX_LINE_CHARACTERS))
        # As a stream, so that a small frame cannot claim a huge size.
        content = zstd.ZstdDecompressor().stream_reader(packed).read(MAX_LINE_CHARACTERS)
        if len(content) == MAX_LINE_CHARACTERS or zstd.frame_content_size(packed) > len(content):
            raise UserError(f"the text is cut off, or beyond the limit of a line ({row['path']})")
        return content.decode()
    except (OSError, ValueError, zstd.ZstdError) as error:
        raise UserError(f"the text cannot be read ({row['path']}: {error})") from None
