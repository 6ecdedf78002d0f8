"""Tokenizers from outside the package: those of docs/tokenizers.md, and faulty ones."""

import json
import re
import shutil

import numpy as np
import pytest
import soundfile
import toy
import yaml
from support import REPO

from speechlm import SpeechLM
from speechlm.config.schema import from_plain
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.data.packing import pack
from speechlm.errors import UserError
from speechlm.registry import TOKENIZERS, register
from speechlm.stages import s7_decode
from speechlm.stages.common import pipeline
from speechlm.tokenizers.base import Tokenizer, TokenSpace
from speechlm.tokenizers.folder import load_tokenizer
from speechlm.tokenizers.token_store import TokenStore

CONTINUOUS = """

@speechlm.register("spectrum")
class Spectrum(AudioTokenizer):
    sample_rate = 8000

    class Config(AudioConfig):
        CONTINUOUS = True
        CAN_DECODE = False

    @classmethod
    def train(cls, config, data, directory):
        np.save(directory / "peak.npy", max(abs(clip).max() for clip in data(8000)))

    def __init__(self, config, directory):
        self.peak = np.load(directory / "peak.npy")
        self.space = TokenSpace(modality="audio", streams=9, codebook_size=0, continuous=True)

    def encode(self, samples):
        frames = np.pad(samples, (0, 320 - len(samples) % 320)).reshape(-1, 320)
        return np.abs(np.fft.rfft(frames / self.peak, 16))
"""


def forget_plugins():
    for name in ("bytes", "tones", "spectrum"):
        TOKENIZERS.registered.pop(name, None)


def test_the_documented_tokenizers_serve_the_stages_and_the_export(tmp_path, request, monkeypatch):
    manual = (REPO / "docs/tokenizers.md").read_text().partition("## Add a tokenizer")[2]
    code, settings = re.findall(r"```\w+\n(.*?)```", manual, re.DOTALL)[:2]
    settings = yaml.safe_load(settings)
    # The documented one speaks, and one that learns and gives floats listens.
    tokenizers = settings["tokenizers"]
    tokenizers["audio_output"], tokenizers["audio"] = tokenizers["audio"], {"type": "spectrum"}
    data = {"mix": ["asr", "tts"], "valid_set": "train", "test_sets": ["train"]}
    config = settings | {"data": data, "model": toy.CONFIG["model"]}
    config["decode"] = {"text": {"max_frames": 2}, "audio": {"max_frames": 2}}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / "my_tokenizers.py").write_text(code + CONTINUOUS)
    toy.write_set(tmp_path / "data/train", ["red blue", "green"])
    request.addfinalizer(forget_plugins)
    toy.tokenize(tmp_path)
    [stored] = tmp_path.glob("dump/tokens/train/text-*")
    assert TokenStore(stored).read(0).ravel().tolist() == list(b"red blue")

    run = toy.make_run(tmp_path)
    data, network = toy.export_untrained(run)
    layout = network.family.layout(data.vocabulary)
    examples = [one.examples for one in data.train]
    sequences = [layout.example(one.task.name, one.segments(0), [0]) for one in examples]
    packed = pack(sequences, data.vocabulary)
    network.loss(network(packed), packed, {}).loss.sum().backward()
    assert all(one.grad.isfinite().all() for one in network.parameters())

    monkeypatch.setattr(s7_decode, "model_digest", lambda _: "untrained")
    pipeline.execute(run, 7)
    decoded = (run.experiment / "decode").rglob("*.wav")
    assert {soundfile.info(wav).samplerate for wav in decoded} == {8000}

    shutil.rmtree(tmp_path / "dump")
    exported = tmp_path / "exp/toy/model"
    assert not list(exported.rglob("*.py"))
    model = SpeechLM.from_pretrained(exported)
    speech = model.speak("red", max_frames=2)
    assert (speech.sample_rate, len(speech.samples)) in [(8000, 160), (8000, 320)]
    assert isinstance(model.transcribe(speech, max_frames=2), str)

    forget_plugins()
    with pytest.raises(UserError, match=r"needs the plug-in my_tokenizers\.py"):
        SpeechLM.from_pretrained(exported)


def test_a_stored_type_that_is_not_registered_is_named(build, tmp_path):
    build(from_plain(TokenizerConfig, {"type": "label"}), ["ann"], into=tmp_path / "kept")
    header = tmp_path / "kept/tokenizer.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"config": {"type": "morse"}}))
    with pytest.raises(UserError, match=r"kept has the type 'morse'.*plug-in"):
        load_tokenizer(tmp_path / "kept")


def test_a_config_that_contradicts_the_space_is_refused(build):
    class Names(Tokenizer):
        encode = decode = None

        def __init__(self, config, directory):
            self.space = TokenSpace(modality="label", streams=1, codebook_size=2)

    register("names")(Names)
    try:
        with pytest.raises(UserError, match=r"test_plugins\.py: .*MODALITY = 'label'"):
            build(from_plain(TokenizerConfig, {"type": "names"}), [])
    finally:
        del TOKENIZERS.registered["names"]


@pytest.mark.parametrize(
    ("continuous", "good", "bad"),
    [
        (False, [[0, 4]], [[0, 5]]),
        (False, [[0, 4]], [[-1, 4]]),
        (False, [[0, 4]], [[0.0, 4.0]]),
        (False, [[0, 4]], [0, 4]),
        (False, np.zeros((0, 2), int), np.zeros((0, 3), int)),
        (True, [[-0.5, 9.0]], [[np.nan, 9.0]]),
        (True, [[-0.5, 9.0]], [[0, 1]]),
    ],
)
def test_tokens_that_do_not_fit_the_space_are_refused(continuous, good, bad):
    space = TokenSpace(modality="audio", streams=2, codebook_size=5, continuous=continuous)
    space.check(np.array(good), "mine", "u1")
    with pytest.raises(UserError, match=r"(?s)tokenizers\.mine gave .* for u1.*\(frames, 2\)"):
        space.check(np.array(bad), "mine", "u1")
