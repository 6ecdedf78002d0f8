"""How many of an FSDD model's 10 digits x 6 speakers an independent recogniser mishears.

tools/venv/bin/python benchmarks/judge_speak.py egs/fsdd/exp/multitask/model
"""

import argparse
import itertools
import json
import tempfile
from pathlib import Path

from speechlm import SpeechLM
from speechlm.formats.audio import load_audio_file
from speechlm.scoring.judge import Judge

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
SPEAKERS = ["george", "jackson", "lucas", "nicolas", "theo", "yweweler"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--judge", default="openai/whisper-base")
    parser.add_argument("--options", type=json.loads, default={}, help='such as {"guidance": 3}')
    arguments = parser.parse_args()
    model, clips = SpeechLM.from_pretrained(arguments.model), []
    asked = list(itertools.product(DIGITS, SPEAKERS))
    with tempfile.TemporaryDirectory() as folder:
        for digit, speaker in asked:
            # Through a file, as `speechlm speak` writes it.
            model.speak(digit, speaker=speaker, **arguments.options).save(Path(folder, "said.wav"))
            clips.append(load_audio_file(Path(folder, "said.wav"), 16000))
    heard = Judge(arguments.judge).hear(clips, "en", tuple(DIGITS))
    wrong = [
        f"{speaker}: {digit} as {word}"
        for (digit, speaker), word in zip(asked, heard, strict=True)
        if word != digit
    ]
    print(
        json.dumps({"misheard_percent": round(100 * len(wrong) / len(asked), 1), "misheard": wrong})
    )


if __name__ == "__main__":
    main()
