"""Kaldi data directories, and a lone index such as FunASR's train_wav.scp."""

import re
from pathlib import Path

from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import DIALOGUE_FILE, known_modality, table_names
from speechlm.formats.dialogues import scan_dialogues
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.listing import paths_in
from speechlm.formats.locations import Resolver
from speechlm.formats.tables import REJECTED_FILE, Rejection, read_rejections, scan_table
from speechlm.text_files import read_lines

_DERIVED = re.compile(r"(feats|cmvn|vad)\.scp|(utt|reco)2(dur|num_\w+)")
_COMPANIONS = re.compile(r"segments|(spk2(?!utt$)|reco2)\w+")


def is_kaldi_dir(directory: Path) -> bool:
    return any((directory / name).is_file() for name in ("wav.scp", "text", DIALOGUE_FILE))


def add_table(corpus: Corpus, name: str, path: Path, *, resolve: bool = True) -> None:
    table = scan_table(path)
    values = table.values
    if resolve and known_modality(name) == "audio":
        resolver = Resolver.for_index(path.parent)
        values = DiskTable((key, resolver.resolve(value)) for key, value in values.items())
    corpus.tables[name] = values
    corpus.rejected += [Rejection(key, path.name, why) for key, why in table.conflicts.items()]


def add_dialogues(corpus: Corpus, path: Path) -> None:
    corpus.dialogues, faults = scan_dialogues(path)
    corpus.rejected += [Rejection(key, path.name, why) for key, why in faults.items()]


def read_kaldi_dir(directory: Path, *, derived: bool = False, resolve: bool = True) -> Corpus:
    """`derived` keeps features and durations; `resolve` makes audio paths absolute."""
    corpus = Corpus()
    names = table_names(directory)

    def is_table(name: str) -> bool:
        if _DERIVED.fullmatch(name):
            return derived
        return name in names or bool(_COMPANIONS.fullmatch(name))

    others = REJECTED_FILE, "text.txt"
    for path in paths_in(directory, lambda name: is_table(name) or name in others):
        if path.name == DIALOGUE_FILE:
            add_dialogues(corpus, path)
        elif path.name == REJECTED_FILE:
            corpus.rejected += read_rejections(path)
        elif path.name == "text.txt" and "text" not in names and resolve:  # As Notepad names it.
            add_table(corpus, "text", path)
        elif is_table(path.name):
            add_table(corpus, path.name, path, resolve=resolve)
    if "utt2spk" not in names and (directory / "spk2utt").is_file():
        rows = (line.split() for _, line in read_lines(directory / "spk2utt"))
        corpus.tables["utt2spk"] = DiskTable((key, row[0]) for row in rows for key in row[1:])
    return corpus


def read_kaldi_index(path: Path) -> Corpus:
    """An audio index, with the transcripts that are named after it."""
    if path.name == "wav.scp":
        return read_kaldi_dir(path.parent)
    corpus = Corpus()
    add_table(corpus, "wav.scp", path)
    prefix = path.stem.removesuffix("wav")
    for name in (f"{prefix}text.txt", f"{prefix}text", f"{path.stem}.txt", f"{path.stem}.text"):
        if path.with_name(name).is_file():
            add_table(corpus, "text", path.with_name(name))
            break
    return corpus
