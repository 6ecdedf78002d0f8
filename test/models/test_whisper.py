"""Whisper on packed rows, against transformers' processor, loss and `generate`."""

import platform
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import soundfile
import soxr
import torch
import toy
from live import Alone
from simulated_gpu import simulated_gpu
from torch.nn.functional import cross_entropy
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from speechlm import SpeechLM, UserError
from speechlm.data.packing import pack
from speechlm.formats.datadir.tables import read_table
from speechlm.models.whisper.decoder import identify_languages, split_at_pauses
from speechlm.nn.cpu import linear as cpu_linear
from speechlm.nn.loss import sum_losses
from speechlm.stages.common.datasets import training_data
from speechlm.stages.s5_train.optional_tables import with_optional_tables
from speechlm.tokenizers import whisper_encoder

pytestmark = pytest.mark.usefixtures("warm")

RATE = 16000


@pytest.fixture(scope="module")
def clips(plain_workdir):
    paths = list(read_table(plain_workdir / "data" / "train" / "wav.scp").values())[:8]
    return [soxr.resample(soundfile.read(p, dtype="float32")[0], toy.RATE, RATE) for p in paths]


def theirs(folder):
    model = WhisperForConditionalGeneration.from_pretrained(folder)
    return model, WhisperProcessor.from_pretrained(folder)


def test_a_batch_is_given_the_languages_that_training_would_predict(untrained):
    config, data, model = untrained("whisper", "data.mix=[asr]")
    layout, sequences = model.family.layout(data.vocabulary), toy.examples(config, data)
    packed = pack(sequences, data.vocabulary)
    logits = model.target_logits(packed)["text"][packed.labels["text"].auxiliary, 0]
    best = logits[:, list(layout.languages.values())].argmax(dim=1)
    recordings = [sequence.features[0].values for sequence in sequences]
    expected = [list(layout.languages)[number] for number in best]
    assert identify_languages(layout, model, recordings) == expected


@pytest.mark.parametrize("name", ["whisper", "whisper_trimmed"])
@pytest.mark.parametrize(("task", "action"), [("asr", "transcribe"), ("st", "translate")])
def test_losses_are_those_of_transformers(untrained, plain_workdir, clips, name, task, action):
    config, data, model = untrained(name, f"data.mix=[{task}]")
    packed = pack(toy.examples(config, data), data.vocabulary)
    sums = sum_losses(model(packed), packed, {})

    plain, processor = theirs(config.model.pretrained)
    table, texts = (
        plain.model.encoder.embed_positions.weight,
        read_table(plain_workdir / "data/train/text"),
    )
    for number, (clip, text) in enumerate(zip(clips, texts.values(), strict=False)):
        mel = processor(clip, sampling_rate=RATE, return_tensors="pt").input_features
        if config.model.whisper.trim:
            frames = plain.config.max_source_positions = packed.inputs.clips["audio"].lengths[
                number
            ]
            assert 0 <= frames - len(clip) / 320 < 2
            plain.model.encoder.embed_positions = torch.nn.Embedding.from_pretrained(table[:frames])
            mel = mel[..., : 2 * frames]
        marks = f"<|startoftranscript|><|{('en', 'de')[number % 2]}|><|{action}|><|notimestamps|>"
        ids = torch.tensor(
            processor.tokenizer.encode(f"{marks} {text}<|endoftext|>", add_special_tokens=False)
        )
        logits = plain(mel, decoder_input_ids=ids[None, :-1]).logits[0]
        losses = cross_entropy(logits, ids[1:], reduction="none")
        language, words = losses[0].item(), losses[3:].sum().item()
        ours = [column[number].item() for column in (sums.auxiliary_nll, sums.nll, sums.loss)]
        assert ours == pytest.approx([language, words, words + 2 * language], rel=2e-3)
        assert sums.weight[number] == len(losses) - 3 + 2


@pytest.fixture(params=["torch", "onednn"])
def either_kernels(request, monkeypatch):
    """Whichever this processor would be given."""
    if request.param == "onednn" and platform.machine() != "x86_64":
        pytest.skip("oneDNN needs an x86 CPU")
    monkeypatch.setattr(cpu_linear, "ONEDNN_IS_FASTER", request.param == "onednn")


def test_decoding_hears_what_transformers_hears(
    tiny_models, clips, either_kernels, tmp_path, monkeypatch
):
    """With biases, which a new model lacks. Silence is convolved only as far as it differs."""
    monkeypatch.setattr(whisper_encoder, "LENGTH_MULTIPLE", 1)
    plain, processor = theirs(tiny_models / "whisper")
    torch.manual_seed(0)
    for name, bias in plain.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.3)
    for part in plain, processor:
        part.save_pretrained(tmp_path)
    model = SpeechLM.from_pretrained(tmp_path)
    decoder, short = model._decoder, [clips[0][:4000], clips[1]]
    mel = processor(short, sampling_rate=RATE, return_tensors="pt").input_features
    start = torch.full((2, 1), plain.config.decoder_start_token_id)
    with torch.inference_mode():
        expected = plain(mel, decoder_input_ids=start)
        audio, _ = decoder.model.encode(list(map(decoder.tokenizer("audio").encode, short)))
    torch.testing.assert_close(
        audio[0], expected.encoder_last_hidden_state.flatten(0, 1), atol=1e-3, rtol=0
    )
    no_speech = expected.logits[:, 0].softmax(-1)[:, decoder.layout.no_speech_mark].tolist()
    for options in {}, {"language": "de"}, {"language": "de", "prompt": "a"}:
        begun = [model.begin_text("asr", (x, RATE), max_frames=2, **options) for x in short]
        model.work()
        heard = [one._pieces[0].details.no_speech for one in begun]
        assert heard == pytest.approx(no_speech, rel=1e-3)


@pytest.mark.parametrize("language", ["de", None])
def test_a_saved_whisper_transcribes_as_generate_does(tiny_models, clips, language, either_kernels):
    plain, processor = theirs(tiny_models / "whisper")
    mel = processor(clips, sampling_rate=RATE, return_tensors="pt").input_features
    ids = plain.generate(mel, language=language, task="transcribe", max_new_tokens=43)
    expected = [
        " ".join(text.split()) for text in processor.batch_decode(ids, skip_special_tokens=True)
    ]
    model = SpeechLM.from_pretrained(tiny_models / "whisper")
    audio = [(clip, RATE) for clip in clips]
    assert model.transcribe(audio, language=language, max_frames=43) == expected
    assert len(set(expected)) > 1 and model.languages == ["en", "de"]


@pytest.mark.parametrize("place", [nullcontext, simulated_gpu])
def test_answers_do_not_depend_on_batch_mates(tiny_models, clips, place):
    options = [{"beam_size": 3}, {}, {"temperature": 1, "prompt": "a b"}, {"language": "de"}]
    calls = [
        ((clip, RATE), options[n % 4] | {"max_frames": 5 + 2 * n}) for n, clip in enumerate(clips)
    ]
    model = SpeechLM.from_pretrained(tiny_models / "whisper")
    alone = [model.transcribe(audio, **options) for audio, options in calls]
    with place() as gpu:
        model, answers = SpeechLM.from_pretrained(tiny_models / "whisper", precision="fp32"), []
        for audio, options in calls:  # Each joins two steps after the last.
            answers.append(model.begin_text("asr", audio, **options))
            model._decoder.scheduler.run(iter([False, False, True]).__next__)
        assert [answer.whole() for answer in answers] == alone
    assert gpu is None or gpu["replays"]


def test_the_host_does_not_wait_for_the_encoder(tiny_models):
    with simulated_gpu() as gpu:
        network = SpeechLM.from_pretrained(tiny_models / "whisper")._decoder.model
        gpu.clear()
        network.encode([np.zeros((20, 2 * network.backbone.config.num_mel_bins), np.float32)])
    assert gpu["uploads"] and not gpu["waits"]


def test_a_prompt_is_read_as_generate_reads_it(tiny_models, clips):
    plain, processor = theirs(tiny_models / "whisper")
    model, options = SpeechLM.from_pretrained(tiny_models / "whisper"), {"language": "en"}
    mel = processor(clips[0], sampling_rate=RATE, return_tensors="pt").input_features
    prompt = processor.get_prompt_ids("some name", return_tensors="pt")
    ids = plain.generate(mel, prompt_ids=prompt, task="transcribe", max_new_tokens=20, **options)
    expected = " ".join(processor.decode(ids[0], skip_special_tokens=True).split())
    hear = partial(model.transcribe, (clips[0], RATE), max_frames=20, **options)
    assert hear(prompt="some name") == expected != hear()
    with pytest.raises(UserError, match="the prompt has 31 tokens; Whisper takes 22"):
        hear(prompt="a" * 30)
    with pytest.raises(UserError, match="the start has 44 tokens; Whisper takes 43"):
        model.generate("asr", (clips[0], RATE), start="a" * 43)


def test_a_task_that_is_told_the_language_transcribes_too(plain_workdir, family, clips, tmp_path):
    overrides = family("whisper", "tasks.asr={conditions: [wav.scp, utt2lang]}")
    toy.export_untrained(run := toy.make_run(plain_workdir, *overrides, experiment=tmp_path))
    told, plain = map(SpeechLM.from_pretrained, (tmp_path, run.config.model.pretrained))
    clip, options = (clips[0], RATE), {"max_frames": 9}
    for language in "en", "German", None:
        expected = plain.generate("asr", clip, language=language, **options)
        assert told.generate("asr", clip, language, **options).nbest == expected.nbest
        assert told.transcribe(clip, language=language, **options) == expected.output


def test_a_published_model_keeps_to_the_language_that_it_names(tiny_models, clips, tmp_path):
    plain, processor = theirs(tiny_models / "whisper")
    for code in "en", "de":
        plain.generation_config.language = f"<|{code}|>"
        for part in plain, processor:
            part.save_pretrained(tmp_path / code)
        model = SpeechLM.from_pretrained(tmp_path / code)
        assert model.generate("asr", (clips[0], RATE), max_frames=1).outputs[0] == code


def test_a_whisper_for_english_alone_transcribes_as_generate_does(hub, corpora):
    plain, processor = theirs(name := hub("openai/whisper-tiny.en"))
    path = min(corpora.glob("librispeech/LibriSpeech/test-clean/*/*/*.flac"))
    mel = processor(soundfile.read(path)[0], sampling_rate=RATE, return_tensors="pt").input_features
    expected = processor.decode(plain.generate(mel)[0], skip_special_tokens=True).strip()
    model = SpeechLM.from_pretrained(name)
    assert model.generate("asr", path).outputs == ("en", expected)
    assert model._decoder.identify(mel[0].T.numpy()) == "en"
    with pytest.raises(UserError, match="knows only English"):
        model.transcribe(path, language="de")


def test_what_is_no_whisper_or_no_language_is_refused(tiny_models, clips):
    with pytest.raises(UserError, match="neither an exported model nor a Whisper"):
        SpeechLM.from_pretrained(tiny_models / "gpt2")
    with pytest.raises(UserError, match="knows no language 'xx'"):
        SpeechLM.from_pretrained(tiny_models / "whisper").transcribe(
            (clips[0], RATE), language="xx"
        )


def test_a_new_language_needs_a_table_that_names_it(tiny_models, tmp_path):
    toy.write_plain_workdir(tmp_path)
    overrides = f"model.pretrained={tiny_models}/whisper", "model.whisper.new_languages.tw=de"
    toy.tokenize(tmp_path, *overrides)
    run = toy.make_run(tmp_path, *overrides)
    with pytest.raises(UserError, match="cannot identify the new language tw"):
        with_optional_tables(run, training_data(run.workspace()), Alone())


@pytest.mark.parametrize("frames", [1, 1500, 1501, 2999, 10_000])
def test_a_long_recording_is_cut_in_its_pauses_and_loses_nothing(frames):
    mel = np.random.default_rng(0).uniform(0, 1, (frames, 4))
    mel[np.arange(frames) % 400 >= 380] = -1
    pieces = split_at_pauses(mel, 1500)
    assert np.array_equal(np.concatenate(pieces), mel)
    assert all(min(frames, 250) <= len(piece) <= 1500 for piece in pieces)
    assert all((piece[-1] == -1).all() for piece in pieces[:-1])


def test_a_hub_name_transcribes_a_recording_longer_than_the_window(hub, corpora, tmp_path):
    import jiwer
    from support import speechlm

    from speechlm.normalizers import load_normalizer

    texts, samples = [], []
    for listing in sorted(corpora.glob("librispeech/LibriSpeech/test-clean/*/*/*.trans.txt")):
        for key, text in read_table(listing).items():
            if sum(map(len, samples)) < 70 * RATE:
                samples.append(soundfile.read(listing.with_name(f"{key}.flac"))[0])
                texts.append(text)
    soundfile.write(tmp_path / "long.wav", np.concatenate(samples), RATE)
    result = speechlm("transcribe", hub("openai/whisper-tiny"), tmp_path / "long.wav", timeout=300)
    assert result.returncode == 0, result.stderr
    tidy = load_normalizer("whisper_english")
    assert jiwer.wer(tidy(" ".join(texts)), tidy(result.stdout.split("\t")[1])) < 0.15


def test_faster_whisper_and_int8_give_the_transcripts_of_an_export(hub, corpora, tmp_path):
    import jiwer
    from faster_whisper import WhisperModel
    from support import speechlm

    from speechlm.formats.datadir import write_data_dir
    from speechlm.models.folder import ModelFolder

    paths = sorted(corpora.glob("librispeech/LibriSpeech/test-clean/*/*/*.flac"))[::40][:3]
    table = {path.stem: str(path) for path in paths}
    write_data_dir(tmp_path / "data/test", {"wav.scp": table, "text": dict.fromkeys(table, "a")})
    model = f"{{pretrained: {hub('openai/whisper-tiny')}, whisper: {{language: en}}}}"
    (tmp_path / "config.yaml").write_text(
        f"data: {{valid_set: null}}\nmodel: {model}\ntrain: {{max_steps: 0}}"
    )
    toy.tokenize(tmp_path)
    _, network = toy.export_untrained(run := toy.make_run(tmp_path))
    network.family.finish_export(ModelFolder.open(run.experiment))
    result = speechlm("export", run.experiment, tmp_path / "ct2", "--format", "ctranslate2")
    assert result.returncode == 0, result.stderr

    expected = SpeechLM.from_pretrained(run.experiment).transcribe(paths)
    peer = WhisperModel(str(tmp_path / "ct2"), "cpu", compute_type="float32", cpu_threads=1)
    for path, text in zip(paths, expected, strict=True):
        samples = soundfile.read(path, dtype="f4")[0]
        segments, info = peer.transcribe(
            samples, beam_size=1, temperature=0, without_timestamps=True
        )
        assert "".join(segment.text for segment in segments).strip() == text
        assert info.all_language_probs == [("en", 1)]
    coarse = SpeechLM.from_pretrained(run.experiment, precision="int8").transcribe(paths)
    assert jiwer.wer(expected, coarse) < 0.15
