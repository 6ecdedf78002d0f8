"""Putting a corpus's name before its sets, ids and speakers, so that no other corpus has them."""

from pathlib import Path

from speechlm.config.data import set_prefix
from speechlm.formats.datadir import ORIGINALS_TABLE
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.readers.kaldi import is_kaldi_dir, read_kaldi_dir
from speechlm.formats.spool import spilling_near
from speechlm.sequence.task import LANGUAGE_TABLE


def name_sets(folder: Path, name: str, language: str | None) -> None:
    """`folder` holds what the corpus's local/data.sh has written."""
    prefix = f"{name}-"
    # The longest first, or `train` could take the place of an `NAME_train` beside it.
    for path in sorted(folder.iterdir(), key=lambda path: -len(path.name)):
        if is_kaldi_dir(path):
            with spilling_near(folder):
                corpus = read_kaldi_dir(path, derived=True, resolve=False)
                corpus = corpus.renamed((prefix, ""), (prefix, ""), prefix)
                if originals := corpus.tables.get(ORIGINALS_TABLE):
                    rows = ((key, own and prefix + own) for key, own in originals.items())
                    corpus.tables[ORIGINALS_TABLE] = DiskTable(rows)
                if language:
                    languages = ((key, language) for key in corpus.ids())
                    corpus.tables[LANGUAGE_TABLE] = DiskTable(languages)
                corpus.write(path)
        path.rename(path.with_name(set_prefix(name) + path.name))
