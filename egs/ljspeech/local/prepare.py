"""Make Kaldi directories of LJ Speech, whole or in part, from its normalised transcripts."""

import logging
import re
from pathlib import Path

from speechlm.bin.cli import run
from speechlm.bin.data_script import data_script_parser, list_dropped, positive
from speechlm.errors import UserError
from speechlm.formats.datadir import write_data_dir
from speechlm.formats.download import Archive, fetch
from speechlm.storage import digest
from speechlm.text_files import read_lines

logger = logging.getLogger("speechlm.ljspeech")

RELEASE = Archive(
    "https://data.keithito.com/data/speech/LJSpeech-1.1.tar.bz2",
    "sha256:be1a30453f28eb8dd26af4101ae40cbf2c50413b1bb21936cbcdc6fae3de8aa5",
)
SPEAKER = "ljspeech"
MOST_HELD_OUT = 250
"""Valid and test each get a tenth of the clips, up to this many."""


def find_metadata(corpus: Path) -> Path:
    for path in [corpus / "metadata.csv", *sorted(corpus.glob("LJSpeech*/metadata.csv"))]:
        if path.is_file():
            return path
    raise UserError(f"{corpus} holds no metadata.csv. Give --corpus the folder LJSpeech-1.1.")


def read_transcripts(metadata: Path) -> dict[str, str]:
    """Despite its name the file is not CSV: quotation marks in it belong to the text."""
    transcripts = {}
    first_line: dict[str, int] = {}
    for number, line in read_lines(metadata):
        fields = [field.strip() for field in line.split("|")]
        if len(fields) != 3 or not re.fullmatch(r"[\w.-]+", fields[0]) or not fields[2]:
            raise UserError(
                f"{metadata}:{number}: the line is not `id|text|normalised text` ({line[:60]!r}). "
                "Correct or delete it."
            )
        key = fields[0]
        if first_line.setdefault(key, number) != number:
            raise UserError(
                f"{metadata}:{number}: the id {key!r} is already used on line {first_line[key]}. "
                "Delete one of the two."
            )
        transcripts[key] = " ".join(fields[2].lower().split())
    return transcripts


def split(transcripts: dict[str, str], seed: int) -> dict[str, list[str]]:
    """Clips with the same text stay together, so that no held-out sentence is trained on."""
    sentences = sorted(set(transcripts.values()), key=lambda text: digest([seed, text]))
    size = min(max(len(sentences) // 10, 1), MOST_HELD_OUT)
    held_out = dict.fromkeys(sentences[:size], "test")
    held_out |= dict.fromkeys(sentences[size : 2 * size], "valid")
    sets: dict[str, list[str]] = {"train": [], "valid": [], "test": []}
    for key, text in transcripts.items():
        sets[held_out.get(text, "train")].append(key)
    return sets


def main() -> None:
    parser = data_script_parser(__doc__)
    parser.add_argument("--seed", type=positive, default=1, help="chooses the split [1]")
    args = parser.parse()
    metadata = find_metadata(args.corpus or fetch(RELEASE, args.store))
    transcripts = read_transcripts(metadata)
    wavs = {key: metadata.parent / "wavs" / f"{key}.wav" for key in transcripts}
    missing = [key for key, path in wavs.items() if not path.is_file()]
    list_dropped(args.store, [[key, f"no audio ({wavs[key]})"] for key in missing])
    for key in missing:
        del transcripts[key]
    sets = split(transcripts, args.seed)
    if not all(sets.values()):
        raise UserError(
            f"{metadata} has too few sentences with audio in {metadata.parent / 'wavs'}: train, "
            "valid and test need at least one each. Give --corpus a larger part of LJ Speech."
        )
    for name, keys in sets.items():
        tables = {
            "wav.scp": {key: str(wavs[key]) for key in keys},
            "text": {key: transcripts[key] for key in keys},
            "utt2spk": dict.fromkeys(keys, SPEAKER),
        }
        write_data_dir(args.out / name, tables)
        logger.info(f"{name}: {len(keys)} clips")


if __name__ == "__main__":
    run(main)
