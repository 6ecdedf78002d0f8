"""ESPnet's dataset JSON, which names one file and one reader for each entry."""

import os
import re
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio.locations import (
    Resolver,
    Track,
    format_mixture,
    is_mixture,
    split_archive,
)
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import DIALOGUE_FILE, may_be_blank, parse_segment
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.readers import omniio
from speechlm.formats.readers.entries import as_id, corpus_of
from speechlm.formats.readers.json_manifest import read_json
from speechlm.formats.readers.kaldi import add_dialogues, add_table, read_dialogues
from speechlm.formats.readers.lhotse import whole_cuts, whole_recordings
from speechlm.text_files import note_input

_READERS = {
    "audio": ("lhotse_audio", "kaldi_audio", "omniio_audio"),
    "text": ("text", "omniio_text"),
    "speaker": ("text", "omniio_text"),
    "dialogue": ("dialogue", "omniio_dialogue"),
}
_TABLES = {"audio1": "wav.scp", "text1": "text", "speaker": "utt2spk", "dialogue": DIALOGUE_FILE}


def is_dataset(path: Path, record: Record) -> bool:
    return "data_entry" in record


def read_dataset_json(path: Path) -> Corpus:
    document = next(record for _, record in read_records(path) if record)
    entries, samples = document["data_entry"], document.get("samples")
    if not isinstance(entries, list) or not isinstance(samples, list):
        raise UserError(f'{path}: "data_entry" and "samples" must both be lists.')
    corpus = Corpus()
    names = set()
    for entry in entries:
        name, source, reader = _checked(entry, path)
        if name in names:
            raise UserError(f"{path}: there are two entries named {name!r}. Keep one.")
        names.add(name)
        number = name.removeprefix("audio").removeprefix("text")
        table = _TABLES.get(name, f"text.{number}" if name.startswith("text") else f"{name}.scp")
        _add_entry(corpus, table, source, reader)
    ids = {as_id(str(sample)) for sample in samples}
    chosen = corpus.select(ids)
    unknown = ids.difference(chosen.ids()) - {rejection.id for rejection in chosen.rejected}
    reason = "the sample is in none of the dataset's entries"
    chosen.rejected += [Rejection(key, path.name, reason) for key in unknown]
    return chosen


def _add_entry(corpus: Corpus, table: str, path: Path, reader: str) -> None:
    match reader:
        case "dialogue":
            add_dialogues(corpus, read_dialogues(path))
        case "omniio_dialogue":
            add_dialogues(corpus, omniio.read_dialogue_index(path))
        case "lhotse_audio":
            note_input(path)
            if (cuts := path / "cuts.jsonl.gz").exists():
                _add_audio(corpus, table, corpus_of(whole_cuts(cuts)))
            else:
                _add_audio(corpus, table, corpus_of(whole_recordings(path / "recordings.jsonl.gz")))
        case "omniio_audio":
            _add_audio(corpus, table, corpus_of(omniio.audio_entries(path)))
        case "omniio_text":
            _add_text(corpus, table, corpus_of(omniio.text_entries(path)))
        case "text" if path.suffix == ".jsonl":
            _add_text(corpus, table, corpus_of(read_json([path])))
        case _:
            add_table(corpus, table, path)


def paths_named_by(path: Path) -> list[Path]:
    """The files and folders that are parts of a dataset, and so are no data sets themselves."""
    entries = next(read_records(path))[1].get("data_entry")
    names = (
        [e.get("path") for e in entries if isinstance(e, dict)] if isinstance(entries, list) else []
    )
    find = Resolver.for_index(path.parent).find
    return [Path(found) for name in names if isinstance(name, str) and (found := find(name))]


def _checked(entry: Any, path: Path) -> tuple[str, Path, str]:
    keys = ("name", "path", "reader")
    if not isinstance(entry, dict) or not all(isinstance(entry.get(key), str) for key in keys):
        raise UserError(f'{path}: each item of "data_entry" needs a name, a path and a reader.')
    name, reader = entry["name"], entry["reader"]
    if not re.fullmatch(r"(audio|text)([1-9]|10)|speaker|dialogue", name):
        raise UserError(
            f"{path}: unknown entry {name!r}. Use audio1 to audio10, text1 to text10, speaker "
            "or dialogue."
        )
    readers = _READERS[name.rstrip("0123456789")]
    if reader not in readers:
        raise UserError(
            f"{path}: the reader {reader!r} is not supported for {name}. "
            f"Use {' or '.join(readers)}."
        )
    found = Resolver.for_index(path.parent).find(entry["path"])
    if found is None:
        raise UserError(
            f"{path}: the path of {name}, {entry['path']!r}, does not exist "
            f"(looked from {os.getcwd()} and from the JSON file's folder upward)."
        )
    if os.path.isdir(found) != (reader == "lhotse_audio"):
        kind = "a folder" if reader == "lhotse_audio" else "a file"
        raise UserError(f"{path}: the path of {name} must be {kind}, and {found} is not.")
    return name, Path(found), reader


def _add_text(corpus: Corpus, table: str, part: Corpus) -> None:
    corpus.tables[table] = part.tables.get("text", {})
    corpus.rejected += part.rejected
    if table == "text":
        corpus.tables |= {name: own for name, own in part.tables.items() if may_be_blank(name)}
        corpus.fates |= part.fates


def _add_audio(corpus: Corpus, table: str, part: Corpus) -> None:
    locations = corpus.tables[table] = part.tables.get("wav.scp", {})
    corpus.rejected += part.rejected
    if "segments" in part.tables and table == "wav.scp":
        corpus.tables["segments"] = part.tables["segments"]
    elif "segments" in part.tables:
        # Kaldi's `segments` serves wav.scp alone, so here each part is a mixture of one track.
        locations = dict(locations.items())
        mixtures = corpus.tables[table] = {}
        for key, value in part.tables["segments"].items():
            source = parse_segment(value, locations)
            if is_mixture(source.location) or split_archive(source.location)[1] is not None:
                reason = "only audio1 may hold parts of archived or transformed recordings"
                corpus.rejected.append(Rejection(key, table, reason))
            else:
                mixtures[key] = format_mixture([Track(*source)])
