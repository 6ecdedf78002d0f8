"""Files such as test.txt and testing_list.txt, which name a set's clips, one on each line."""

import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import chain, groupby
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import MARKS_TABLE, plain_label
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.listing import clip_name, paths_in
from speechlm.formats.readers.entries import joined_marks
from speechlm.formats.readers.names import ROLES, role_of
from speechlm.formats.spool import Row, key_of, ordered
from speechlm.text_files import read_lines

logger = logging.getLogger(__name__)

_LIST = re.compile(
    f"({'|'.join(word.pattern for word in ROLES.values())})"
    r"([._-](list|set|split|ids?|files?|utts?|speakers?|spks?))*\.(txt|lst|list)",
    re.IGNORECASE,
)
_FOLDERS = "", "split", "splits", "lists"
_KINDS = "id", "folder and name", "name", "speaker"


def mark_from_lists(corpus: Corpus, tops: Iterable[Path]) -> list[Path]:
    """Give it the marks of the lists in these folders, unless it has some. Returns those lists."""
    folders = (top / name for top in dict.fromkeys(tops) for name in _FOLDERS)
    paths = [path for one in folders if one.is_dir() for path in paths_in(one, _LIST.fullmatch)]
    if MARKS_TABLE in corpus.tables or all(role_of(path.name) == "train" for path in paths):
        return []
    index = cache(lambda kind: DiskTable(_index(corpus, kind)))
    lists = {path: ids for path in dict.fromkeys(paths) if (ids := _ids_in(path, index))}
    if lists:
        marks = ((key, role_of(path.name)) for path, ids in lists.items() for key in ids)
        blanks = ((key, "") for key in corpus.ids())
        corpus.tables[MARKS_TABLE] = joined_marks(ordered(chain(blanks, marks)))
    return list(lists)


def _ids_in(path: Path, index: Callable[[str], DiskTable]) -> DiskSet | None:
    """None if under half of its lines fit, or if it is the transcript of a test.wav."""
    if paths_in(path.parent, lambda name: clip_name(name) == path.stem.casefold() != name):
        return None
    try:
        lines = DiskSet.of(line for _, line in read_lines(path))
    except UserError as error:
        logger.warning(f"If it names the clips of a set, they are not held out: {error}")
        return None
    counts = {kind: sum(_spelt(line, kind) in index(kind) for line in lines) for kind in _KINDS}
    kind = max(_KINDS, key=counts.__getitem__)
    if not lines or 2 * counts[kind] < len(lines):
        return None
    logger.info(f"{path.name} names the {role_of(path.name)} set, by {kind}.")
    if unfit := len(lines) - counts[kind]:
        line = next(line for line in lines if _spelt(line, kind) not in index(kind))
        logger.warning(f"{path}: {unfit} line(s), such as {line[:80]!r}, fit no clip or several.")
    return DiskSet.of(key for line in lines for key in index(kind).get(_spelt(line, kind), ()))


def _spelt(name: str, kind: str) -> str:
    name = unicodedata.normalize("NFC", name)
    if kind in ("id", "speaker"):
        return name if kind == "id" else plain_label(name)
    *folders, last = name.replace("\\", "/").split("/")
    return "/".join([*folders[-1:], clip_name(last)]) if kind != "name" else clip_name(last)


def _index(corpus: Corpus, kind: str) -> Iterator[Row]:
    """Each name with its utterances. A name that two files have stands for neither."""

    def rows() -> Iterator[Row]:
        for key in corpus.ids():
            if kind in ("id", "speaker"):
                yield _spelt(key if kind == "id" else corpus.speaker(key), kind), "", key
            elif location := corpus.heard_in(key):
                yield _spelt(location, kind), location, key

    for name, group in groupby(ordered(rows()), key_of):
        own = list(group)
        if len({location for _, location, _ in own}) == 1:
            yield name, [key for *_, key in own]
