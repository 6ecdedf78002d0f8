"""Finding the utterances that have the same content, which a split must keep together."""

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain, groupby
from pathlib import Path

import soundfile

from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.loading import inspect_audio
from speechlm.formats.audio.locations import files_named, is_command, is_mixture, parse_mixture
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import ORIGINALS_TABLE, known_modality, original_of
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.listing import AUDIO_SUFFIXES, suffix_rank
from speechlm.formats.spool import Row, Spool, key_of, ordered, with_shared_key
from speechlm.progress import counted
from speechlm.storage import digest, file_digest

_GLANCE_FRAMES = 4096


def find_twins(corpus: Corpus, ids: DiskSet) -> DiskTable:
    """For each id whose audio another has too, the first of them. Without audio, its texts count.

    Audio is the same if its samples are, or if segments of it overlap by half of the shorter.
    So are a.wav and an a.mp3 beside it, and the copies of an utterance, as at other speeds.
    """
    originals = corpus.tables.get(ORIGINALS_TABLE, {})
    groups = ordered((original_of(key, originals), key) for key in ids)
    copies = _firsts(Spool(with_shared_key(groups)))
    twins = _equal(corpus, ids.difference(key for key, first in copies.items() if key != first))
    joined = ((key, twins.get(first, first)) for key, first in copies.items())
    return DiskTable(chain(twins.items(), joined))


def _equal(corpus: Corpus, ids: DiskSet) -> DiskTable:
    clips = Spool(_clips(corpus, ids))
    locations = DiskSet.of(location for _, location, *_ in clips if location)
    if originals := DiskTable(_originals(locations)):
        clips = Spool((key, originals.get(at, at), *rest) for key, at, *rest in clips)
        locations = locations.difference(originals)
    contents = _contents(locations)
    by_start = ordered(
        (start, end, key, f"{contents.get(location, location)}\0{part}")
        for key, location, part, start, end in clips
    )
    spans = ordered((content, start, end, key) for start, end, key, content in by_start)
    return _firsts(Spool(with_shared_key(_clusters(spans))))


def _firsts(groups: Spool) -> DiskTable:
    """From sorted rows of (group, id), the first id of each one's group."""
    firsts = DiskTable(min(own) for _, own in groupby(groups, key_of))
    return DiskTable((key, firsts[group]) for group, key in groups)


def _clips(corpus: Corpus, ids: DiskSet) -> Iterator[Row]:
    """(id, location, the channel or else the texts, start, end)"""
    names = sorted(corpus.content_names(), key=lambda name: (name != "wav.scp", name))
    audio = next((name for name in names if known_modality(name) == "audio"), None)
    for key in ids:
        clip: AudioSource | AudioError
        if key in corpus.tables.get("segments", {}):
            clip = corpus.source(key)
        elif audio:
            clip = AudioSource(corpus.tables[audio].get(key, ""))
        else:
            clip = corpus.first_clip(key)
        if isinstance(clip, AudioError):
            continue
        clip = _unmixed(clip)
        words = "" if clip.location else repr([corpus.tables[name].get(key) for name in names])
        part = digest(words.casefold().split()) if words else str(clip.channel)
        yield key, clip.location, part, clip.start, math.inf if clip.end is None else clip.end


def _unmixed(clip: AudioSource) -> AudioSource:
    """Of a clip at another speed, or with noise added, the speech that it was made from."""
    with suppress(AudioError):
        if is_mixture(clip.location):
            track = parse_mixture(clip.location)[0][0]
            start = track.start + clip.start * track.speed
            end = track.end if clip.end is None else track.start + clip.end * track.speed
            return AudioSource(track.file, start, end, track.channel)
    return clip


def _originals(locations: DiskSet) -> Iterator[tuple[str, str]]:
    """Of files that differ only in their suffix, each with the likeliest to be lossless."""
    parts = ((*os.path.splitext(location), location) for location in locations)
    rows = ((stem, suffix_rank(at), at) for stem, end, at in parts if end.lower() in AUDIO_SUFFIXES)
    for _, own in groupby(with_shared_key(ordered(rows)), key_of):
        (*_, original), *copies = sorted(own)
        yield from ((copy, original) for *_, copy in copies)


def _contents(locations: DiskSet) -> DiskTable:
    """A name for the content of each location that may not be the only one with it."""
    each = counted(locations, "Looking for equal audio", len(locations), "files")
    alike = with_shared_key(ordered((_glance(location), location) for location in each))
    return DiskTable((location, _content(location)) for _, location in alike)


def _glance(location: str) -> str:
    """Cheap, and the same for equal audio."""
    if is_command(location):
        return _with_files(location, lambda path: str(os.path.getsize(path)))
    if not os.path.isfile(location):
        return _content(location)  # It may lie in an archive.
    try:
        with open(location, "rb") as file:
            try:
                with soundfile.SoundFile(file.fileno(), closefd=False) as sound:
                    head = sound.read(_GLANCE_FRAMES, "float32").tobytes()
            except (soundfile.SoundFileError, ValueError):
                return str(os.path.getsize(location))
    except OSError:
        return location
    return hashlib.sha256(head).hexdigest()[:16]


def _content(location: str) -> str:
    # A command is never run here: two are the same if they do the same to equal files.
    if is_command(location):
        return _with_files(location, lambda path: file_digest(Path(path)))
    try:
        return inspect_audio(location).digest
    except AudioError:
        return location


def _with_files(location: str, sign: Callable[[str], str]) -> str:
    words = files_named(location)
    folder = words[0] if words and location.startswith("cd ") else ""
    for word in words:
        path = os.path.join(folder, word)
        if os.path.isfile(path) and os.access(path, os.R_OK):
            location = location.replace(word, sign(path))
    return location


def _clusters(spans: Spool) -> Iterator[tuple[int, str]]:
    """Numbers each id, so that those with overlapping spans of one content get one number."""
    number, last, reach = 0, None, (0.0, 0.0)
    for content, start, end, key in spans:
        common = min(end, reach[1]) - start
        if content != last or 2 * common < min(end - start, reach[1] - reach[0]):
            number, last, reach = number + 1, content, (start, end)
        elif end > reach[1]:
            reach = start, end
        yield number, key
