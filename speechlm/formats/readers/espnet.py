"""ESPnet's dataset JSON, which names one file and one reader for each entry."""

import os
import re
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.audio.locations import Track, format_mixture, is_mixture
from speechlm.formats.audio.resolver import Resolver
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import DIALOGUE_FILE, may_be_blank, parse_segment
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.json_records import read_records
from speechlm.formats.readers import lhotse, omniio
from speechlm.formats.readers.conversations import read_dialogues
from speechlm.formats.readers.entries import as_id, corpus_of
from speechlm.formats.readers.fields import entries_of
from speechlm.formats.readers.json_manifest import json_rows
from speechlm.formats.readers.kaldi import check_labels, read_table_as

_READERS = {
    "audio": ("lhotse_audio", "kaldi_audio", "omniio_audio"),
    "text": ("text", "omniio_text"),
    "speaker": ("text", "omniio_text"),
    "dialogue": ("dialogue", "omniio_dialogue"),
}
_TABLES = {"audio1": "wav.scp", "text1": "text", "speaker": "utt2spk", "dialogue": DIALOGUE_FILE}


def read_dataset_json(path: Path) -> Corpus:
    document = next(record for _, record in read_records(path) if record)
    entries, samples = document["data_entry"], document.get("samples")
    if not isinstance(entries, list) or not isinstance(samples, list):
        raise UserError(f'{path}: "data_entry" and "samples" must both be lists.')
    parts, files = {}, {}
    for entry in entries:
        name, source, reader = _checked(entry, path)
        table = _TABLES.get(
            name, name.replace("text", "text.") if "text" in name else f"{name}.scp"
        )
        if table in parts:
            raise UserError(f"{path}: there are two entries named {name!r}. Keep one.")
        parts[table], files[table] = _read_entry(table, source, reader), source
    corpus = Corpus()
    # A dialogue's own speakers give way to the entry `speaker`.
    for table in sorted(parts, key=lambda table: table != DIALOGUE_FILE):
        corpus.add(parts[table])
    check_labels(corpus, files)
    ids = {as_id(str(sample)) for sample in samples}
    chosen = corpus.select(ids)
    unknown = ids.difference(chosen.ids()) - {rejection.id for rejection in chosen.rejected}
    reason = "the sample is in none of the dataset's entries"
    chosen.rejected += [Rejection(key, path.name, reason) for key in unknown]
    return chosen


def _read_entry(table: str, path: Path, reader: str) -> Corpus:
    match reader:
        case "dialogue":
            return read_dialogues(path)
        case "omniio_dialogue":
            return omniio.read_dialogue_index(path)
        case "lhotse_audio":
            return _as_audio(table, corpus_of(lhotse.read_whole(path)))
        case "omniio_audio":
            return _as_audio(table, corpus_of(omniio.audio_entries(path)))
        case "omniio_text":
            return _as_text(table, corpus_of(omniio.text_entries(path)))
        case "text" if path.suffix == ".jsonl":
            return _as_text(table, corpus_of(entries_of(json_rows(path))))
    return read_table_as(table, path)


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


def _as_text(table: str, part: Corpus) -> Corpus:
    columns = {n: own for n, own in part.tables.items() if table == "text" and may_be_blank(n)}
    return Corpus({table: part.tables.get("text", {}), **columns}, part.rejected)


def _as_audio(table: str, part: Corpus) -> Corpus:
    locations, segments = part.tables.get("wav.scp", {}), part.tables.get("segments")
    if not segments:
        return Corpus({table: locations}, part.rejected)
    if table == "wav.scp":
        return Corpus({table: locations, "segments": segments}, part.rejected)
    # Kaldi's `segments` serves wav.scp alone, so here each part is a mixture of one track.
    mixtures = {}
    for key, value in segments.items():
        source = parse_segment(value, locations)
        if is_mixture(source.location):
            reason = "only audio1 may hold parts of mixed or transformed recordings"
            part.rejected.append(Rejection(key, table, reason))
        else:
            mixtures[key] = format_mixture([Track(*source)])
    return Corpus({table: mixtures}, part.rejected)
