"""NeMo's tarred sets: a row's `shard_id` says which `audio_N.tar` holds its file."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from posixpath import splitext

from speechlm.formats.audio import AudioError
from speechlm.formats.audio.locations import TARS
from speechlm.formats.listing import paths_in
from speechlm.formats.readers.field_names import column_of, free_name
from speechlm.formats.readers.fields import Cells
from speechlm.formats.readers.tars import audio_by_name
from speechlm.formats.spool import key_of, ordered
from speechlm.text_files import note_input

_TAR = re.compile(rf"[^.].*[_-]([0-9]{{1,9}})({'|'.join(map(re.escape, TARS))})", re.IGNORECASE)
# Several rows of one file are told apart like this.
_REPEAT = re.compile(r"-sub[0-9]+$")


def in_tars(manifest: Path, rows: Iterable[Cells]) -> Iterator[Cells]:
    """The tars lie beside the manifest, or beside its folder `sharded_manifests`."""
    folder = manifest.absolute().parent
    folder = folder.parent if folder.name == "sharded_manifests" else folder
    note_input(folder)
    tars = {
        str(int(match[1])): path
        for path in reversed(paths_in(folder, _TAR.fullmatch))  # So a.tar wins over a.tar.gz.
        if (match := _TAR.fullmatch(path.name))
    }
    if not tars:  # They have been unpacked.
        yield from rows
        return
    by_shard = ordered((_shard_of(row), row) for row in rows)
    for shard, own in groupby(by_shard, key_of):
        clips, fault = audio_by_name(tars[shard]) if shard in tars else ({}, None)
        for _, (place, position, names, values) in own:
            row = dict(zip(names, values, strict=True))
            row.pop("shard_id", None)
            if column := column_of("audio", names):
                name = str(row[column])
                stem, suffix = splitext(name)
                absent = AudioError(f"its shard does not hold it ({name!r}, shard {shard[:20]})")
                found = clips.get(stem) or clips.get(_REPEAT.sub("", stem), [])
                exact = [one for one in found if splitext(one[0])[1] == suffix] or found
                row[column] = exact[-1][1] if exact else fault or absent
                row |= {} if column_of("id", names) else {free_name("id"): stem}
            yield place, position, tuple(row), list(row.values())


def _shard_of(row: Cells) -> str:
    """Its number, which pandas may have written as 1.0."""
    return str(dict(zip(*row[2:], strict=True)).get("shard_id")).removesuffix(".0")
