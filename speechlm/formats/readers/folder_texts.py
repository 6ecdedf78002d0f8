"""Pairing the clips in a folder with their text files, subtitles or lines of a list."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, filterfalse, groupby
from os.path import basename, dirname, join, normpath, splitext
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.datadir.tables import Rejection
from speechlm.formats.listing import AUDIO_SUFFIXES, UNREAD_SUFFIXES, clip_name, suffix_rank
from speechlm.formats.readers import subtitles
from speechlm.formats.readers.clip_folders import ClipFolders
from speechlm.formats.readers.entries import as_id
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

_Utterance = tuple[AudioSource, str | None]
Fault = tuple[str, Rejection]
"""With the path of its clip, or else of its transcript."""


class _Transcript(NamedTuple):
    path: str
    name: str
    """What it calls its clip: `a`, `a.wav` or, in a list, `ann/a.wav`."""
    folder: str
    """Where it lies, with any folders that its line gives."""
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

    def fault(self, reason: str) -> Fault:
        file = basename(self.path)
        return self.path, Rejection(as_id(file if self.line is None else self.name), file, reason)


def _transcripts(clips: Spool, files: Spool) -> Iterator[_Transcript]:
    # Beside a clip called transcript.wav, transcript.txt is no list.
    stems = {stem for (path,) in clips if f"{(stem := clip_name(path))}.txt".endswith(_LISTS)}
    tagged = {stem for (path,) in clips if _LANGUAGE.search(stem := clip_name(path))}
    for (path,) in files:
        name = basename(path)
        if name.lower().endswith(_LISTS) and splitext(name)[0].casefold() not in stems:
            for key, line in read_list(Path(path)).items():
                clip = key.replace("\\", "/")
                yield _Transcript(path, clip, normpath(join(path, "..", dirname(clip))), 0, line)
        elif suffix := next(filter(name.lower().endswith, _TEXT_SUFFIXES), None):
            name = name[: -len(suffix)]
            if suffix in subtitles.SUFFIXES and clip_name(name) not in tagged:
                name = _LANGUAGE.sub("", name)
            yield _Transcript(path, name, dirname(path), _TEXT_SUFFIXES.index(suffix))


def with_texts(
    top: str, clips: Spool, files: Spool, faults: list[Fault]
) -> Iterator[tuple[str, str | None, AudioSource]]:
    """Each utterance's file, text and audio. A transcript without a clip goes to `faults`."""
    named = ((clip_name(one.name), one) for one in _transcripts(clips, files))
    by_stem = ordered(chain(((clip_name(path), path) for (path,) in clips), named))
    unused: list[_Transcript] = []
    clip_folders, used_folders, copies, example = ClipFolders(top, clips), set(), 0, ""
    for _, group in groupby(by_stem, key_of):
        items = [item for _, item in group]
        namesakes = [item for item in items if isinstance(item, str)]
        texts = items[len(namesakes) :]
        matched = dict(_matched(namesakes, texts, clip_folders, unused, faults))
        for clip in filterfalse(matched.__contains__, namesakes):
            copies, example = copies + 1, example or clip
        for clip, found in matched.items():
            used_folders |= {one.folder for one in found if one.line is None}
            utterances = _best_utterances(clip, found, rejected := list[Rejection]())
            faults += ((clip, one) for one in rejected)
            if utterances is None:
                yield clip, None, AudioSource(clip)
            yield from ((clip, text, audio) for audio, text in utterances or ())
    if copies:
        logger.info(f"Not read, as copies in another format: {copies} clip(s) such as {example}")
    for one in unused:
        is_note = one.folder not in used_folders or one.path.lower().endswith(_NO_TRANSCRIPTS)
        if one.line is not None or not is_note:
            faults.append(one.fault(f"the transcript has no audio file ({one.path})"))


def _matched(
    clips: list[str],
    texts: list[_Transcript],
    clip_folders: ClipFolders,
    unused: list[_Transcript],
    faults: list[Fault],
) -> Iterator[tuple[str, list[_Transcript]]]:
    """Of one name, each clip that is no copy, with the transcripts that may be its own."""
    if not clips:
        unused += texts
        return
    clips = [clip for clip in clips if not clip.lower().endswith(UNREAD_SUFFIXES)] or clips
    folders = {one.folder for one in texts}
    is_one = len(folders) == 1 and _are_copies(clips, texts)
    places: dict[str, tuple[list, list]] = defaultdict(lambda: ([], []))
    for clip in clips:
        places["" if is_one else dirname(clip)][0].append(clip)
    fitting = {key: [""] for key in folders} if is_one else clip_folders.fitting(folders, places)
    unplaced = []
    for one in texts:
        if len(homes := fitting[one.folder]) == 1:
            places[homes[0]][1].append(one)
        else:  # Listed under its bare name, it would take the clip of that id with it.
            name = f"{basename(one.folder)}/{basename(one.name)}"
            unplaced.append((one._replace(name=name), homes))
    is_lacking = not all(found for _, found in places.values())
    for one, homes in unplaced:
        if homes and (is_lacking or one.line is not None):
            first, second = (places[home][0][0] for home in homes[:2])
            reason = (
                f"the transcript may be for several clips ({one.path}, for {first} or {second}; "
                "put it beside its own, or in folders of the same names)"
            )
            faults.append(one.fault(reason))
        else:
            unused.append(one)
    for own, found in places.values():
        if _are_copies(own, found):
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
        is_elsewhere = one.folder != dirname(clip)
        return one.line is not None, is_elsewhere, basename(one.name) not in names, one.rank

    best = min(map(rank, found), default=None)
    texts = {tuple(one.utterances(clip, rejected)): one.path for one in found if rank(one) == best}
    if len(texts) > 1:
        reason = f"the clip has several transcripts ({', '.join(texts.values())}; keep one)"
        rejected.append(Rejection(as_id(names[0]), names[1], reason))
        return None
    return next(iter(texts), None)
