"""Make Kaldi directories of the Free Spoken Digit Dataset.

Beside wav.scp, text and utt2spk, each set gets three more audio tables: noisy.scp (the clip with
synthetic noise), source.scp (the same digit by another speaker) and prompt.scp (another digit by
the same speaker). Sources and prompts come from the clip's own set. The sets questions_train,
questions_valid and questions_test hold conversations about the same clips.
"""

import hashlib
import logging
import re
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from questions import write_questions

from speechlm.bin.cli import run
from speechlm.bin.data_script import data_script_parser, list_dropped
from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, load_audio_file, write_wav
from speechlm.formats.datadir import write_data_dir
from speechlm.formats.download import Archive, fetch
from speechlm.progress import Progress
from speechlm.storage import locked

logger = logging.getLogger("speechlm.fsdd")

RELEASE = Archive(
    "https://github.com/Jakobovski/free-spoken-digit-dataset/archive/v1.0.10.tar.gz",
    "sha256:1801eae019c063377d98f831d3f93574f259475df7332bb0e3d1b080fb5e6959",
    checked_files="*/recordings/*.wav",
)
WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
SAMPLE_RATE = 8000
FIRST_VALID_INDEX, FIRST_TRAIN_INDEX = 5, 8
SNR_RANGE_DB = (-5, 5)


class Clip(NamedTuple):
    speaker: str
    digit: int
    take: int
    path: Path

    @property
    def id(self) -> str:
        return f"{self.speaker}-{self.digit}-{self.take:02d}"

    @property
    def set_name(self) -> str:
        if self.take < FIRST_VALID_INDEX:
            return "test"
        return "valid" if self.take < FIRST_TRAIN_INDEX else "train"

    @property
    def facts(self) -> dict[str, str]:
        answers = {"digit": WORDS[self.digit], "parity": "odd" if self.digit % 2 else "even"}
        return {"id": self.id, "path": str(self.path), "speaker": self.speaker} | answers

    def rng(self, purpose: str) -> np.random.Generator:
        """Seeded by the clip, so that adding or removing others does not change its noise."""
        return np.random.default_rng(zlib.crc32(f"{purpose} {self.id}".encode()))


def find_clips(corpus: Path, dropped: list[list[str]]) -> list[Clip]:
    folder = min([*corpus.glob("recordings"), *corpus.glob("*/recordings")], default=corpus)
    clips: dict[str, Clip] = {}
    for path in sorted(folder.glob("[!.]*.[wW][aA][vV]")):
        if (name := re.fullmatch(r"([0-9])_(\S+)_([0-9]+)", path.stem)) is None:
            dropped.append([str(path), "not named DIGIT_SPEAKER_INDEX.wav"])
            continue
        clip = Clip(name[2], int(name[1]), int(name[3]), path)
        if clips.setdefault(clip.id, clip) != clip:
            raise UserError(f"{path} and {clips[clip.id].path} are the same take. Remove one.")
    if not clips:
        raise UserError(
            f"{folder} holds no file like 7_jackson_32.wav. Give --corpus the "
            "free-spoken-digit-dataset repository or its recordings folder."
        )
    return sorted(clips.values())


def add_noise(speech: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mix in Gaussian noise of a random colour, from brown through pink and white to blue."""
    # The floor keeps brown noise from spending its power below the band of speech.
    hertz = np.maximum(np.fft.rfftfreq(len(speech), 1 / SAMPLE_RATE), 100)
    spectrum = np.fft.rfft(rng.standard_normal(len(speech))) * hertz ** (rng.uniform(-2, 1) / 2)
    noise = np.fft.irfft(spectrum, len(speech))
    noise *= (
        np.linalg.norm(speech) / np.linalg.norm(noise) / 10 ** (rng.uniform(*SNR_RANGE_DB) / 20)
    )
    mixture = speech + noise
    return mixture / max(1, np.abs(mixture).max() / 0.99)


def write_noisy(clips: list[Clip], folder: Path, dropped: list[list[str]]) -> dict[str, str]:
    table = {}
    with locked(folder / ".lock"), Progress("Adding noise", len(clips), "clips") as progress:
        for clip in clips:
            progress.advance()
            try:
                noisy = add_noise(load_audio_file(clip.path, SAMPLE_RATE), clip.rng("noise"))
            except AudioError as error:
                if clip.set_name != "test":
                    dropped.append([clip.id, str(error)])
                continue
            # Named by content, so that data made from another copy of the corpus stays valid.
            path = folder / f"{clip.id}.{hashlib.sha256(noisy.tobytes()).hexdigest()[:8]}.wav"
            if not path.exists():
                write_wav(path, noisy, SAMPLE_RATE)
            table[clip.id] = str(path)
    return table


def pair_up(clips: list[Clip], sound: list[Clip], same: str, other: str) -> dict[str, str]:
    """For each clip, a random `sound` one that shares the field `same` and differs in `other`."""
    partners = {
        (kept, changed): [
            clip
            for clip in sound
            if getattr(clip, same) == kept and getattr(clip, other) != changed
        ]
        for kept, changed in {(getattr(clip, same), getattr(clip, other)) for clip in clips}
    }
    table = {}
    for clip in clips:
        if choices := partners[getattr(clip, same), getattr(clip, other)]:
            table[clip.id] = str(choices[clip.rng(other).integers(len(choices))].path)
    return table


def write_set(directory: Path, clips: list[Clip], noisy: dict[str, str]) -> None:
    tables = {
        "wav.scp": {clip.id: str(clip.path) for clip in clips},
        "text": {clip.id: WORDS[clip.digit] for clip in clips},
        "utt2spk": {clip.id: clip.speaker for clip in clips},
        "noisy.scp": {clip.id: noisy.get(clip.id, str(clip.path)) for clip in clips},
    }
    sound = [clip for clip in clips if clip.id in noisy]
    for name, same, other in ("source.scp", "digit", "speaker"), ("prompt.scp", "speaker", "digit"):
        if len(table := pair_up(clips, sound, same, other)) == len(clips):
            tables[name] = table
        else:
            logger.info(
                f"{directory.name} gets no {name}: that needs two {other}s for every {same}."
            )
    write_data_dir(directory, tables)
    logger.info(f"{directory.name}: {len(clips)} clips")


def main() -> None:
    args = data_script_parser(__doc__).parse()
    corpus = args.corpus or fetch(RELEASE, args.store)
    dropped: list[list[str]] = []
    clips = find_clips(corpus, dropped)
    noisy = write_noisy(clips, args.store / "fsdd_noisy", dropped)
    list_dropped(args.store, dropped)
    # A test clip that cannot be read stays: stage 2 lists it, and it is scored.
    clips = [clip for clip in clips if clip.id in noisy or clip.set_name == "test"]
    for name in ("train", "valid", "test"):
        members = [clip for clip in clips if clip.set_name == name]
        if not members:
            raise UserError(
                f"{corpus} has no usable clip for the {name} set. An index below "
                f"{FIRST_VALID_INDEX} is test, below {FIRST_TRAIN_INDEX} valid, and the rest "
                "train; give --corpus a copy with all three."
            )
        write_set(args.out / name, members, noisy)
        write_questions(args.out / f"questions_{name}", name, [clip.facts for clip in members])


if __name__ == "__main__":
    run(main)
