"""A folder of recordings with their transcripts in text files."""

import logging
import os
from collections.abc import Iterator
from itertools import count, repeat
from os.path import basename
from pathlib import Path

from speechlm.formats.corpus import Corpus
from speechlm.formats.disk_table import DiskSet
from speechlm.formats.listing import files_below
from speechlm.formats.locations import AudioSource
from speechlm.formats.readers.entries import Entry, as_id, common_folder, corpus_of, ids_for_files
from speechlm.formats.readers.fields import AUDIO_SUFFIXES
from speechlm.formats.readers.transcripts import Transcripts
from speechlm.formats.spool import Spool, key_of
from speechlm.formats.tables import Rejection

logger = logging.getLogger(__name__)

# These cannot be decoded. They are taken all the same, so that validation lists them.
_OTHER_AUDIO = (".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr")


def walk(folder: Path) -> Iterator[str]:
    """Every file below, in a fixed order, through links but not into hidden folders."""
    return files_below(os.path.abspath(folder), lambda path: basename(path).startswith("__MACOSX"))


def read_folder(folder: Path) -> Corpus:
    files = Spool((path,) for path in walk(folder))
    clips = Spool(row for row in files if row[0].lower().endswith(AUDIO_SUFFIXES + _OTHER_AUDIO))
    if not clips:
        return Corpus()
    transcripts = Transcripts(files, clips)
    ids = ids_for_files(map(key_of, clips)).get_many(map(key_of, clips))
    audio = map(AudioSource, map(key_of, clips))
    corpus = corpus_of(map(Entry, count(1), ids, audio, transcripts, _speakers(clips)), folder)
    corpus.rejected += [
        Rejection(as_id(path.name), path.name, f"the text file has no audio file ({path})")
        for path in map(Path, transcripts.left_over())
    ]
    if "text" in corpus.tables and next(_speakers(clips)):
        subfolders = len(DiskSet.of(_speakers(clips)))
        logger.info(f"{folder}: each of the {subfolders} subfolders is taken as a speaker.")
    return corpus


def _speakers(clips: Spool) -> Iterator[str]:
    """The subfolders, if the recordings are divided among several and none lies outside."""
    start = len(common_folder(map(key_of, clips)))
    if all("/" in path[start:] for (path,) in clips):
        return (path[start:].partition("/")[0] for (path,) in clips)
    return repeat("")
