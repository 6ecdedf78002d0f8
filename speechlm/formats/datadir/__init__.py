"""A Kaldi data directory: tables keyed by utterance, whose names say what they hold."""

import math
import re
import unicodedata
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Literal

from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.datadir.tables import sorted_rows, write_table
from speechlm.formats.listing import paths_in
from speechlm.formats.spool import key_of, ordered, spilling_near
from speechlm.storage import staged

Modality = Literal["audio", "text", "label", "dialogue"]

DIALOGUE_FILE = "dialogue.jsonl"
# Stage 2 spreads it over a table of each dialogue's turns, and one for each modality.
TURNS_TABLE, TEXT_TURNS, AUDIO_TURNS = "dialogue", "dialogue_text", "dialogue.scp"
MARKS_TABLE = "utt2split"
"""The set that a manifest gives for each utterance."""
ORIGINALS_TABLE = "utt2uniq"
"""As in Kaldi, the copies of an utterance have one value here."""
UNKNOWN_SPEAKER = "unknown_speaker"
"""The one label of all utterances whose speaker in utt2spk is their own id."""
DERIVED_TABLE = re.compile(r"(feats|cmvn|vad)\.scp|(utt|reco)2(dur|num_\w+)")

_NAMES: dict[Modality, str] = {
    "dialogue": re.escape(DIALOGUE_FILE),
    "audio": r"(?!(feats|cmvn|vad)\.scp$).+\.scp",
    "text": r"text|text\..+|.+_text",
    "label": r"utt2(?!dur$|num_).+",
}
# As Kaldi and ESPnet begin a copy's id, after any corpus's name; and as Lhotse ends it.
_PERTURBED = re.compile(r"\bsp\d\.\d+-|(_[stv]p\d\.\d+)+$")
_LEFTOVER = re.compile(r"\..*|.*(~|\.(bak|backup|old|orig|tmp|swp))")


def known_modality(file_name: str) -> Modality | None:
    if "/" in file_name or _LEFTOVER.fullmatch(file_name):
        return None
    return next((kind for kind, name in _NAMES.items() if re.fullmatch(name, file_name)), None)


def may_be_blank(file_name: str) -> bool:
    """Whether a line with an id alone means "none", and is no fault unless a task needs it."""
    return re.fullmatch(r"text\.(?![0-9]+$).+|utt2(?!spk$).+", file_name) is not None


def is_optional_audio(file_name: str, table: Mapping[str, str]) -> bool:
    """Whether a blank means "none" in a table of further clips: at most half its lines have one."""
    is_further = file_name != "wav.scp" and file_name.endswith(".scp")
    return is_further and 0 < 2 * sum(map(bool, table.values())) <= len(table)


def plain_label(label: str) -> str:
    """What `Ann Lee` and `ann_lee` have in common, or 7, 07 and pandas's 7.0."""
    plain = re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", label).casefold())
    return number[1] if (number := re.fullmatch(r"0*([0-9]+)(\.0+)?", plain)) else plain


def original_of(key: str, originals: Mapping[str, str]) -> str:
    """The same for an utterance and its copies: by utt2uniq, or else the id without its speed."""
    return originals.get(key) or _PERTURBED.sub("", key)


def modality_of(file_name: str) -> Modality:
    if modality := known_modality(file_name):
        return modality
    raise UserError(
        f"{file_name!r} is not the name of a data table. The name gives the kind: *.scp is audio "
        "(but not feats.scp, cmvn.scp or vad.scp); text, text.* and *_text are text; utt2* is a "
        f"label (but not utt2dur or utt2num_*); {DIALOGUE_FILE} holds dialogues."
    )


def table_names(directory: Path) -> list[str]:
    """The tables in a directory, wav.scp and text first. Backups and other files are not."""
    if not directory.is_dir():
        raise UserError(f"{directory} is not a folder. Name a Kaldi data directory.")
    names = [path.name for path in paths_in(directory, known_modality) if not path.is_dir()]
    return sorted(names, key=lambda name: (name != "wav.scp", name != "text", name))


def has_segments(directory: Path, name: str) -> bool:
    return name == "wav.scp" and (directory / "segments").exists()


def recording_of(segment: str) -> str:
    return fields[0] if (fields := segment.split(None, 1)) else ""


def parse_segment(value: str, recordings: Mapping[str, str]) -> AudioSource:
    """Read "recording start end [channel]". An end of -1 is the end of the recording."""
    fields = value.split()
    try:
        start, end = map(float, fields[1:3])
        channel = int(fields[3]) if len(fields) > 3 else None
        if len(fields) > 4 or not math.isfinite(start + end):
            raise ValueError
    except ValueError:
        raise AudioError(
            f"the segment is not `id recording start end` ({value[:100]!r}; "
            "times are in seconds, with a decimal point)"
        ) from None
    if fields[0] not in recordings:
        raise AudioError(
            f"the segment names an unknown recording ({fields[0]!r} is not in wav.scp)"
        )
    return AudioSource(recordings[fields[0]], start, None if end == -1 else end, channel)


def format_segment(recording: str, source: tuple[str, float, float | None, int | None]) -> str:
    """`source` is an `AudioSource`, or its fields."""
    _, start, end, channel = source
    times = f"{round(start, 7)} {-1 if end is None else round(end, 7)}"
    return f"{recording} {times}" if channel is None else f"{recording} {times} {channel}"


def write_data_dir(directory: Path, tables: Mapping[str, Mapping[str, str]]) -> None:
    """Write each table under its file name, and spk2utt if there is an utt2spk."""
    directory.mkdir(parents=True, exist_ok=True)
    for name, table in tables.items():
        write_table(directory / name, table)
    if "utt2spk" in tables:
        with spilling_near(directory):
            _write_spk2utt(directory / "spk2utt", tables["utt2spk"])


def _write_spk2utt(path: Path, utt2spk: Mapping[str, str]) -> None:
    rows = ordered(("_".join(speaker.split()), key) for key, speaker in sorted_rows(utt2spk))
    with staged(path) as partial, partial.open("w", encoding="utf-8") as file:
        for speaker, own in groupby(rows, key_of):
            if speaker:  # Id by id, since one speaker may have them all.
                file.write(speaker)
                file.writelines(f" {key}" for _, key in own)
                file.write("\n")
