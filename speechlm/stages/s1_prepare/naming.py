"""Putting a corpus's name before its sets, ids and speakers, so that no other corpus has them."""

from pathlib import Path

from speechlm.config.data import set_prefix
from speechlm.formats.corpus import Corpus
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.readers.kaldi import is_kaldi_dir, read_kaldi_dir
from speechlm.formats.spool import spilling_near
from speechlm.sequence.task import LANGUAGE_TABLE


def name_sets(folder: Path, name: str, language: str | None) -> None:
    """`folder` holds what the corpus's local/data.sh has written."""
    # The longest first, or `train` could take the place of an `NAME_train` beside it.
    for path in sorted(folder.iterdir(), key=lambda path: -len(path.name)):
        if is_kaldi_dir(path):
            with spilling_near(folder):
                corpus = read_kaldi_dir(path, derived=True, resolve=False)
                _named(corpus, f"{name}-", language).write(path)
        path.rename(path.with_name(set_prefix(name) + path.name))


def _named(corpus: Corpus, prefix: str, language: str | None) -> Corpus:
    named = corpus.prefixed(prefix)
    speakers = corpus.speakers().items()
    named.tables["utt2spk"] = DiskTable((prefix + key, prefix + who) for key, who in speakers)
    for name, table in corpus.tables.items():
        if corpus.keyed_by(name) == "speaker":
            named.tables[name] = DiskTable((prefix + key, value) for key, value in table.items())
    if language:
        named.tables[LANGUAGE_TABLE] = DiskTable((key, language) for key in named.ids())
    return named
