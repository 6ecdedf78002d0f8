"""A harmless change to a file gives the right result. Any other gives a result or a UserError."""

import json
import os
import random
import re
import shutil
from contextlib import suppress

import numpy as np
import pytest
import soundfile
import yaml
from sample_data import every_format, json_lines, table, tone, write_files

from speechlm.config.yaml_files import read_yaml
from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.loading import inspect_audio, load_audio, load_many
from speechlm.formats.datadir.fingerprint import fingerprint
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import prepare

ROUNDS = int(os.environ.get("SPEECHLM_MUTATIONS", "60"))
# No pipe sign, so that a damaged wav.scp cannot turn into a command.
SCRAPS = [
    *(bytes([byte]) for byte in b"\n\r\t ,;:\"'{}[]\\/#&*!-.\0\xff"),
    *b"null -1 1e999 nan [] {} true \\u0000 \\ud800 <<: !!set !!binary \xef\xbb\xbf".split(),
    b"9" * 400,
]
VALUES = [
    None,
    True,
    -1,
    1e300,
    10**400,
    "",
    " ",
    "a\0b",
    "a\nb",
    "\ufeff",
    "/",
    [],
    {},
    [[]],
    {"a": 1},
]


def mutate_bytes(content, rng):
    at = rng.randrange(len(content))
    word = rng.choice(list(re.finditer(rb"[\w.]+", content)))
    return rng.choice(
        [
            content[:at],
            content[:at] + content[at + rng.randint(1, 12) :],
            content[:at] + rng.choice(SCRAPS) + content[at:],
            content[: word.start()] + rng.choice(SCRAPS) + content[word.end() :],
            content + content[at:],
        ]
    )


def mutate_value(value, rng):
    """Replace or remove one item at any depth of a JSON value."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutate_value(value[key], rng)
    return value


def mutate(content, rng):
    if content[:1] not in b"[{" or rng.random() < 0.4:
        return mutate_bytes(content, rng)
    parts = [content] if content.startswith(b"[") else content.splitlines()
    records = [json.loads(part) for part in parts]
    records[-1] = mutate_value(records[-1], rng)
    return json_lines(records[:: rng.choice([1, -1])]).encode()


FORMATS = "kaldi index nemo funasr speechbrain cuts lhotse espnet csv tsv ljspeech clips dialogue"


def manifests(folder, name):
    """The folder of one format, and the files in it that are not audio."""
    every_format(folder)
    dialogues = json_lines(
        {
            "example_id": key,
            "messages": [["user", "audio", "clips/a.wav"], ["assistant", "text", t]],
        }
        for key, t in (("a", "go left"), ("b", "café, 我"))
    )
    source = write_files(folder, {"dialogue/dialogue.jsonl": dialogues}) / name
    return source, sorted(path for path in source.iterdir() if path.suffix != ".wav")


def texts_in(directory):
    if not (directory / "dialogue.jsonl").exists():
        return table(directory / "text")
    records = map(json.loads, (directory / "dialogue.jsonl").read_text("utf-8").splitlines())
    return {record["example_id"]: record["messages"][-1][-1] for record in records}


@pytest.mark.parametrize("name", FORMATS.split())
def test_edited_and_resaved_manifests_give_the_edited_text(tmp_path, name):
    source, files = manifests(tmp_path / "in", name)
    originals = {path: path.read_text("utf-8-sig") for path in files}
    rng = random.Random(name)
    for word in ("null", "#1", "it's", "{x}", "-1", "b.wav", "naïve"):
        for path, original in originals.items():
            text = original.replace("left", word) + rng.choice(["", "\n", "\n \n"])
            encoding = rng.choice(["utf-8", "utf-8-sig", "utf-16"])
            path.write_text(text, encoding, newline=rng.choice(["\n", "\r\n", "\r"]))
        prepare(source, tmp_path / "out")
        assert texts_in(tmp_path / "out") == {"a": f"go {word}", "b": "café, 我"}
        report = validate_dir(tmp_path / "out")
        assert (report.utterances, report.rejected) == (2, [])


@pytest.mark.parametrize("name", FORMATS.split())
def test_mutated_manifests(tmp_path, name):
    source, files = manifests(tmp_path / "in", name)
    rng = random.Random(name)
    results = 0
    for _ in range(ROUNDS):
        path = rng.choice(files)
        original = path.read_bytes()
        path.write_bytes(mutate(original, rng))
        try:
            if name in ("kaldi", "dialogue") and rng.random() < 0.5:
                directory = source
            else:
                prepare(source, directory := tmp_path / "out")
            fingerprint(directory)
            report = validate_dir(directory, tmp_path / "out/dump", held_out=rng.random() < 0.5)
            assert 0 < report.utterances <= 4
            results += 1
        except UserError as error:
            assert str(tmp_path) in str(error), "the message names no file"
        path.write_bytes(original)
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
    assert results > 0


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "NIST", "MP3", "OGG", "archive"])
def test_mutated_audio(tmp_path, kind):
    path = tmp_path / "a"
    soundfile.write(path, tone(0.5), 8000, format=kind.replace("archive", "WAV"))
    location = f"{path}:0" if kind == "archive" else str(path)
    original = path.read_bytes()
    whole = AudioSource(location)
    np.testing.assert_allclose(load_audio(whole, 8000), soundfile.read(path)[0], atol=1e-4)
    rng = random.Random(kind)
    if kind in ("WAV", "NIST", "archive"):  # Any bytes are samples there.
        samples = rng.randbytes(2 * 4000)
        path.write_bytes(original[: -len(samples)] + samples)
        np.testing.assert_array_equal(
            load_audio(whole, 8000), np.frombuffer(samples, "<i2") / 32768
        )
    results = 0
    for _ in range(ROUNDS):
        content = bytearray(original)
        content[rng.randrange(rng.choice([48, 200, len(content)]))] = rng.randrange(256)
        path.write_bytes(content if rng.random() < 0.7 else mutate_bytes(original, rng))
        items = [("part", AudioSource(location, 0.1, 0.2)), ("whole", whole)]
        loaded = dict(load_many(items, 8000))["whole"]
        try:
            info = inspect_audio(location)
        except AudioError:
            assert isinstance(loaded, AudioError)
        else:
            assert abs(len(loaded) - info.frames * 8000 / info.rate) <= 1
            results += 1
    assert 0 < results < ROUNDS


def test_mutated_yaml(tmp_path):
    # Only what YAML 1.1, which PyYAML reads, and we take in the same way.
    original = b"""seed: 1\nbase: &b {lr: 0.5, up: true}\nt:\n  <<: *b\n  s:\n  - 'a'\n  - "b"\n"""
    rng = random.Random(0)
    results = 0
    for _ in range(10 * ROUNDS):
        (tmp_path / "c.yaml").write_bytes(content := mutate_bytes(original, rng))
        try:
            value, lines = read_yaml(tmp_path / "c.yaml")
        except UserError as error:
            assert re.search(r"c\.yaml:\d+: ", str(error))
        else:
            assert not isinstance(value, dict) or all((key,) in lines for key in value)
            with suppress(yaml.YAMLError):
                results += value == yaml.safe_load(content)
    assert results > 3 * ROUNDS
