"""Whatever happens to a file, reading it gives a result or a UserError."""

import json
import os
import random
import re
import shutil

import pytest
import soundfile
from sample_data import every_format, json_lines, tone, write_files

from speechlm.config.yaml_files import read_yaml
from speechlm.errors import UserError
from speechlm.formats.audio import AudioError, AudioSource
from speechlm.formats.audio.loading import inspect_audio, load_many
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


@pytest.mark.parametrize("name", FORMATS.split())
def test_mutated_manifests(tmp_path, name):
    every_format(tmp_path / "in")
    messages = [["user", "audio", "clips/a.wav"], ["assistant", "text", "yes"]]
    dialogues = json_lines({"example_id": key, "messages": messages} for key in "ab")
    source = write_files(tmp_path / "in", {"dialogue/dialogue.jsonl": dialogues}) / name
    files = sorted(path for path in source.iterdir() if path.suffix != ".wav")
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
    rng = random.Random(kind)
    for _ in range(ROUNDS):
        content = bytearray(original)
        content[rng.randrange(rng.choice([48, 200, len(content)]))] = rng.randrange(256)
        path.write_bytes(content if rng.random() < 0.7 else mutate_bytes(original, rng))
        items = [("part", AudioSource(location, 0.1, 0.2)), ("whole", AudioSource(location))]
        loaded = dict(load_many(items, 8000))["whole"]
        try:
            info = inspect_audio(location)
        except AudioError:
            assert isinstance(loaded, AudioError)
        else:
            assert abs(len(loaded) - info.frames * 8000 / info.rate) <= 1


def test_mutated_yaml(tmp_path):
    original = b"""seed: 1\nbase: &b {lr: 2e-5, on: true}\nt:\n  <<: *b\n  s:\n  - 'a'\n  - "b"\n"""
    rng = random.Random(0)
    for _ in range(10 * ROUNDS):
        (tmp_path / "c.yaml").write_bytes(mutate_bytes(original, rng))
        try:
            value, lines = read_yaml(tmp_path / "c.yaml")
        except UserError as error:
            assert re.search(r"c\.yaml:\d+: ", str(error))
        else:
            assert not isinstance(value, dict) or all((key,) in lines for key in value)
