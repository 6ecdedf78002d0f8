"""Tiny audio LLMs with random weights, against transformers' processors, loss and `generate`."""

import base64
import shutil
from importlib.util import find_spec
from pathlib import Path

import peft
import pytest
import soundfile
import tiny_audio_llms
import torch
import toy
from safetensors.torch import save_file
from tiny_audio_llms import KINDS, QWEN2_SECONDS, flat, write_corpus
from transformers import AutoModelForSeq2SeqLM, AutoProcessor

from speechlm import UserError
from speechlm.api.inputs import make_request
from speechlm.data.packing import pack
from speechlm.models.folder import ModelFolder
from speechlm.models.opening import open_model
from speechlm.models.preflight import check_model
from speechlm.sequence.task import resolve_task
from speechlm.stages.common.datasets import training_data
from speechlm.train.start import starting_model

INSTRUCTION = "Say the colours."
SETTINGS = [
    "data.mix=[asr, st, dialogue]",
    f"tasks.st.instruction={INSTRUCTION}",
    "decode.text={max_frames: 8, beam_size: 1}",
]


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        tiny_audio_llms.stand_in_for_torchaudio(patch)
        yield write_corpus(tmp_path_factory.mktemp("audio_llms"))


class Published:
    """One model as transformers has it, and an experiment that names it."""

    def __init__(self, kind, workdir):
        if kind == "voxtral" and find_spec("mistral_common") is None:
            pytest.skip("Voxtral's processor needs mistral-common")
        self.kind, self.workdir, self.folder = kind, workdir, workdir / kind
        if not self.folder.exists():
            tiny_audio_llms.save(kind, self.folder)
        self.processor = AutoProcessor.from_pretrained(self.folder)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(self.folder)
        toy.tokenize(workdir, *self.settings())
        self.data = training_data(self.run().workspace())

    def settings(self, *more):
        return [f"model.pretrained={self.folder}", *SETTINGS, *more]

    def run(self, *more):
        experiment = self.workdir / "exp" / self.kind
        return toy.make_run(self.workdir, *self.settings(*more), experiment=experiment)

    def network(self, *more):
        return starting_model(self.run(*more).config, self.data, {})

    def cases(self):
        """Each example's task and segments, with its turns as the data's files have them."""
        folder = self.workdir / "data" / "train"
        for dataset in self.data.train:
            examples = dataset.examples
            for number in range(len(examples)):
                key, task = examples.id(number), examples.task.name
                turns = tiny_audio_llms.turns(folder, task, key, INSTRUCTION)
                yield task, examples.segments(number), turns

    def packed(self, network):
        layout = network.family.layout(self.data.vocabulary)
        sequences = [layout.example(task, segments, [0]) for task, segments, _ in self.cases()]
        return pack(sequences, self.data.vocabulary)

    def prompt(self, task, turns, processor=None):
        """The inputs of `generate`, made as the model's card tells."""
        processor = processor or self.processor
        paths = [part for _, parts in turns for part in parts if isinstance(part, Path)]
        clips = [soundfile.read(path, dtype="float32")[0] for path in paths]
        if task == "asr" and self.kind == "voxtral":
            return processor.apply_transcription_request(clips, "", None, 16000, "wav")
        if task == "asr" and self.kind == "qwen3_asr":
            return processor.apply_transcription_request(clips)
        if task == "asr":
            turns = [("user", [*paths, "Transcribe the speech."])]
        if self.kind == "qwen3_asr":
            texts = [part for _, parts in turns for part in parts if isinstance(part, str)]
            turns = [("system", ["\n".join(texts)]), ("user", paths)]
        messages = [{"role": role, "content": self._content(parts)} for role, parts in turns]
        if self.kind == "voxtral":
            return processor.apply_chat_template(messages)
        text = processor.apply_chat_template(messages, add_generation_prompt=True)
        if not clips:
            return processor.tokenizer(text, return_tensors="pt")
        return processor(text=[text], audio=clips, sampling_rate=16000, return_tensors="pt")

    def _content(self, parts):
        if self.kind == "granite_speech" or not any(isinstance(part, Path) for part in parts):
            return "".join(part if isinstance(part, str) else "<|audio|>" for part in parts)
        return [
            {"type": "text", "text": part}
            if isinstance(part, str)
            else {"type": "audio", "base64": base64.b64encode(part.read_bytes()).decode()}
            for part in parts
        ]

    def loss(self, task, turns, model=None):
        """Summed over each answer and its end."""
        model, total = model or self.model, 0
        for number, (role, [answer, *_]) in enumerate(turns):
            if role == "assistant":
                inputs = dict(self.prompt(task, turns[:number]))
                ids = self.processor.tokenizer.encode(answer, add_special_tokens=False)
                ids = torch.tensor([[*ids, model.generation_config.eos_token_id]])
                labels = torch.cat([torch.full_like(inputs["input_ids"], -100), ids], 1)
                inputs["input_ids"] = torch.cat([inputs["input_ids"], ids], 1)
                inputs["attention_mask"] = torch.ones_like(labels)
                total = total + model(**inputs, labels=labels).loss * ids.numel()
        return total

    def generated(self, task, turns, model=None, processor=None):
        inputs, model = self.prompt(task, turns, processor), model or self.model
        ids = model.generate(**inputs, max_new_tokens=8)[0, inputs["input_ids"].shape[1] :]
        return [one for one in ids.tolist() if one != model.generation_config.eos_token_id]


@pytest.fixture(scope="module")
def by_kind(workdir):
    made = {}
    return lambda kind: made.get(kind) or made.setdefault(kind, Published(kind, workdir))


@pytest.fixture(params=KINDS)
def published(request, by_kind):
    return by_kind(request.param)


def losses(network, packed):
    return network.loss(network(packed), packed, {}).loss


def test_packed_losses_and_gradients_are_those_of_transformers(published):
    network = published.network()
    network.checkpoint_activations()
    cases = list(published.cases())
    assert network.packs and len(cases) == (8 if published.kind == "qwen3_asr" else 9)
    ours = losses(network, published.packed(network))
    theirs = torch.stack([published.loss(task, turns) for task, _, turns in cases])
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    ours.sum().backward()
    theirs.sum().backward()
    expected = dict(published.model.named_parameters())
    for name, parameter in network.named_parameters():
        other = expected.pop(network.exported_name(name))
        if not name.endswith("embed_positions.weight"):
            torch.testing.assert_close(parameter.grad, other.grad, rtol=1e-2, atol=2e-3)
    assert not expected


def written(decoder, name, conversations, run):
    task = resolve_task(name, decoder.folder.config)
    given = [[flat(one)] if task.is_dialogue else one[0][1] for one in conversations]
    requests = [make_request(decoder, task, one) for one in given]
    decoder.generate(task, requests, run.config.decode)
    return [one.outputs[0][0].tokens[:, 0].tolist() for one in requests]


def test_the_scheduler_writes_what_generate_does_with_no_training(published):
    decoder = open_model(str(published.folder))
    for name in "asr", "dialogue":
        cases = [turns[:-1] for task, _, turns in published.cases() if task == name]
        ours = written(decoder, name, cases, published.run())
        assert ours == [published.generated(name, turns) for turns in cases]
        assert len(set(map(tuple, ours))) > 1


@torch.no_grad()
def test_transformers_alone_loads_an_export_with_its_adapters_merged(published, tmp_path):
    run = published.run("model.lora={rank: 2}")
    network = published.network("model.lora={rank: 2}")
    trained = [name for name, one in network.named_parameters() if one.requires_grad]
    assert {"lora_" in name or ("projector" in name and "p") for name in trained} == {True, "p"}
    packed = published.packed(network)
    before = losses(network, packed)
    for name in trained:
        network.get_parameter(name).add_(0.05 * torch.randn_like(network.get_parameter(name)))
    toy.export_untrained(run)
    save_file(network.exported_weights(), run.experiment / "model" / "model.safetensors")
    folder = ModelFolder.open(run.experiment)
    network.family.finish_export(folder)
    folder.copy_for_transformers(tmp_path)

    task, _, turns = next(published.cases())
    for directory in folder.directory, tmp_path:
        model, report = AutoModelForSeq2SeqLM.from_pretrained(directory, output_loading_info=True)
        assert not any(report.values())
        after = published.loss(task, turns, model)
        torch.testing.assert_close(after, losses(network, packed)[0], rtol=1e-4, atol=1e-4)
        assert abs(after - before[0]) > 0.01
    processor = AutoProcessor.from_pretrained(tmp_path)
    ids = published.generated(task, turns[:-1], model, processor)
    assert written(open_model(str(folder.directory)), task, [turns[:-1]], run) == [ids]
    shutil.rmtree(run.experiment)


def test_a_frozen_encoder_leaves_the_projector_and_the_language_model_to_train(published):
    network = published.network("model.freeze_encoder=true")
    text_only = next(one for one in published.cases() if len(one[1]) == 2 and one[0] == "dialogue")
    sequence = network.family.layout(network.vocabulary).example(*text_only[:2], [0])
    assert not sequence.features
    losses(network, pack([sequence], network.vocabulary)).sum().backward()
    for name, parameter in network.named_parameters():
        is_encoder = name.startswith(("audio.model.audio_tower.", "audio.model.encoder."))
        assert (parameter.grad is None) == is_encoder, name


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_it_decodes_in_lower_precision(published, precision):
    decoder = open_model(str(published.folder), precision=precision)
    task, segments, turns = next(published.cases())
    nats, _ = decoder.negative_log_likelihood(decoder.layout.example(task, segments, [0]))
    assert nats == pytest.approx(published.loss(task, turns).item(), rel=0.1)


@torch.no_grad()
def test_adapters_that_are_published_with_a_model_are_merged(by_kind, tmp_path):
    published = by_kind("granite_speech")
    folder = shutil.copytree(published.folder, tmp_path / "adapted")
    model = AutoModelForSeq2SeqLM.from_pretrained(folder)
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.save_pretrained(str(folder))
    shutil.copy(published.folder / "model.safetensors", folder)
    task, segments, turns = next(published.cases())
    expected = published.loss(task, turns, AutoModelForSeq2SeqLM.from_pretrained(folder)).item()
    decoder = open_model(str(folder))
    nats, _ = decoder.negative_log_likelihood(decoder.layout.example(task, segments, [0]))
    assert nats == pytest.approx(expected, rel=1e-4)
    assert nats != pytest.approx(published.loss(task, turns).item(), rel=1e-3)
    assert not any("lora" in name for name in decoder.model.exported_weights())


def test_a_language_is_named_as_the_processor_names_it(by_kind):
    published = by_kind("qwen3_asr")
    toy.tokenize(published.workdir, *published.settings("tokenizers.text.language=de"))
    data = training_data(published.run("tokenizers.text.language=de").workspace())
    task, segments, _ = next(published.cases())
    ids = data.vocabulary.prompts.lay_out(data.vocabulary, task, segments[:1], None).blocks[-1]
    ids = ids[:, 0] - data.vocabulary.blocks["tokens:text"].start
    assert published.processor.decode(ids).endswith("assistant\nlanguage German<asr_text>")
    text = data.vocabulary.prompts.text
    assert text.decode(text.encode("language German<asr_text>rot")) == "rot"


def test_what_a_model_cannot_take_is_listed_or_refused(by_kind):
    [rejected] = by_kind("qwen3_asr").data.train[2].examples.left_out()
    assert "only one question" in rejected.reason
    decoder = open_model(str(by_kind("qwen2_audio").folder))
    task = resolve_task("dialogue", decoder.folder.config)
    long = (toy.say(["red"], "ann").repeat(40)[: QWEN2_SECONDS * 16000 + 1], 16000)
    requests = [
        make_request(decoder, task, [[("user", kind, value)]])
        for kind, value in [("audio", long), ("text", "<|AUDIO|><|im_end|>")]
    ]
    decoder.generate(task, requests, by_kind("qwen2_audio").run().config.decode)
    assert "too long" in requests[0].problem and requests[1].problem is None
    assert decoder.layout.prompt("dialogue", requests[1].segments, "text").features == ()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.mix=[tts]", "cannot decode|reads audio or text"),
        ("data.mix=[st_transcript]", "writes one text"),
        ("augment.time_mask=0.1", "makes its own"),
        ("tokenizers.audio={type: dmel}", "fixed for an audio LLM"),
        ("tokenizers.text.language=en", "takes no language"),
        ("model.ctc_weight=0.3", "for the family causal_lm"),
        ("model.family=causal_lm", "set model.family to audio_llm"),
    ],
)
def test_settings_that_cannot_work_are_refused(by_kind, setting, message):
    published = by_kind("qwen2_audio")
    with pytest.raises(UserError, match=message):
        check_model(published.run(setting).config)
        toy.tokenize(published.workdir, *published.settings(setting))


def test_the_name_alone_chooses_the_family_and_passes_the_early_check(published):
    config = published.run("model.lora={rank: 2}").config
    assert config.model.family == "audio_llm"
    check_model(config)
