"""The figures of docs/recordings.md. Each recording is joined from clips whose bounds are known.

python benchmarks/recordings.py talk MODEL DATA      # WER and word times, beside the clips' own WER
python benchmarks/recordings.py memory MODEL DATA    # the peak at 6 and at 60 minutes
python benchmarks/recordings.py join DATA OUT        # recordings and texts, for `speechlm align`
python benchmarks/recordings.py cuts OUT ALIGNED     # what `speechlm align` made of them
python benchmarks/recordings.py timestamps MODEL DATA    # a Whisper's, in plain transformers

DATA is a Kaldi directory of whole files. Each prints one JSON object.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import jiwer
import numpy as np
import soundfile
import soxr

from speechlm.formats.datadir.tables import read_table
from speechlm.normalizers import load_normalizer

RATE, HISS = 16_000, 3e-4  # -70 dBFS.
NEAR_SECONDS = 0.2


def clips_of(data):
    """(samples, text) of each, in the order of their ids."""
    texts = read_table(data / "text")
    for key, path in sorted(read_table(data / "wav.scp").items()):
        samples, rate = soundfile.read(path, dtype="float32")
        yield soxr.resample(samples, rate, RATE), texts[key]


def joined(clips, pauses, generator):
    """The samples, with hiss for so many seconds before each clip; and the clips' bounds."""
    parts, bounds, done = [], [], 0
    for (samples, _), pause in zip(clips, pauses, strict=False):
        parts += [generator.normal(0, HISS, round(pause * RATE)).astype(np.float32), samples]
        done += len(parts[-2]) + len(samples)
        bounds.append(((done - len(samples)) / RATE, done / RATE))
    return np.concatenate(parts), np.array(bounds)


def talk(args):
    """A word's own clip is that of the reference word which the edit distance pairs it with."""
    from speechlm import SpeechLM

    generator, tidy = np.random.default_rng(0), load_normalizer(args.normalizer)
    clips = list(clips_of(args.data))
    if args.clips:
        clips = [clips[number] for number in generator.permutation(len(clips))[: args.clips]]
    pauses = generator.uniform(0.2, 1.0, len(clips))
    pauses[generator.choice(len(clips), 6, replace=False)] = 3, 5, 10, 20, 40, 70
    samples, bounds = joined(clips, pauses, generator)
    model, start = SpeechLM.from_pretrained(args.model), time.process_time()
    options = {"language": "en"} if model.languages else {}
    transcript = model.transcribe_timed((samples, RATE), **options)
    found = {"minutes": len(samples) / RATE / 60, "cpu_seconds": time.process_time() - start}

    said = [tidy(text) for _, text in clips]
    found["wer"] = 100 * jiwer.wer(" ".join(said), tidy(transcript.text))
    if not args.talk_only:
        alone = model.transcribe([(clip, RATE) for clip, _ in clips], **options)
        found["wer_of_clips"] = 100 * jiwer.wer(said, list(map(tidy, alone)))
    references = [(word, number) for number, text in enumerate(said) for word in text.split()]
    heard = [(part, word) for word in transcript.words for part in tidy(word.word).split()]
    texts = (" ".join(word for word, _ in words) for words in (references, heard))
    near, errors = [], []
    for chunk in jiwer.process_words(*texts).alignments[0]:
        for step, (_, word) in enumerate(heard[chunk.hyp_start_idx : chunk.hyp_end_idx]):
            # An inserted word belongs to the clip on either side of it.
            place, is_new = chunk.ref_start_idx, chunk.type == "insert"
            own = (
                references[max(place - 1, 0) : place + 1] if is_new else [references[place + step]]
            )
            spans = [bounds[number] for _, number in own]
            near.append(
                any(
                    a - NEAR_SECONDS <= word.start <= word.end <= b + NEAR_SECONDS for a, b in spans
                )
            )
            if not is_new and len(said[own[0][1]].split()) == 1:
                errors.append(np.abs(np.array(word[1:]) - spans[0]))
    found |= {"words": len(near), "percent_in_own_clip": 100 * np.mean(near)}
    if len(errors) > len(near) / 2:  # Clips of one word give its bounds.
        found["median_start_error"], found["median_end_error"] = np.median(errors, axis=0)
    return found


def memory(args):
    """Of `speechlm transcribe --format srt`. Each 6 minutes begin with 4 of speech."""
    generator, found = np.random.default_rng(0), {}
    clips = itertools.cycle(clips_of(args.data))
    with tempfile.TemporaryDirectory() as scratch:
        for minutes in 6, 60:
            with soundfile.SoundFile(path := f"{scratch}/talk.wav", "w", RATE, 1) as file:
                while (second := file.frames / RATE) < 60 * minutes:
                    is_silent = second % 360 > 240
                    pause = generator.normal(0, HISS, RATE // 2)
                    file.write(pause if is_silent else np.append(next(clips)[0], pause))
            command = [sys.executable, "-m", "speechlm.bin.transcribe", args.model, path]
            child = subprocess.Popen([*command, "--format", "srt"], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(child.pid, 0)
            found[f"status_{minutes}"] = os.waitstatus_to_exitcode(status)
            found[f"peak_gb_{minutes}"] = usage.ru_maxrss * 1024 / 1e9
            found[f"cpu_seconds_{minutes}"] = usage.ru_utime + usage.ru_stime
    return found


def join(args):
    """Each has an opening that its text lacks, and its text a paragraph that is not said.

    Those are clips and texts of `--others`, so that every clip of DATA can be found.
    """
    generator, clips = np.random.default_rng(0), list(clips_of(args.data))
    others, truth = itertools.cycle(clips_of(args.others)), {}
    args.output.mkdir(parents=True)
    for number, first in enumerate(range(0, len(clips), args.clips)):
        own, opening = clips[first : first + args.clips], list(itertools.islice(others, 5))
        pauses = generator.uniform(0.3, 1.0, len(opening) + len(own))
        samples, bounds = joined(opening + own, pauses, generator)
        lines = [text for _, text in own]
        truth[f"talk{number}"] = [
            [*pair, text] for pair, text in zip(bounds[5:], lines, strict=True)
        ]
        lines.insert(len(lines) // 2, " ".join(text for _, text in itertools.islice(others, 5)))
        soundfile.write(args.output / f"talk{number}.wav", samples, RATE)
        (args.output / f"talk{number}.txt").write_text("\n".join(lines) + "\n")
    (args.output / "truth").write_text(json.dumps(truth))
    return {"recordings": len(truth), "clips": len(clips)}


def cuts(args):
    """A piece's word is misplaced if the clips that the piece overlaps by 0.3 s do not have it."""
    truth = json.loads((args.joined / "truth").read_text())
    texts, kept, misplaced = read_table(args.aligned / "text"), 0, 0
    for key, line in read_table(args.aligned / "segments").items():
        recording, start, end = line.split()[0], *map(float, line.split()[1:])
        said = " ".join(
            text for a, b, text in truth[recording] if min(b, end) - max(a, start) > 0.3
        )
        kept += len(texts[key].split())
        misplaced += (Counter(texts[key].split()) - Counter(said.split())).total()
    words = sum(len(text.split()) for own in truth.values() for *_, text in own)
    return {"pieces": len(texts), "words": words, "kept": kept, "misplaced": misplaced}


def timestamps(args):
    """Windows of four clips. Nothing of speechlm runs but the normaliser."""
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    model = WhisperForConditionalGeneration.from_pretrained(args.model)
    processor, tidy = WhisperProcessor.from_pretrained(args.model), load_normalizer(args.normalizer)
    generator, clips = np.random.default_rng(0), list(clips_of(args.data))[: args.clips]
    said, heard, is_found = [], [], []
    for own in (clips[first : first + 4] for first in range(0, len(clips), 4)):
        samples, bounds = joined(own, generator.uniform(0.3, 1.0, 4), generator)
        features = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        options = {"language": "en", "task": "transcribe", "max_new_tokens": 150}
        result = model.generate(features, return_timestamps=True, return_segments=True, **options)
        spans = [(float(one["start"]), float(one["end"])) for one in result["segments"][0]]
        # A segment may take in the pauses on both sides of its clip.
        before, after = np.append(0, bounds[:-1, 1]), np.append(bounds[1:, 0], bounds[-1, 1] + 1)
        for (start, end), earliest, latest in zip(bounds, before, after, strict=True):
            is_found.append(
                any(
                    earliest - 0.5 <= a <= start + 1 and end - 1 <= b <= latest + 0.5 and a < b
                    for a, b in spans
                )
            )
        said.append(tidy(" ".join(text for _, text in own)))
        heard.append(tidy(processor.decode(result["sequences"][0], skip_special_tokens=True)))
    return {
        "clips": len(is_found),
        "percent_with_a_segment": 100 * np.mean(is_found),
        "wer": 100 * jiwer.wer(said, heard),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands, own = parser.add_subparsers(required=True), {}
    places = {join: ("data", "output"), cuts: ("joined", "aligned")}
    for measure in talk, memory, join, cuts, timestamps:
        own[measure] = commands.add_parser(measure.__name__, description=measure.__doc__)
        own[measure].set_defaults(measure=measure)
        for name in places.get(measure, ("model", "data")):
            own[measure].add_argument(name, type=str if name == "model" else Path)
    for measure in talk, timestamps:
        own[measure].add_argument("--normalizer", default="whisper_english")
        own[measure].add_argument("--clips", type=int, help="default: all")
    own[talk].add_argument("--talk-only", action="store_true")
    own[join].add_argument("--clips", type=int, default=106, help="in each recording")
    own[join].add_argument("--others", type=Path, required=True)
    args = parser.parse_args()
    print(json.dumps({key: round(float(value), 3) for key, value in args.measure(args).items()}))


if __name__ == "__main__":
    main()
