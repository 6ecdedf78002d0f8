"""A folder of recordings, with their transcripts in text files, subtitles or lists."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, count, groupby, repeat
from os.path import splitext
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus
from speechlm.formats.listing import AUDIO_SUFFIXES, files_below
from speechlm.formats.readers.classes import are_classes
from speechlm.formats.readers.entries import Entry, common_folder, corpus_of
from speechlm.formats.readers.folder_texts import Fault, with_texts
from speechlm.formats.readers.names import role_of
from speechlm.formats.spool import Spool, key_of, ordered

logger = logging.getLogger(__name__)

# Folders of several speakers each, as TIMIT's dialects are.
_GROUP = re.compile(r"dr[1-8]|(fe)?males?|(wo)?m[ae]n|boys?|girls?", re.IGNORECASE)


def read_folders(folders: list[Path], skip: Callable[[str], bool]) -> Corpus:
    """The audio at any depth, but not in the subfolders to `skip`."""
    faults: list[Fault] = []
    return _corpus(((one, _utterances(one, skip, faults)) for one in folders), faults)


def read_parts(
    top: Path, parts: Mapping[str, list[Path]], skip: Callable[[str], bool]
) -> tuple[dict[str, Corpus], Corpus]:
    """The clips in each set's folders, and all others, with transcripts from anywhere in `top`.

    The sets' folders lie side by side.
    """
    roles = {os.path.abspath(folder): role for role in parts for folder in parts[role]}
    parent = os.path.join(os.path.dirname(min(roles)), "")

    def home(path: str) -> str:
        folder = parent + path.removeprefix(parent).partition("/")[0]
        return folder if folder in roles else str(top)

    faults: list[Fault] = []
    by_home = ordered((home(row[0]), row) for row in _utterances(top, skip, faults))

    def part(role: str | None) -> Corpus:
        folders = (
            (Path(folder), Spool(row for _, row in rows))
            for folder, rows in groupby(by_home, key_of)
            if roles.get(folder) == role
        )
        return _corpus(folders, [one for one in faults if roles.get(home(one[0]), "train") == role])

    return {role: part(role) for role in parts}, part(None)


def _utterances(folder: Path, skip: Callable[[str], bool], faults: list[Fault]) -> Spool:
    top = os.path.abspath(folder)
    files = Spool((path,) for path in files_below(top, skip, bool, _refuse))
    clips = Spool(row for row in files if row[0].lower().endswith(AUDIO_SUFFIXES))
    return Spool(with_texts(top, clips, files, faults) if clips else ())


def _corpus(folders: Iterable[tuple[Path, Spool]], faults: list[Fault]) -> Corpus:
    entries = (_with_speakers(folder, utterances) for folder, utterances in folders if utterances)
    corpus = corpus_of(chain.from_iterable(entries))
    if faults and not corpus.tables:
        # Subtitles without one usable cue. This is still a set, and no other may take its place.
        corpus.tables |= {"wav.scp": {}, "text": {}}
    corpus.rejected += (rejection for _, rejection in faults)
    return corpus


def name_unread_files(folder: Path, skip: Callable[[str], bool]) -> None:
    """Where no clip has a transcript, the other files probably hold them."""
    counts, examples = Counter[str](), dict[str, str]()
    for path in files_below(str(folder), skip, lambda n: not n.lower().endswith(AUDIO_SUFFIXES)):
        counts[suffix := splitext(path)[1].lower()] += 1
        examples.setdefault(suffix, path)
    if counts:
        commonest = (examples[suffix] for suffix, _ in counts.most_common(4))
        shown = ", ".join(os.path.relpath(path, folder) for path in commonest)
        logger.info(
            f"No transcript is read from the {counts.total()} other file(s), such as {shown}. For "
            "a.wav, one is read from a.txt, a.lab, a.srt or a.vtt, from a line `a some words` in "
            "transcripts.txt, or from a .csv, .tsv or .jsonl file with `audio` and `text`."
        )


def _refuse(folder: str) -> None:
    raise UserError(f"{folder} may not be read, so its clips would be missed. Make it readable.")


def _with_speakers(folder: Path, clips: Spool) -> Iterator[Entry]:
    """From `with_texts`. The first level of subfolders that can be speakers is taken so."""
    start = len(common_folder(map(key_of, clips)))

    def names(level: int) -> Iterator[str]:
        return (path[start:].split("/")[level] for path, *_ in clips)

    speakers: Iterator[str] = repeat("")
    classes: Iterator[str] = repeat("")
    has_text = any(text for _, text, _ in clips)
    levels = min(path[start:].count("/") for path, *_ in clips)
    for level in range(levels):
        if are_classes(zip(names(level), (text for _, text, _ in clips), strict=True)):
            logger.info(f"{folder}: its subfolders are words or classes (utt2class), not speakers.")
            classes = names(level)
        elif level + 1 < levels and all(map(_GROUP.fullmatch, names(level))):
            continue
        elif not all(map(role_of, names(level))):
            if has_text:
                logger.info(f"{folder}: subfolders such as {next(names(level))} are its speakers.")
            speakers = names(level)
            break
    for number, (_, text, audio), speaker, label in zip(count(1), clips, speakers, classes):
        columns = {"class": label} if label else {}
        yield Entry(str(folder), number, "", audio, text, speaker, columns=columns)
