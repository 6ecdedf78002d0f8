"""A series of JSON objects: one on each line, or all in one document."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from speechlm.errors import UserError, reworded
from speechlm.text_files import json_object, parse_json, read_lines, read_text

Record = dict[str, Any]


def read_records(path: Path) -> Iterator[tuple[int, Record]]:
    """Each object with its line; or with its number, if the file is one JSON document."""
    head = [line for _, line in islice(read_lines(path), 2)]
    if not head:
        return
    records: Iterator[tuple[int, Any]]
    if len(head) == 2 and head[0].startswith("{") and (head[0][-1] == "}" or head[1][0] == "{"):
        records = ((n, parse_json(line, f"{path}:{n}")) for n, line in read_lines(path))
    else:
        records = enumerate(_items(path), 1)
    for position, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{path}:{position}: expected a JSON object, not {str(record)[:40]}.")
        yield position, record


def records_by_line(path: Path) -> Iterator[tuple[int, Record]]:
    """The same, but each object of a JSON list has the line on which it begins."""
    is_list = any(line.startswith("[") for _, line in islice(read_lines(path), 1))
    lines = _first_lines(path) if is_list else None
    for position, record in read_records(path):
        yield next(lines) if lines else position, record


def _first_lines(path: Path) -> Iterator[int]:
    """Of the items of a list of objects that is known to be well formed."""
    text, decoder = read_text(path), json.JSONDecoder(strict=False)
    line, start, end = 1, 0, 0
    while (following := text.find("{", end)) >= 0:
        line, start = line + text.count("\n", start, following), following
        yield line
        end = decoder.raw_decode(text, start)[1]


def _items(path: Path) -> list[Any]:
    outermost: list[tuple[str, Any]] = []

    def make_object(pairs: list[tuple[str, Any]]) -> Record:
        nonlocal outermost
        json_object(outermost)  # It was an inner one.
        outermost = pairs  # Two records may have one id.
        return dict(pairs)

    document = parse_json(read_text(path), str(path), make_object)
    if isinstance(document, dict) and document:
        values = [value for _, value in outermost]
        if all(isinstance(value, dict) for value in values):  # Keyed by id, as in SpeechBrain.
            return [{"id": key, **value} for key, value in outermost]
        if len(values) == 1 and isinstance(values[0], list) and not _are_turns(values[0]):
            return values[0]  # {"data": [...]}
    with reworded(f"{path}: "):
        json_object(outermost)
    return document if isinstance(document, list) else [document]


def _are_turns(items: list[Any]) -> bool:
    """Then the document is one conversation, as the last shard of many may be."""
    shapes = {"role", "content"}, {"from", "value"}
    return any(isinstance(one, dict) and one.keys() >= keys for one in items[:1] for keys in shapes)
