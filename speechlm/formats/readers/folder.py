"""A folder of recordings, with their transcripts in text files, subtitles or lists."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, filterfalse, groupby, repeat
from os.path import basename, dirname, splitext
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.listing import (
    AUDIO_SUFFIXES,
    UNREAD_SUFFIXES,
    clip_name,
    files_below,
    suffix_rank,
)
from speechlm.formats.readers import subtitles
from speechlm.formats.readers.classes import are_classes
from speechlm.formats.readers.entries import Entry, as_id, common_folder, corpus_of
from speechlm.formats.readers.names import role_of
from speechlm.formats.readers.transcript_files import read_list, without_sample_numbers, words_in
from speechlm.formats.spool import Spool, key_of, ordered
from speechlm.text_files import MAX_LINE_CHARACTERS, read_text

logger = logging.getLogger(__name__)

# Of several for one clip, the earliest here counts. LibriTTS has .normalized.txt.
_TEXT_SUFFIXES = *subtitles.SUFFIXES, ".normalized.txt", ".txt", ".lab", ".text"
_LISTS = ".trans.txt", "transcripts.txt", "transcriptions.txt", "transcript.txt"
_NO_TRANSCRIPTS = "readme.txt", "license.txt", "licence.txt", ".original.txt"
# As in talk.en-US.vtt and Zoom's talk.transcript.vtt, which are for talk.mp4.
_LANGUAGE = re.compile(r"\.([a-z]{2,3}([-_]\w+)*|transcript)$", re.IGNORECASE)
# Folders of several speakers each, as TIMIT's dialects are.
_GROUP = re.compile(r"dr[1-8]|(fe)?males?|(wo)?m[ae]n|boys?|girls?", re.IGNORECASE)

_Utterance = tuple[AudioSource, str | None]


class _Transcript(NamedTuple):
    path: str
    name: str
    """What it calls its clip: `a` or `a.wav`."""
    rank: int
    line: str | None = None
    """The text, if the file is a list."""

    def utterances(self, clip: str, rejected: list[Rejection]) -> Sequence[_Utterance]:
        if self.line is not None:
            return [(AudioSource(clip), self.line)]
        text = read_text(path := Path(self.path), MAX_LINE_CHARACTERS)
        if subtitles.holds_cues(path, text):
            return subtitles.read_subtitles(path, text, clip, rejected)
        try:
            return [(AudioSource(clip), without_sample_numbers(words_in(path, text), clip))]
        except UserError as error:
            rejected.append(Rejection(as_id(splitext(basename(clip))[0]), path.name, str(error)))
            return [(AudioSource(clip), None)]


def read_folders(folders: list[Path], skip: Callable[[str], bool]) -> Corpus:
    """The audio at any depth, but not in the subfolders to `skip`."""
    rejected: list[Rejection] = []

    def entries(folder: Path) -> Iterator[Entry]:
        files = Spool((path,) for path in files_below(os.path.abspath(folder), skip, bool, _refuse))
        clips = Spool(row for row in files if row[0].lower().endswith(AUDIO_SUFFIXES))
        if clips and (utterances := Spool(_with_texts(clips, files, rejected))):
            yield from _with_speakers(folder, utterances)

    corpus = corpus_of(chain.from_iterable(map(entries, folders)))
    if rejected and not corpus.tables:
        # Subtitles without one usable cue. This is still a set, and no other may take its place.
        corpus.tables |= {"wav.scp": {}, "text": {}}
    corpus.rejected += rejected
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
            "transcripts.txt, or from a CSV or JSON manifest with `audio` and `text`."
        )


def _refuse(folder: str) -> None:
    raise UserError(f"{folder} may not be read, so its clips would be missed. Make it readable.")


def _transcripts(clips: Spool, files: Spool) -> Iterator[_Transcript]:
    # Beside a clip called transcript.wav, transcript.txt is no list.
    stems = {stem for (path,) in clips if f"{(stem := clip_name(path))}.txt".endswith(_LISTS)}
    tagged = {stem for (path,) in clips if _LANGUAGE.search(stem := clip_name(path))}
    for (path,) in files:
        name = basename(path)
        if name.lower().endswith(_LISTS) and splitext(name)[0].casefold() not in stems:
            for key, line in read_list(Path(path)).items():
                yield _Transcript(path, key, 0, line)
        elif suffix := next(filter(name.lower().endswith, _TEXT_SUFFIXES), None):
            name = name[: -len(suffix)]
            if suffix in subtitles.SUFFIXES and clip_name(name) not in tagged:
                name = _LANGUAGE.sub("", name)
            yield _Transcript(path, name, _TEXT_SUFFIXES.index(suffix))


def _with_texts(
    clips: Spool, files: Spool, rejected: list[Rejection]
) -> Iterator[tuple[str, str | None, AudioSource]]:
    """Each utterance's file, text and audio. A transcript without a clip goes to `rejected`."""
    named = ((clip_name(one.name), one) for one in _transcripts(clips, files))
    by_stem = ordered(chain(((clip_name(path), path) for (path,) in clips), named))
    unused: list[_Transcript] = []
    used_folders, copies, example = set(), 0, ""
    for _, group in groupby(by_stem, key_of):
        items = [item for _, item in group]
        namesakes = [item for item in items if isinstance(item, str)]
        matched = dict(_matched(namesakes, items[len(namesakes) :], unused))
        for clip in filterfalse(matched.__contains__, namesakes):
            copies, example = copies + 1, example or clip
        for clip, found in matched.items():
            used_folders |= {dirname(one.path) for one in found if one.line is None}
            utterances = _best_utterances(clip, found, rejected)
            if utterances is None:
                yield clip, None, AudioSource(clip)
            yield from ((clip, text, audio) for audio, text in utterances or ())
    if copies:
        logger.info(f"Not read, as copies in another format: {copies} clip(s) such as {example}")
    for path, name, _, line in unused:
        reason = f"the transcript has no audio file ({path})"
        if line is not None:
            rejected.append(Rejection(name, basename(path), reason))
        elif dirname(path) in used_folders and not path.lower().endswith(_NO_TRANSCRIPTS):
            rejected.append(Rejection(as_id(basename(path)), basename(path), reason))


def _matched(
    clips: list[str], texts: list[_Transcript], unused: list[_Transcript]
) -> Iterator[tuple[str, list[_Transcript]]]:
    """Of one name, each clip that is no copy, with the transcripts that may be its own.

    A transcript is for the clips beside it; or for the only clip of its name, anywhere.
    """
    clips = [clip for clip in clips if not clip.lower().endswith(UNREAD_SUFFIXES)] or clips
    folders = {dirname(one.path) for one in texts}
    is_one = len(clips) == 1 or (len(folders) == 1 and _are_copies(clips, texts))
    places: dict[str, tuple[list, list]] = defaultdict(lambda: ([], []))
    for clip in clips:
        places["" if is_one else dirname(clip)][0].append(clip)
    for one in texts:
        places["" if is_one else dirname(one.path)][1].append(one)
    for own, found in places.values():
        if not own:
            unused += found
        elif _are_copies(own, found):
            own = [min(own, key=lambda clip: (dirname(clip) not in folders, suffix_rank(clip)))]
        yield from ((clip, found) for clip in own)


def _are_copies(clips: list[str], texts: list[_Transcript]) -> bool:
    """One in each format, and no transcript names its format, as `a.mp3.txt` does."""
    if len(clips) < 2 or not texts:
        return False
    names_format = any(one.name.lower().endswith(AUDIO_SUFFIXES) for one in texts)
    return not names_format and len(set(map(suffix_rank, clips))) == len(clips)


def _best_utterances(
    clip: str, found: list[_Transcript], rejected: list[Rejection]
) -> Sequence[_Utterance] | None:
    """A file counts before a list, one beside the clip before others, and an exact name first."""
    names = splitext(basename(clip))[0], basename(clip)

    def rank(one: _Transcript) -> tuple[bool, bool, bool, int]:
        is_elsewhere = dirname(one.path) != dirname(clip)
        return one.line is not None, is_elsewhere, one.name not in names, one.rank

    best = min(map(rank, found), default=None)
    texts = {tuple(one.utterances(clip, rejected)): one.path for one in found if rank(one) == best}
    if len(texts) > 1:
        reason = f"the clip has several transcripts ({', '.join(texts.values())}; keep one)"
        rejected.append(Rejection(as_id(names[0]), names[1], reason))
        return None
    return next(iter(texts), None)


def _with_speakers(folder: Path, clips: Spool) -> Iterator[Entry]:
    """From `_with_texts`. The first level of subfolders that can be speakers is taken so."""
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
