"""Which clip a transcript in another folder is for, where names such as 001.wav repeat."""

from collections import defaultdict
from collections.abc import Collection
from functools import cached_property
from os.path import basename, dirname

from speechlm.formats.spool import Spool, ordered


class ClipFolders:
    """txt/ann/ fits wav/ann/, since no clip lies below a `txt`. It does not fit wav/bob/."""

    def __init__(self, top: str, clips: Spool) -> None:
        self._top, self._clips = top.rstrip("/") + "/", clips

    def _names(self, folder: str) -> list[str]:
        return f"{folder}/".removeprefix(self._top).casefold().split("/")[:-1]

    @cached_property
    def _known(self) -> set[str]:
        folders = {dirname(path) for (path,) in self._clips}
        return {name for folder in folders for name in self._names(folder)}

    @cached_property
    def _clips_share_names(self) -> bool:
        return not ordered((basename(path),) for (path,) in self._clips).strictly_in_order

    def fitting(self, texts: set[str], clips: Collection[str]) -> dict[str, list[str]]:
        """Of one name: for each folder with a transcript, those with a clip that it may be for."""
        found = {folder: [folder] for folder in texts if folder in clips}
        if len(found) == len(texts):
            return found
        having: dict[str, list[str]] = defaultdict(list)  # Thousands may have a 001.wav.
        for folder in clips:
            for name in set(self._names(folder)):
                having[name].append(folder)
        by_names: dict[tuple[str, ...], list[str]] = {}
        for folder in texts - found.keys():
            names = tuple(filter(self._known.__contains__, self._names(folder)))
            if names not in by_names:
                fewest = min((having[name] for name in names), key=len, default=clips)
                own = [one for one in fewest if _has_in_order(self._names(one), names)]
                by_names[names] = own or ([] if self._clips_share_names else list(clips))
            found[folder] = by_names[names]
        return found


def _has_in_order(names: list[str], wanted: tuple[str, ...]) -> bool:
    rest = iter(names)
    return all(name in rest for name in wanted)
