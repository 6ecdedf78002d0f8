"""Taking the maker's paths and names out of text that is meant to be shared."""

import getpass
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import regex

# A folder's name may hold spaces, but not after what ends a path: punctuation or an extension.
_FOLDER = r"""(?:[^/\s]|(?<![:,;'"|]|\.[a-z]\w{1,3}(?::\d+)?) ++(?=[^/\s'"~]))++/+"""
_FOLDERS_OF_A_PATH = regex.compile(rf"(?<![\w./<])(?:\.\.|~\w*)?/++(?=\S)(?:{_FOLDER})*")
_HIDDEN = "..."


def _own_names() -> set[str]:
    names = {socket.gethostname(), socket.gethostname().partition(".")[0]}
    with suppress(KeyError, OSError, RuntimeError):  # A container's user may have no name.
        names.add(getpass.getuser())
        names.add(Path.home().name)
    return names


class Redactor:
    """Names the given folders by their placeholders, and any other file by its own name alone."""

    def __init__(self, folders: Mapping[str, Path]) -> None:
        known = [(str(folder), name) for name, folder in folders.items() if folder.name]
        self._folders = sorted(known, key=lambda pair: -len(pair[0]))
        words = "|".join(map(re.escape, sorted(filter(None, _own_names()), key=len, reverse=True)))
        names = [rf"(?<![^\W_])(?:{words})(?![^\W_])"]
        if (workdir := folders.get("WORKDIR")) and (name := re.escape(workdir.name)):
            # Only as part of a path: it may be called `test` or `audio`.
            names.append(rf"(?<=/){name}(?![\w.-])|(?<![\w.-]){name}(?=/)")
        self._names = re.compile("|".join(names))

    def __call__(self, text: str) -> str:
        for folder, name in self._folders:
            text = re.sub(rf"(?<![\w.]){re.escape(folder)}(?![\w.-]| \w+/)", f"${name}", text)
        return self._names.sub(_HIDDEN, _FOLDERS_OF_A_PATH.sub(f"{_HIDDEN}/", text))

    def name(self, text: str) -> str:
        """An id or a setting, which stays as it is unless it is a path."""
        return self(text) if text.startswith(("/", "~", "../")) else text
