"""What `SpeechLM` and its commands do at their limits, with untrained models."""

import sys

import numpy as np
import pytest
import soundfile
import torch
import toy

from speechlm import SpeechLM, UserError
from speechlm.api import CutOff
from speechlm.bin import speak, transcribe
from speechlm.generate.search import scored
from speechlm.models.causal_lm.decoder import CausalDecoder
from speechlm.models.folder import ModelFolder
from speechlm.models.whisper import decoder as whisper
from speechlm.stages.common.datasets import training_data
from speechlm.tokenizers.folder import load_tokenizer
from speechlm.train.start import starting_model


@pytest.fixture(scope="module")
def talker(toy_workdir):
    """It has room for 60 positions, and never ends an answer."""
    run = toy.make_run(toy_workdir, "model.max_length=60")
    workspace = toy.make_run(toy_workdir).workspace()
    data = training_data(workspace)
    network = starting_model(run.config, data, {})
    logits = network.logits

    def endless(name, hidden):
        values = logits(name, hidden)
        return torch.cat([values[..., :-1], values[..., -1:] - 50], dim=-1)

    network.logits = endless
    ratios = {"asr": {"text": 0.3}, "tts": {"audio_output": 3}}
    folder = ModelFolder(toy_workdir, run.config, data.vocabulary, ratios, {}, [1])
    tokenizers = {n: load_tokenizer(workspace.tokenizer_dir(n)) for n in data.vocabulary.spaces}
    return SpeechLM(CausalDecoder(folder, network, tokenizers))


def clip(words):
    return toy.say((["red", "blue"] * words)[:words], "ann"), toy.RATE


@pytest.mark.parametrize("beam_size", [1, 3])
def test_an_answer_that_is_cut_off_is_an_error_unless_asked_for(talker, beam_size):
    with pytest.raises(CutOff, match=r"lasts 2\.2 s, and about 1\.\d s fit"):
        talker.transcribe(clip(18), beam_size=beam_size)
    with pytest.raises(CutOff, match="did not stop"):
        talker.transcribe(clip(2), beam_size=beam_size)
    assert talker.generate("asr", clip(18), beam_size=beam_size).cut_off
    assert len(talker.transcribe(clip(2), beam_size=beam_size, max_frames=2).split()) == 2


@pytest.mark.parametrize("beam_size", [None, "4"])
def test_a_beam_size_that_is_no_number_is_refused(talker, beam_size):
    with pytest.raises(UserError, match=r"beam_size is .*must be a whole number"):
        talker.transcribe(clip(2), beam_size=beam_size)


def test_speech_that_is_cut_off_is_an_error(talker):
    with pytest.raises(CutOff, match="less text at a time"):
        talker.speak("red " * 20)
    for words in range(50, 58):  # Down to room for one frame, and none.
        with pytest.raises(UserError, match="s of speech at most"):
            talker.speak("red " * words)
    assert 1 < talker.max_seconds["tts"] < 60 / 25


def test_paced_speech_ends_with_its_text(talker):
    one, three = (talker.generate("tts", "ann", "red " * words) for words in (1, 3))
    assert not one.cut_off and not three.cut_off
    assert len(three.output.samples) == pytest.approx(3 * len(one.output.samples), rel=0.35)
    assert talker.generate("tts", "ann", "red red red", max_frames=2).cut_off


def test_a_word_that_cannot_be_read_is_refused_and_punctuation_is_not(talker):
    with pytest.raises(UserError, match="nothing like '2'"):
        talker.speak("red 2 blue", max_frames=2)
    plain = talker.speak("red blue green", max_frames=4).samples
    assert np.array_equal(talker.speak("(Red) — 'blue-green'!", max_frames=4).samples, plain)
    assert set(talker.example_text.split()) <= toy.WORDS.keys()


def test_digital_silence_has_no_words(talker):
    assert talker.transcribe((np.zeros(5000), toy.RATE)) == ""


def test_an_option_that_would_be_ignored_is_refused(talker):
    with pytest.raises(UserError, match="only a dialogue"):
        talker.generate("asr", clip(1), reply="audio")
    with pytest.raises(UserError, match="only a Whisper"):
        talker.transcribe([], language="en")


def test_one_bad_file_never_loses_the_lines_of_the_others(talker, tmp_path, monkeypatch, capsys):
    paths = [tmp_path / f"{name}.wav" for name in ("long", "huge", "absent", "greedy", "silent")]
    for path, samples in zip(
        paths, (clip(200), clip(3), None, clip(4), (np.zeros(900), 8000)), strict=True
    ):
        if samples:
            soundfile.write(path, *samples)
    encode, generate = talker._decoder.tokenizer("audio").encode, talker._decoder.generate

    def exhaust_numpy(samples):
        assert len(samples) < len(clip(200)[0]), "it is far too long to be worth tokenizing"
        return np.empty(1 << 60, np.int8) if len(samples) == len(clip(3)[0]) else encode(samples)

    def exhaust_torch(task, requests, config):
        if any(request.segments[0].tokens.any() for request in requests):
            torch.empty(1 << 60, dtype=torch.int8)
        generate(task, requests, config)

    monkeypatch.setattr(talker._decoder.tokenizer("audio"), "encode", exhaust_numpy)
    monkeypatch.setattr(talker._decoder, "generate", exhaust_torch)
    *errors, text = talker.transcribe_each(paths)
    causes = "it lasts 24.0 s", "not enough memory", "absent.wav", "not enough memory"
    assert [cause in str(error) for cause, error in zip(causes, errors, strict=True)] == [True] * 4
    assert text == ""

    monkeypatch.setattr(SpeechLM, "from_pretrained", lambda _: talker)
    monkeypatch.setattr(sys, "argv", ["transcribe", "any/model", *map(str, paths)])
    assert transcribe.main() == 2
    assert capsys.readouterr().out == "".join(f"{path}\t\n" for path in paths)


def test_speak_does_not_replace_an_input(tmp_path):
    (voice := tmp_path / "voice.wav").touch()
    (link := tmp_path / "link.wav").symlink_to(voice)
    with pytest.raises(UserError, match="would replace an input"):
        speak.check_output(voice, [None, link])
    with pytest.raises(UserError, match="no plain file"):
        speak.check_output(tmp_path, [])
    speak.check_output(voice, [tmp_path / "other.wav"])


def test_a_window_with_more_text_than_fits_is_decoded_in_parts(tiny_models, monkeypatch):
    def a_token_for_each_frame(self, task, batch, requests, search):
        texts = (np.random.default_rng(w.place).integers(1, 26, (len(w.mel), 1)) for w in batch)
        return [(None, [scored(text[:20], -1, len(text) > 20, search)]) for text in texts]

    monkeypatch.setattr(whisper.WhisperDecoder, "_decode", a_token_for_each_frame)
    text = SpeechLM.from_pretrained(tiny_models / "whisper").transcribe(clip(8))
    assert len(text) == 8 * 6 + 1


def test_transcribe_searches_a_window_that_loops_again_with_beams(tiny_models, monkeypatch):
    def loops_below(beams):
        def decode(self, task, batch, requests, search):
            loops = search.beam_size < beams
            found = scored(np.ones((40 if loops else 2, 1), int), -1, loops, search)
            return [(None, [found])] * len(batch)

        monkeypatch.setattr(whisper.WhisperDecoder, "_decode", decode)

    model = SpeechLM.from_pretrained(tiny_models / "whisper")
    loops_below(2)
    assert model.generate("asr", clip(2)).cut_off and model.transcribe(clip(2)) == "aa"
    loops_below(99)
    with pytest.raises(CutOff, match="kept repeating itself"):
        model.transcribe(clip(2))


def test_a_long_recording_has_as_many_hypotheses_as_asked_for(tiny_models):
    model = SpeechLM.from_pretrained(tiny_models / "whisper")
    scores = [s for _, s in model.generate("asr", clip(14), beam_size=3, nbest=3).nbest]
    assert len(scores) == 3
