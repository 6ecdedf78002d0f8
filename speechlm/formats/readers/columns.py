"""A manifest's other columns, such as a prompt or an emotion, as tables that a task can name."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from speechlm.formats.audio.locations import parts_of, shard_of
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import MARKS_TABLE, known_modality, may_be_blank
from speechlm.formats.datadir.messages import names_clip
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.listing import UNREAD_SUFFIXES
from speechlm.formats.spool import Spool

logger = logging.getLogger(__name__)

MAX_COLUMNS = 100

_OWN_TABLES = {"utt2spk", "utt2lang", MARKS_TABLE}
_QUESTION = re.compile(r"prompt|question|query|instruction|task|t(ar)?ge?t.?lang", re.IGNORECASE)
_TEXT = re.compile(
    r"(.+_)?(text|transcript(ion)?|sentence|translation|prompt|question|instruction|answer"
    r"|response|caption|summary|description|context)s?(_(?!id$|lang|domain|type|len).+)?"
)
_LABEL = re.compile(r"(.+_)?(id|label|class|category|emotion|intent|gender|accents?|dialect)")
# Beside the audio, such a film often has no sound.
_PICTURES = re.compile(r"video|visual|(^|_)(lips?|mouth|faces?|roi)(_|$)")


def as_text(value: Any) -> str:
    if value is None or value == []:
        return ""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\0", " ").strip()


def cells_of(values: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """By name. An object of plain values gives a column for each."""
    cells = {}
    for name, value in values:
        own = {name: value}
        if isinstance(value, dict) and not any(isinstance(v, dict | list) for v in value.values()):
            own = {f"{name}.{key}": inner for key, inner in value.items()}
        for column, cell in own.items():
            while column in cells:
                column += "_"
            cells[column] = as_text(cell)
    return cells


def question_in(cells: Mapping[str, Any]) -> tuple[tuple[str, str], ...]:
    """The cells that make another utterance of the same audio."""
    return tuple(sorted(cell for cell in cells.items() if cell[1] and _QUESTION.search(cell[0])))


def is_content(name: str, cell: str) -> bool:
    """Whether a cell is a text or a clip, and no label."""
    is_clip = names_clip(cell) and all(map(os.path.isabs, parts_of(cell)))
    return is_clip or _is_text(_word_of(name), [cell])


def _word_of(name: str) -> str:
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")[:40] or "unnamed"


def _is_text(word: str, cells: Iterable[str]) -> bool:
    return bool(_TEXT.fullmatch(word)) or (not _LABEL.fullmatch(word) and any(map(is_prose, cells)))


def column_tables(rows: Spool) -> dict[str, DiskTable]:
    """A table for each column, from rows of (id, cells by name)."""
    has_value: dict[str, bool] = {}
    for _, cells in rows:
        if len(has_value) < 10 * MAX_COLUMNS:
            has_value |= {name: bool(cell or has_value.get(name)) for name, cell in cells.items()}
    names = [name for name in has_value if has_value[name]]
    fates = dict.fromkeys(has_value.keys() - names, "not kept, as it is empty")
    for name in names[MAX_COLUMNS : MAX_COLUMNS + 1]:
        fates[name] = f"not kept, nor any later one: the limit is {MAX_COLUMNS} columns"
    tables = {}
    for word, spellings in _by_word(names[:MAX_COLUMNS], rows):
        table = DiskTable(
            (key, next(filter(None, map(cells.get, spellings)), "")) for key, cells in rows
        )
        while (name := _table_name(word, table)) in tables:
            word += "_2"
        if not name.endswith(".scp"):
            table = DiskTable((key, " ".join(value.split())) for key, value in table.items())
        tables[name] = table
        fates |= dict.fromkeys(spellings, name)
    log_fates("Other columns", fates)
    return tables


def log_fates(title: str, fates: Mapping[str, str]) -> None:
    """Say what becomes of each column."""
    if fates:
        logger.info(
            f"{title}: " + ", ".join(f"{name!r} -> {fates[name]}" for name in sorted(fates))
        )


def _by_word(names: list[str], rows: Spool) -> list[tuple[str, list[str]]]:
    """Shards may spell one column in two ways; but two columns of one row are not the same."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        spellings.setdefault(_word_of(name), []).append(name)
    numbered = []
    for word, own in spellings.items():
        if len(own) > 1 and any(sum(bool(cells.get(n)) for n in own) > 1 for _, cells in rows):
            numbered += [(f"{word}_{number}", [name]) for number, name in enumerate(own[1:], 2)]
            del own[1:]
    return [*spellings.items(), *numbered]


def _table_name(word: str, table: Mapping[str, str]) -> str:
    if word == "src_text":  # The built-in translation tasks name it.
        return word
    may_be_audio = word != "wav" and not _PICTURES.search(word) and known_modality(f"{word}.scp")
    if may_be_audio and _holds_audio(table):
        return f"{word}.scp"
    kind, prefix = ("text", "text.") if _is_text(word, table.values()) else ("label", "utt2")
    name = prefix + word
    is_free = known_modality(name) == kind and may_be_blank(name) and name not in _OWN_TABLES
    return name if is_free else f"{prefix}column_{word}"


def _holds_audio(table: Mapping[str, str]) -> bool:
    """A file's name may be a mere note of where a clip came from."""
    if not all(map(names_clip, filter(None, table.values()))):
        return False
    there = Counter(all(map(_is_there, parts_of(cell))) for cell in table.values() if cell)
    return there[True] > there[False]


def _is_there(path: str) -> bool:
    is_read = os.path.isabs(path) and not path.lower().endswith(UNREAD_SUFFIXES)
    return bool(shard_of(path)) or (is_read and os.path.isfile(path))


def is_prose(value: str) -> bool:
    return len(value.split(None, 2)) > 2 or (len(value) > 10 and not value.isascii())


def name_alike(corpora: list[Corpus]) -> None:
    """A column that holds sentences in one manifest is text in the others too."""
    texts = {name for corpus in corpora for name in corpus.tables if name.startswith("text.")}
    for corpus in corpora:
        for text in sorted(texts - corpus.tables.keys()):
            if (label := text.replace("text.", "utt2", 1)) in corpus.tables.keys() - _OWN_TABLES:
                logger.info(f"{label} becomes {text}, as that column is text in another manifest.")
                corpus.tables[text] = corpus.tables.pop(label)
