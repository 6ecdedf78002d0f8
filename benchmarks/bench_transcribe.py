"""Seconds from FLAC files to text for whisper-tiny and whisper-base, against faster-whisper.

Both sides search greedily, are told the language, and write no timestamps. "ours", "peer" and
"ratio" are those of whisper-tiny in fp32, against the faster of the peer's two interfaces.
"""

import harness

from speechlm.formats.datadir.tables import read_table

MODELS = "tiny", "base"
CLIPS, RATE = 48, 16000
PRECISIONS = {"fp32": "float32", "int8": "int8"}
OPTIONS = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}


def clips(corpus):
    """Spread over the speakers. The peer's batched pipeline takes none over 30 s."""
    import soundfile

    texts = {
        str(listing.with_name(f"{key}.flac")): text
        for listing in sorted(corpus.glob("**/test-clean/*/*/*.trans.txt"))
        for key, text in read_table(listing).items()
    }
    paths = [path for path in texts if soundfile.info(path).duration < 30]
    return {path: texts[path] for path in paths[:: max(1, len(paths) // CLIPS)][:CLIPS]}


def convert(name, folder):
    from ctranslate2.converters import TransformersConverter

    copied = ["tokenizer.json", "preprocessor_config.json"]
    TransformersConverter(name, copy_files=copied).convert(str(folder), force=True)


def one_by_one(model, paths):
    import soundfile

    results = (model.transcribe(soundfile.read(path, dtype="f4")[0], **OPTIONS) for path in paths)
    return ["".join(segment.text for segment in segments) for segments, _ in results]


def batched(model, paths):
    """It batches the pieces of one recording, so the clips are joined, and their places given."""
    import numpy as np
    import soundfile
    from faster_whisper import BatchedInferencePipeline

    samples = [soundfile.read(path, dtype="f4")[0] for path in paths]
    ends = np.cumsum(list(map(len, samples))) / RATE
    places = [{"start": a, "end": b} for a, b in zip([0, *ends[:-1]], ends, strict=True)]
    segments, _ = BatchedInferencePipeline(model).transcribe(
        np.concatenate(samples), clip_timestamps=places, batch_size=16, **OPTIONS
    )
    texts = [""] * len(paths)
    for segment in segments:
        texts[np.searchsorted(ends, segment.start + 0.01)] += segment.text
    return texts


def compare(name, converted, references, rounds):
    from functools import partial

    import jiwer
    from faster_whisper import WhisperModel

    from speechlm import SpeechLM
    from speechlm.normalizers import load_normalizer

    harness.options.rounds, paths, tidy = (
        rounds,
        list(references),
        load_normalizer("whisper_english"),
    )

    def timed(transcribe):
        watch = harness.Stopwatch()
        texts, seconds = transcribe(paths), watch.read()["seconds"]
        wer = jiwer.wer(list(map(tidy, references.values())), list(map(tidy, texts)))
        return {"seconds": seconds, "wer": 100 * wer}

    sides = {}
    for precision, theirs in PRECISIONS.items():
        ours = SpeechLM.from_pretrained(name, device="cpu", precision=precision)
        peer = WhisperModel(converted, "cpu", compute_type=theirs, cpu_threads=1)
        sides[f"{precision}_ours"] = partial(ours.transcribe, language="en")
        sides[f"{precision}_peer"] = partial(one_by_one, peer)
        sides[f"{precision}_batched"] = partial(batched, peer)
    for transcribe in sides.values():
        transcribe(paths[:1])
    runs = harness.alternate({key: partial(timed, side) for key, side in sides.items()}, 1)
    results = {key: harness.medians(found) for key, found in runs.items()}
    for precision in PRECISIONS:
        own, *others = (results[f"{precision}_{side}"] for side in ("ours", "peer", "batched"))
        for other in others:
            other["ratio"] = other["seconds"] / own["seconds"]
    # A GPU's default. Its time on a CPU says nothing.
    halved = SpeechLM.from_pretrained(name, device="cpu", precision="bf16")
    return results | {"bf16_wer": timed(partial(halved.transcribe, language="en"))["wer"]}


def measure():
    references, results = clips(harness.find_corpus("librispeech")), {}
    for size in MODELS:
        name = f"openai/whisper-{size}"
        converted = harness.cached("ctranslate2", lambda to, name=name: convert(name, to), name)
        results[size] = harness.in_new_process(
            compare, name, converted, references, harness.options.rounds
        )
    ours, *peers = (results["tiny"][f"fp32_{s}"]["seconds"] for s in ("ours", "peer", "batched"))
    return {"ours": ours, "peer": min(peers), "ratio": min(peers) / ours, **results}
