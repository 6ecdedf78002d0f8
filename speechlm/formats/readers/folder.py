"""A folder of recordings with their transcripts in text files."""

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

from speechlm.formats.corpus import Corpus
from speechlm.formats.listing import files_below
from speechlm.formats.locations import AudioSource
from speechlm.formats.readers.entries import Entry, as_id, corpus_of, ids_for_files
from speechlm.formats.readers.fields import AUDIO_SUFFIXES
from speechlm.formats.tables import Rejection, read_table
from speechlm.text_files import MAX_LINE_CHARACTERS, read_text

logger = logging.getLogger(__name__)

# These cannot be decoded. They are taken all the same, so that validation lists them.
_OTHER_AUDIO = (".m4a", ".aac", ".wma", ".webm", ".mp4", ".amr")
_TEXT_SUFFIXES = (".normalized.txt", ".txt", ".lab", ".text")
_LISTS = (".trans.txt", "transcripts.txt", "transcriptions.txt", "transcript.txt")


def walk(folder: Path) -> Iterator[Path]:
    """Every file below, in a fixed order, through links but not into hidden folders."""
    top = os.path.abspath(folder)
    return map(Path, files_below(top, lambda path: os.path.basename(path).startswith("__MACOSX")))


def read_folder(folder: Path) -> Corpus:
    files = list(walk(folder))
    audio = [path for path in files if path.suffix.lower() in AUDIO_SUFFIXES + _OTHER_AUDIO]
    if not audio:
        return Corpus()
    transcripts = _Transcripts(files, audio)
    ids = dict(ids_for_files(map(str, audio)).items())
    speakers = _speakers(audio)
    entries = [
        Entry(number, ids[str(path)], AudioSource(str(path)), transcripts.of(path), speaker)
        for number, (path, speaker) in enumerate(zip(audio, speakers, strict=True), 1)
    ]
    corpus = corpus_of(entries, folder)
    corpus.rejected += [
        Rejection(as_id(path.name), path.name, f"the text file has no audio file ({path})")
        for path in transcripts.left_over()
    ]
    if any(speakers) and "text" in corpus.tables:
        logger.info(f"{folder}: each of the {len(set(speakers))} subfolders is taken as a speaker.")
    return corpus


class _Transcripts:
    """A clip's text is beside it, or in a file or list line that alone has its name."""

    def __init__(self, files: list[Path], audio: list[Path]) -> None:
        self._namesakes = Counter(path.stem.casefold() for path in audio)
        self._files: dict[str, list[Path]] = defaultdict(list)
        self._listed: dict[tuple[Path | None, str], str] = {}
        self._used: set[Path] = set()
        for path in files:
            name = path.name.casefold()
            if name.endswith(_LISTS) and path.stem.casefold() not in self._namesakes:
                for key, text in read_table(path).items():
                    self._listed[path.parent, key] = self._listed[None, key] = text
            elif suffix := next(filter(name.endswith, _TEXT_SUFFIXES), None):
                self._files[name.removesuffix(suffix)].append(path)

    def of(self, clip: Path) -> str | None:
        stem = clip.stem.casefold()
        named = self._files.get(stem, []) + self._files.get(clip.name.casefold(), [])
        unique = self._namesakes[stem] == 1
        candidates = [path for path in named if path.parent == clip.parent]
        if not candidates and unique and len(named) == 1:
            candidates = named
        if candidates:
            self._used.update(candidates)
            best = min(
                candidates,
                key=lambda path: (
                    not path.name.startswith(clip.stem),
                    [path.name.casefold().endswith(suffix) for suffix in _TEXT_SUFFIXES].index(
                        True
                    ),
                ),
            )
            return read_text(best, MAX_LINE_CHARACTERS)
        places = [clip.parent, None] if unique else [clip.parent]
        keys = [(place, name) for place in places for name in (clip.stem, clip.name)]
        return next((self._listed[key] for key in keys if key in self._listed), None)

    def left_over(self) -> list[Path]:
        """Unused text files that lie among used ones."""
        folders = {path.parent for path in self._used}
        return [
            path
            for stem, paths in self._files.items()
            if stem not in ("readme", "license", "licence") and not stem.endswith(".original")
            for path in paths
            if path.parent in folders and path not in self._used
        ]


def _speakers(audio: list[Path]) -> list[str]:
    """The subfolders, if the recordings are divided among several and none lies outside."""
    depth = len(Path(os.path.commonpath([path.parent for path in audio])).parts)
    if all(len(path.parts) > depth + 1 for path in audio):
        return [path.parts[depth] for path in audio]
    return [""] * len(audio)
