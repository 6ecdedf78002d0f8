"""Reading a whole corpus. Every row of every source in it is used or listed."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import filterfalse
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio.locations import ARROW, TARS, is_shard
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import table_names
from speechlm.formats.listing import AUDIO_SUFFIXES, files_below, folders_in
from speechlm.formats.readers.classes import plain_words
from speechlm.formats.readers.columns import name_alike
from speechlm.formats.readers.field_names import require_chosen_columns
from speechlm.formats.readers.folder import name_unread_files, read_folders, read_parts
from speechlm.formats.readers.formats import FORMATS, format_of
from speechlm.formats.readers.kaldi import is_kaldi_dir
from speechlm.formats.readers.moved_audio import MovedAudio
from speechlm.formats.readers.names import ROLES, is_mark, is_plain_role, role_of, stem_of, words_of
from speechlm.formats.readers.saved_datasets import is_saved_dataset
from speechlm.formats.readers.sets import Sets
from speechlm.formats.readers.side_files import tables_beside
from speechlm.formats.readers.side_tables import join_side_tables
from speechlm.formats.readers.sources import (
    Source,
    derived_folders,
    find_sources,
    held_out_beside,
    read_sources,
    require_all_shards,
    shown,
)
from speechlm.formats.readers.spreadsheet import unnamed_labels
from speechlm.formats.readers.tars import gzipped_names

logger = logging.getLogger(__name__)

_PERTURBED = {"sp", "hires", "rvb"}
_SUPERSEDED = {"old", "bak", "backup", "copy", "orig", "raw", "unfiltered", "tmp", "local"}
_COMMON_VOICE_LISTS = re.compile(r"(.*/)?((in)?validated|other)(\.tsv|[-/][^/]*\.(parquet|arrow))")


def read_corpus(source: Path, outputs: Collection[Path] = (), side_tables: bool = True) -> Corpus:
    """Read a manifest, a Kaldi directory or a folder, in any supported format, as one set."""
    return _Reader(source, outputs, side_tables).as_one_set()["train"]


def read_sets(source: Path, outputs: Collection[Path] = ()) -> dict[str, Corpus]:
    """The sets that the names of files and folders give. There is always a "train"."""
    return _Reader(source, outputs).by_role()


class _Reader:
    """Takes sources from `_left` into `_sets`, and at the end lists the rows of those that stay."""

    def __init__(self, top: Path, outputs: Collection[Path], side_tables: bool = True) -> None:
        if not top.exists():
            raise UserError(f"{top} does not exist. Name a manifest or a folder.")
        self._top, self._outputs, self._skip = top, outputs, derived_folders(outputs)
        self._sets, self._with_side_tables = Sets(), side_tables
        self._clips_in_no_set = Corpus()
        self._manifests: dict[str, Source] = {}
        """The first of each set."""
        self._named_files = [top]
        """If that is a file: it, and the other sets' that are named like it."""
        self._left, self._not_manifests = find_sources(top, self._skip)
        if not self._left:
            # Derived tables are a last resort. If they are our output, reading them stops.
            derived = find_sources(top, lambda path: "__MACOSX" in path)
            if derived[0] and "text" not in self._all_clips.tables:
                self._left, self._not_manifests = derived
        if top.is_dir():
            self._pass_over_saved_copies()
            self._weigh_against_clips()
            self._pass_over(_gzipped_copies(self._left), "gzipped copies of the tars beside them")
            require_all_shards(self._left)
        # Such as a language model's, which may be far larger than the corpus.
        texts = [one for one in self._left if one.depth and _is_text_alone(one)]
        if texts and (any(map(_lists_audio, self._left)) or "text" in self._all_clips.tables):
            self._pass_over(texts, "text without audio")

    def _pass_over_saved_copies(self) -> None:
        """A dataset that is saved inside a corpus was made from it."""
        saved = [one for one in self._left if one.path.suffix.lower() == ARROW]
        if not saved or is_saved_dataset(self._top):
            return
        has_labels = any(one.format == "labels" for one in self._not_manifests)
        if len(saved) < len(self._left) or has_labels or "text" in self._all_clips.tables:
            self._pass_over(saved, "Arrow files beside other data (name their folder to read them)")

    def _weigh_against_clips(self) -> None:
        """Tars may be a backup of the clips, and a table of labels a note about them."""
        if self._left:
            self._require_no_unnamed_labels()
            if all(map(_is_tar, self._left)) and "text" in self._all_clips.tables:
                self._pass_over(self._left, "archives beside clips with transcripts")
        elif "text" not in self._all_clips.tables:
            self._left = [
                one
                for one in self._not_manifests
                if FORMATS[one.format].is_last_resort
                and not (self._all_clips.tables and is_shard(one.path.name))
            ]
            if any(one.format == "labels" for one in self._left):  # The tars hold its clips.
                self._left = list(filterfalse(_is_tar, self._left))
            if any(map(_is_tar, self._left)):
                _require_readable(self._not_manifests)
            self._not_manifests = _without(self._not_manifests, self._left)

    def _require_no_unnamed_labels(self) -> None:
        for path in (one.path for one in self._left if one.format == "spreadsheet"):
            if labels := unnamed_labels(path):
                texts = self._all_clips.tables.get("text", {}).values()
                if texts and labels.isdisjoint(map(plain_words, texts)):
                    raise UserError(
                        f"{path} has no header, so cells such as {min(labels)!r} would be the "
                        "transcripts, but the clips have others in text files. Add a first line "
                        "that names its columns, such as `file,speaker` or `file,text`."
                    )

    @cached_property
    def _all_clips(self) -> Corpus:
        return read_folders([self._top], self._skip)

    def as_one_set(self) -> dict[str, Corpus]:
        self._take_unnamed(self._left)
        return self._finish()

    def by_role(self) -> dict[str, Corpus]:
        if not self._top.is_dir():
            beside = held_out_beside(self._top) if role_of(self._top.name) == "train" else []
            if not beside:
                return self.as_one_set()
            require_all_shards(beside)
            self._left += beside
            self._named_files += (one.path for one in beside)
        named = {role: self._named(role) for role in ROLES}
        unnamed = [one for one in self._left if not is_mark(one.set_name) and not one.is_replaced]
        clips = {}
        if self._top.is_dir() and (named["train"] or all(one.depth for one in unnamed)):
            clips = self._clips_by_role(named)
        roles = [role for role in ROLES if named[role] or role in clips]
        depth = min((one.depth for one in named["train"]), default=0)
        if roles == ["train"] and any(one.depth < depth for one in unnamed):
            self._take_unnamed(unnamed)  # A train.csv further down does not displace it.
        elif not unnamed and (not roles or (roles in (["valid"], ["test"]) and self._is_all())):
            return self.as_one_set()
        for role in roles:
            if own := named[role]:
                logger.info(f"The corpus's own {role} set: {_names(own)}")
                best = min(map(_priority, own))
                self._take(role, [one for one in own if _priority(one) == best], own)
            if role in clips:
                self._sets.join(role, clips[role], role)
        if "train" not in self._sets:
            self._take_unnamed(unnamed)
        return self._finish()

    def _is_all(self) -> bool:
        """Whether no transcribed audio lies outside the folders of the sources."""
        folders = {one.path if one.format == "kaldi" else one.path.parent for one in self._left}
        return self._top in folders or "text" not in self._clips_outside(self._top, folders).tables

    def _clips_outside(self, top: Path, folders: Iterable[Path]) -> Corpus:
        taken = set(map(os.path.abspath, folders))
        return read_folders([top], lambda path: path in taken or self._skip(path))

    def _named(self, role: str) -> list[Source]:
        """The sources of a set, but for those that are older or perturbed forms of the others."""
        own = [one for one in self._left if one.role == role]
        if plain := [one for one in own if _PERTURBED.isdisjoint(words_of(one.set_name))]:
            self._pass_over(_without(own, plain), "perturbed copies")
            own = plain
        fresh = [one for one in own if _SUPERSEDED.isdisjoint(words_of("/".join(one.below)))]
        return fresh if any(is_plain_role(one.set_name) for one in fresh) else own

    @cached_property
    def _unwrapped(self) -> tuple[Path, list[Path]]:
        """The corpus's folder, without those that an archive puts around it; and its subfolders."""
        top = self._top
        while True:
            folders = [path for path in folders_in(top) if not self._skip(str(path))]
            if len(folders) != 1 or folders[0].is_symlink() or role_of(folders[0].name):
                return top, folders
            top = folders[0]

    def _clips_by_role(self, named: dict[str, list[Source]]) -> dict[str, Corpus]:
        """Folders of audio with text files, such as train/ and test/."""
        top, folders = self._unwrapped
        used = {parent for one in self._left for parent in (one.path, *one.path.parents)}
        paths = defaultdict(list)
        for path in folders:
            # Beside a manifest of its set, such a folder is where that manifest's audio lies.
            if (role := role_of(path.name)) and path not in used:
                places = {top / one.set_name for one in named[role]}
                if places <= used and not any(p.is_file() or is_plain_role(p.name) for p in places):
                    paths[role].append(path)
        if not (named["train"] or "train" in paths):
            return {}
        found, rest = self._read_clips(paths)
        texts = [corpus.tables["text"] for corpus in found.values() if "text" in corpus.tables]
        if any(text and all(map(is_plain_role, text.values())) for text in texts):
            return {}  # The folders are named for words that people said.
        for role, corpus in list(found.items()):
            names = shown([path.name for path in paths[role]])
            if "text" in corpus.tables or (corpus.tables and not self._left and not texts):
                logger.info(f"The corpus's own {role} set: {names}")
            else:
                del found[role]
        if "train" in found:
            taken = [path for own in paths.values() for path in own] + list(used & set(folders))
            self._clips_in_no_set = rest or self._clips_outside(top, taken)
        return found

    def _read_clips(self, paths: dict[str, list[Path]]) -> tuple[dict[str, Corpus], Corpus | None]:
        """Each set's folders. If transcripts lie outside those, the clips there are read too."""
        found = {role: read_folders(own, self._skip) for role, own in paths.items()}
        if self._left or all(map(_is_transcribed, found.values())):
            return found, None
        parts, rest = read_parts(self._top, paths, self._skip)
        # A folder that is also reached through a link is read only once there.
        is_whole = all(parts[role].tables for role in found if found[role].tables)
        if is_whole and _transcripts_in(parts) > _transcripts_in(found):
            return parts, rest
        if not any("text" in corpus.tables for corpus in found.values()):
            name_unread_files(self._top, self._skip)
        return found, None

    def _take_unnamed(self, sources: list[Source]) -> None:
        """The training set, or the only one, where no name says which that is."""
        sources = [one for one in sources if not one.is_replaced]
        near = [one for one in sources if not one.depth]
        if not near and "text" in self._all_clips.tables:
            self._sets["train"] = self._all_clips
        elif sources:
            first = near or sources
            if len(sets := list({one.series: one for one in first}.values())) > 1:
                _require_readable(first)
                raise UserError(
                    f"{self._top} holds {len(sets)} data sets ({_names(sets)}). Name one of "
                    "them, or its folder; list several in data.corpora; or call them train, valid "
                    "and test, and use --split."
                )
            if len(first) > 1:
                logger.info(f"Read as one set: {_names(first)}")
            self._take("train", first, [one for one in sources if one.series == first[0].series])
        elif self._sets:
            raise UserError(
                f"{self._top} has {' and '.join(self._sets)} sets, but none to train on."
            )
        else:
            self._sets["train"] = self._without_transcripts()
        if len(self._sets) > 1:  # A list of everything holds the test set too.
            name = _names(sources) or self._top.name
            self._sets["train"] = self._sets.without_known(self._sets.pop("train"), name)

    def _without_transcripts(self) -> Corpus:
        # A table that was passed over probably holds the transcripts: say what is wrong with it.
        for one in self._not_manifests:
            is_backup = is_shard(one.path.name) and self._all_clips.tables
            is_table = one.format != "other JSON" and one.path.suffix != ".txt" and not is_backup
            if is_table and not one.depth:
                return read_sources([one])
        if self._all_clips.tables:
            if self._outputs:  # Otherwise the clips may be there to be transcribed.
                name_unread_files(self._top, self._skip)
            return self._all_clips
        if table_names(self._top):
            return read_sources([Source(self._top, "kaldi")])
        if archives := [one for one in self._not_manifests if one.format == "archive"]:
            return read_sources(archives[:1])  # It says what they lack.
        raise UserError(
            f"{self._top} holds no wav.scp, no manifest and no audio "
            f"({', '.join(AUDIO_SUFFIXES[:6])})."
        )

    def _take(self, role: str, first: list[Source], sources: list[Source]) -> None:
        """`first` make the set, and the rest of `sources` add what is new in them."""
        if first[0].format == "samples":  # Only so are their copies of one another found.
            first = first + [one for one in _without(sources, first) if one.format == "samples"]
        first = _one_format_each(first)
        self._manifests[role] = first[0]
        for group in (first, *_in_series(_without(sources, first))):
            self._sets.join(role, read_sources(group), _names(group), group[0].has_ids)
        self._left = _without(self._left, sources)

    def _pass_over(self, sources: list[Source], what: str) -> None:
        if sources:
            logger.info(f"Not read, as they are {what}: {_names(sources)}")
            self._left = _without(self._left, sources)

    def _list_the_rest(self) -> None:
        lists = [one for one in self._left if _COMMON_VOICE_LISTS.fullmatch("/".join(one.below))]
        if not any("validated" in "/".join(one.below) for one in lists):
            lists = [one for one in lists if not is_shard(one.path.name)]
        self._pass_over(lists, "Common Voice's lists beside its sets")
        inside = [
            one for one in self._left if any(map(is_kaldi_dir, one.path.parents[: len(one.below)]))
        ]
        self._pass_over(inside, "inside a Kaldi directory, whose own tables count")
        if "text" in self._clips_in_no_set.tables:
            self._sets.leave_out(self._clips_in_no_set, self._top.name, "its folder is in no set")
        for group in _in_series(self._left):
            name, has_ids = _names(group), group[0].has_ids or group[0].is_replaced
            try:
                corpus = read_sources(group)
            except UserError as error:
                logger.warning(f"{name} is in no set, and its rows cannot be listed: {error}")
            else:
                self._sets.leave_out(corpus, name, "its manifest is in no set", has_ids)

    def _name_unused_folders(self) -> None:
        top, folders = self._unwrapped
        start = os.path.join(os.path.abspath(top), "")
        used = {
            path.removeprefix(start).partition("/")[0]
            for corpus in (*self._sets.values(), self._clips_in_no_set)
            for path in corpus.tables.get("wav.scp", {}).values()
            if path.startswith(start)
        }

        def has_audio(folder: Path) -> bool:
            found = files_below(str(folder), self._skip, lambda name: name.endswith(AUDIO_SUFFIXES))
            return next(found, None) is not None

        if names := [path.name for path in folders if path.name not in used and has_audio(path)]:
            logger.info(f"No set names a file of audio in these folders: {shown(names)}")

    def _join_side_tables(self) -> None:
        if self._top.is_dir():
            tops = list(dict.fromkeys([self._top, self._unwrapped[0]]))
            of_clips = self._sets.keys() - self._manifests
            used = join_side_tables(self._sets, tops, self._not_manifests, of_clips)
            self._not_manifests = [one for one in self._not_manifests if one.path not in used]
        elif os.access(self._top.parent, os.R_OK):
            manifests, others = tables_beside(self._top.parent, self._named_files)
            used = join_side_tables(self._sets, [self._top.parent], others, ())
            if unread := [one for one in manifests + others if one.path not in used]:
                logger.info(f"Not read, beside {self._top.name}: {_names(unread)}")

    def _finish(self) -> dict[str, Corpus]:
        self._list_the_rest()
        require_chosen_columns(self._top)
        moved = MovedAudio(self._top, self._skip)
        if self._top.is_dir():
            for role, manifest in self._manifests.items():
                moved.find(self._sets[role], manifest.role, "/".join(manifest.below))
            if "wav.scp" in self._sets["train"].tables:
                self._name_unused_folders()
        if self._with_side_tables:
            self._join_side_tables()
        # A tar of audio alone is read through the manifest that points into it.
        others = [one for one in self._not_manifests if one.format != "audio"]
        if others := [one for one in others if os.path.abspath(one.path) not in moved.tars]:
            logger.info(f"Not read, as they are no manifests of a known kind: {_names(others)}")
        self._sets["train"].rejected += self._sets.listed
        name_alike(list(self._sets.values()))
        return dict(self._sets)


def _is_transcribed(corpus: Corpus) -> bool:
    return len(corpus.tables.get("text", ())) == len(corpus.ids())


def _transcripts_in(sets: dict[str, Corpus]) -> tuple[int, int]:
    """Those that are used, and those that are listed."""
    used = sum(len(corpus.tables.get("text", ())) for corpus in sets.values())
    return used, sum(len(corpus.rejected) for corpus in sets.values())


def _names(sources: list[Source]) -> str:
    return shown(["/".join(one.below) or "." for one in sources])


def _without(sources: list[Source], others: list[Source]) -> list[Source]:
    return list(filterfalse(set(others).__contains__, sources))


def _require_readable(sources: Iterable[Source]) -> None:
    """A damaged manifest may be the one that has the others' transcripts: name its fault."""
    for one in sources:
        if one.format == "unreadable" and one.path.suffix != ".txt":
            format_of(one.path)


def _is_tar(source: Source) -> bool:
    return source.path.name.lower().endswith(TARS)


def _gzipped_copies(sources: list[Source]) -> list[Source]:
    copies = gzipped_names(one.path for one in sources)
    return [one for one in sources if one.path in copies]


def _is_text_alone(source: Source) -> bool:
    return source.format == "kaldi" and table_names(source.path) == ["text"]


def _lists_audio(source: Source) -> bool:
    return source.format != "kaldi" or "wav.scp" in table_names(source.path)


def _one_format_each(sources: list[Source]) -> list[Source]:
    """Of train.csv and train.jsonl, the first: they may be the same rows under other ids."""
    first: dict[tuple[Path, str], Source] = {}
    for one in sources:
        first.setdefault((one.path.parent, stem_of(one.path.name)), one)
    return list(first.values())


def _in_series(sources: Iterable[Source]) -> Iterable[list[Source]]:
    groups = defaultdict(list)
    for one in sources:
        groups[one.series, one.format, one.path if one.has_ids else None].append(one)
    return groups.values()


def _priority(one: Source) -> tuple[int, bool, int]:
    """The sources of the lowest make a set, and others only add to it."""
    return one.below.index(one.set_name), not is_plain_role(one.set_name), len(one.below)
