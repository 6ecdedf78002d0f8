"""A folder of recordings with their transcripts in text files."""

import logging
import os
from collections.abc import Callable, Iterator
from itertools import count, repeat
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.listing import AUDIO_SUFFIXES, files_below
from speechlm.formats.readers.classes import are_classes
from speechlm.formats.readers.entries import Entry, as_id, common_folder, corpus_of_many
from speechlm.formats.readers.names import role_of
from speechlm.formats.readers.transcripts import Transcripts
from speechlm.formats.spool import Spool, key_of

logger = logging.getLogger(__name__)


def read_folders(folders: list[Path], skip: Callable[[str], bool]) -> Corpus:
    """The audio at any depth, but not in the subfolders to `skip`."""
    rejected = []

    def parts() -> Iterator[tuple[Path, Iterator[Entry]]]:
        for folder in folders:
            below = files_below(os.path.abspath(folder), skip, denied=_refuse)
            files = Spool((path,) for path in below)
            if clips := Spool(row for row in files if row[0].lower().endswith(AUDIO_SUFFIXES)):
                transcripts = Transcripts(files, clips)
                yield (
                    folder,
                    _entries(folder, Spool(zip(map(key_of, clips), transcripts, strict=True))),
                )
                for path in map(Path, transcripts.left_over()):
                    reason = f"the text file has no audio file ({path})"
                    rejected.append(Rejection(as_id(path.name), path.name, reason))
                for key, path in transcripts.lines_left_over():
                    reason = f"the transcript has no audio file ({path})"
                    rejected.append(Rejection(key, path.name, reason))

    corpus = corpus_of_many(parts())
    corpus.rejected += rejected
    return corpus


def _refuse(folder: str) -> None:
    raise UserError(f"{folder} may not be read, so its clips would be missed. Make it readable.")


def _entries(folder: Path, clips: Spool) -> Iterator[Entry]:
    """From rows of (path, text). The first level of subfolders that can be speakers is taken so."""
    start = len(common_folder(map(key_of, clips)))

    def names(level: int) -> Iterator[str]:
        return (path[start:].split("/")[level] for path, _ in clips)

    speakers: Iterator[str] = repeat("")
    classes: Iterator[str] = repeat("")
    has_text = any(text for _, text in clips)
    for level in range(min(path[start:].count("/") for path, _ in clips)):
        if are_classes(zip(names(level), (text for _, text in clips), strict=True)):
            logger.info(f"{folder}: its subfolders are words or classes (utt2class), not speakers.")
            classes = names(level)
        elif not all(map(role_of, names(level))):
            if has_text:
                logger.info(f"{folder}: subfolders such as {next(names(level))} are its speakers.")
            speakers = names(level)
            break
    for number, (path, text), speaker, label in zip(count(1), clips, speakers, classes):
        columns = (("class", label),) if label else ()
        yield Entry(number, "", AudioSource(path), text, speaker, columns=columns)
