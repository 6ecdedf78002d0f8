"""A file of ESPnet's, read key by key. A key that nothing has read stops the run."""

import difflib
import math
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from speechlm.config.schema import KeyPath, dotted, flattened
from speechlm.config.yaml_files import read_yaml
from speechlm.errors import UserError


def is_within(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)


class Source:
    """Its values by dotted key, each crossed off as it is used."""

    def __init__(self, path: Path, refusals: list[str]) -> None:
        """What cannot be honoured is added to `refusals`, so that one message tells it all."""
        document, lines = read_yaml(path)
        if not isinstance(document, dict):
            raise UserError(f"{path}:1: expected a mapping of keys to values.")
        self._path, self._refusals = path, refusals
        self._asked: set[str] = set()
        self._values = flattened(document)
        self._lines = {dotted(key): line for key, line in lines.items()}
        self.unused = {k: v for k, v in self._values.items() if v not in (None, "auto", {})}

    def place(self, key: str) -> str:
        return f"{self._path}:{self._lines.get(key, 1)}"

    def take(self, key: str, default: Any = None) -> Any:
        self._asked.add(key)
        return self.unused.pop(key, default)

    def take_count(self, key: str) -> int | None:
        value = self.take_number(key)
        if value is not None and (value < 1 or value % 1):
            raise UserError(f"{self.place(key)}: {key} is {value!r}; it must be 1 or more.")
        return None if value is None else int(value)

    def take_number(self, key: str) -> float | None:
        value = self.take(key)
        if value is not None and not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise UserError(f"{self.place(key)}: {key} is {value!r}; it must be a number from 0.")
        return value

    def choose(self, key: str, meanings: Mapping[Any, Any], remedy: str = "") -> Any:
        """What the key's value means here; None if it is absent. Other values are refused."""
        if (value := self.take(key)) is None:
            return None
        for known, meaning in meanings.items():
            if str(known).lower() == str(value).lower():
                return meaning
        self.refuse(key, remedy or f"speechlm has {', '.join(map(str, meanings))}.")
        return None

    def require(self, key: str, value: Any, remedy: str) -> None:
        self.choose(key, {value: None}, remedy)

    def refuse(self, key: str, remedy: str) -> None:
        self._refusals.append(f"{self.place(key)}: {key} is {self._values[key]!r}. {remedy}")

    def pass_over(self, *sections: str) -> None:
        self._asked.update(sections)
        self.unused = {k: v for k, v in self.unused.items() if not is_within(k, sections)}

    def refuse_unused(self, *sections: str) -> None:
        """All of it, if no section is named."""
        for key in [key for key in self.unused if not sections or is_within(key, sections)]:
            del self.unused[key]
            near = difflib.get_close_matches(key, self._asked, n=1, cutoff=0.85)
            hint = "".join(f" Did you mean {name!r}?" for name in near)
            self._refusals.append(f"{self.place(key)}: {key} has no counterpart.{hint}")


class Settings:
    """speechlm's settings as they are gathered, with the line that gave each."""

    def __init__(self, kept_defaults: Collection[str] = ()) -> None:
        self.plain: dict[str, Any] = {}
        self.places: dict[KeyPath, str] = {}
        self._kept_defaults = kept_defaults

    def set(self, key: str, value: Any, place: str | None = None) -> None:
        if value is None:
            return
        put(self.plain, key, value)
        if place is not None:
            self.places[tuple(key.split("."))] = place

    def imply(self, values: Mapping[str, Any]) -> None:
        """What ESPnet does where a file is silent. Call it before reading the file's own values."""
        for key, value in values.items():
            if key not in self._kept_defaults:
                self.set(key, value)

    def copy(self, source: Source, theirs: str, ours: str) -> None:
        self.set(ours, source.take(theirs), source.place(theirs))


def put(mapping: dict[str, Any], key: str, value: Any) -> None:
    *sections, last = key.split(".")
    for section in sections:
        mapping = mapping.setdefault(section, {})
    mapping[last] = value
