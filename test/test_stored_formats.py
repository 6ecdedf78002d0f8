"""What earlier releases stored must open, whole. The fixtures are never made again."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import kaldiio
import live
import numpy as np
import pytest
import torch
import toy
from safetensors.torch import load_file
from simulated_gpu import simulated_gpu
from support import speechlm

from speechlm import SpeechLM
from speechlm.config import load_config
from speechlm.data.dataset import TrainingData
from speechlm.models.folder import ModelFolder
from speechlm.stages.common import pipeline
from speechlm.stages.common.record import begun_config
from speechlm.tokenizers.token_store import TokenStore
from speechlm.train.checkpoints import Checkpoints
from speechlm.train.start import averaged_model

pytestmark = pytest.mark.usefixtures("warm")

FIXTURES = Path(__file__).with_name("fixtures")
WORK_FOLDERS = pytest.mark.parametrize("stored", ["formats_1", "formats_3/work"], indirect=True)


@pytest.fixture
def stored(tmp_path, request):
    """A work folder with tokens and a run stopped halfway; in the first, the whole run's model."""
    workdir = shutil.copytree(FIXTURES / getattr(request, "param", "formats_1"), tmp_path / "work")
    expected = json.loads((workdir / "expected.json").read_text())
    toy.write_set(workdir / "data" / "train", expected["sentences"])
    return workdir, expected


@pytest.fixture(params=["cpu", "simulated GPU"])
def anywhere(request):
    with nullcontext() if request.param == "cpu" else simulated_gpu(has_bf16=False) as gpu:
        yield
    assert gpu is None or gpu["uploads"]


@WORK_FOLDERS
def test_the_token_dump_is_still_current_and_whole(stored):
    workdir, expected = stored
    experiment = workdir / "stopped"
    config = load_config(workdir / "config.yaml", begun=lambda: begun_config(experiment))
    run = replace(toy.make_run(workdir, experiment=experiment), config=config)
    pipeline.execute(run, 2)
    pipeline.check_earlier(run, 5, start=3)
    folders = sorted(path.parent for path in workdir.glob("dump/tokens/*/*/tokens.json"))
    assert len(folders) == 4
    for folder in folders:
        store, archive = TokenStore(folder), kaldiio.load_ark(str(folder / "shards/0/tokens.ark"))
        ours = [store.read(row).ravel().tolist() for row in range(len(expected["sentences"]))]
        assert ours == [tokens.tolist() for _, tokens in archive]


@pytest.mark.parametrize(
    ("stored", "later", "step"),
    [("formats_1", None, 190), ("formats_3/work", None, 20), ("formats_3/work", "formats_4", 25)],
    indirect=["stored"],
)
def test_the_checkpoint_resumes_to_the_same_losses(stored, later, step):
    """`later` holds what two ZeRO-3 ranks of a later release added to the run."""
    workdir, expected = stored
    if later:
        shutil.copytree(FIXTURES / later, workdir, dirs_exist_ok=True)
    pipeline.execute(toy.make_run(workdir), 2)
    experiment = workdir / "stopped"
    result = speechlm(
        "train", "--train-config", workdir / "config.yaml", "--output-dir", experiment
    )
    assert result.returncode == 0, result.stderr
    assert f"resuming from {experiment}/checkpoints/step_{step}" in result.stderr
    losses = [line["loss"] for line in toy.read_metrics(experiment, "train")]
    assert losses == pytest.approx(expected["losses"], rel=1e-3)


def test_the_exported_model_still_listens_and_speaks(stored, anywhere):
    workdir, expected = stored
    model = SpeechLM.from_pretrained(workdir / "model")
    for number, sentence in enumerate(expected["sentences"]):
        speaker = toy.SPEAKERS[number % 2]
        assert model.transcribe((toy.say(sentence.split(), speaker), toy.RATE)) == sentence
        samples = model.speak(sentence, speaker=speaker).samples
        loudness = np.sqrt((samples.reshape(-1, 960) ** 2).mean(axis=1))
        assert loudness.tolist() == pytest.approx(expected["loudness"][number], rel=0.05)


VERSION_2 = FIXTURES / "formats_2"


@pytest.mark.parametrize("name", ["whisper_trimmed", "frozen_whisper", "log_mel", "lora"])
def test_exports_of_each_kind_still_listen(name, anywhere):
    model = SpeechLM.from_pretrained(VERSION_2 / name)
    for speaker, sentence in zip(toy.SPEAKERS, ["red green", "green blue white"], strict=True):
        assert model.transcribe((toy.say(sentence.split(), speaker), toy.RATE)) == sentence


@pytest.mark.parametrize("name", ["formats_2/whisper_trimmed", "formats_10/whisper"])
def test_a_whisper_listens_and_its_header_is_written_as_transformers_defines_it(name, tmp_path):
    model, clip = SpeechLM.from_pretrained(FIXTURES / name), toy.say(["red", "green"], "ann")
    assert model.transcribe((clip, toy.RATE)) == "red green"
    folder = ModelFolder.open(shutil.copytree(FIXTURES / name, tmp_path / "model"))
    # As if it had been the `model.pretrained` of this export.
    source = json.loads((folder.directory / "config.json").read_text())
    replace(folder, architectures=folder.architectures | {"backbone": source}).write_header()
    folder.add_transformers_config()
    header = json.loads((folder.directory / "config.json").read_text())
    assert header.get("architectures") in (None, ["WhisperForConditionalGeneration"])
    assert header["parts"]["backbone"].keys().isdisjoint({"format_version", "config", "parts"})
    assert SpeechLM.from_pretrained(folder.directory).transcribe((clip, toy.RATE)) == "red green"


def test_the_masked_lm_still_fills_in(anywhere):
    model = SpeechLM.from_pretrained(VERSION_2 / "bert")
    assert model.generate("mlm", "rot grün", start="red [MASK]").output == "red green"


VERSION_6 = FIXTURES / "formats_6"


def test_the_streaming_model_still_listens(anywhere):
    stream, words = SpeechLM.from_pretrained(VERSION_6 / "streaming").listen(), ["bc", "a", "cb"]
    samples, times = live.say(words)
    heard = stream.feed(samples, live.RATE) + stream.finish()
    assert [word.word for word in heard] == words
    assert [word.end for word in heard] == pytest.approx(times[:, 1], abs=0.1)


@pytest.mark.parametrize("name", ["chat", "qwen2_audio"])
def test_chat_models_still_give_the_same_answer(name, anywhere):
    """Their weights are random, so the answer and its score are those of when they were stored."""
    clip = toy.say(["red", "blue"], "ann"), toy.RATE
    turns = [("user", "audio", clip), ("user", "text", "Which tone?")]
    model = SpeechLM.from_pretrained(VERSION_6 / name)
    [(text, score)] = model.generate("dialogue", turns, max_frames=6).nbest
    expected = json.loads((VERSION_6 / "expected.json").read_text())[name]
    assert [text, pytest.approx(score, rel=1e-4)] == expected


@pytest.mark.parametrize("fixture", ["formats_7", "formats_8", "formats_9"])
def test_a_paced_model_still_gives_the_same_speech(fixture, anywhere):
    """Their weights are random, as above.

    The first has a depth transformer, a vocoder and pauses; the second, states and a level head.
    The third copies a voice, with guidance.
    """
    model = SpeechLM.from_pretrained(FIXTURES / fixture / "model")
    voice = FIXTURES / fixture / "voice.wav"
    task = ("tts_prompt", voice) if voice.exists() else ("tts", "ann")
    [(speech, score)] = model.generate(*task, "red blue", temperature=0).nbest
    loudness = np.sqrt((speech.samples.reshape(-1, 320) ** 2).mean(axis=1))
    expected = json.loads((FIXTURES / fixture / "expected.json").read_text())
    assert loudness.tolist() == pytest.approx(expected["loudness"], rel=1e-2)
    assert score == pytest.approx(expected["score"], rel=1e-5)


@pytest.mark.parametrize("codes", [16, 256, 1024, 70000, 0])
def test_packed_tokens_are_whole(codes):
    """Each store counts down from its highest code; the one without codes holds floats."""
    store = TokenStore(FIXTURES / "formats_5" / "tokens" / str(codes))
    assert store.ids.tolist() == [b"a", b"b"]
    expected = (codes - 1 - np.arange(15)).reshape(5, 3)
    assert [store.read(row).tolist() for row in (1, 0)] == [
        expected[:3].tolist(),
        expected[3:].tolist(),
    ]


def test_an_extended_run_keeps_its_earlier_limits_and_ranking():
    experiment = FIXTURES / "formats_5" / "extended"
    train = begun_config(experiment).train
    assert [(one.step, one.max_steps) for one in train.extensions] == [(20, 20)]
    assert (train.max_steps, train.valid_decode["text"]["beam_size"]) == (25, 1)
    state = Checkpoints(experiment / "checkpoints").read_state(25)
    assert (state.best_steps, state.validations_since_best) == ([15, 25], 1)
    state.reopen()
    assert (state.best_steps, state.validations_since_best) == ([15], 0)


def test_stored_features_are_whole():
    store = TokenStore(VERSION_2 / "features")
    archive = list(kaldiio.load_ark(str(VERSION_2 / "features/shards/0/tokens.ark")))
    assert len(archive) == len(store.ids) == 4
    assert all(np.array_equal(store.read(row), one) for row, (_, one) in enumerate(archive))


def test_a_checkpoint_of_adapters_and_its_source_still_make_the_export(tmp_path):
    folder = ModelFolder.open(VERSION_2 / "lora")
    model = replace(folder.config.model, pretrained=str(VERSION_2 / "llama"))
    config, data = replace(folder.config, model=model), TrainingData(folder.vocabulary, [], [], {})
    checkpoints = Checkpoints(VERSION_2 / "checkpoints")
    weights, _ = averaged_model(config, data, {}, checkpoints, [150], tmp_path)
    torch.testing.assert_close(dict(weights), load_file(VERSION_2 / "lora" / "model.safetensors"))
