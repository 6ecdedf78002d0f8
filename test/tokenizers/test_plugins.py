"""Tokenizers from outside the package: those of docs/tokenizers.md, and faulty ones."""

import json
import re
import subprocess

import numpy as np
import pytest
import soundfile
import toy
import yaml
from support import REPO, speechlm

from speechlm.config.schema import from_plain
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.errors import UserError
from speechlm.formats.datadir.tables import read_table
from speechlm.registry import TOKENIZERS, register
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


def test_the_documented_tokenizers_serve_every_stage_and_the_export(tmp_path):
    manual = (REPO / "docs/tokenizers.md").read_text().partition("## Add a tokenizer")[2]
    code, settings = re.findall(r"```\w+\n(.*?)```", manual, re.DOTALL)[:2]
    settings = yaml.safe_load(settings)
    # The documented one speaks, and one that learns and gives floats listens.
    tokenizers = settings["tokenizers"]
    tokenizers["audio_output"], tokenizers["audio"] = tokenizers["audio"], {"type": "spectrum"}
    corpus, work = tmp_path / "corpus", tmp_path / "work"
    script = toy.make_recipe(
        tmp_path / "recipe",
        corpus,
        data={"mix": ["asr", "tts"]},
        train={"max_steps": 2},
        decode={"max_utterances": 1},
        **settings,
    )
    base = toy.CONFIG | {"tokenizers": {}}
    (script.parent / "conf/toy_base.yaml").write_text(yaml.safe_dump(base))
    plugin = script.parent / "conf/my_tokenizers.py"
    plugin.write_text(code + CONTINUOUS)
    command = [script, "--corpus", corpus, "--workdir", work, "--nj", "1"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr

    [stored] = work.glob("dump/tokens/train/text-*")
    first = read_table(corpus / "train/text")["u0000"]
    assert TokenStore(stored).read(0).ravel().tolist() == list(first.encode())
    decoded, model = work / "exp/default/decode", work / "exp/default/model"
    assert {soundfile.info(wav).samplerate for wav in decoded.rglob("*.wav")} == {8000}
    assert not list(model.rglob("*.py"))

    clip = read_table(corpus / "test/wav.scp")["u0000"]
    refused = speechlm("transcribe", model, clip)
    assert refused.returncode and "needs the plug-in my_tokenizers.py" in refused.stderr
    heard = speechlm("transcribe", model, clip, "--plugin", plugin)
    assert heard.stdout.startswith(f"{clip}\t"), heard.stderr  # Whatever two steps have taught it.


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
