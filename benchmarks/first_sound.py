"""The time until `speak_stream` gives its first sound, beside the time for the whole text.

tools/venv/bin/python benchmarks/first_sound.py egs/demo/exp/default/model
"""

import argparse
import json
import statistics
import time

from speechlm import SpeechLM

DIGITS = "Four two nine. Six one zero. Seven three. Five eight two. One nine six."


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--text", default=DIGITS)
    arguments = parser.parse_args()
    model, runs = SpeechLM.from_pretrained(arguments.model), []
    model.speak(arguments.text)
    for seed in range(9):
        start, moments, seconds = time.perf_counter(), [], 0
        for samples, rate in model.speak_stream(arguments.text, seed=seed):
            moments.append(time.perf_counter() - start)
            seconds += len(samples) / rate
        runs.append({"first_sound": moments[0], "whole": moments[-1], "speech": seconds})
    medians = {name: round(statistics.median(run[name] for run in runs), 3) for name in runs[0]}
    print(json.dumps(medians))


if __name__ == "__main__":
    main()
