"""Finding every manifest and Kaldi directory in a corpus, with the set that its name gives."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.datadir.output_dir import RECORD
from speechlm.formats.listing import MANIFEST_NAME, files_below, paths_in
from speechlm.formats.readers.espnet import paths_named_by
from speechlm.formats.readers.kaldi import is_kaldi_dir
from speechlm.formats.readers.kinds import kind_of_file, kind_or_unreadable
from speechlm.formats.readers.names import (
    format_of,
    is_mark,
    is_plain_role,
    role_of,
    series_of,
    stem_of,
    without_role,
    without_shard,
)
from speechlm.text_files import note_input

logger = logging.getLogger(__name__)

Skip = Callable[[str], bool]

# A manifest is usually made from those of a later rank beside it.
_RANKS = {"espnet": 0, "cuts": 1, "records": 1, "spreadsheet": 1, "dialogues": 1}
_RANKS |= {"supervisions": 2, "recordings": 3, "index": 4}
_ODD = "unreadable", "other", "other_json"
_UNSUPPORTED = ".xlsx", ".xls", ".ods", ".parquet"


@dataclass(frozen=True)
class Source:
    path: Path
    kind: str
    """As `kind_of_file` gives it; or "kaldi" for a data directory."""
    below: tuple[str, ...] = ()
    """The parts of its path inside the corpus."""
    label: str = ""
    """The part that names its set."""
    is_spare: bool = False
    """Whether another source in its folder is to be preferred."""

    @property
    def role(self) -> str | None:
        return None if self.is_spare else role_of(self.label)

    @property
    def depth(self) -> int:
        """0 if it is the corpus's folder, or lies directly in it."""
        return len(self.below) - (self.kind != "kaldi")

    @property
    def series(self) -> tuple[str, str]:
        return self.role or self.label, series_of(self.path.name)

    @property
    def rank(self) -> tuple[int, bool, int]:
        """The sources of the lowest rank make a set, and others only add to it."""
        if not self.label:
            return 0, False, self.depth
        return self.below.index(self.label), not is_plain_role(self.label), len(self.below)


def derived_folders(outputs: Collection[Path]) -> Skip:
    """A test for folders that hold what was made from a corpus, by us, ESPnet or Kaldi."""
    written = {os.path.realpath(path) for path in outputs if (path / RECORD).exists()}

    def skip(folder: str) -> bool:
        parent, name = os.path.split(folder)
        if name in ("data", "downloads"):
            if any(Path(parent, "data", mark).exists() for mark in (".prepared.json", ".partial")):
                return True
        elif name in ("dump", "exp"):
            data = Path(parent, "data")
            if data.is_dir() and any(
                path.name in (".prepared.json", ".partial") or is_kaldi_dir(path)
                for path in paths_in(data, lambda name: name[0] == "." or role_of(name))
            ):
                return True
        elif re.fullmatch(r"split[0-9]+(utt)?", name) and is_kaldi_dir(Path(parent)):
            return True
        return name.startswith("__MACOSX") or os.path.realpath(folder) in written

    return skip


def find_sources(top: Path, skip: Skip) -> tuple[list[Source], list[Source]]:
    """The sources at any depth; and the files that are named like manifests, but are none."""

    def wanted(name: str) -> bool:
        return bool(name == "text" or MANIFEST_NAME.fullmatch(name) or name.endswith(_UNSUPPORTED))

    def denied(folder: str) -> None:
        if is_mark(os.path.relpath(folder, top)):
            raise UserError(f"{folder} may not be read, and is part of a set. Make it readable.")
        logger.info(f"Not searched, as it may not be read: {folder}")

    folders = defaultdict(list)
    for path in map(Path, files_below(str(top), skip, wanted, denied)):
        if path.is_file():
            folders[path.parent].append(path)
    seen = [one for folder, paths in folders.items() for one in _sources_in(top, folder, paths)]
    named = {p for one in seen if one.kind == "espnet" for p in paths_named_by(one.path)}
    if named:
        seen = [one for one in seen if one.kind == "espnet" or not _is_among(one, named)]
    sound = [one for one in seen if one.kind not in _ODD]
    is_lost = _lost_among(sound)
    found = [one for one in seen if one.kind not in _ODD or is_lost(one)]
    return found, [one for one in seen if one.kind in _ODD and not is_lost(one)]


def _is_among(source: Source, named: set[Path]) -> bool:
    path = Path(os.path.abspath(source.path))
    if source.kind == "kaldi":
        return any(path == other.parent or path == other for other in named)
    return path in named or path.parent in named


def _sources_in(top: Path, folder: Path, paths: list[Path]) -> Iterator[Source]:
    below = folder.relative_to(top).parts
    inherited = next(filter(is_mark, reversed(below)), "")
    indexes = [path for path in paths if path.suffix == ".scp"]
    is_kaldi = is_kaldi_dir(folder) or (
        1 < len(indexes) == len(paths)
        and (folder / "utt2spk").exists()
        and not any(role_of(path.name) for path in indexes)
    )
    if is_kaldi:
        yield Source(folder, "kaldi", below, inherited)
        paths = [p for p in paths if p.name not in ("text", "dialogue.jsonl") and p not in indexes]
    kinds = {path: kind_or_unreadable(path) for path in paths}
    if any(kind in _RANKS and role_of(path.name) for path, kind in kinds.items()):
        inherited = ""
    has_spans = not {"cuts", "supervisions"}.isdisjoint(kinds.values())
    numbers = defaultdict(set)
    for path, kind in kinds.items():
        numbers[role_of(path.name), _RANKS.get(kind)].add(_number(path))
    for path, kind in kinds.items():
        if kind in _ODD or (kind in _RANKS and not (kind == "recordings" and has_spans)):
            role, number = role_of(path.name), _number(path)
            above = [numbers[role, rank] for rank in range(_RANKS.get(kind, 0))]
            # With a number of its own it is one more shard, in another format.
            is_spare = is_kaldi or any(own and (not number or own & {number, ()}) for own in above)
            label = path.name if is_mark(path.name) else inherited
            yield Source(path, kind, (*below, path.name), label, is_spare)


def _number(path: Path) -> tuple[int, ...]:
    return tuple(map(int, re.findall("[0-9]+", path.name)))


def _lost_among(sound: list[Source]) -> Callable[[Source], bool]:
    """A test for a damaged manifest. It has to stop the run, or its rows would go unnoticed."""
    files = [one.path for one in sound if one.kind != "kaldi" and not one.is_spare]
    twins = {(path.parent, stem_of(path.name)) for path in files}
    formats = {(path.parent, format_of(path.name)) for path in files}
    shapes = {
        (without_role(series_of(path.name)), place)
        for path in files
        for place in (path.parent, format_of(path.name))
    }

    def is_lost(odd: Source) -> bool:
        folder, name = odd.path.parent, odd.path.name
        shape, suffix = without_role(series_of(name)), format_of(name)
        if odd.is_spare or (folder, stem_of(name)) in twins:
            return False
        return (
            (odd.kind == "unreadable" and (folder, suffix) in formats)
            or (suffix != "txt" and (shape, folder) in shapes)
            or (odd.role is not None and (shape, suffix) in shapes)
        )

    return is_lost


def file_source(path: Path) -> Source:
    return Source(path, kind_of_file(path), (path.name,), path.name)


def held_out_beside(train: Path) -> list[Source]:
    """The validation and test manifests that are named like a training manifest."""
    note_input(train.parent)
    shape, suffix = without_role(without_shard(train.name)), format_of(train.name)
    found, shards = [], []
    for path in paths_in(train.parent, role_of):
        name = path.name
        if path == train or without_role(without_shard(name)) != shape or not path.is_file():
            continue
        if role_of(name) == "train":
            shards += [name] if format_of(name) == suffix else []
        elif format_of(name) == suffix:
            found.append(file_source(path))
        elif MANIFEST_NAME.fullmatch(name) and kind_or_unreadable(path) in _RANKS:
            found.append(replace(file_source(path), is_spare=True))
    if shards:
        logger.info(
            f"Only {train.name} is named, so {shown(shards)} is not read. Name the folder for all."
        )
    roles = {one.role for one in found}
    return [
        replace(one, is_spare=False)
        for one in found
        if not one.is_spare or role_of(one.label) not in roles
    ]


def missing_shards(sources: list[Source]) -> dict[Source, str]:
    """For each source whose `-of-N` counts more shards than there are, what to say."""
    series = defaultdict(list)
    for source in sources:
        if match := re.search(r"[0-9]-of-([0-9]{1,6})", name := source.path.name):
            series[source.path.parent, role_of(name), int(match[1])].append(source)
    return {
        source: f"{folder} has only {len(own)} of the {total} shards like {source.path.name}. "
        "Fetch the others, or take `-of-N` out of the names to use these alone."
        for (folder, _, total), own in series.items()
        if len(own) < total
        for source in own
    }


def shown(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
