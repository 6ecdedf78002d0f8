"""What `SpeechLM` and its commands do at their limits, with untrained models."""

import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch
import toy

from speechlm import SpeechLM, UserError
from speechlm.api import CutOff
from speechlm.api.call import Call
from speechlm.bin import speak, transcribe
from speechlm.config import DecodeConfig, SearchConfig
from speechlm.generate.hypothesis import scored
from speechlm.generate.request import Request
from speechlm.models.causal_lm.decoder import CausalDecoder
from speechlm.models.causal_lm.predictor import CausalPredictor
from speechlm.models.folder import ModelFolder
from speechlm.models.opening import decoder_for
from speechlm.models.whisper.predictor import WhisperPredictor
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
    with pytest.raises(CutOff, match="in the piece from 0 s: the model did not stop"):
        talker.transcribe(clip(18), beam_size=beam_size)
    with pytest.raises(CutOff, match="did not stop"):
        talker.transcribe(clip(2), beam_size=beam_size)
    with pytest.raises(UserError, match=r"lasts 24\.0 s, and about 1\.\d s fit"):
        talker.generate("asr", clip(200))
    assert talker.generate("asr", clip(18), beam_size=beam_size).cut_off
    assert len(talker.transcribe(clip(2), beam_size=beam_size, max_frames=2).split()) == 2


def test_a_fault_that_only_mentions_memory_is_not_blamed_on_the_recording(talker, monkeypatch):
    def fail(*_):
        raise RuntimeError("an illegal memory access was encountered")

    monkeypatch.setattr(CausalPredictor, "add", fail)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        talker.transcribe(clip(2))


@pytest.mark.parametrize("beam_size", [None, "4"])
def test_a_beam_size_that_is_no_number_is_refused(talker, beam_size):
    with pytest.raises(UserError, match=r"beam_size is .*must be a whole number"):
        talker.transcribe(clip(2), beam_size=beam_size)


def test_speech_that_is_cut_off_is_an_error(talker):
    def in_one_piece(words):
        return Call(talker._decoder, "tts", {}).answer(["ann", "red " * words]).whole()

    with pytest.raises(CutOff, match="less text at a time"):
        in_one_piece(20)
    for words in range(50, 58):  # Down to room for one frame, and none.
        with pytest.raises(UserError, match="s of speech at most"):
            in_one_piece(words)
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


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate("asr", clip(1), reply="audio"), "only a dialogue"),
        (lambda model: model.transcribe([], language="en"), "only a Whisper"),
        (lambda model: model.transcribe([], prompt="red"), "only a Whisper"),
        (lambda model: model.speak("red", speaker="ann", prompt=clip(1)), "not both"),
        (lambda model: model.speak("red", seed=-1), "the seed is -1"),
        (lambda model: model.align(clip(1), " \n"), "the text is empty"),
        (lambda model: model.transcribe([clip(1), "absent"], max_frames=1), "^input 2: .*absent"),
    ],
)
def test_a_mistake_in_a_call_is_refused(talker, call, message):
    with pytest.raises(UserError, match=message):
        call(talker)


def test_speech_continues_its_start(talker):
    audio = talker._decoder.tokenizer("audio_output")
    start = audio.encode(clip(3)[0].astype(np.float32))
    answer = Call(talker._decoder, "tts", {}).answer(["ann", "red " * 6], start=clip(3))
    answer.generation()
    frames = answer._request.outputs[-1][0].tokens
    assert len(frames) > len(start) and np.array_equal(frames[: len(start)], start)


def test_the_alphabet_is_that_of_the_training_text(talker):
    assert talker.alphabet == "".join(sorted(set("".join(toy.WORDS))))


def test_one_bad_file_never_loses_the_lines_of_the_others(talker, tmp_path, monkeypatch, capsys):
    paths = [tmp_path / f"{name}.wav" for name in ("long", "huge", "absent", "greedy", "silent")]
    for path, samples in zip(
        paths, (clip(200), clip(3), None, clip(4), (np.zeros(900), 8000)), strict=True
    ):
        if samples:
            soundfile.write(path, *samples)
    encode = talker._decoder.tokenizer("audio").encode

    def exhaust_numpy(samples):
        assert len(samples) < 2 * toy.RATE, "a long recording is tokenized a piece at a time"
        return np.empty(1 << 60, np.int8) if len(samples) == len(clip(3)[0]) else encode(samples)

    monkeypatch.setattr(talker._decoder.tokenizer("audio"), "encode", exhaust_numpy)
    monkeypatch.setattr(CausalPredictor, "add", lambda *_: torch.empty(1 << 60, dtype=torch.int8))
    *errors, text = talker.transcribe_each(paths)
    causes = "not enough memory", "not enough memory", "absent.wav", "not enough memory"
    assert [cause in str(error) for cause, error in zip(causes, errors, strict=True)] == [True] * 4
    assert text == ""

    monkeypatch.setattr(SpeechLM, "from_pretrained", lambda _, precision: talker)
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


def test_a_dropped_model_frees_its_caches_at_once(tiny_models):
    model = SpeechLM.from_pretrained(tiny_models / "whisper")
    model.transcribe(clip(1), max_frames=3)
    predictor = weakref.ref(model._decoder.scheduler._batch.predictor)
    gc.disable()
    try:
        del model
        assert predictor() is None
    finally:
        gc.enable()


def script_whisper(monkeypatch, decode):
    def add(self, new, running):
        return {output: [decode(output.prompts[0], output.search)] for output in new}

    monkeypatch.setattr(WhisperPredictor, "add", add)


def test_a_window_with_more_text_than_fits_is_decoded_in_parts(tiny_models, monkeypatch):
    def a_token_for_each_frame(window, search):
        text = np.random.default_rng(window.place).integers(1, 26, (len(window.mel), 1))
        return scored(text[:20], -1, len(text) > 20, search)

    script_whisper(monkeypatch, a_token_for_each_frame)
    text = SpeechLM.from_pretrained(tiny_models / "whisper").transcribe(clip(8))
    assert len(text) == 8 * 6 + 1


def test_transcribe_searches_a_window_that_loops_again_with_beams(tiny_models, monkeypatch):
    def loops_below(beams):
        def decode(window, search):
            loops = search.beam_size < beams
            return scored(np.ones((40 if loops else 2, 1), int), -1, loops, search)

        script_whisper(monkeypatch, decode)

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


@pytest.mark.parametrize("beam_size", [1, 3])
def test_a_stream_of_many_windows_grows_to_the_whole_text(tiny_models, beam_size):
    model, options = SpeechLM.from_pretrained(tiny_models / "whisper"), {"max_frames": 9}
    texts = list(model.transcribe_stream(clip(30), beam_size=beam_size, **options))
    assert texts[-1] == model.transcribe(clip(30), beam_size=beam_size, **options)
    assert len(texts) > (9 if beam_size == 1 else 1)
    assert all(b.startswith(a) and a != b for a, b in pairwise(texts))


def test_a_stream_that_is_left_frees_its_place(talker):
    stream = talker.transcribe_stream(clip(5), max_frames=20)
    assert len(next(stream).split()) == 1 and talker.batched == 1
    stream.close()
    talker.work()
    assert talker.batched == 0


def test_a_long_list_is_read_only_a_batch_ahead_and_dropped_when_left(talker):
    clips, size = iter([clip(1), "absent.wav", *[clip(5)] * 999]), DecodeConfig().batch_size
    texts = talker.transcribe_each(clips, max_frames=3)
    assert next(texts) == talker.transcribe(clip(1), max_frames=3)
    assert "absent.wav" in str(next(texts)) and len(list(clips)) == 1000 - size
    texts.close()
    talker._decoder.scheduler.run(iter([False, True]).__next__)
    assert talker.batched == 0


def test_threads_get_the_answers_that_each_would_get_alone(talker):
    def ask(number):
        if number % 2:
            return talker.transcribe(clip(number), beam_size=1 + number % 3, max_frames=6)
        return talker.speak("red blue", seed=number, temperature=1, max_frames=5).samples.tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(12), timeout=100)) == list(map(ask, range(12)))


@pytest.mark.parametrize("name", ["llama", "log_mel", "ctc", "whisper", "bert", "frozen_whisper"])
def test_every_kind_of_model_decodes_in_bf16_about_as_in_fp32(untrained, tmp_path, name):
    config, data, network = untrained(name)
    examples = data.train[0].examples
    ratios = {examples.task.name: examples.length_ratios}
    folder, scores = ModelFolder(tmp_path, config, data.vocabulary, ratios, {}, []), []
    *conditions, target = examples.segments(0)
    for precision in ("fp32", "bf16"):
        decoder = decoder_for(folder, network, precision=precision)
        given = decoder.test_start(examples.task, lambda: target.tokens, [0])
        request = Request(conditions, ["text"], [0], given)
        decoder.generate(examples.task, [request], DecodeConfig(text=SearchConfig(max_frames=1)))
        scores.append(request.outputs[-1][0].log_prob)
    assert network.dtype == torch.bfloat16 and scores[1] == pytest.approx(scores[0], rel=0.05)
