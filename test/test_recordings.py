"""Recordings of any length: their pieces, their words' times, and `speechlm align`."""

import json
import shutil
import sys
import tracemalloc
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import soundfile
import toy

from speechlm import SpeechLM, UserError
from speechlm.api import transcription
from speechlm.api.pieces import cut_at_pauses
from speechlm.bin import align, transcribe
from speechlm.config import DecodeConfig
from speechlm.formats.audio import load_audio_file, spooled
from speechlm.formats.audio.activity import voice_activity
from speechlm.formats.audio.commands import CONSENT_VARIABLE
from speechlm.formats.datadir.tables import read_rejections, read_table
from speechlm.generate.hypothesis import Hypothesis
from speechlm.generate.output import Predictor
from speechlm.models.decoder import Decoder
from speechlm.models.folder import ModelFolder
from speechlm.tokenizers.base import AudioTokenizer
from speechlm.tokenizers.folder import load_tokenizer
from speechlm.train.start import starting_model

WORD_SECONDS, HOP = 0.36, toy.RATE // 25


class Pitches(AudioTokenizer):
    """For each frame, the number of the word whose tone it is, or -1."""

    def __init__(self, space):
        self.space, self.sample_rate = space, toy.RATE

    def encode(self, value):
        frames = np.pad(value, (0, -len(value) % HOP)).reshape(-1, HOP)
        pitches = np.abs(np.fft.rfft(frames)).argmax(axis=1) * 25
        return np.where(frames.std(axis=1) > 0.2, np.rint((pitches - 400) / 700), -1)[:, None]


class Idle(Predictor):
    def __init__(self, _):
        pass

    def add(self, new, running):
        raise AssertionError


class ByEar(Decoder):
    """It is never wrong, but writes `most_words` at most, and makes a word up for silence."""

    predictor_class, times_tokens, most_words = Idle, True, 99

    def _runs(self, request):
        pitches = request.segments[0].tokens[:, 0]
        edges = np.flatnonzero(np.diff(pitches, prepend=-1, append=-1))
        return [(a, b, int(pitches[a])) for a, b in pairwise(edges) if pitches[a] >= 0]

    def answer(self, task, request, config):
        self.seconds.append(len(request.segments[0].tokens) / 25)
        words = [list(toy.WORDS)[run[2]] for run in self._runs(request)][: self.most_words]
        tokens = self.tokenizer("text").encode(" ".join(words) or "white")
        request.outputs.append([Hypothesis(tokens, 0.0, False)])
        yield from ()

    def token_frames(self, task, request, tokens):
        runs = self._runs(request)[: len(tokens)]
        return np.array(runs)[:, :2] if len(runs) == len(tokens) else None


@pytest.fixture
def model(toy_workdir, toy_data):
    """Its training clips lasted 2 s as a rule, and 4 s at most."""
    run = toy.make_run(toy_workdir, "tokenizers.audio.trim_silence=false")
    text = load_tokenizer(toy.make_run(toy_workdir).workspace().tokenizer_dir("text"))
    vocabulary, network = toy_data.vocabulary, starting_model(run.config, toy_data, {})
    folder = ModelFolder(toy_workdir, run.config, vocabulary, {}, {}, [1], {}, {"asr": [2, 4]})
    decoder = ByEar(folder, network, {"text": text, "audio": Pitches(vocabulary.spaces["audio"])})
    decoder.seconds = []
    return SpeechLM(decoder)


def talk(pauses, seed=0):
    """A word after each pause, in faint hiss: the samples, the words and their starts."""
    generator = np.random.default_rng(seed)
    words = generator.choice(list(toy.WORDS), len(pauses)).tolist()
    starts = np.cumsum(np.array(pauses) + WORD_SECONDS) - WORD_SECONDS
    samples = generator.normal(0, 1e-3, round((starts[-1] + 1) * toy.RATE)).astype(np.float32)
    for word, start in zip(words, starts, strict=True):
        samples[round(start * toy.RATE) :][: 9 * HOP] += toy.say([word] * 3, "ann")
    return samples, words, starts


PAUSES = [6, 0.24, 0.24, 0.6, 70, 0.24, 2, *[0.24] * 20, 0.8, 0.24]


@pytest.mark.parametrize(("hiss", "margin"), [(1e-4, 0.24), (0.002, 1.08)])
def test_in_noise_a_piece_keeps_what_may_be_softer_words_around_it(hiss, margin):
    samples = np.random.default_rng(0).normal(0, hiss, 20 * toy.RATE).astype(np.float32)
    samples[9 * toy.RATE :][: 27 * HOP] *= 0.01 / hiss  # A sound at -40 dBFS.
    [piece] = cut_at_pauses(voice_activity(samples, toy.RATE), 1500, 1500, 1500, 75)
    assert np.array(piece) / 50 == pytest.approx([9 - margin, 10.08 + margin], abs=0.1)


def test_a_talk_is_cut_in_its_pauses_into_pieces_like_those_of_training(model):
    samples, words, starts = talk(PAUSES)
    found = model.transcribe_timed((samples, toy.RATE))
    assert found.text.split() == [word.word for word in found.words] == words
    assert [word.start for word in found.words] == pytest.approx(starts, abs=0.05)
    assert [word.end for word in found.words] == pytest.approx(starts + WORD_SECONDS, abs=0.05)
    assert max(model._decoder.seconds) < 2.6 and len(model._decoder.seconds) < len(words) / 2
    assert model.transcribe((samples, toy.RATE)) == found.text


@pytest.mark.parametrize("name", ["transcription.BATCH_SECONDS", "call.with_options"])
def test_pieces_keep_their_order_and_times_across_batches(model, monkeypatch, name):
    samples, _, _ = talk(PAUSES)
    together, sizes = model.transcribe_timed((samples, toy.RATE)), []
    limit = 3 if name.endswith("SECONDS") else lambda *_: DecodeConfig(batch_size=2)
    monkeypatch.setattr(f"speechlm.api.{name}", limit)
    join = transcription._together
    monkeypatch.setattr(
        transcription, "_together", lambda jobs: sizes.append(len(jobs)) or join(jobs)
    )
    assert model.transcribe_timed((samples, toy.RATE)) == together
    assert len(sizes) > 2 and max(sizes) <= 3


def test_a_model_that_cannot_time_words_has_them_spread_over_the_speech(model):
    model._decoder.times_tokens = False
    samples, _, starts = talk(PAUSES)
    found = model.transcribe_timed((samples, toy.RATE))
    assert not model.times_words
    assert [word.start for word in found.words] == pytest.approx(starts, abs=0.15)


def test_a_quiet_voice_beside_a_loud_one_is_speech(model):
    samples, _, starts = talk([5, 0.3, 0.3])
    samples[round((starts[1] - 0.1) * toy.RATE) :][: 14 * HOP] *= 0.02
    recording = model.begin_text("asr", (samples, toy.RATE)).recording
    assert recording.activity.speech()[:, 0] / 50 == pytest.approx(starts, abs=0.05)


def test_a_clip_is_given_whole_and_hiss_not_at_all(model):
    samples, words, _ = talk([1, 1.8, 0.24])
    assert model.transcribe((samples, toy.RATE)).split() == words
    assert model._decoder.seconds == [pytest.approx(len(samples) / toy.RATE, abs=0.04)]
    hiss = np.random.default_rng(0).normal(0, 3e-3, 70 * toy.RATE)
    assert model.transcribe([(hiss, toy.RATE), (hiss[:4000], toy.RATE)]) == ["", ""]


def test_speech_without_a_pause_is_cut_all_the_same(model):
    model.transcribe((toy.say(list(toy.WORDS) * 40, "ann"), toy.RATE))
    assert max(model._decoder.seconds) <= 5.1 and sum(model._decoder.seconds) >= 19.2


def test_what_a_model_leaves_at_the_end_of_a_piece_is_decoded_too(model):
    model._decoder.folder.clip_seconds["asr"], model._decoder.most_words = [9, 9], 4
    samples, words, _ = talk([5, *[0.24] * 7], seed=1)
    assert model.transcribe((samples, toy.RATE)).split() == words


def test_words_that_a_model_places_too_early_are_not_written_twice(model, monkeypatch):
    model._decoder.folder.clip_seconds["asr"], frames = [9, 9], ByEar.token_frames
    monkeypatch.setattr(ByEar, "token_frames", lambda *given: frames(*given) // 2)
    samples, words, _ = talk([5, *[0.24] * 7], seed=1)
    assert model.transcribe((samples, toy.RATE)).split() == words
    assert len(model._decoder.seconds) == 2


def test_memory_does_not_grow_with_the_length_of_a_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr(spooled, "IN_MEMORY_BYTES", 1)
    samples, words, _ = talk([0.5, 0.24, 66])
    peaks = []
    for repeats in 3, 9:
        soundfile.write(tmp_path / "a.wav", np.tile(samples, repeats), toy.RATE)
        tracemalloc.start()
        assert model.transcribe(tmp_path / "a.wav").split() == words * repeats
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < samples.nbytes


@pytest.fixture
def command(monkeypatch, capsys):
    def run(module, model, *arguments, status=0):
        monkeypatch.setattr(SpeechLM, "from_pretrained", lambda _, precision: model)
        monkeypatch.setattr(sys, "argv", ["speechlm", "any/model", *map(str, arguments)])
        assert module.main() == status
        return capsys.readouterr().out

    return run


def test_the_formats_of_transcribe(model, command, tmp_path):
    samples, words, _ = talk([3, 0.24, 9])
    soundfile.write(path := tmp_path / "a.wav", samples, toy.RATE)
    first, _ = map(
        json.loads, command(transcribe, model, path, path, "--format", "json").splitlines()
    )
    assert list(first) == ["path", "text", "segments", "words"] and first["path"] == str(path)
    assert [one["text"] for one in first["segments"]] == [" ".join(words[:2]), words[2]]
    assert first["words"][2] == pytest.approx(
        {"start": 12.96, "end": 13.32, "word": words[2]}, abs=0.05
    )
    assert "\n\n2\n00:00:12,9" in command(transcribe, model, path, "--format", "srt")
    assert command(transcribe, model, path, "--format", "vtt").startswith("WEBVTT\n\n00:00:0")
    with pytest.raises(UserError, match="for one recording"):
        command(transcribe, model, path, path, "--format", "srt")


def test_align_lists_what_is_doubtful_and_keeps_a_users_folder(model, command, tmp_path):
    samples, words, starts = talk([1, 0.24, 0.24, 0.24] * 5, seed=2)
    lines = [" ".join(words[first : first + 4]) for first in range(0, 20, 4)]
    lines[2] = "quite mumbly, just so"
    (folder := tmp_path / "talks").mkdir()
    soundfile.write(folder / "a.wav", samples, toy.RATE)
    (folder / "a.txt").write_text("\n".join(lines))
    out = tmp_path / "out"
    assert command(align, model, folder, "--output", out) == ""
    assert list(read_table(out / "text").values()) == lines[:2] + lines[3:]
    assert set(read_table(out / "utt2confidence").values()) == {"1.0000"}
    begins = [float(line.split()[1]) for line in read_table(out / "segments").values()]
    assert begins == pytest.approx(starts[[0, 4, 12, 16]] - 0.24, abs=0.05)
    listed = " ".join(row.reason for row in read_rejections(out / "unsure.tsv"))
    assert all(word in listed for word in lines[2].split())
    with pytest.raises(UserError, match="is not overwritten"):
        command(align, model, folder / "a.wav", folder / "a.txt", "--output", folder)
    silent = model.align((np.zeros(8000), toy.RATE), "red blue")
    assert [word[1:] for word in silent.words] == [(0, 0)] * 2


@pytest.fixture
def talks(tmp_path):
    """A folder with one recording of two words, and their text."""
    samples, words, _ = talk([1, 0.24])
    (folder := tmp_path / "talks").mkdir()
    soundfile.write(folder / "a.wav", samples, toy.RATE)
    (folder / "a.txt").write_text(" ".join(words))
    return folder


def test_align_lists_each_bad_recording_under_the_file_to_mend(model, command, talks, tmp_path):
    for name in "bad.wav", "bad.txt", "lone.txt":
        (talks / name).write_text("red")
    shutil.copy(talks / "a.wav", talks / "untold.wav")
    out, text = tmp_path / "out", (talks / "a.txt").read_text()
    printed = command(align, model, talks, "--output", out, "--format", "text", status=2)
    assert printed == f"a\t{text}\nbad\t\nlone.txt\t\nuntold\t\n"
    assert read_table(out / "text") == {"a-00001": text}
    listed = {row.id: row.file for row in read_rejections(out / "rejected.tsv")}
    assert listed == {"bad": "wav.scp", "lone.txt": "lone.txt", "untold": "text"}
    # Nothing was listened to, so the text is not blamed.
    command(align, model, talks / "bad.wav", talks / "a.txt", "--output", out, status=2)


@pytest.mark.parametrize(
    ("files", "arguments", "message"),
    [
        ({}, "talks --language en", "only a Whisper model takes a language"),
        ({"wav.scp": "a true |", "text": "a red"}, "other", "--allow-commands"),
        ({"text": "a red"}, "other", "other has no audio"),
        ({"wav.scp": "a talks/a.wav"}, "other", "other has no text"),
        ({"a.srt": "1\n00:00:01,000 --> 00:00:02,000\n♪"}, "talks/a.wav other/a.srt", "no text"),
        ({}, "talks talks/a.txt", "talks is no file"),
        ({}, "talks/a.wav", "Name its transcript after it"),
    ],
)
def test_a_mistake_in_the_command_leaves_an_earlier_alignment(
    model, command, talks, monkeypatch, files, arguments, message
):
    monkeypatch.chdir(talks.parent)
    monkeypatch.delenv(CONSENT_VARIABLE, raising=False)
    Path("other").mkdir()
    for name, content in files.items():
        Path("other", name).write_text(content)
    command(align, model, talks, "--output", "out")
    with pytest.raises(UserError, match=message):
        command(align, model, *arguments.split(), "--output", "out")
    assert list(read_table(Path("out/text"))) == ["a-00001"]


def test_a_text_of_which_nothing_is_heard_is_an_error(model, command, talks, tmp_path):
    (talks / "a.txt").write_text("so much")
    with pytest.raises(UserError, match="no part of the text was heard"):
        command(align, model, talks, "--output", tmp_path / "out")


def test_text_that_is_not_said_is_an_utterance_of_no_time(model):
    samples, words, starts = talk([1, 0.24, 0.24, 3, 0.24, 0.24], seed=2)
    texts = " ".join(words[:3]), "as many as oops", " ".join(words[3:])
    found = list(model.alignment((samples, toy.RATE), " ".join(texts)).utterances(20, 0.5))
    assert [(one.text, one.confidence) for one in found] == list(zip(texts, [1, 0, 1], strict=True))
    assert found[1].start == found[1].end == pytest.approx(starts[2] + WORD_SECONDS, abs=0.05)


@pytest.mark.parametrize("opens", [True, False])
def test_an_unheard_word_stays_beside_the_text_in_speech_that_the_text_lacks(model, opens):
    words = ["green"] * 12 + ["white"] * 2 if opens else ["white"] * 2 + ["green"] * 12
    clip = np.hstack([np.pad(toy.say([word] * 3, "ann"), (6 * HOP, 0)) for word in words])
    text = "so white white" if opens else "white white so"
    found = {word.word: word for word in model.align((clip, toy.RATE), text).words}["so"]
    edge = 0.6 * (12 if opens else 2)  # Each word and the pause before it take 0.6 s.
    assert edge - 2 < found.start < found.end < edge + 2


def test_whisper_aligns_past_an_opening_and_a_paragraph_that_is_not_said(
    hub, corpora, command, tmp_path
):
    clips = []
    for listing in sorted(corpora.glob("librispeech/LibriSpeech/train*/*/*/*.trans.txt"))[:12]:
        for key, text in list(read_table(listing).items())[:3]:
            clips.append((soundfile.read(listing.with_name(f"{key}.flac"))[0], text))
    opening, first, unsaid, last = [clip for clip in clips if 3 < len(clip[0]) / 16000 < 6][:4]
    parts = opening[0], first[0], np.zeros(40 * 16000), last[0]
    edges = np.cumsum(list(map(len, parts))) / 16000
    soundfile.write(tmp_path / "a.flac", np.concatenate(parts), 16000)
    (tmp_path / "a.txt").write_text(text := "\n\n".join(one for _, one in (first, unsaid, last)))
    model = SpeechLM.from_pretrained(hub("openai/whisper-tiny"))
    words = json.loads(command(align, model, tmp_path / "a.flac", tmp_path / "a.txt"))["words"]
    assert [word["word"] for word in words] == text.split()
    times = np.array([[word["start"], word["end"]] for word in words])
    before, skipped, after = np.split(
        times, np.cumsum([len(one.split()) for _, one in (first, unsaid)])
    )
    assert edges[0] <= before.min() and before.max() <= edges[1] and np.ptp(skipped) == 0
    assert edges[2] <= after.min() and (np.diff(times.ravel()) >= 0).all()
    assert np.median(np.diff(before)) > 0.1 < np.median(np.diff(after))


def test_a_short_piece_leans_to_the_language_of_the_speech_around_it(hub, corpora, monkeypatch):
    """Whisper does not know Twi, and so wavers between the languages that are like it."""
    twi = [load_audio_file(p, 16000) for p in sorted(corpora.glob("commonvoice/tw/clips/*"))[:7]]
    english = load_audio_file(min(corpora.glob("librispeech/*/test-clean/*/*/*.flac")), 16000)
    clips = *twi[:3], *(clip[len(clip) // 2 :][:12000] for clip in twi), english[:64000]
    samples = np.concatenate([np.pad(clip, 20000) for clip in clips])
    model = SpeechLM.from_pretrained(hub("openai/whisper-tiny"))
    answer, requests = model._decoder.answer, []

    def languages():
        requests.clear()
        model.transcribe((samples, 16000), max_frames=2)
        return [request.heard_language for request in requests]

    monkeypatch.setattr(model._decoder, "answer", lambda *a: requests.append(a[1]) or answer(*a))
    leaning = languages()
    monkeypatch.setattr("speechlm.models.whisper.predictor.USUAL_LANGUAGE_LEAD", 0)
    pairs = zip(leaning, languages(), strict=True)
    [usual] = {now for now, alone in pairs if now != alone}
    assert usual != leaning[-1] == "en"


def test_whisper_writes_no_word_for_a_slam_between_sentences(hub, corpora):
    speech = load_audio_file(min(corpora.glob("librispeech/*/test-clean/*/*/*.flac")), 16000)
    slam = np.random.default_rng(0).normal(0, 0.2, 4800) * np.exp(-np.linspace(0, 3, 4800))
    model = SpeechLM.from_pretrained(hub("openai/whisper-tiny"))
    both = np.concatenate([np.pad(slam, 80000), speech])
    alone = model.transcribe((np.concatenate([0 * np.pad(slam, 80000), speech]), 16000))
    assert model.transcribe((both, 16000)) == alone != ""
    assert all(map(alone.startswith, model.transcribe_stream((both, 16000))))
