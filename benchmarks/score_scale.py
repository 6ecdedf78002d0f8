"""Check that scoring ten times the utterances takes at most 12 times as long, in under 2 GB."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MAX_GROWTH = 12
MAX_MEGABYTES = 2000


def write_set(folder, utterances):
    """Sentences of 5 to 35 words, shuffled hypotheses with about 12% errors, 1,000 speakers."""
    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    vocabulary = ["".join(random.choice(letters, random.integers(2, 9))) for _ in range(20_000)]
    references, hypotheses, speakers = [], [], []
    for number, length in enumerate(random.integers(5, 36, utterances).tolist()):
        draws = random.random((3, length))
        words, others = ((len(vocabulary) ** draws[:2]).astype(int) - 1).tolist()
        heard = []
        for word, other, chance in zip(words, others, draws[2].tolist(), strict=True):
            if chance < 0.02:
                heard += [word, other]
            elif chance >= 0.04:
                heard.append(other if chance < 0.12 else word)
        speaker = f"speaker{number % 1000:03}"
        utt_id = f"{speaker}-{number:07}"
        references.append(f"{utt_id} {' '.join([vocabulary[word] for word in words])}\n")
        hypotheses.append(f"{utt_id} {' '.join([vocabulary[word] for word in heard])}\n")
        speakers.append(f"{utt_id} {speaker}\n")
    random.shuffle(hypotheses)
    for name, lines in {"ref": references, "hyp": hypotheses, "utt2spk": speakers}.items():
        with (folder / name).open("w", encoding="utf-8") as file:
            file.writelines(lines)


def measure(folder, utterances):
    command = [sys.executable, "-m", "speechlm.bin.score", "--json"]
    command += [f"--{name}={folder / name}" for name in ("ref", "hyp", "utt2spk")]
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    wall_seconds = time.perf_counter() - start
    if status != 0 or json.loads(output)["utterances"] != utterances:
        sys.exit("speechlm score failed, or did not score every utterance")
    return {
        "utterances": utterances,
        "wer": round(json.loads(output)["wer"], 2),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 2),
        "wall_seconds": round(wall_seconds, 2),
        "peak_megabytes": round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--utterances", type=int, default=100_000, help="of the smaller set")
    parser.add_argument("--repeats", type=int, default=3, help="the fastest run counts")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as root:
        sets = [(Path(root, str(size)), size) for size in (args.utterances, 10 * args.utterances)]
        for folder, size in sets:
            folder.mkdir()
            # In another process, because a child's peak memory starts at that of its parent.
            writer = multiprocessing.Process(target=write_set, args=(folder, size))
            writer.start()
            writer.join()
        rounds = [[measure(*one) for one in sets] for _ in range(args.repeats)]
    small, large = (
        min(runs, key=lambda run: run["wall_seconds"]) for runs in zip(*rounds, strict=True)
    )
    growth = {
        f"{clock}_growth": round(large[f"{clock}_seconds"] / small[f"{clock}_seconds"], 1)
        for clock in ("cpu", "wall")
    }
    print(json.dumps({"small": small, "large": large, **growth}, indent=2))
    return max(growth.values()) > MAX_GROWTH or large["peak_megabytes"] > MAX_MEGABYTES


if __name__ == "__main__":
    sys.exit(main())
