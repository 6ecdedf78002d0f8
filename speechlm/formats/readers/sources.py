"""Finding every manifest and Kaldi directory in a corpus, with the set that its name gives."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.audio.locations import is_shard
from speechlm.formats.corpus import Corpus, combine
from speechlm.formats.datadir.output_dir import RECORD
from speechlm.formats.listing import MANIFEST_NAME, files_below, paths_in
from speechlm.formats.readers.entries import Entry, corpus_of
from speechlm.formats.readers.espnet import paths_named_by
from speechlm.formats.readers.formats import FORMATS, format_of
from speechlm.formats.readers.kaldi import is_kaldi_dir, untagged
from speechlm.formats.readers.names import is_mark, role_of, series_of, shape_of, stem_of, suffix_of
from speechlm.formats.readers.saved_datasets import without_leftovers
from speechlm.text_files import note_input

logger = logging.getLogger(__name__)

Skip = Callable[[str], bool]

_UNSUPPORTED = ".xlsx", ".xls", ".ods"
_WORK_MARKS = ".prepared.json", ".partial"
# Not a number that may be a fold or a size: train_1, train_100.
_SHARD = re.compile(r"[._-]?([0-9]+-of-|(part|shard|chunk)[._-]?)[0-9]+|(\.|[_-]0)[0-9]+")


class Source(NamedTuple):
    path: Path
    format: str
    """A key of `FORMATS`."""
    below: tuple[str, ...] = ()
    """The parts of its path inside the corpus."""
    set_name: str = ""
    """The part that names its set."""
    is_replaced: bool = False
    """Whether another source in its folder holds the same, and is read instead."""

    @property
    def role(self) -> str | None:
        return None if self.is_replaced else role_of(self.set_name)

    @property
    def depth(self) -> int:
        """0 if it is the corpus's folder, or lies directly in it."""
        return len(self.below) - (self.format != "kaldi")

    @property
    def series(self) -> tuple[str, str]:
        """What the shards of one manifest have in common."""
        return self.role or self.set_name, series_of(self.path.name)

    @property
    def has_ids(self) -> bool:
        """Other sources may have ids that are made from the names of files."""
        return FORMATS[self.format].corpus is not None


def read_sources(sources: list[Source]) -> Corpus:
    rows = [one for one in sources if not one.has_ids]

    def entries() -> Iterator[Entry]:
        for read, own in groupby(rows, lambda one: FORMATS[one.format].entries):
            if read:
                yield from read([one.path for one in own])

    def parts() -> Iterator[tuple[Path, Corpus]]:
        if rows:
            yield rows[0].path, corpus_of(entries())
        for one in sources:
            if read := FORMATS[one.format].corpus:
                yield one.path, untagged(read(one.path))

    is_one_part = len(sources) in (1, len(rows))
    return next(parts())[1] if is_one_part else combine(parts())


def derived_folders(outputs: Collection[Path]) -> Skip:
    """A test for folders that hold what was made from a corpus, by us or another toolkit."""
    written = {os.path.realpath(path) for path in outputs if (path / RECORD).exists()}

    def skip(folder: str) -> bool:
        parent, name = os.path.split(folder)
        data = Path(parent, "data")
        if name in ("data", "downloads", "dump", "exp") and data.is_dir():
            if any((data / mark).exists() for mark in _WORK_MARKS):
                return True
            if name in ("dump", "exp") and any(map(is_kaldi_dir, paths_in(data, role_of))):
                return True
        if re.fullmatch(r"split[0-9]+(utt)?", name) and is_kaldi_dir(Path(parent)):
            return True
        if name == "sharded_manifests" and Path(parent, "tarred_audio_manifest.json").is_file():
            return True
        return name.startswith("__MACOSX") or os.path.realpath(folder) in written

    return skip


def find_sources(
    top: Path, skip: Skip, with_shards: bool = True
) -> tuple[list[Source], list[Source]]:
    """The sources at any depth; and the files that are named like manifests, but are none."""
    if not top.is_dir():
        return [_file_source(top)], []

    def wanted(name: str) -> bool:
        is_named = name == "text" or MANIFEST_NAME.fullmatch(name) or name.endswith(_UNSUPPORTED)
        return bool(is_named) and (with_shards or not is_shard(name))

    def denied(folder: str) -> None:
        if is_mark(os.path.relpath(folder, top)):
            raise UserError(f"{folder} may not be read, and is part of a set. Make it readable.")
        logger.info(f"Not searched, as it may not be read: {folder}")

    folders = defaultdict(list)
    for path in map(Path, files_below(str(top), skip, wanted, denied)):
        if path.is_file():
            folders[path.parent].append(path)
    kept = ((folder, without_leftovers(folder, paths)) for folder, paths in folders.items())
    seen = [one for folder, paths in kept for one in _sources_in(top, folder, paths)]
    parts = {path for one in seen if one.format == "espnet" for path in paths_named_by(one.path)}
    seen = [one for one in seen if one.format == "espnet" or not _is_among(one, parts)]
    manifests = {one for one in seen if FORMATS[one.format].rank is not None}
    manifests |= set(filter(_damaged_beside(manifests), seen))
    return [one for one in seen if one in manifests], [one for one in seen if one not in manifests]


def _is_among(source: Source, paths: set[Path]) -> bool:
    path = Path(os.path.abspath(source.path))
    if source.format == "kaldi":
        return any(path in (other, other.parent) for other in paths)
    return path in paths or path.parent in paths


def _sources_in(top: Path, folder: Path, paths: list[Path]) -> Iterator[Source]:
    below = folder.relative_to(top).parts
    set_name = next(filter(is_mark, reversed(below)), "")
    indexes = [path for path in paths if path.suffix == ".scp"]
    is_kaldi = is_kaldi_dir(folder) or (
        1 < len(indexes) == len(paths)
        and (folder / "utt2spk").exists()
        and not any(role_of(path.name) for path in indexes)
    )
    if is_kaldi:
        yield Source(folder, "kaldi", below, set_name)
        paths = [p for p in paths if p.name not in ("text", "dialogue.jsonl") and p not in indexes]
    formats = {path: name for path in paths if (name := _format_or_unreadable(path))}
    ranks = {path: FORMATS[name].rank for path, name in formats.items()}
    numbers = defaultdict(set)
    for path, rank in ranks.items():
        numbers[role_of(path.name), rank].add(_number(path))
    if any(role and rank is not None for role, rank in numbers):
        set_name = ""  # The files name their own sets.
    has_supervisions = not {"cuts", "supervisions"}.isdisjoint(formats.values())
    for path, name in formats.items():
        if name in ("features", "Shar field") or (name == "recordings" and has_supervisions):
            continue
        better = [numbers[role_of(path.name), rank] for rank in range(ranks[path] or 0)]
        # With a number of its own it is one more shard, in another format.
        number = _number(path)
        is_replaced = is_kaldi or any(own and (not number or own & {number, ()}) for own in better)
        own_name = path.name if is_mark(path.name) else set_name
        yield Source(path, name, (*below, path.name), own_name, is_replaced)


def _format_or_unreadable(path: Path) -> str | None:
    try:
        return format_of(path)
    except UserError:
        return "unreadable"


def _number(path: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", path.name)))


def _damaged_beside(manifests: set[Source]) -> Callable[[Source], bool]:
    """A test for a file that is named like these. Unless it is read, its rows go unnoticed."""
    paths = [one.path for one in manifests if one.format != "kaldi" and not one.is_replaced]
    stems = {(path.parent, stem_of(path.name)) for path in paths}
    suffixes = {(path.parent, suffix_of(path.name)) for path in paths}
    shapes = {(shape_of(p.name), place) for p in paths for place in (p.parent, suffix_of(p.name))}

    def is_damaged(one: Source) -> bool:
        folder, name = one.path.parent, one.path.name
        if one.is_replaced or (folder, stem_of(name)) in stems:
            return False
        if is_shard(name):  # An archive of the corpus may be named like its manifests.
            beside = {folder} if one.role is None else {place for place, _ in suffixes}
            is_among_shards = any((place, suffix_of(name)) in suffixes for place in beside)
            return is_among_shards and one.format != "archive"
        return (
            (one.format == "unreadable" and (folder, suffix_of(name)) in suffixes)
            or (suffix_of(name) != "txt" and (shape_of(name), folder) in shapes)
            or (one.role is not None and (shape_of(name), suffix_of(name)) in shapes)
        )

    return is_damaged


def _file_source(path: Path) -> Source:
    return Source(path, format_of(path) or "other JSON", (path.name,), path.name)


def held_out_beside(train: Path) -> list[Source]:
    """The validation and test manifests that are named like a training manifest."""
    note_input(train.parent)
    shape, suffix = shape_of(train.name, _SHARD), suffix_of(train.name)
    files = filter(Path.is_file, paths_in(train.parent, role_of))
    alike = [one for one in files if shape_of(one.name, _SHARD) == shape]
    found = [path for path in alike if suffix_of(path.name) == suffix and path != train]
    if shards := [path.name for path in found if role_of(path.name) == "train"]:
        logger.info(
            f"Only {train.name} is named, so {shown(shards)} is not read. Name the folder for all."
        )
    # A manifest in another format counts only for a set that has none in this one.
    roles = {"train", *(role_of(path.name) for path in found)}
    for path in alike:
        if role_of(path.name) not in roles and MANIFEST_NAME.fullmatch(path.name):
            name = _format_or_unreadable(path)
            found += [path] if name and (name == "labels" or FORMATS[name].rank is not None) else []
    return [_file_source(path) for path in found if role_of(path.name) != "train"]


def require_all_shards(sources: list[Source]) -> None:
    """Stop if an `-of-N` counts more shards than there are."""
    series = defaultdict(list)
    for path in (source.path for source in sources):
        if match := re.search(r"[0-9]-of-([0-9]{1,6})", path.name):
            series[path.parent, role_of(path.name), int(match[1])].append(path.name)
    for (folder, _, total), names in series.items():
        if len(names) < total:
            raise UserError(
                f"{folder} has only {len(names)} of the {total} shards like {names[0]}. "
                "Fetch the others, or take `-of-N` out of the names to use these alone."
            )


def shown(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
