"""Whose voice generated speech has."""

from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
import toy
import transformers
from scipy.signal import lfilter

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource, load_audio_file
from speechlm.formats.audio.commands import CommandsNotAllowed
from speechlm.formats.datadir import write_data_dir
from speechlm.scoring.report.summary import summary_lines
from speechlm.stages import s7_decode, s8_score

RATE = 8000
# The pitch, and one resonance.
VOICES = {"ann": (210, 2600), "bob": (100, 700), "cat": (160, 1600), "dan": (125, 3200)}


def say(speaker, take, seconds=0.3):
    random = np.random.default_rng([take, *speaker.encode()])
    pitch, resonance = np.array(VOICES[speaker]) * random.uniform(0.95, 1.05, 2)
    pulses = np.diff(np.arange(round(seconds * RATE) + 1) * pitch // RATE)
    poles = [1, -1.8 * np.cos(2 * np.pi * resonance / RATE), 0.81]
    samples = lfilter([1], poles, pulses + random.normal(0, 0.02, len(pulses)))
    return 0.5 * samples / np.abs(samples).max()


def add(work, speakers, said, *, trained=("ann", "bob"), voice_file="utt2spk", inputs=None):
    """A set whose real clips are by `speakers`, with eight training clips of each `trained`."""
    real = {key: say(name, 100 + take) for take, (key, name) in enumerate(speakers.items())}
    table = "source.scp" if voice_file == "utt2spk" else voice_file
    tables = {"wav.scp": real, "utt2spk": speakers} | ({table: inputs} if inputs else {})
    outputs = {"wav.scp": said, "resynthesized.scp": real}
    work.add("vc", ("mcd",), tables, outputs, input_audio_file=table if inputs else None)
    clips = [(name, work.dump / f"{name}{take}.wav", take) for name in trained for take in range(8)]
    for name, path, take in clips:
        soundfile.write(path, say(name, take), RATE)
    sources = [(name, AudioSource(str(path))) for name, path, _ in clips]
    work.sets[-1] = replace(work.sets[-1], voice_file=voice_file, training_clips=lambda: sources)
    return real


@pytest.fixture(scope="module")
def verifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verifier")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 16, "conv_dim": [8] * 7, "num_conv_pos_embedding_groups": 2}
    config = transformers.WavLMConfig(**sizes, tdnn_dim=[16] * 5, initializer_range=0.5)
    torch.manual_seed(0)
    transformers.WavLMForXVector(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)
    return folder


def test_the_share_counts_outputs_in_the_wanted_voice_at_any_level(work):
    speakers = {"a": "ann", "b": "ann", "c": "bob", "d": "bob", "e": "bob"}
    faint = np.pad(0.02 * say("ann", 50), RATE)
    said = {"a": faint, "b": say("bob", 51), "c": say("bob", 52), "d": np.zeros(800)}
    other = {"ann": "bob", "bob": "ann"}
    add(work, speakers, said, inputs={key: say(other[name], 60) for key, name in speakers.items()})
    results = work.score()
    result = results["vc/test"]
    kinds = "", "_real", "_resynthesized", "_input"
    assert [result[f"speaker_accuracy{kind}"] for kind in kinds] == [40, 100, 100, 0]
    assert result["speaker_accuracy_ci95"] == [0, 80] and "speaker_similarity" not in result
    assert result["speaker_judge"] == "a classifier of 16 real training clips"
    assert "voice match 40.00%" in summary_lines(results)[0]
    assert "clips; among 2 speakers" in (work.experiment / "report.html").read_text()
    assert work.score() == results


def test_a_new_speaker_is_known_by_other_clips_than_the_reference(work):
    speakers = {"a": "cat", "b": "cat", "c": "cat", "d": "dan"}
    add(work, speakers, {key: say("dan" if key in "cd" else "cat", 9) for key in speakers})
    result = work.score()["vc/test"]
    assert result["speaker_accuracy"] == pytest.approx(200 / 3)
    assert (result["speaker_accuracy_utterances"], result["speaker_accuracy_candidates"]) == (3, 4)
    assert "1 utterance(s) have no voice match" in result["notes"][0]


@pytest.mark.parametrize(
    ("name", "trained", "reason"),
    [("ann", ["ann"], "only one speaker"), ("dan", ["ann"], "Set score.speaker_model")],
)
def test_without_two_voices_to_learn_from_there_is_a_reason(work, name, trained, reason):
    add(work, {"a": name, "b": name}, {"a": say(name, 1)}, trained=trained)
    result = work.score()["vc/test"]
    assert "speaker_accuracy" not in result and reason in result["notes"][0]


def test_training_audio_that_is_gone_and_unnamed_speakers_do_not_stop_scoring(work, other_work):
    add(work, {"a": "ann", "b": "bob"}, {"a": say("ann", 1)})
    for path in work.dump.glob("*.wav"):
        path.unlink()
    assert "no training clips" in work.score()["vc/test"]["notes"][0]
    add(other_work, {"ann": "ann", "bob": "bob"}, {"ann": say("ann", 1)})
    assert "names no speakers" in other_work.score()["vc/test"]["notes"][0]


def test_a_reference_alone_does_not_tell_a_voice(work, verifier):
    add(work, {"a": "cat", "b": "dan"}, {"a": say("cat", 1)})
    work.sets[0] = replace(work.sets[0], metrics=("speaker_similarity",))
    similarity, match = work.score()["vc/test"]["notes"]
    assert "it needs a judge" in similarity and "too few real clips" in match
    similarity, match = work.score(speaker_model=str(verifier))["vc/test"]["notes"]
    assert "no other real clip of the same speaker" in similarity and "too few real clips" in match


def test_training_audio_behind_commands_is_done_without(work, verifier):
    def refuse():
        raise CommandsNotAllowed("wav.scp:1", "true |")

    add(work, {"a": "ann", "b": "ann", "c": "bob", "d": "bob"}, {"a": say("ann", 1)})
    work.sets[0] = replace(work.sets[0], training_clips=refuse)
    result = work.score(speaker_model=str(verifier))["vc/test"]
    [note] = result["notes"]
    assert "--allow_commands" in note and {"speaker_accuracy", "speaker_similarity"} < result.keys()


def test_a_models_similarity_is_the_cosine_to_the_prompt(work, verifier):
    prompts = {"a": say("ann", 1, 0.6), "b": say("bob", 2, 0.6), "c": say("bob", 3, 0.01)}
    said = {"a": say("cat", 3, 0.7), "c": prompts["c"]}
    add(work, {"a": "ann", "b": "bob", "c": "bob"}, said, voice_file="prompt.scp", inputs=prompts)
    result = work.score(speaker_model=str(verifier))["vc/test"]

    network = transformers.WavLMForXVector.from_pretrained(verifier).eval()
    paths = (work.sets[0].audio[kind]["a"].location for kind in ("input", "generated"))
    clips = (torch.tensor(load_audio_file(path, 16000))[None] for path in paths)
    vectors = [network((clip - clip.mean()) / clip.std()).embeddings.detach() for clip in clips]
    cosine = torch.cosine_similarity(*vectors).item()
    assert cosine < 0.99
    assert result["speaker_similarity"] == pytest.approx((cosine + 0 + 1) / 3, abs=1e-3)
    assert result["speaker_judge"] == f".../{verifier.name}"
    assert "speaker_accuracy_real" in result and "speaker_similarity_input" not in result


def test_a_model_needs_no_training_clips_and_no_second_speaker(work, verifier):
    said = {"a": say("ann", 101), "b": say("ann", 100)}  # Each is the other's reference.
    add(work, {"a": "ann", "b": "ann"}, said, trained=())
    result = work.score(speaker_model=str(verifier))["vc/test"]
    assert result["speaker_similarity"] == pytest.approx(1, abs=1e-5)
    assert result["speaker_similarity_real"] < 0.999


def test_a_model_without_a_speaker_head_is_refused(work, verifier, tmp_path):
    transformers.WavLMModel.from_pretrained(verifier).save_pretrained(tmp_path / "bare")
    add(work, {"a": "ann", "b": "bob"}, {"a": say("ann", 1)})
    with pytest.raises(UserError, match=r"score\.speaker_model is .* lacks"):
        work.score(speaker_model=str(tmp_path / "bare"))


def test_stage_8_gives_only_clips_that_were_trained_on(tmp_path):
    for name, sentences in {"train": ["red", "blue", "green"], "valid": ["white"]}.items():
        toy.write_set(tmp_path / "data" / name, sentences)
    twin = tmp_path / "data" / "audio" / "train" / "u0000 wav.wav"
    tables = {"wav.scp": str(twin), "text": "red", "utt2spk": "ann"}
    write_data_dir(tmp_path / "data" / "test", {name: {"t": one} for name, one in tables.items()})
    toy.write_config(tmp_path / "config.yaml", data={"mix": ["tts", "asr"]})
    toy.pipeline.execute(run := toy.make_run(tmp_path), 2)
    tts, asr = (
        s8_score.decoded_set(one, {}, tmp_path) for one in s7_decode.decodings(run, run.workspace())
    )
    assert (tts.voice_file, asr.voice_file) == ("utt2spk", None)
    found = [(name, source.location[-13:]) for name, source in tts.training_clips()]
    assert found == [("bob", "u0001 wav.wav"), ("ann", "u0002 wav.wav")]


def test_an4s_test_speakers_are_told_apart_though_training_had_none_of_them(work, corpora):
    train, test = (
        sorted(corpora.glob(f"an4/wav/{name}_clstk/*/*.wav")) for name in ("an4", "an4test")
    )
    real = {path.stem: str(path) for path in test}
    others = dict(zip(real, np.roll(list(real.values()), len(real) // 2), strict=True))
    tables = {"wav.scp": real, "utt2spk": {path.stem: path.parent.name for path in test}}
    work.add("tts", (), tables, {"wav.scp": others})
    clips = [(path.parent.name, AudioSource(str(path))) for path in train]
    work.sets[0] = replace(
        work.sets[0], voice_file="utt2spk", training_clips=lambda: clips, sample_rate=16000
    )
    result = work.score()["tts/test"]
    assert result["speaker_accuracy_real"] > 90 and result["speaker_accuracy"] < 3
