"""Small recordings and data directories, made without the code under test."""

import json
import wave

import numpy as np


def tone(seconds=0.1, hertz=440, rate=8000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def save_wav(path, samples, rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    with wave.open(str(path), "wb") as file:
        file.setparams((samples.shape[1] if samples.ndim == 2 else 1, 2, rate, 0, "NONE", ""))
        file.writeframes(np.round(samples * 32768).astype("<i2").tobytes())
    return path


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def kaldi_dir(folder, ids=("u1", "u2", "u3"), speaker=lambda key: "ann"):
    """Each utterance is a different tone of 0.1 s, whose transcript is "say <id>"."""
    for number, key in enumerate(ids):
        save_wav(folder / "audio" / f"{key}.wav", tone(hertz=200 + 10 * number))
    return write_files(
        folder,
        {
            "wav.scp": "".join(f"{key} {folder}/audio/{key}.wav\n" for key in ids),
            "text": "".join(f"{key} say {key}\n" for key in ids),
            "utt2spk": "".join(f"{key} {speaker(key)}\n" for key in ids),
        },
    )


def append(path, text):
    with path.open("a", encoding="utf-8") as file:
        file.write(text)


def table(path):
    rows = (line.partition(" ") for line in path.read_bytes().decode().split("\n")[:-1])
    return {key: value for key, _, value in rows}


def snapshot(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def json_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def lhotse_recording(key, source, seconds=1.0, channels=(0,), kind="file"):
    return {
        "id": key,
        "sources": [{"type": kind, "channels": list(channels), "source": str(source)}],
        "sampling_rate": 8000,
        "num_samples": round(8000 * seconds),
        "duration": seconds,
    }


def every_format(folder):
    """The same two utterances in each format. Returns each format's source, by name."""
    texts = {"a": "go left", "b": "café, 我"}
    for key, seconds in (("a", 1.0), ("b", 0.5)):
        save_wav(folder / "clips" / f"{key}.wav", tone(seconds))
    recordings = [lhotse_recording("a", "clips/a.wav"), lhotse_recording("b", "clips/b.wav", 0.5)]
    spans = [
        {"id": r["id"], "start": 0, "duration": r["duration"], "channel": 0} for r in recordings
    ]
    supervisions = [{**s, "recording_id": s["id"], "text": texts[s["id"]]} for s in spans]
    entries = [
        {"name": "audio1", "path": "espnet/index", "reader": "kaldi_audio"},
        {"name": "text1", "path": "espnet/words.jsonl", "reader": "text"},
    ]
    write_files(
        folder,
        {
            "kaldi/wav.scp": "r1 clips/a.wav\nr2 clips/b.wav\n",
            "kaldi/segments": "a r1 0.00 1.00\nb r2 0 -1\n",
            "kaldi/text": "a go left\nb café, 我\n",
            "kaldi/utt2spk": "a ann\nb bob\n",
            "index/x_wav.scp": "a clips/a.wav\nb clips/b.wav\n",
            "index/x_text.txt": "a go left\nb café, 我\n",
            "nemo/m.json": json_lines(
                {"audio_filepath": f"clips/{key}.wav", "duration": 7.0, "text": text}
                for key, text in texts.items()
            ),
            "funasr/m.jsonl": json_lines(
                {"key": key, "source": f"clips/{key}.wav", "source_len": 9, "target": text}
                for key, text in texts.items()
            ),
            "speechbrain/m.json": json.dumps(
                {k: {"wav": f"{{data_root}}/clips/{k}.wav", "wrd": t} for k, t in texts.items()}
            ),
            "cuts/m.json": json.dumps(
                [
                    {
                        **span,
                        "type": "MonoCut",
                        "supervisions": [supervision],
                        "recording": recording,
                    }
                    for span, supervision, recording in zip(
                        spans, supervisions, recordings, strict=True
                    )
                ],
                indent=1,
            ),
            "lhotse/recordings.jsonl": json_lines(recordings),
            "lhotse/supervisions.jsonl": json_lines(supervisions),
            "espnet/m.json": json.dumps({"data_entry": entries, "samples": ["a", "b"]}),
            "espnet/index": "a clips/a.wav\nb clips/b.wav\nunused clips/b.wav\n",
            "espnet/words.jsonl": json_lines({"id": k, "text": t} for k, t in texts.items()),
            "csv/m.csv": 'path,text,start,end\nclips/a.wav,go left,,\nclips/b.wav,"café, 我",,\n',
            "tsv/m.tsv": "client_id\tpath\tsentence\n"
            "ann\tclips/a.wav\tgo left\nbob\tclips/b\tcafé, 我\n",
            "ljspeech/metadata.csv": "clips/a|Go L.|go left\nclips/b|Café|café, 我\n",
            "clips/a.txt": "go left\n",
            "clips/b.TXT": "\ufeffcafé,\r\n我",
        },
    )
    names = "kaldi index nemo funasr speechbrain cuts lhotse espnet csv tsv ljspeech clips"
    return {name: folder / name for name in names.split()}
