"""Finding the folder at which a relative path starts."""

import ntpath
import os
import shlex
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar
from unicodedata import normalize
from urllib.parse import unquote

from speechlm.formats.audio.locations import (
    EMBEDDED,
    files_named,
    is_command,
    is_mixture,
    is_url,
    split_archive,
)

_Row = TypeVar("_Row")
_FIRST_ROWS = 100
_AROUND_A_PATH = "\"'\u202a\u202c"  # Windows copies one with quotes, or with marks of direction.


def first_rows(rows: Iterable[_Row]) -> tuple[list[_Row], Iterator[_Row]]:
    """Those that show where a list's paths start, and then all of its rows, read only once."""
    rest = iter(rows)
    first = list(islice(rest, _FIRST_ROWS))
    return first, chain(first, rest)


class Resolver:
    """Makes locations independent of the working directory, trying `bases` in order."""

    def __init__(self, bases: Iterable[Path]) -> None:
        self._bases = list(dict.fromkeys(os.path.abspath(base) for base in bases))
        self._near: Resolver | None = None

    @classmethod
    def for_index(
        cls, directory: Path, root: Path | None = None, locations: Iterable[str] = ()
    ) -> "Resolver":
        """Kaldi's and ESPnet's paths start at the recipe: `root`, or a folder above the index."""
        resolver = cls([root or Path.cwd(), directory, *Path(os.path.abspath(directory)).parents])
        paths = (path for one in islice(locations, _FIRST_ROWS) for path in files_named(one))
        return resolver.narrowed(paths, cls.find)

    def narrowed(
        self, paths: Iterable[str], find: Callable[["Resolver", str], str | None], keep: int = 1
    ) -> "Resolver":
        """One that looks no further than where `paths` start, but in the first `keep` bases.

        So a missing file is not replaced by a namesake further up.
        """
        relative = {path for path in paths if path and not (path.startswith("/") or is_url(path))}
        if not relative:
            return self
        for count in range(keep, len(self._bases)):
            near = Resolver(map(Path, self._bases[:count]))
            # Fewer may be samples, copied there.
            if sum(bool(find(near, path)) for path in relative) > len(relative) / 10:
                result = Resolver(map(Path, self._bases))
                result._near = near
                return result
        return self

    def _bases_for(self, path: str) -> list[str]:
        """Joined lists may start the paths of each folder somewhere else."""
        near = self._near
        return near._bases if near and near.find(ntpath.dirname(path)) else self._bases

    def _usual_base(self, path: str) -> str | None:
        """Where the paths of that folder start, if the list has shown it."""
        bases = self._bases_for(path)
        return None if bases == self._bases else bases[-1]

    def find(self, path: str) -> str | None:
        """The absolute path of an existing file or folder, also as Windows or macOS give it."""
        bare = path.strip(_AROUND_A_PATH)
        retyped = os.path.expanduser(bare.removeprefix("file://").replace("\\", "/"))
        spellings = [path, retyped, *([unquote(retyped)] if bare.startswith("file://") else ())]
        if not (last := spellings[-1]).isascii():  # macOS stores é as two code points.
            folder, name = os.path.split(last)
            for form in "NFC", "NFD":
                spellings += normalize(form, last), os.path.join(folder, normalize(form, name))
        for spelling in dict.fromkeys(spellings):
            for base in [""] if os.path.isabs(spelling) else self._bases_for(spelling):
                if os.path.exists(candidate := os.path.join(base, spelling)):
                    # Dropping ".." by spelling alone goes astray after a symbolic link.
                    tidy = os.path.realpath if "/../" in candidate else os.path.normpath
                    return tidy(candidate)
        return None

    def resolve(self, location: str) -> str:
        if is_command(location):
            return self._anchor(location)
        path = split_archive(location)[0]
        if not path or path.startswith(("/", EMBEDDED)) or is_mixture(location):
            return location
        found = self.find(path)
        if found is None:
            if is_url(path):
                return location
            found = os.path.join(self._usual_base(path) or self._bases[0], path)
        return found + location.removeprefix(path)

    def _anchor(self, command: str) -> str:
        """Have a command that names relative paths run in the folder where they start."""
        if command.startswith("cd "):
            return command
        relative = [path for path in files_named(command) if not path.startswith("/")]
        found = (
            base
            for base in self._bases
            for path in relative
            if os.path.isfile(os.path.join(base, path)) and base in self._bases_for(path)
        )
        base = next(filter(None, chain(found, map(self._usual_base, relative))), None)
        return f"cd {shlex.quote(base)} && {command}" if base else command
