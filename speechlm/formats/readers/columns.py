"""A manifest's other columns, such as a prompt or an emotion, as tables that a task can name."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import MARKS_TABLE, known_modality, may_be_blank
from speechlm.formats.disk_table import DiskTable
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.formats.spool import Spool

MAX_COLUMNS = 100

Columns = tuple[tuple[str, str], ...]
"""Names with their values. A blank cell is left out."""

_QUESTION = re.compile(r"prompt|question|instruction|task|t(ar)?ge?t.?lang", re.IGNORECASE)
_TEXT = re.compile(
    r"(.+_)?(text|transcript(ion)?|sentence|translation|prompt|question|instruction|answer"
    r"|response|caption|summary|description|context)s?(_(?!id$|lang|domain|type|len).+)?"
)
_LABEL = re.compile(r"(.+_)?(id|label|class|category|emotion|intent|gender|accents?|dialect)")


def cells_of(name: str, value: Any) -> Iterator[tuple[str, str]]:
    """A value as text. An object of plain values gives a column for each."""
    if isinstance(value, dict) and not any(isinstance(v, dict | list) for v in value.values()):
        for key, inner in value.items():
            yield from cells_of(f"{name}.{key}", inner)
    elif value is not None and value != []:
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        if text := text.replace("\0", " ").strip():
            yield name, text


def question_in(columns: Columns) -> Columns:
    """The cells that make another utterance of the same audio."""
    return tuple(sorted(cell for cell in columns if _QUESTION.search(cell[0])))


def tables_of(rows: Spool, names: Iterable[str]) -> tuple[dict[str, DiskTable], dict[str, str]]:
    """From rows of (id, `Columns`): the tables, and what became of each column."""
    spellings: dict[str, list[str]] = {}
    for name in names:
        word = re.sub(r"[\W_]+", "_", name.lower()).strip("_")[:40] or "unnamed"
        spellings.setdefault(word, []).append(name)
    tables: dict[str, DiskTable] = {}
    fates: dict[str, str] = {}
    for word, own in spellings.items():
        # Shards may spell one column in two ways; two columns of one row are not the same.
        apart = len(own) > 1 and any(len(dict(cells).keys() & own) > 1 for _, cells in rows)
        for number, group in enumerate([[name] for name in own] if apart else [own], 1):
            table = DiskTable(
                (key, next((value for name, value in cells if name in group), ""))
                for key, cells in rows
            )
            name = _table_name(word if number == 1 else f"{word}_{number}", table)
            if not name.endswith(".scp"):
                table = DiskTable((key, " ".join(value.split())) for key, value in table.items())
            tables[name] = table
            fates |= dict.fromkeys(group, name)
    return tables, fates


def _table_name(word: str, table: Mapping[str, str]) -> str:
    if word == "src_text":  # The built-in translation tasks name it.
        return word
    if _holds_audio(table) and word != "wav" and known_modality(f"{word}.scp"):
        return f"{word}.scp"
    is_text = _TEXT.fullmatch(word) or (
        not _LABEL.fullmatch(word) and any(map(_is_prose, table.values()))
    )
    kind, prefix = ("text", "text.") if is_text else ("label", "utt2")
    name = prefix + word
    if (
        known_modality(name) == kind
        and may_be_blank(name)
        and name not in ("utt2lang", MARKS_TABLE)
    ):
        return name
    return f"{prefix}column_{word}"


def _holds_audio(table: Mapping[str, str]) -> bool:
    """A file's name may be a mere note of where a clip came from."""
    paths = table.values()
    return all(path.lower().endswith(AUDIO_SUFFIXES) for path in paths) and (
        2 * sum(os.path.isabs(path) and os.path.isfile(path) for path in paths) > len(table)
    )


def _is_prose(value: str) -> bool:
    return len(value.split(None, 2)) > 2 or (len(value) > 10 and not value.isascii())


def name_alike(corpora: list[Corpus]) -> None:
    """A column that holds sentences in one manifest is text in the others too."""
    texts = {name for corpus in corpora for name in corpus.fates.values() if name[:5] == "text."}
    for corpus in corpora:
        for column, name in corpus.fates.items():
            if (text := name.replace("utt2", "text.", 1)) in texts and text != name:
                if name in corpus.tables:
                    corpus.tables[text] = corpus.tables.pop(name)
                corpus.fates[column] = text
