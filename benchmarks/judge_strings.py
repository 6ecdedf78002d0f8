"""How many strings of two to four digits the demo's model says as typed, in each voice.

tools/venv/bin/python benchmarks/judge_strings.py egs/demo/exp/default/model
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import numpy as np

from speechlm import SpeechLM
from speechlm.formats.audio import load_audio_file
from speechlm.scoring.judge import Judge

DIGITS = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
VOICES = ["cori", "john", "ljspeech"]
# Whisper cannot tell by ear how a word is spelt.
SOUNDS_THE_SAME = {"won": "one", "to": "two", "too": "two", "for": "four", "ate": "eight"}


def digit_words(heard):
    """`4-2.`, `42` and `Four, two` are all `four two`."""
    pieces = re.findall(r"\d|[^\W\d]+", heard.lower())
    return " ".join(DIGITS[int(p)] if p.isdigit() else SOUNDS_THE_SAME.get(p, p) for p in pieces)


def misheard(model, judge, voice, texts, options):
    for typed in texts:
        with tempfile.TemporaryDirectory() as folder:
            # Through a file, as `speechlm speak` writes it.
            model.speak(typed, speaker=voice, **options).save(path := Path(folder, "said.wav"))
            clip = load_audio_file(path, 16000)
            heard = judge.hear([clip], "en")[0] if judge else model.transcribe(path)
        if digit_words(heard) != typed:
            yield f"{typed} as {heard}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--judge", default="openai/whisper-base", help="or `own`")
    parser.add_argument("--strings", type=int, default=100, help="for each voice")
    parser.add_argument("--seed", type=int, default=0, help="tune with another")
    parser.add_argument(
        "--options",
        type=json.loads,
        nargs="+",
        default=[{}],
        help='such as {"guidance": 3}; with several, speech that is the same is judged once',
    )
    arguments = parser.parse_args()
    model = SpeechLM.from_pretrained(arguments.model)
    judge = None if arguments.judge == "own" else Judge(arguments.judge)
    generator = np.random.default_rng(arguments.seed)
    for voice in VOICES:
        texts = [
            " ".join(generator.choice(DIGITS, generator.integers(2, 5)))
            for _ in range(arguments.strings)
        ]
        for options in arguments.options:
            wrong = list(misheard(model, judge, voice, texts, options))
            right = round(100 - 100 * len(wrong) / len(texts), 1)
            result = {"voice": voice, "options": options, "right_percent": right, "misheard": wrong}
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
