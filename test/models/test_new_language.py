"""A language that Whisper lacks, from its first token to transformers' own `generate`."""

import shutil

import numpy as np
import pytest
import soundfile
import tiny
import torch
import toy
from safetensors.torch import save_file
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from speechlm import SpeechLM, UserError
from speechlm.data.packing import pack
from speechlm.formats.datadir import write_data_dir
from speechlm.formats.datadir.tables import read_table, write_table
from speechlm.models.folder import WEIGHTS, ModelFolder
from speechlm.nn.loss import sum_losses

RATE = 16000
NEW = "model.whisper.new_languages"


@pytest.fixture(scope="module")
def start(plain_workdir, tiny_models, tmp_path_factory):
    """Exports a starting model for the toy corpus, in which bob now speaks Twi."""
    workdir = tmp_path_factory.mktemp("twi")
    shutil.copytree(plain_workdir / "data", workdir / "data")
    shutil.copy(plain_workdir / "config.yaml", workdir)
    for path in workdir.glob("data/*/utt2lang"):
        write_table(path, {k: v.replace("German", "tw-GH") for k, v in read_table(path).items()})

    def export(tag, *more):
        overrides = [*tiny.settings(tiny_models)["whisper"], *more]
        toy.tokenize(workdir, *overrides)
        run = toy.make_run(workdir, *overrides, experiment=workdir / "exp" / tag)
        data, model = toy.export_untrained(run)
        model.family.finish_export(ModelFolder.open(run.experiment))
        return run, data, model

    return export


def load(folder):
    return WhisperForConditionalGeneration.from_pretrained(
        folder
    ), WhisperProcessor.from_pretrained(folder)


def by_name(folder):
    model, processor = load(folder)
    table = model.get_input_embeddings().weight
    return {name: table[token].tolist() for name, token in processor.tokenizer.get_vocab().items()}


def texts(folder, clips, **options):
    model, processor = load(folder)
    mel = processor(clips, sampling_rate=RATE, return_tensors="pt").input_features
    ids = model.generate(mel, task="transcribe", max_new_tokens=20, **options)
    return [" ".join(one.split()) for one in processor.batch_decode(ids, skip_special_tokens=True)]


@pytest.fixture(scope="module")
def tuned(start):
    """With adapters, which leave the other embeddings frozen."""
    run, data, model = start("lora", f"{NEW}.tw=German", "model.lora={rank: 2}")
    packed = pack(toy.examples(run.config, data), data.vocabulary)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.03)
    for _ in range(3):
        optimizer.zero_grad()
        sum_losses(model(packed), packed, {}).loss.sum().backward()
        optimizer.step()
    save_file(model.exported_weights(), run.experiment / "model" / WEIGHTS)
    return run.experiment / "model", model, packed


def test_a_new_token_starts_as_its_neighbours_and_every_other_keeps_its_own(start, tiny_models):
    run, _, _ = start("two", f"{NEW}={{tw: de, ee: en}}", "model.whisper.language=TW")
    folder, old = run.experiment / "model", by_name(tiny_models / "whisper")
    assert by_name(folder) == old | {"<|tw|>": old["<|de|>"], "<|ee|>": old["<|en|>"]}
    clips = [toy.say(["red", "blue"], "ann"), toy.say(["green"], "bob")]
    expected = texts(tiny_models / "whisper", clips, language="de")
    assert texts(folder, clips) == expected != texts(folder, clips, language="<|ee|>")


def test_adapters_train_the_new_token_and_the_export_holds_it(tuned, tiny_models):
    folder, model, packed = tuned
    new, old = by_name(folder), by_name(tiny_models / "whisper")
    assert new.pop("<|tw|>") != old["<|de|>"] and new == old
    exported = SpeechLM.from_pretrained(folder)
    merged = exported._decoder.model.target_logits(packed)["text"]
    torch.testing.assert_close(merged, model.target_logits(packed)["text"], atol=1e-4, rtol=1e-4)

    clips = [toy.say(words.split(), "bob") for words in toy.random_sentences(4, 0)]
    ours = exported.transcribe([(clip, RATE) for clip in clips], language="tw", max_frames=20)
    assert ours == texts(folder, clips, language="<|tw|>") != texts(folder, clips, language="de")
    assert sorted(exported.languages) == ["de", "en", "tw"]


def test_training_prompts_name_the_new_language(start):
    run, data, model = start("prompts", f"{NEW}.tw=de")
    tokenizer = WhisperProcessor.from_pretrained(run.experiment / "model").tokenizer
    packed = pack(toy.examples(run.config, data, 2)[1:], data.vocabulary)
    prompt = "<|startoftranscript|><|tw|><|transcribe|><|notimestamps|>"
    assert tokenizer.decode(packed.inputs.ids[:4].tolist()) == prompt
    with pytest.raises(UserError, match="has the new language tw, and faster-whisper"):
        model.family.convert(ModelFolder.open(run.experiment), "ctranslate2", run.workdir / "ct2")


@pytest.mark.parametrize("key", ["train.init_from", "model.pretrained"])
def test_a_further_language_leaves_the_first_as_it_was_trained(start, tuned, key):
    source, _, _ = tuned
    run, _, _ = start(key, f"{key}={source}", f"{NEW}={{ee: en, tw: de}}")
    old = by_name(source)
    assert by_name(run.experiment / "model") == old | {"<|ee|>": old["<|en|>"]}


@pytest.mark.parametrize(
    ("languages", "message"),
    [
        ("{}", "language 'tw-GH', which Whisper does not know.*new_languages.CODE=NEIGHBOUR"),
        ("{tw: yo}", "new_languages.tw: this Whisper knows no language 'yo'"),
        ("{tw: ak}", "starts from 'ak', which Whisper lacks"),
        ("{tw: de, en: de}", "new_languages.en: this Whisper has that language already"),
        ("{deu: en}", "Whisper calls de"),
        ("{Twi: en}", "small letters"),
    ],
)
def test_wrong_languages_are_refused(start, languages, message):
    with pytest.raises(UserError, match=message):
        start("wrong", f"{NEW}={languages}")


def test_timestamps_still_follow_the_marks_of_a_published_whisper(hub, corpora, tmp_path):
    path = min(corpora.glob("librispeech/LibriSpeech/test-clean/*/*/*.flac"))
    write_data_dir(tmp_path / "data/test", {"wav.scp": {"a": str(path)}, "text": {"a": "a"}})
    name = hub("openai/whisper-tiny")
    whisper = "{language: tw, new_languages: {tw: en}}"
    (tmp_path / "config.yaml").write_text(
        f"model: {{pretrained: {name}, whisper: {whisper}}}\ntrain: {{max_steps: 0}}"
    )
    toy.tokenize(tmp_path)
    _, network = toy.export_untrained(run := toy.make_run(tmp_path))
    network.family.finish_export(ModelFolder.open(run.experiment))

    def timed(folder, **options):
        model, processor = load(folder)
        samples = soundfile.read(path, dtype=np.float32)[0]
        mel = processor(samples, sampling_rate=RATE, return_tensors="pt").input_features
        ids = model.generate(mel, return_timestamps=True, **options)[0]
        return processor.tokenizer.decode(ids, output_offsets=True)["offsets"]

    expected = timed(name, language="en")
    assert timed(run.experiment / "model") == expected and expected[-1]["timestamp"][1] > 1
