"""Make Kaldi directories of AN4, with ESPnet's ids and split.

prompt.scp has, for each utterance, another one of the same speaker and set.
"""

import logging
import re
from collections import defaultdict
from pathlib import Path

from speechlm.bin.cli import run
from speechlm.bin.data_script import data_script_parser
from speechlm.errors import UserError
from speechlm.formats.datadir import write_data_dir
from speechlm.formats.download import Archive, fetch
from speechlm.text_files import read_lines

logger = logging.getLogger("speechlm.an4")

RELEASE = Archive(
    "https://github.com/cmusphinx/an4/archive/HEAD.tar.gz",
    "sha256:2f3493fe4e89042f3d6989f82b7437647d57a6b973bbe76a2c3cd252293d626e",
    checked_files="*/wav/*/*/*.wav",
)
AUDIO_FOLDERS = {"train": "an4_clstk", "test": "an4test_clstk"}
VALID_UTTERANCES = 100
LINE = re.compile(r"(?P<text>.*)\((?P<name>(?P<prompt>\w+)-(?P<speaker>\w+)-(?P<take>\w+))\)\s*")

# By id: the audio file, the text and the speaker.
Utterances = dict[str, tuple[str, str, str]]


def find_root(corpus: Path) -> Path:
    for root in [corpus, *sorted(corpus.glob("an4*"))]:
        if (root / "etc" / "an4_train.transcription").is_file():
            return root
    raise UserError(
        f"{corpus} holds no etc/an4_train.transcription. Give --corpus the folder of AN4."
    )


def read_part(root: Path, part: str) -> Utterances:
    path, utterances = root / "etc" / f"an4_{part}.transcription", {}
    for number, line in read_lines(path):
        if not (match := LINE.fullmatch(line)):
            raise UserError(
                f"{path}:{number}: the line is not `WORDS (an1-abcd-b)` ({line[:60]!r}). "
                "Correct or delete it."
            )
        key = "{speaker}-{prompt}-{take}".format_map(match.groupdict())
        if key in utterances:
            raise UserError(f"{path}:{number}: {match['name']} is there twice. Delete one line.")
        audio = root / "wav" / AUDIO_FOLDERS[part] / match["speaker"] / f"{match['name']}.wav"
        if audio.with_suffix(".sph").is_file() and not audio.is_file():
            audio = audio.with_suffix(".sph")
        words = [word for word in match["text"].split() if word not in ("<s>", "</s>")]
        utterances[key] = str(audio), " ".join(words), match["speaker"]
    return utterances


def voice_prompts(utterances: Utterances) -> dict[str, str]:
    """The speaker's next clip that has other words, so that none can be copied."""
    spoken = defaultdict(list)
    for key, (audio, text, speaker) in sorted(utterances.items()):
        spoken[speaker].append((key, audio, text))
    return {
        key: next((audio for _, audio, other in clips[n:] + clips[:n] if other != text), own)
        for clips in spoken.values()
        for n, (key, own, text) in enumerate(clips)
    }


def main() -> None:
    args = data_script_parser(__doc__).parse()
    root = find_root(args.corpus or fetch(RELEASE, args.store))
    train = sorted(read_part(root, "train").items())
    if len(train) <= VALID_UTTERANCES:
        raise UserError(
            f"{root} has {len(train)} training utterances, and validation takes the first "
            f"{VALID_UTTERANCES}. Give --corpus the whole of AN4."
        )
    sets = {"valid": dict(train[:VALID_UTTERANCES]), "train": dict(train[VALID_UTTERANCES:])}
    for name, utterances in (sets | {"test": read_part(root, "test")}).items():
        tables = {
            table: {key: values[column] for key, values in utterances.items()}
            for column, table in enumerate(["wav.scp", "text", "utt2spk"])
        }
        write_data_dir(args.out / name, tables | {"prompt.scp": voice_prompts(utterances)})
        logger.info(f"{name}: {len(utterances)} utterances")


if __name__ == "__main__":
    run(main)
