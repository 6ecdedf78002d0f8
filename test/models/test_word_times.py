"""Word times from CTC and from attention, and the timestamps that Whisper is trained on."""

import re
from dataclasses import replace
from itertools import groupby, product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import toy
from transformers import WhisperFeatureExtractor
from transformers.models.whisper.generation_whisper import _dynamic_time_warping

from speechlm.data.dataset import Dataset
from speechlm.data.iter_factory import ShardedIterFactory
from speechlm.formats.audio import load_audio_file
from speechlm.formats.datadir.tables import read_table
from speechlm.models.causal_lm.ctc import forced_frames
from speechlm.models.causal_lm.loss import CTC
from speechlm.models.folder import ModelFolder
from speechlm.models.opening import decoder_for, open_model
from speechlm.models.whisper.timestamps import with_timestamps
from speechlm.models.whisper.token_times import warping_path
from speechlm.models.word_times import align_clips, tokens_before
from speechlm.sequence.builder import Segment
from speechlm.tokenizers.folder import load_tokenizer
from speechlm.tokenizers.whisper_encoder import whisper_mel


@pytest.mark.parametrize("classes", [[0], [0, 1], [1, 1], [0, 1, 1, 0], [0, 0, 0, 0]])
def test_the_forced_path_is_the_likeliest_of_all_that_spell_the_text(classes):
    log_probs = np.log(np.random.default_rng(len(classes)).dirichlet([1] * 3, 6))
    paths = [
        p for p in product(range(3), repeat=6) if [c for c, _ in groupby(p) if c < 2] == classes
    ]
    found = forced_frames(log_probs, np.array(classes))
    if not paths:
        assert found is None
        return
    best = max(paths, key=lambda path: log_probs[range(6), path].sum())
    runs = [list(frames) for one, frames in groupby(range(6), best.__getitem__) if one < 2]
    assert found.tolist() == [[run[0], run[-1] + 1] for run in runs]


@pytest.mark.parametrize("shape", [(1, 5), (7, 40), (12, 5)])
def test_the_warping_path_is_that_of_transformers(shape):
    scores = np.random.default_rng(0).normal(size=shape)
    rows, columns = _dynamic_time_warping(-scores)
    assert warping_path(scores).tolist() == columns[np.diff(rows, prepend=-1) > 0].tolist()


def test_ctc_times_are_those_of_the_clip_before_its_pauses_were_trimmed(
    untrained, family, plain_workdir
):
    config, data, network = untrained("ctc")
    assert config.tokenizers["audio"].trim_silence
    workspace = toy.make_run(plain_workdir, *family("ctc")).workspace()
    tokenizers = {name: load_tokenizer(workspace.tokenizer_dir(name)) for name in ("text", "audio")}
    folder = ModelFolder(plain_workdir, config, data.vocabulary, {}, {}, [])
    decoder, words = decoder_for(folder, network, tokenizers), ["red", "blue", "green"]
    classes = data.vocabulary.ctc_classes[tokenizers["text"].encode(" ".join(words))[:, 0]]

    def a_spike_in_each_word(packed):
        logits = torch.zeros(len(packed.transcripts.rows), data.vocabulary.ctc_classes[-1] + 1)
        logits[:, -1] = 5
        logits[[2, len(logits) // 2, -3], classes] = 20
        return {CTC: logits}

    network.target_logits = a_spike_in_each_word
    clip, starts = np.zeros(6 * toy.RATE, np.float32), [1.0, 1.8, 4.5]
    for word, start in zip(words, starts, strict=True):
        clip[round(start * toy.RATE) :][: round(0.24 * toy.RATE)] = toy.say([word] * 2, "ann")
    [found] = align_clips(decoder, [(clip, "Red, blue green.")])
    assert [word.word for word in found] == ["Red,", "blue", "green."]
    assert [word.start for word in found] == pytest.approx(starts, abs=0.05)
    assert [word.end - 0.24 for word in found] == pytest.approx(starts, abs=0.05)


@pytest.fixture(scope="module")
def whisper(hub):
    return open_model(hub("openai/whisper-tiny"))


@pytest.mark.parametrize(
    "text", ["OK, so the FBI report on NASA, BBC and CNN is out.", "IT IS 1984 AT THE BBC."]
)
def test_a_word_in_capitals_does_not_shift_the_tokens_of_later_words(whisper, text):
    tokenizer, ends = whisper.tokenizer("text"), [one.end() for one in re.finditer(r"\w+", text)]
    spelt = f" {text.lower() if text.isupper() else text}"
    spans = tokenizer.inner(spelt, add_special_tokens=False, return_offsets_mapping=True)
    expected = [sum(last <= end + 1 for _, last in spans["offset_mapping"]) for end in ends]
    assert tokens_before(tokenizer, text, ends).tolist() == expected


def placings(decoder, monkeypatch):
    """Grows by whether the model could place the tokens, each time that it is asked."""
    placed, token_frames = [], decoder.token_frames

    def watched(*given):
        placed.append((frames := token_frames(*given)) is not None)
        return frames

    monkeypatch.setattr(decoder, "token_frames", watched)
    return placed


def test_clips_heard_together_have_the_times_that_each_has_alone(whisper, corpora, monkeypatch):
    listings = sorted(corpora.glob("librispeech/LibriSpeech/test-clean/*/*/*.trans.txt"))
    clips = []
    for listing in listings[:2]:
        key, text = min(read_table(listing).items())
        clips.append((load_audio_file(listing.with_name(f"{key}.flac"), 16000), text))
    alone = [next(align_clips(whisper, [clip], "en")) for clip in clips]
    # One has no words, and one is too short for its words, which stray.
    clips.insert(1, (np.zeros(8001, np.float32), ""))
    clips.append((np.zeros(10, np.float32), "so long"))
    placed = placings(whisper, monkeypatch)
    first, wordless, last, strayed = align_clips(whisper, clips, "en")
    assert placed == [True, True] and wordless == []
    assert [word.word for word in strayed] == ["so", "long"] and strayed[-1].end <= 0.001
    for found, expected in zip(first + last, alone[0] + alone[1], strict=True):
        assert found.word == expected.word and found[1:] == pytest.approx(expected[1:], abs=0.2)


def test_clips_are_not_heard_together_if_their_texts_do_not_fit_together(tiny_models, monkeypatch):
    decoder, tone = open_model(str(tiny_models / "whisper")), np.sin(np.arange(4000, dtype="f4"))
    placed = placings(decoder, monkeypatch)
    found = list(align_clips(decoder, [(tone, "a" * 30), (tone, "b" * 30)]))
    assert [word.word for [word] in found] == ["a" * 30, "b" * 30] and placed == [True, True]


@pytest.mark.parametrize("room", [15, 30, 48])
def test_a_text_too_long_to_read_at_once_gets_the_same_times(whisper, corpora, monkeypatch, room):
    listing = min(corpora.glob("librispeech/LibriSpeech/test-clean/*/*/*.trans.txt"))
    keys, texts = zip(*sorted(read_table(listing).items())[:3], strict=True)
    samples = [load_audio_file(listing.with_name(f"{key}.flac"), 16000) for key in keys]
    clip = np.concatenate(samples), " ".join(texts)
    assert len(clip[0]) < 30 * 16000 and len(whisper.tokenizer("text").encode(clip[1])) > room
    [whole] = align_clips(whisper, [clip], "en")
    spaces = whisper.vocabulary.spaces
    monkeypatch.setitem(spaces, "text", replace(spaces["text"], max_frames=room))
    [in_parts] = align_clips(whisper, [clip], "en")
    for found, expected in zip(in_parts, whole, strict=True):
        assert found[1:] == pytest.approx(expected[1:], abs=0.2)


class Utterances:
    """Each is a tone between two pauses, whose text is its number."""

    def __init__(self):
        tone = 0.3 * np.sin(np.arange(8000) / 3)
        clips = (np.pad(tone, (3200 + 800 * n, 4800)).astype(np.float32) for n in range(20))
        self.mels = [whisper_mel(WhisperFeatureExtractor(), clip) for clip in clips]
        self.lengths = np.array([len(mel) + 5 for mel in self.mels])
        self.task, self.id = SimpleNamespace(name="asr"), str

    def segments(self, number):
        parts = self.mels[number], np.array([[number // 10]]), np.array([[number]])
        return list(
            map(Segment, ("audio", "label", "text"), ("user", "assistant", "assistant"), parts)
        )


def joined(plain, vocabulary):
    spaces = dict(vocabulary.spaces)
    spaces["text"] = replace(spaces["text"], codebook_size=400)
    spaces["audio"] = replace(spaces["audio"], max_frames=300)
    return with_timestamps(plain, SimpleNamespace(spaces=spaces), 0.7)


@pytest.mark.parametrize("ranks", [1, 3])
def test_joined_examples_keep_to_the_limit_of_a_micro_batch(untrained, ranks):
    config, data, _ = untrained("whisper", "model.whisper.trim=true")
    datasets = [Dataset("asr/train", joined(Utterances(), data.vocabulary))]

    def steps(rank):
        sizes = {"tokens_per_step": 800, "micro_batch_tokens": 400, "world_size": ranks}
        factory = ShardedIterFactory(
            datasets, data.vocabulary, model=config.model, rank=rank, **sizes
        )
        return list(factory.build_iter(1))

    shared = 0
    for step in zip(*map(steps, range(ranks)), strict=True):
        assert len({len(share.micro_batches) for share in step}) == 1
        for micro in (micro for share in step for micro in share.micro_batches):
            sizes = [one.length + len(one.features[0].values) for one in micro.sequences]
            assert len(sizes) == 1 or sum(sizes) <= 400
            shared += len(sizes) > 1
    assert shared


def test_joined_examples_have_timestamps_where_their_speech_is(untrained):
    _, data, network = untrained("whisper")
    vocabulary, plain = data.vocabulary, Utterances()
    assert with_timestamps(plain, vocabulary, 1) is plain  # This vocabulary has none.
    marks, examples = vocabulary.spaces["text"].specials, joined(plain, vocabulary)
    counts, layout = [], network.family.layout(vocabulary)
    for number in range(20):
        audio, _, text = segments = examples.segments(number)
        rows = np.vstack(layout.example("asr", segments, [0]).blocks)
        counts.append(len(text.tokens) // 3)
        assert (marks["notimestamps"] in rows) == (not counts[-1]) and len(audio.tokens) <= 300
        if counts[-1]:
            triples = text.tokens.reshape(-1, 3)
            assert triples[:, 1].tolist() == list(range(number, number + counts[-1]))
            assert len(set(triples[:, 1] // 10)) == 1  # Of one language.
            loud = np.flatnonzero(np.diff(audio.tokens.max(axis=1) > 0.5)) + 1
            assert triples[:, ::2].ravel() - marks["notimestamps"] - 1 == pytest.approx(loud, abs=2)
    assert {0, 1, 2} < set(counts)
