"""Telling the formats apart by their content, and handing each to its reader."""

import os
import re
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import known_modality, table_names
from speechlm.formats.json_records import Record, read_records
from speechlm.formats.listing import paths_in
from speechlm.formats.readers import kaldi, lhotse
from speechlm.formats.readers.espnet import read_dataset_json
from speechlm.formats.readers.fields import AUDIO_SUFFIXES, match_fields
from speechlm.formats.readers.folder import read_folder, walk
from speechlm.formats.readers.json_manifest import read_json_manifest
from speechlm.formats.readers.spreadsheet import find_layout, read_spreadsheet
from speechlm.text_files import read_lines

_MANIFEST_NAME = re.compile(
    r"[^.].*\.(jsonl?|ndjson|manifest|[ctp]sv|scp)(\.gz)?|(metadata|manifest)\.txt", re.IGNORECASE
)
_REFUSED = {
    (b"PK\3\4", b"\xd0\xcf\x11\xe0"): "a workbook or a zip archive. Save it as CSV, or unpack it",
    (b"PAR1",): "a Parquet file. Export it as CSV or JSON lines, with paths to audio files",
    (b"RIFF", b"fLaC", b"OggS", b"ID3\3", b"ID3\4", b"NIST_1A"): "one recording. Name its folder",
}


def read_corpus(source: Path) -> Corpus:
    """Read a manifest, a Kaldi directory or a folder, in any supported format."""
    if not source.exists():
        raise UserError(f"{source} does not exist. Name a manifest, a Kaldi directory or a folder.")
    return _read_directory(source) if source.is_dir() else _read_file(source)


def _kind_of_record(record: Record) -> str:
    for kind, keys in {
        "espnet": {"data_entry"},
        "espnet_2024": {"data_files", "vocabularies"},
        "dialogues": {"example_id", "messages"},
        "features": {"storage_type"},
        "recordings": {"sources", "sampling_rate"},
    }.items():
        if keys <= record.keys():
            return kind
    if str(record.get("type")).endswith("Cut") or "supervisions" in record:
        return "cuts"
    if "audio" in match_fields(tuple(record)):
        return "records"
    return "supervisions" if {"recording_id", "start"} <= record.keys() else "other_json"


def _kind_of_file(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the manifest to a file.")
    with path.open("rb") as file:
        head = file.read(8)
    for magic, what in _REFUSED.items():
        if head.startswith(magic):
            raise UserError(f"{path} is {what}.")
    _, line = next(read_lines(path), (0, ""))
    if not line:
        return "empty"
    if re.match(r'\{\s*("|\'|\}|$)|\[\s*(\{|\[|\]|$)', line) or ".json" in path.name.lower():
        first = next(read_records(path), None)
        return _kind_of_record(first[1]) if first else "empty"
    # Commands are run from an index, so a file is one only if its name says so.
    if path.suffix == ".scp":
        return "index" if known_modality(path.name) else "features"
    return "spreadsheet" if find_layout(path) else "other"


def _read_file(path: Path) -> Corpus:
    match _kind_of_file(path):
        case "empty":
            return Corpus()
        case "index":
            return kaldi.read_kaldi_index(path)
        case "espnet":
            return read_dataset_json(path)
        case "dialogues":
            corpus = Corpus()
            kaldi.add_dialogues(corpus, path)
            return corpus
        case "cuts":
            return lhotse.read_cuts(path)
        case "recordings":
            return lhotse.read_recordings(path, _partner(path, "recordings", "supervisions"))
        case "supervisions":
            if recordings := _partner(path, "supervisions", "recordings"):
                return lhotse.read_recordings(recordings, path)
            raise UserError(f"{path} holds Lhotse supervisions. Put their recordings beside it.")
        case "records" | "other_json":
            return read_json_manifest(path)
        case "features" | "espnet_2024":
            raise UserError(
                f"{path} lists features or tokens, not audio. Name the data they were made from."
            )
    return read_spreadsheet(path)


def _kinds_in(folder: Path) -> dict[Path, str]:
    kinds = {}
    for path in paths_in(folder, _MANIFEST_NAME.fullmatch):
        if path.is_file():
            try:
                kinds[path] = _kind_of_file(path)
            except UserError:
                kinds[path] = "unreadable"
    return kinds


def _partner(path: Path, kind: str, wanted: str) -> Path | None:
    """The supervisions that go with recordings, or the reverse."""
    namesake = path.with_name(path.name.replace(kind, wanted))
    if namesake != path and namesake.exists():
        return namesake
    kinds = _kinds_in(path.parent)
    partners = [other for other in kinds if kinds[other] == wanted]
    if len(partners) > 1 or (partners and list(kinds.values()).count(kind) > 1):
        raise UserError(
            f"{path}: cannot tell which {wanted} go with it. Name the two files alike, as in "
            "recordings_train.jsonl.gz and supervisions_train.jsonl.gz."
        )
    return partners[0] if partners else None


def manifests_in(folder: Path) -> list[Path]:
    """The manifests directly in a folder, without the files that only accompany them."""
    kinds = _kinds_in(folder)
    # A damaged manifest has to stop the run, or its whole set would go missing unnoticed.
    damaged = [path for path, kind in kinds.items() if kind == "unreadable"]
    for wanted in (
        ("espnet",),
        ("cuts", "records", "spreadsheet", "dialogues"),
        ("supervisions",),
        ("recordings",),
        ("index",),
    ):
        if found := [path for path, kind in kinds.items() if kind in wanted]:
            return sorted(found + [path for path in damaged if path.suffix == found[0].suffix])
    return []


def _read_directory(folder: Path) -> Corpus:
    if kaldi.is_kaldi_dir(folder):
        return kaldi.read_kaldi_dir(folder)
    manifests = manifests_in(folder)
    if len(manifests) == 1:
        return _read_file(manifests[0])
    if not manifests:
        corpus = read_folder(folder)
        if "text" in corpus.tables:
            return corpus
        manifests = data_folders_below(folder)
        if len(manifests) == 1:
            return _read_directory(manifests[0])
        if not manifests:
            return _read_without_transcripts(folder, corpus)
    if all(known_modality(path.name) == "audio" for path in manifests) and (
        (folder / "utt2spk").exists()
    ):
        return kaldi.read_kaldi_dir(folder)
    shown = ", ".join(os.path.relpath(path, folder) for path in manifests[:8])
    raise UserError(f"{folder} holds {len(manifests)} data sets ({shown}). Name one of them.")


def _read_without_transcripts(folder: Path, audio: Corpus) -> Corpus:
    # A table that was passed over probably holds the transcripts: say what is wrong with it.
    for path, kind in _kinds_in(folder).items():
        if kind == "unreadable" or kind == "other":
            return _read_file(path)
    if audio.tables:
        return audio
    if table_names(folder):
        return kaldi.read_kaldi_dir(folder)
    raise UserError(
        f"{folder} holds no wav.scp, no manifest and no audio ({', '.join(AUDIO_SUFFIXES[:6])})."
    )


def data_folders_below(folder: Path) -> list[Path]:
    """The folders at any depth that are Kaldi directories or hold a manifest."""
    parents = {
        Path(parent)
        for parent, name in map(os.path.split, walk(folder))
        if name == "text" or _MANIFEST_NAME.fullmatch(name)
    }
    return sorted(path for path in parents if kaldi.is_kaldi_dir(path) or manifests_in(path))
