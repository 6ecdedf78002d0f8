"""Conversations, in a JSON file or in a shard. Their other fields become tables."""

from collections.abc import Iterable, Iterator
from itertools import filterfalse
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio.locations import AudioSource, location_of
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import DIALOGUE_FILE
from speechlm.formats.datadir.dialogues import (
    ID_FIELDS,
    Identified,
    identified_records,
    is_written,
    own_id,
    scan_dialogues,
)
from speechlm.formats.datadir.messages import content_fields, names_clip, parse_row
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.json_records import Record
from speechlm.formats.readers.embedded import Sample
from speechlm.formats.readers.entries import as_id, corpus_of
from speechlm.formats.readers.field_names import TIMES, chosen_field, column_of, match_fields
from speechlm.formats.readers.fields import Cells, entries_of
from speechlm.formats.readers.times import seconds
from speechlm.formats.spool import Row, Spool


def read_dialogues(path: Path) -> Corpus:
    records = _with_clips(path, identified_records(path))
    return _corpus(path, Spool((line, key, _with_times(one)) for line, key, one in records))


def read_samples(path: Path, samples: Iterable[Sample]) -> Corpus:
    """Of a shard. A sample's clip takes the place of any that its fields name."""
    lost = []

    def records() -> Iterator[Row]:
        for _, position, audio, cells, names, _ in samples:
            key = own_id(cells, position) or as_id(names[-1])
            if isinstance(audio, UserError):
                lost.append(Rejection(key, path.name, str(audio)))
                continue
            clips = content_fields(cells).get("audios", "audios")
            yield position, key, cells | ({clips: [audio]} if audio else {})

    corpus = _corpus(path, Spool(_with_clips(path, records())))
    corpus.rejected += lost
    return corpus


def _with_clips(path: Path, records: Identified) -> Identified:
    return ((line, key, _with_clip(one, f"{path}:{line}")) for line, key, one in records)


def _with_clip(record: Record, place: str) -> Record:
    """A clip in a field of another name must not become a label, and the question plain text."""
    if "example_id" in record or "audios" in content_fields(record):
        return record
    names = [name for name in _other_fields(record) if names_clip(record[name])]
    for name in names:
        if chosen_field(name) and "audio" in match_fields((name,)):
            return {key: record[key] for key in record if key != name} | {"audios": record[name]}
    unexplained = list(filterfalse(chosen_field, names))
    if unexplained and _is_text_alone(record):
        name = unexplained[0]
        raise UserError(
            f"{place}: {name!r} names a clip, but the conversation has none. If it is that, call "
            f"it `audio` or pass `--column audio={name}`; if not, pass `--column other={name}`."
        )
    return record


def _is_text_alone(record: Record) -> bool:
    try:
        return is_written(parse_row(record))
    except UserError:
        return False  # It is listed.


def _with_times(record: Record) -> Record:
    """As in any manifest, a row's start and its end or duration choose a part of its one clip."""
    if not column_of("start", record):
        return record
    name = content_fields(record).get("audios", "")
    clips = record.get(name) if isinstance(record.get(name), list) else [record.get(name)]
    if not (clips and len(clips) == 1 and isinstance(clips[0], str)):
        return record
    times = (column_of(field, record) for field in TIMES)
    try:
        start, end, duration = (seconds(record[one], one) if one else None for one in times)
    except UserError as error:
        return record | {name: [error]}
    if start is None or (end is None and duration is None) or clips[0].startswith("data:"):
        return record
    end = start + (duration or 0) if end is None else end
    return record | {name: [location_of(AudioSource(clips[0], start, None if end == -1 else end))]}


def _corpus(path: Path, records: Spool) -> Corpus:
    def rows() -> Iterator[Cells]:
        for line, key, record in records:
            if key not in faults:
                names = _other_fields(record)
                labels = "utt_id", *map(_as_label, names)
                yield str(path), line, labels, [key, *map(record.get, names)]

    dialogues, faults = scan_dialogues(path, records=records)
    has_labels = any(_other_fields(record) for *_, record in records)
    tables = corpus_of(entries_of(rows())).tables if has_labels else {}
    rejected = [Rejection(key, path.name, why) for key, why in faults.items()]
    return Corpus(tables | {DIALOGUE_FILE: dialogues}, rejected)


def _other_fields(record: Record) -> list[str]:
    own = [name for name in ID_FIELDS if name in record][:1]
    if own == ["example_id"] and "messages" in record:  # ESPnet's
        return [name for name in record if name not in ("example_id", "messages")]
    # A context is not always a part of the conversation.
    own += (name for kind, name in content_fields(record).items() if kind != "context")
    return [name for name in record if name not in own]


def _as_label(name: str) -> str:
    """Beside `messages`, a field called `source` or `text` is not the utterance's own."""
    is_content = match_fields((name,)).keys() - {"speaker", "language", "set"}
    return f"dialogue {name}" if is_content else name
