"""Handing sources to their readers. Manifests that are read together count as one."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus, combine
from speechlm.formats.listing import MANIFEST_NAME, paths_in
from speechlm.formats.readers import kaldi, lhotse
from speechlm.formats.readers.entries import Entry, corpus_of_many
from speechlm.formats.readers.espnet import read_dataset_json
from speechlm.formats.readers.json_manifest import json_entries
from speechlm.formats.readers.kinds import kind_of_file, kind_or_unreadable
from speechlm.formats.readers.names import role_of, series_of
from speechlm.formats.readers.sources import Source
from speechlm.formats.readers.spreadsheet import spreadsheet_entries
from speechlm.text_files import note_input

KEYED: dict[str, Callable[[Path], Corpus]] = {
    "kaldi": kaldi.read_kaldi_dir,
    "index": kaldi.read_kaldi_index,
    "espnet": read_dataset_json,
    "dialogues": kaldi.read_dialogues,
}
"""The readers of the kinds that are tables by id already. The others are rows."""


def read_sources(sources: list[Source]) -> Corpus:
    def parts() -> Iterator[tuple[Path, Corpus]]:
        if rows := [one for one in sources if one.kind not in KEYED]:
            yield rows[0].path, corpus_of_many(_entries(rows))
        yield from ((one.path, KEYED[one.kind](one.path)) for one in sources if one.kind in KEYED)

    remaining = parts()
    head = list(islice(remaining, 2))
    return head[0][1] if len(head) == 1 else combine(chain(head, remaining))


def _entries(sources: list[Source]) -> Iterator[tuple[Path, Iterable[Entry]]]:
    kinds_in = cache(_kinds_in)
    supervisions = defaultdict(list)
    for source in sources:
        path = source.path
        match kind_of_file(path) if source.kind == "unreadable" else source.kind:
            case "cuts":
                yield path, lhotse.cut_entries(path)
            case "supervisions":
                recordings = _partners(path, "supervisions", "recordings", kinds_in(path.parent))
                if not recordings:
                    raise UserError(
                        f"{path} holds Lhotse supervisions. Put their recordings beside it."
                    )
                supervisions[recordings].append(path)
            case "recordings":
                kinds = kinds_in(path.parent)
                if spans := _partners(path, "recordings", "supervisions", kinds):
                    supervisions[_partners(spans[0], "supervisions", "recordings", kinds)] += spans
                else:
                    yield path, lhotse.recording_entries(path)
            case "records" | "other_json":
                yield path, json_entries(path)
            case "features":
                raise UserError(
                    f"{path} lists features or tokens, not audio. "
                    "Name the data they were made from."
                )
            case "spreadsheet" | "other":
                yield path, spreadsheet_entries(path)
    for recordings, paths in supervisions.items():
        yield from lhotse.supervision_entries(recordings, paths)


def _kinds_in(folder: Path) -> dict[Path, str]:
    note_input(folder)
    return {path: kind_or_unreadable(path) for path in paths_in(folder, MANIFEST_NAME.fullmatch)}


def _partners(path: Path, kind: str, wanted: str, kinds: dict[Path, str]) -> tuple[Path, ...]:
    """The supervisions that go with recordings, or the reverse, in all their shards."""
    namesake = series_of(path.name.replace(kind, wanted))
    alike = (other for other in kinds if kind in path.name and series_of(other.name) == namesake)
    if found := tuple(other for other in alike if kinds[other] in (wanted, "unreadable")):
        return found
    others = [other for other in kinds if kinds[other] == wanted]
    own = [other for other in others if role_of(other.name) == role_of(path.name)] or others
    if len({series_of(other.name) for other in own}) > 1:
        raise UserError(
            f"{path}: cannot tell which {wanted} go with it. Name the two files alike, as in "
            "recordings_train.jsonl.gz and supervisions_train.jsonl.gz."
        )
    return tuple(own)
