"""Streaming recognition, on tones whose times are known by construction."""

import gc
import re
import shutil
from dataclasses import replace

import live
import numpy as np
import pytest
import soundfile
import torch
import toy
from live import DELAY, RATE
from safetensors.torch import load_file
from support import REPO, speechlm

from speechlm import SpeechLM, UserError
from speechlm.config import AugmentConfig
from speechlm.data.augment import augment
from speechlm.data.packing import pack
from speechlm.formats.datadir.tables import read_rejections, read_table, write_table
from speechlm.models.causal_lm.streaming import layout
from speechlm.models.causal_lm.streaming.network import MARKS
from speechlm.models.opening import open_model
from speechlm.sequence.builder import Segment, Times
from speechlm.stages import s7_decode
from speechlm.stages.common import pipeline
from speechlm.stages.common.datasets import training_data
from speechlm.stages.s8_score import decoded_set
from speechlm.tokenizers.types.log_mel import SILENCE
from speechlm.train.adapting import initialise_from

FRAME = 0.04


@pytest.fixture(scope="module")
def decoder(live_run):
    return open_model(str(live_run.experiment))


@pytest.fixture(scope="module")
def model(decoder):
    return SpeechLM(decoder)


@pytest.fixture
def workdir(live_run, tmp_path):
    for name in "data", "dump":
        shutil.copytree(live_run.workdir / name, tmp_path / name)
    toy.write_config(tmp_path / "config.yaml", **live.CONFIG)
    return tmp_path


def heard(model, samples, size, rate=RATE):
    """Each word, with the seconds that had been fed when it came; None if `finish` gave it."""
    stream, words = model.listen(), []
    for start in range(0, len(samples), size):
        new = stream.feed(samples[start : start + size], rate)
        words += [(word, (start + size) / rate) for word in new]
    return words + [(word, None) for word in stream.finish()]


def example(decoder, features, tokens=(), bounds=(), is_last=(), delay=2):
    times = Times(np.reshape(bounds, (-1, 2)), np.array(is_last, bool), delay)
    text = Segment("text", "assistant", np.array(tokens, int)[:, None], times)
    return decoder.layout.example("asr", [Segment("audio", "user", features), text], [0])


def test_a_rank_without_examples_still_uses_every_parameter(decoder):
    packed, parameters = (
        pack([decoder.layout.dummy()], decoder.vocabulary),
        decoder.model.parameters(),
    )
    loss = decoder.model.loss(decoder.model(packed), packed, {}).loss.sum()
    gradients = torch.autograd.grad(loss, list(parameters), allow_unused=True)
    assert all(one is not None and one.isfinite().all() for one in gradients)


def test_later_audio_changes_no_earlier_output(decoder):
    samples, cut = live.say(live.sentence(4, 0))[0], 20
    changed = samples.copy()
    changed[round(cut * FRAME * RATE) :] += 0.5
    features = [decoder.tokenizer("audio").encode(one) for one in (samples, changed)]
    packed = [pack([example(decoder, one)], decoder.vocabulary) for one in features]
    logits = [decoder.model.target_logits(one) for one in packed]
    for first, second in features, *([one[head].detach() for one in logits] for head in logits[0]):
        assert np.array_equal(first[:cut], second[:cut])
        assert not np.array_equal(first[cut], second[cut])


@torch.inference_mode()
def test_row_by_row_it_computes_what_training_does(decoder):
    features = np.random.default_rng(0).normal(size=(2, 40, 16)).astype(np.float32)
    sequences = [example(decoder, one, [1, 2], [[3, 9]] * 2, [False, True]) for one in features]
    whole, past = decoder.model.target_logits(pack(sequences, decoder.vocabulary)), {}
    ids = np.stack([one.blocks[0] for one in sequences])
    steps = [decoder.model.step(ids[:, row], "audio", features[:, row], past) for row in range(40)]
    for head, rows in zip((MARKS, "text"), zip(*steps, strict=True), strict=True):
        found = torch.stack(rows, dim=1).flatten(0, 1)
        torch.testing.assert_close(found, whole[head].flatten(1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("late", "words", "marks", "predicts", "is_fed"),
    [
        (0, [(1, 1, 4, True), (2, 5, 7, True)], "...~~L.~L.", "...111.22.", "......1..2"),
        (1, [(1, 1, 4, True), (2, 4, 6, True)], "...~~LLLL.", "...111122.", ".......1.2"),
        # The pieces of one word push the next on, and past the audio's end.
        (
            0,
            [(1, 5, 7, False), (2, 5, 7, True), (3, 7, 8, True)],
            ".......~PLL.",
            ".......1123.",
            ".........123",
        ),
        (0, [], "." * 10, "." * 10, "." * 10),
    ],
)
def test_the_layout(decoder, monkeypatch, late, words, marks, predicts, is_fed):
    monkeypatch.setattr(layout, "LATENESS", range(late, late + 1))
    monkeypatch.setattr(layout, "HIDDEN_SHARE", 0)
    columns = [w[0] for w in words], [w[1:3] for w in words], [w[3] for w in words]
    sequence = example(decoder, np.zeros((10, 16), np.float32), *columns)

    def drawn(tokens):
        return "".join(str(token) if token >= 0 else "." for token in tokens)

    assert "".join(".~PL"[mark] for mark in sequence.transcript.classes) == marks
    assert drawn(sequence.targets[0].cells[:, 0]) == predicts
    assert drawn(sequence.blocks[0][:, 1] - decoder.vocabulary.blocks["tokens:text"][0]) == is_fed


@pytest.mark.parametrize("warp", [0, 0.6])
def test_times_follow_their_sounds_through_speeds_joins_and_warps(live_run, warp):
    data = training_data(live_run.workspace())
    examples, generator = live.timed(live_run, data).train[0].examples, np.random.default_rng(0)
    ids = [key for number in range(len(examples)) for key in examples.id(number).split("+")]
    assert sorted(ids) == sorted(2 * list(read_table(live_run.workdir / "data/train/text")))
    for number in range(len(examples)):
        settings = AugmentConfig(time_warp=warp)
        audio, text = augment(examples.segments(number), data.vocabulary, settings, True, generator)
        sounds = audio.tokens.reshape(-1, 8).max(axis=1) > SILENCE + 2.5
        edges = np.flatnonzero(np.diff(sounds, prepend=False)).reshape(-1, 2) / 2
        assert np.abs(text.times.bounds[text.times.is_last] - edges).max() < 1.5 + 2 * warp


def test_pieces_and_rates_do_not_change_the_words(model):
    said = live.sentence(4, 7)
    for rate in RATE, 44100:
        samples = live.say(said, 7, rate)[0]
        first, *others = ([w for w, _ in heard(model, samples, n, rate)] for n in (37, 1000, 10**6))
        assert [word.word for word in first] == said == model.transcribe((samples, rate)).split()
        assert others == [first, first]
    timed = model.transcribe_timed((samples, rate)).words
    assert np.array([w[1:] for w in timed]) == pytest.approx(
        np.array([w[1:] for w in first]), abs=0.05
    )
    stereo = np.rint(samples[:, None] * [32767, 16000]).astype(np.int16)
    assert [word.word for word, _ in heard(model, stereo, 999, rate)] == said


def test_a_word_comes_soon_after_its_end_with_nothing_after_it(model):
    samples, [(start, end)] = live.say(["bc"])
    [(word, fed)] = heard(model, np.pad(samples, (0, RATE)), 80)
    assert word == ("bc", pytest.approx(start, abs=0.12), pytest.approx(end, abs=0.1))
    assert end < fed < end + DELAY + 0.25
    [(word, fed)] = heard(model, samples, 80)
    assert fed is None and word.end <= len(samples) / RATE


def held_bytes(root, without):
    """Of all arrays, and the places in containers, that can be reached."""
    seen, waiting, total = set(map(id, without)), [root], 0
    while waiting:
        if id(one := waiting.pop()) in seen or (callable(one) and isinstance(one, type)):
            continue
        seen.add(id(one))
        if isinstance(one, torch.Tensor):
            total += one.untyped_storage().nbytes()
        elif isinstance(one, np.ndarray):
            total += (one if one.base is None else one.base).nbytes
        else:
            total += len(one) if isinstance(one, list | dict) else 0
            waiting += gc.get_referents(one)
    return total


def test_it_goes_on_recognising_through_silence_in_the_same_memory(model, decoder):
    stream, sizes = model.listen(), []
    shared = [*decoder.model.modules(), decoder.tokenizer("audio"), decoder.tokenizer("text")]
    for seed, hiss in enumerate([0, 0.001]):
        said = live.sentence(12, seed)
        samples = np.pad(live.say(said, seed)[0], (0, 14 * RATE))[: 14 * RATE]
        samples += np.random.default_rng(0).normal(0, hiss, len(samples))
        words = stream.feed(samples, RATE)
        assert [word.word for word in words] == said
        assert 14 * seed < words[0].start < 14 * seed + 0.5
        sizes.append(held_bytes(stream, shared))
    assert stream.finish() == []
    assert sizes[0] == sizes[1] < 100_000


def test_its_score_is_the_probability_of_its_tokens(model, decoder, monkeypatch):
    clip = live.say(["bc"])[0], RATE
    assert -0.2 < model.generate("asr", clip).nbest[0][1] < 0
    # Almost even among the space and the three letters; a score is over three tokens and the end.
    weight = decoder.model.heads["text_head"].weight
    monkeypatch.setattr(weight, "data", weight.data * 1e-3)
    score = pytest.approx(3 * np.log(1 / 4) / 4, abs=0.02)
    assert model.generate("asr", clip).nbest == (("bc", score),)


def test_a_stream_refuses_what_it_cannot_hear(model):
    stream, quiet = model.listen(), np.zeros(100)
    assert stream.feed(quiet[:0], RATE) == model.listen().finish() == []
    for samples, rate, message in [
        (quiet, 16000, "was 8000 and is now 16000"),
        (quiet, 0, "sample rate is 0"),
        (quiet + np.nan, RATE, "finite"),
        (np.zeros((2, 100)), RATE, "samples, channels"),
        (b"abcd", RATE, "an array"),
    ]:
        with pytest.raises(UserError, match=message):
            stream.feed(samples, rate)
    stream.finish()
    with pytest.raises(UserError, match="is finished"):
        stream.feed(quiet, RATE)
    with pytest.raises(UserError, match="beam_size would be ignored"):
        model.transcribe((quiet, RATE), beam_size=4)


def test_another_model_says_how_to_get_one_that_listens():
    offline = SpeechLM.from_pretrained(REPO / "test/fixtures/formats_3/demo")
    assert not offline.can_listen
    with pytest.raises(UserError, match=r"tasks\.asr\.streaming"):
        offline.listen()


def test_stage_7_writes_what_listen_gives_and_stage_8_reports_its_lag(live_run, model, tmp_path):
    from speechlm.registry import METRICS
    from speechlm.scoring.decoded_set import ScoredSet
    from speechlm.stages.s7_decode.inputs import StoredInputs
    from speechlm.stages.s7_decode.shard import ShardDecoder

    workspace, config = live_run.workspace(), live_run.config
    [use], test = workspace.test, live_run.workdir / "data/test"
    inputs = StoredInputs(workspace, use)
    decoding = s7_decode.Decoding(config, use, inputs.folder, tmp_path, list)
    worker = ShardDecoder(model._decoder, use.task, config.decode, inputs, tmp_path)
    s7_decode.decode_here(decoding, worker.decode)
    assert read_table(tmp_path / "text") == read_table(test / "text")

    lags, times = [], read_table(test / "utt2times")
    for key, path in read_table(test / "wav.scp").items():
        fed = [at for _, at in heard(model, np.pad(soundfile.read(path)[0], (0, RATE)), 320)]
        lags += list(np.subtract(fed, np.array(times[key].split()[1::2], float)))
    scored = ScoredSet(decoded_set(decoding, {}, workspace.root), tmp_path, None)
    lag = METRICS["lag"](config.score)
    result = lag.summary(lag.score(scored))
    assert lag.is_implied(scored) and result["words"] == len(lags)
    expected = np.quantile(lags, [0.5, 0.9], method="inverted_cdf")
    assert [result["lag"], result["lag_90"]] == pytest.approx(expected, abs=0.006)

    untimed = shutil.copytree(inputs.folder, tmp_path / "untimed", ignore=lambda *_: ["utt2times"])
    with pytest.raises(UserError, match="data/test has no word times"):
        decoded_set(replace(decoding, checked=untimed), {}, workspace.root).word_times()


def test_fine_tuning_starts_from_every_weight_and_decodes_whole_clips(live_run, workdir):
    toy.write_config(
        config := workdir / "config.yaml",
        **live.CONFIG,
        train={
            "init_from": str(live_run.experiment),
            "max_steps": 1,
            "best_metric": "asr/valid/wer",
        },
    )
    toy.tokenize(workdir)
    done = speechlm("train", "--train-config", config, "--output-dir", workdir / "exp/toy")
    assert done.returncode == 0, done.stderr
    first = toy.read_metrics(workdir / "exp/toy", "valid")[0]
    assert (first["step"], first["asr/valid/wer"]) == (0, 0)


@pytest.mark.parametrize("is_source", [True, False])
def test_a_ctc_head_and_that_of_the_marks_do_not_start_each_other(live_run, workdir, is_source):
    offline = "tasks.asr.streaming=null", "augment={gain_db: 0, hiss: 0}"
    offline += ("model={attention_window: null, ctc_weight: 0.3}",)
    _, ctc_model = toy.export_untrained(ctc := toy.make_run(workdir, *offline))
    source = live_run if is_source else ctc
    model = (
        ctc_model
        if is_source
        else toy.export_untrained(toy.make_run(workdir, experiment=workdir))[1]
    )
    head = model.ctc_head.weight.clone()
    initialise_from(model, source.experiment / "model", source.workspace().tokenizer_digests())
    assert torch.equal(model.ctc_head.weight, head)
    weights = load_file(source.experiment / "model/model.safetensors")
    assert torch.equal(model.heads["text_head"].weight, weights["heads.text_head.weight"])


def test_the_lag_counts_only_right_words():
    from speechlm.formats.transcript import Word
    from speechlm.scoring.metrics.lag import _lags

    said = [Word(word, n, n + 1) for n, word in enumerate(["One,", "two", "-", "three", "four"])]
    emitted = "one 1.5 - 3.25 three 4.75 oh 5 four 7"
    assert list(_lags(said, emitted.split())) == [0.5, 0.25, 0.75, 2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.attention_window=null"], "needs model.attention_window"),
        (["data.mix=[st]"], "is for a task with `streaming`"),
        (["tokenizers.audio.causal=false"], "do not look ahead"),
        (["tokenizers.audio.trim_silence=true"], "needs the whole clip"),
        (["tokenizers.audio.normalize_loudness=true"], "needs the whole clip"),
        (["model.bidirectional_conditions=true"], "it would look ahead"),
        (["model.ctc_weight=0.3"], "does not go with streaming"),
        (["augment.span_mask=0.1"], "span_mask does not go with streaming"),
        (["tasks.asr.instruction=Write"], "instruction does not go with streaming"),
        (["data.mix=[asr, tts]"], "must stream, or none"),
        (["tasks.asr.targets=[src_text, text]"], "one text as the target"),
        (["tasks.asr.metrics=[perplexity]"], "cannot hold perplexity"),
    ],
)
def test_a_config_that_cannot_stream_is_refused(live_run, settings, message):
    with pytest.raises(UserError, match=message):
        toy.make_run(live_run.workdir, *settings)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0.1 0.2 0.3", "utt2times:2: u101 needs a start and an end for each of its 2"),
        ("0,1 0,2 0,3 0,4", "utt2times:2: u101 needs a start"),
        ("100 200 300 400", "utt2times:2: u101 has a word that does not lie within"),
        ("0.1 nan 0.3 0.4", "does not lie within"),
        ("0.3 0.4 0.1 0.2", "out of order"),
        ("", "no word times for 1 utterance.*timing_model"),
    ],
)
def test_wrong_times_are_refused_with_their_line(workdir, line, message):
    path = workdir / "data/valid/utt2times"
    write_table(path, read_table(path) | {"u101": line})
    pipeline.execute(run := toy.make_run(workdir), 2)
    with pytest.raises(UserError, match=message):
        live.timed(run, training_data(run.workspace()))


def test_a_model_finds_the_times_that_a_set_lacks_once(workdir, live_run, tiny_models, monkeypatch):
    from speechlm.models import word_times

    valid = workdir / "data/valid"
    soundfile.write(workdir / "long.wav", np.pad(live.say(["a"])[0], (0, 3 * RATE)), RATE)
    write_table(valid / "wav.scp", read_table(valid / "wav.scp") | {"u102": f"{workdir}/long.wav"})
    write_table(valid / "utt2times", read_table(valid / "utt2times") | {"u100": "", "u102": ""})
    toy.tokenize(workdir)

    def timed(name):
        run = toy.make_run(workdir, f"tasks.asr.streaming.timing_model={name}")
        run.experiment.mkdir(parents=True, exist_ok=True)
        return live.timed(run, training_data(run.workspace())).valid[0].examples

    first = timed(tiny_models / "whisper")
    assert sorted(first.id(0).split("+")) == ["u100", "u101"] and len(first) == 1
    [listed] = read_rejections(workdir / "exp/toy/rejected.tsv")
    assert listed.id == "u102" and "too long for the timing model" in listed.reason
    monkeypatch.delattr(word_times, "align_clips")
    again = timed(tiny_models / "whisper")
    assert np.array_equal(first.segments(0)[1].times.bounds, again.segments(0)[1].times.bounds)
    monkeypatch.undo()
    with pytest.raises(UserError, match="cannot find the words of a given text"):
        timed(live_run.experiment)


def test_the_manuals_example_runs(live_run, tmp_path, monkeypatch, capsys):
    [code] = re.findall(r"```py\n(.*?)```", (REPO / "docs/streaming.md").read_text(), re.DOTALL)
    soundfile.write(tmp_path / "talk.wav", live.say(["a", "cb"])[0], RATE)
    monkeypatch.chdir(tmp_path)
    exec(code.replace("egs/an4/exp/streaming", str(live_run.experiment)), {})
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["a", "cb"]
