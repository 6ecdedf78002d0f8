"""Assemble synthetic digit strings from the word clips in egs/demo/clips/.

Each rendition of a word belongs to one set, so valid and test hold no sound that training sees.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

from speechlm.bin.cli import run
from speechlm.bin.data_script import data_script_parser, positive
from speechlm.errors import UserError
from speechlm.formats.audio import write_wav
from speechlm.formats.datadir import write_data_dir
from speechlm.progress import Progress
from speechlm.storage import digest, file_digest, locked
from speechlm.text_files import read_lines

logger = logging.getLogger("speechlm.demo")

CLIPS = Path(__file__).resolve().parents[1] / "clips"
SAMPLE_RATE = 16000
RENDITIONS = {"train": slice(14, None), "valid": slice(8, 14), "test": slice(0, 8)}
"""Which renditions of each word by each voice a set may use."""
NUM_STRINGS = {"train": 6000, "valid": 150, "test": 200}
PAUSE_SECONDS = (0.03, 0.12)

Clips = dict[str, dict[str, list[np.ndarray]]]
"""Renditions by voice and word."""


def read_clips() -> Clips:
    try:  # They are our own, at SAMPLE_RATE, and need no FFmpeg.
        recordings = {p.stem: soundfile.read(p, dtype="float32")[0] for p in CLIPS.glob("*.ogg")}
    except soundfile.LibsndfileError as error:
        raise UserError(f"{error} Restore {CLIPS} from the repository.") from None
    clips: Clips = defaultdict(lambda: defaultdict(list))
    for number, line in list(read_lines(CLIPS / "index.tsv"))[1:]:
        try:
            voice, word, start, end = line.split()
            if not 0 <= int(start) < int(end) <= len(recordings[voice]):
                raise ValueError
        except (ValueError, KeyError):
            raise UserError(
                f"{CLIPS / 'index.tsv'}:{number}: this is not a clip in one of the Ogg files. "
                "Restore the folder from the repository."
            ) from None
        clips[voice][word].append(recordings[voice][int(start) : int(end)])
    return clips


def assemble(
    clips: Clips, name: str, count: int, max_digits: int, seed: int
) -> Iterator[tuple[str, str, str, np.ndarray]]:
    """Yield the id, voice, text and samples of each string. Fewer are a prefix of more."""
    rng = np.random.default_rng([seed, *name.encode()])
    voices = sorted(clips)

    def pause() -> np.ndarray:
        return np.zeros(round(rng.uniform(*PAUSE_SECONDS) * SAMPLE_RATE), np.float32)

    for number in range(count):
        voice = voices[number % len(voices)]
        words = rng.choice(list(clips[voice]), rng.integers(1, max_digits + 1))
        parts = [pause()]
        for word in words:
            renditions = clips[voice][word][RENDITIONS[name]]
            parts += [renditions[rng.integers(len(renditions))], pause()]
        yield f"{voice}-{name}-{number:05d}", voice, " ".join(words), np.concatenate(parts)


def write_set(
    clips: Clips, name: str, count: int, max_digits: int, seed: int, store: Path
) -> dict[str, dict[str, str]]:
    """Write a set's audio under `store`, unless it is there, and return its tables."""
    # The folder is named for all that shapes it, so data made with other options stays valid.
    sources = [file_digest(path) for path in [Path(__file__), *sorted(CLIPS.glob("*.*"))]]
    folder = store / f"demo_{name}_{digest([sources, count, max_digits, seed])}"
    tables: dict[str, dict[str, str]] = {"wav.scp": {}, "text": {}, "utt2spk": {}}
    with locked(folder / ".lock"), Progress(f"Assembling {name}", count, "strings") as progress:
        for key, voice, text, samples in assemble(clips, name, count, max_digits, seed):
            path = folder / f"{key}.wav"
            if not path.exists():
                write_wav(path, samples, SAMPLE_RATE)
            tables["wav.scp"][key] = str(path)
            tables["text"][key] = text
            tables["utt2spk"][key] = voice
            progress.advance()
    return tables


def main() -> None:
    parser = data_script_parser(__doc__)
    for name, count in NUM_STRINGS.items():
        parser.add_argument(
            f"--num_{name}", type=positive, default=count, help=f"strings in {name} [{count}]"
        )
    parser.add_argument("--max_digits", type=positive, default=4, help="longest string [4]")
    parser.add_argument("--seed", type=positive, default=1, help="chooses the strings [1]")
    args = parser.parse()
    if args.corpus is not None:
        raise UserError("the demo makes its own data and reads no corpus. Leave out --corpus.")
    clips = read_clips()
    for name in NUM_STRINGS:
        count = getattr(args, f"num_{name}")
        tables = write_set(clips, name, count, args.max_digits, args.seed, args.store)
        write_data_dir(args.out / name, tables)
        logger.info(f"{name}: {count} synthetic digit strings")


if __name__ == "__main__":
    run(main)
