"""Time validation with the writing of its tables, or `prepare --split`, on synthetic sets.

With `--layout files` every utterance has its own path, which is opened and decoded; the paths are
links to 1,000 clips of 0.1 s. With `--layout segments` there are 100 utterances to a recording.
The layouts `jsonl` and `tsv` are `files` as a manifest, and `folder` has an empty recording and a
text file for each utterance; these are for `--prepare`.
Fails if ten times the data takes more than 12 times the time, or 250 MB.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile

CLIPS = 1000
KALDI = ("files", "segments")
WORDS = [f"word{number}" for number in range(5000)]
VALIDATE = """
import pathlib, sys
from speechlm.formats.datadir.validation import validate_dir
validate_dir(*map(pathlib.Path, sys.argv[1:]))
"""


def numbers(size: int, shuffle: bool) -> Iterator[int]:
    # A prime stride needs no list, whose memory would count towards the child's peak.
    stride = 2_654_435_761 if shuffle else 1
    return (number * stride % size for number in range(size))


def write_corpus(root: Path, count: int, layout: str, shuffle: bool = False) -> Path:
    per_recording = 100 if layout == "segments" else 1
    (root / "clips").mkdir()
    noise = np.random.default_rng(0)
    for number in range(CLIPS):
        samples = noise.uniform(-0.5, 0.5, 800 * per_recording)
        soundfile.write(root / f"clips/{number}.wav", samples, 8000)
    for number in range(count // per_recording // CLIPS + 1):
        (root / f"part{number}").symlink_to("clips")

    def name(number: int) -> str:
        return f"speaker{number // 200:05d}-utterance{number:08d}"

    def segment(number: int) -> str:
        start = number % per_recording / 10
        return f"{name(number // per_recording)} {start:.1f} {start + 0.1:.1f}"

    rng = random.Random(0)
    tables = {
        "wav.scp": (count // per_recording, lambda n: f"{root}/part{n // CLIPS}/{n % CLIPS}.wav"),
        "text": (count, lambda n: " ".join(rng.choices(WORDS, k=15))),
        "utt2spk": (count, lambda n: name(n).partition("-")[0]),
    }
    if layout == "segments":
        tables["segments"] = (count, segment)
    if layout == "folder":
        for number in range(count):
            speaker = root / "data" / tables["utt2spk"][1](number)
            speaker.mkdir(parents=True, exist_ok=True)
            (speaker / f"{name(number)}.wav").touch()
            (speaker / f"{name(number)}.txt").write_text(tables["text"][1](number))
        return root / "data"
    if layout in ("jsonl", "tsv"):
        columns = "path", "text", "speaker", "id"
        values = [*(value for _, value in tables.values()), name]
        with (root / f"manifest.{layout}").open("w") as file:
            file.write("\t".join(columns) + "\n" if layout == "tsv" else "")
            for number in numbers(count, shuffle):
                row = {key: value(number) for key, value in zip(columns, values, strict=True)}
                print("\t".join(row.values()) if layout == "tsv" else json.dumps(row), file=file)
        return root / f"manifest.{layout}"
    (root / "data").mkdir()
    for file_name, (size, value) in tables.items():
        with (root / "data" / file_name).open("w") as file:
            file.writelines(f"{name(n)} {value(n)}\n" for n in numbers(size, shuffle))
    return root / "data"


def measure(count: int, args: argparse.Namespace) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as root:
        data = write_corpus(Path(root), count, args.layout, args.shuffle)
        program = ["-m", "speechlm.bin.prepare", "--split"] if args.prepare else ["-c", VALIDATE]
        command = [sys.executable, *program, str(data), f"{root}/out"]
        start = time.monotonic()
        process = subprocess.Popen(command)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        wall = time.monotonic() - start
        written = 0
        for path in Path(root, "out").rglob("utt2spk" if args.prepare else "utt2dur"):
            with path.open() as file:
                written += sum(1 for _ in file)
        assert (process.returncode, written) == (0, count)
    cpu, gigabytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9
    print(f"{count:>9,} utterances: {cpu:.1f} s CPU, {wall:.1f} s wall, {gigabytes:.2f} GB peak")
    return cpu, gigabytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layout", choices=[*KALDI, "jsonl", "tsv", "folder"], default="files")
    parser.add_argument("--shuffle", action="store_true", help="write the lines out of order")
    parser.add_argument("--prepare", action="store_true", help="time stage 1, not stage 2")
    parser.add_argument("--small", type=int, default=100_000, help="the smaller of the two sizes")
    args = parser.parse_args()
    if args.layout not in KALDI and not args.prepare:
        parser.error("this layout needs --prepare")
    small, _ = measure(args.small, args)
    large, gigabytes = measure(10 * args.small, args)
    print(f"ratio of CPU times: {large / small:.1f}")
    return int(large > 12 * small or gigabytes >= 0.25)


if __name__ == "__main__":
    sys.exit(main())
