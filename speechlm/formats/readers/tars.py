"""Tar shards: WebDataset's samples, and the audio that NeMo's and Lhotse's manifests point into.

Nothing is unpacked, so a member's name is only ever an id or a column.
"""

import json
import logging
import os
import re
import tarfile
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, suppress
from itertools import groupby, islice
from pathlib import Path
from posixpath import basename, dirname, splitext
from typing import Any, NamedTuple, Self

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError
from speechlm.formats.audio.locations import TARS, in_shard
from speechlm.formats.audio.shards import open_tar
from speechlm.formats.datadir import ORIGINALS_TABLE
from speechlm.formats.disk_table import DiskTable, grouped
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.formats.readers.embedded import Kind, Sample, is_conversation, lost
from speechlm.formats.readers.transcript_files import words_in
from speechlm.formats.spool import Row, Spool, key_of, ordered
from speechlm.storage import digest
from speechlm.text_files import BAD_GZIP, MAX_LINE_CHARACTERS, note_input, parse_json

logger = logging.getLogger(__name__)

_MEMBERS_TO_TELL_BY = 200
_TRANSCRIPTS = "txt", "text", "lab"
_SIDECAR = re.compile(r"(?<!\.trans)\.(txt|text|lab|json|cls|transcript)$", re.IGNORECASE)
_SHAR = re.compile(r"\w+(\.[0-9]+)?\.tar")


class Member(NamedTuple):
    name: str
    location: str
    content: bytes | None
    """Of a file that is small, and no audio."""

    @property
    def is_audio(self) -> bool:
        return self.name.lower().endswith(AUDIO_SUFFIXES)


def members(path: Path) -> Iterator[Member | AudioError]:
    """Its files, and last what is wrong with it, if anything. It reads on past a damaged part."""
    skipped, is_ended, count = 0, False, 0

    class Header(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, tar: tarfile.TarFile) -> Self:
            """tarfile passes over all of these in silence."""
            nonlocal skipped, is_ended
            try:
                found, is_ended = super().fromtarfile(tar), False
            except tarfile.HeaderError as error:
                kind = type(error).__name__
                skipped += tarfile.BLOCKSIZE * (kind == "InvalidHeaderError")
                is_ended = kind == "EOFHeaderError" or (is_ended and kind == "EmptyHeaderError")
                raise
            if found.size < 0:
                raise tarfile.ReadError
            return found

    note_input(path)
    try:
        with (
            open_tar(path) as file,
            tarfile.TarFile(fileobj=file, tarinfo=Header, ignore_zeros=True) as tar,
        ):
            while header := tar.next():
                tar.members.clear()  # type: ignore[attr-defined]
                if not header.isdir() and not basename(header.name).startswith("."):
                    # A link has no bytes of its own, and stage 2 lists it as empty.
                    size = header.size if header.isreg() and not header.issparse() else 0
                    member = Member(header.name, in_shard(path, header.offset_data, size), None)
                    if not member.is_audio and size <= MAX_LINE_CHARACTERS:
                        if len(content := file.read(size)) < size:
                            raise EOFError
                        member = member._replace(content=content)
                    count += 1
                    yield member
    except (tarfile.TarError, ValueError, OverflowError, MemoryError, RecursionError, *BAD_GZIP):
        is_ended = False
    if not is_ended:
        yield lost(path, f"whatever followed its first {count} file(s)")
    elif skipped:
        yield lost(path, f"the files in {skipped:,} bytes of it; {count} others were read")


def _garbled(path: Path) -> AudioError | None:
    """gzip's checksum covers the whole, so any file in it may be the wrong one. Not so a cut."""
    try:
        with suppress(EOFError), open_tar(path) as file:
            file.seek(0, os.SEEK_END)
    except BAD_GZIP as error:
        if not str(error).startswith("Not a gzipped file"):  # Bytes after a sound end.
            return lost(path, "all of it, since gzip cannot tell which files are garbled")
    return None


def kind_of(path: Path) -> Kind:
    """`samples` have text or JSON beside each clip; an `archive` holds a corpus of its own."""
    with closing(members(path)) as found:  # type: ignore[type-var]
        first = list(islice(found, _MEMBERS_TO_TELL_BY))
    head = [one for one in first if isinstance(one, Member)]
    clips = [one for one in head if one.is_audio]
    if not head or (head != first and _garbled(path)):
        return "damaged"
    if len(clips) == len(head) or _shar_cuts(path):
        return "audio"
    folders = {dirname(one.name) for one in clips}
    beside = [one for one in head if _SIDECAR.search(one.name) and dirname(one.name) in folders]
    if not clips or 3 * len(beside) < len(clips):
        return "archive"
    return "conversations" if _has_conversations(beside) else "samples"


def _has_conversations(sidecars: list[Member]) -> bool:
    """By the first sample that can be read."""
    for key in dict.fromkeys(map(_key, sidecars)):
        with suppress(UserError):
            cells = _cells([one for one in sidecars if _key(one) == key], key, set())
            return is_conversation(tuple(cells), has_clip=True)
    return False


def _shar_cuts(path: Path) -> bool:
    match = _SHAR.fullmatch(path.name)
    return match is not None and path.with_name(f"cuts{match[1] or ''}.jsonl.gz").is_file()


def gzipped_names(paths: Iterable[Path]) -> set[Path]:
    """What a gzipped copy of a plain tar among these would be called."""
    tars = (path for path in paths if path.suffix == ".tar")
    return {tar.with_suffix(suffix) for tar in tars for suffix in TARS[1:]}


def clips_in(path: Path) -> tuple[Spool, AudioError | None]:
    """The name and location of each clip; and what the shard has lost."""
    faults: list[AudioError] = []

    def rows() -> Iterator[tuple[str, str]]:
        for one in members(path):
            if isinstance(one, AudioError):
                faults.append(one)
            elif one.is_audio:
                yield one.name.removeprefix("./"), one.location

    clips = Spool(rows())
    if faults and (fault := _garbled(path)):
        return Spool(), fault
    return clips, next(iter(faults), None)


def audio_by_name(path: Path) -> tuple[DiskTable, AudioError | None]:
    """As `clips_in`: for a name without its suffix, the list of such clips."""
    clips, fault = clips_in(path)
    return grouped((splitext(name)[0], (name, location)) for name, location in clips), fault


def samples(path: Path) -> Iterator[Sample]:
    """One for each clip, with the files that share its name up to the first dot."""
    if (kind := kind_of(path)) == "archive":
        raise UserError(
            f"{path} is a tar archive, but no shard: its clips have no text or JSON files of the "
            "same name beside them. Unpack it, and name the folder."
        )
    faults: list[AudioError] = []
    unread: set[str] = set()

    def keyed() -> Iterator[tuple[str, int, Member]]:
        for number, one in enumerate(members(path), 1):
            if isinstance(one, AudioError):
                faults.append(one)
            else:
                yield _key(one), number, one

    found = ordered(keyed())  # Plain tar does not keep a sample's files together.
    if faults and (fault := _garbled(path)):
        yield Sample(str(path), 0, fault, {}, (path.name,))
        return
    for own, is_clear in _by_sample(found):
        clips = [(number, one) for number, one in own if one.is_audio]
        stems = {splitext(one.name)[0] for _, one in clips}
        others = [one for _, one in own if not one.is_audio]
        for number, clip in clips or [(own[0][0], own[0][1]._replace(location=""))]:
            stem = splitext(clip.name)[0]
            mine = [one for one in others if splitext(one.name)[0] not in stems - {stem}]
            audio: str | UserError = clip.location
            try:
                cells = _cells(mine, stem, unread)
            except UserError as error:
                audio, cells = error, {}
            if not is_clear:
                cause = "the shard has some files of a sample twice, and others not"
                audio, cells = UserError(f"{cause} ({clip.name!r}; pack it anew)"), {}
            is_shared = len(clips) > 1 and any(splitext(one.name)[0] != stem for one in mine)
            if kind == "conversations" and is_shared:
                audio = UserError(
                    f"a conversation has several clips ({clip.name!r} is one; "
                    "use Parquet or JSON lines, which tell their order)"
                )
            if is_shared or len(stems) < len(clips):  # Such as clean and noisy: keep in one set.
                cells[ORIGINALS_TABLE.removeprefix("utt2")] = digest([_key(clip), cells])
            names = basename(stem), stem.removeprefix("./").replace("/", "-")
            yield Sample(str(path), number, audio, cells, names)
    if unread:
        logger.info(f"{path.name}: not kept, as they are no text: {', '.join(sorted(unread)[:8])}")
    yield from (Sample(str(path), 0, fault, {}, (path.name,)) for fault in faults)


def _by_sample(found: Iterable[Row]) -> Iterator[tuple[Sequence[tuple[int, Member]], bool]]:
    """Each one's numbered files, and whether it is clear that they belong together.

    Shards that were joined may each count from 0: the second 0.wav then has the second 0.txt.
    """
    for _, group in groupby(found, key_of):
        by_name = defaultdict(list)
        for _, number, one in group:
            by_name[one.name].append((number, one))
        is_clear = len(set(map(len, by_name.values()))) == 1
        yield from ((own, is_clear) for own in zip(*by_name.values(), strict=False))


def _key(member: Member) -> str:
    return member.name.removesuffix(_suffixes(member.name))


def _suffixes(name: str) -> str:
    return "".join(basename(name).partition(".")[1:])


def _cells(files: list[Member], stem: str, unread: set[str]) -> dict[str, Any]:
    cells: dict[str, Any] = {}
    for file in sorted(files, key=_rank):
        rest = file.name.removeprefix(stem) if file.name.startswith(f"{stem}.") else ""
        name = (rest or _suffixes(file.name))[1:].lower()
        try:
            content = b"\0" if file.content is None else file.content
            text = content.decode(json.detect_encoding(content)).strip()
        except UnicodeError:
            text = "\0"
        if "\0" in text and _SIDECAR.search(file.name):
            raise UserError(f"a file of the sample is not UTF-8 text, or too long ({file.name!r})")
        if "\0" in text:
            unread.add(f"*.{name}")
            continue
        own = parse_json(text, file.name) if name.endswith("json") else None
        if name in _TRANSCRIPTS:  # A further one, such as an alignment, is only a column.
            own = {"text": text if "text" in cells else words_in(Path(file.name), text)}
        elif not isinstance(own, dict):
            own = {name.removesuffix(".txt"): text}
        for column, value in own.items():
            if cells.setdefault(column, value) != value:
                cells[f"{name}_{column}"] = value
    return cells


def _rank(file: Member) -> tuple[bool, bool, bool]:
    """Of two that give one column, .txt counts before .lab, and JSON comes last."""
    name = file.name.lower()
    return name.endswith("json"), name.endswith(".lab"), name.endswith(".text")
