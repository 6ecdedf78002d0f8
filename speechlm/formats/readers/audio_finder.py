"""From the names of files in a manifest to their paths."""

import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio.locations import is_command, is_url, shard_of
from speechlm.formats.audio.resolver import Resolver
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.formats.readers.transcript_files import words_in
from speechlm.text_files import MAX_LINE_CHARACTERS, read_text

_PATH = re.compile(r"\S*[\d/\\]\S*")
_PLACEHOLDER = re.compile(r"^(\{data_(root|folder)\}|\$data_(root|folder))/")  # SpeechBrain's.


class AudioFinder:
    """Finds a manifest's audio: beside it, above it, or in the usual subfolders.

    The first names of the same `column` show where its paths start.
    """

    def __init__(self, manifest: Path | str, column: Sequence[str] = ()) -> None:
        folder = Path(os.path.abspath(manifest)).parent
        usual = [folder / name for name in ("clips", "wavs", "wav", "audio", "audios")]
        self._own = [folder, *filter(Path.is_dir, usual)]
        self._anywhere = Resolver([*self._own, *folder.parents, Path.cwd()])
        self._column = column

    @cached_property
    def _resolver(self) -> Resolver:
        names = (_PLACEHOLDER.sub("", name) for name in self._column)
        return self._anywhere.narrowed(names, _file, keep=len(self._own))

    def find(self, name: str) -> str | None:
        return _file(self._resolver, name)

    def names_text_file(self, cell: str) -> bool:
        """Someone may also say "notes.txt"."""
        has_suffix = cell.lower().endswith((".txt", ".lab"))
        return has_suffix and bool(_PATH.fullmatch(cell) or self._anywhere.find(cell))

    def read(self, name: str) -> str:
        """A text file that the manifest names."""
        if not ((path := self._resolver.find(name)) and os.path.isfile(path)):
            raise UserError(f"the transcript's file does not exist ({name})")
        return words_in(Path(path), read_text(Path(path), MAX_LINE_CHARACTERS))

    def locate(self, name: str) -> str:
        """The file's absolute path, or where it was expected. URLs and commands stay."""
        if is_command(name) or (name.startswith("/") and shard_of(name)):
            return name
        if found := self.find(name := _PLACEHOLDER.sub("", name)):
            return found
        return name if is_url(name) else os.path.join(self._own[0], name)


def _file(resolver: Resolver, name: str) -> str | None:
    if name.lower().endswith(AUDIO_SUFFIXES):
        return resolver.find(name)
    found = (resolver.find(name + suffix) for suffix in (*AUDIO_SUFFIXES, ""))
    return next((path for path in found if path and not os.path.isdir(path)), None)
