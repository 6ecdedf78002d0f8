"""A model built here from tiny parts with random weights, as a Voxtral in transformers alone."""

import sys

import pytest
import soundfile
import tiny_audio_llms
import torch
import toy
import transformers
from safetensors.torch import save_file
from tiny_audio_llms import CHAT_TEMPLATE, CHATML, TEXT

from speechlm import SpeechLM, UserError
from speechlm.bin import export
from speechlm.models.folder import ModelFolder
from speechlm.models.opening import open_model
from speechlm.sequence.builder import Segment

AS_RECORDED = "trim_silence: false, normalize_loudness: false"


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    workdir = tiny_audio_llms.write_corpus(tmp_path_factory.mktemp("voxtral"))
    torch.manual_seed(0)
    tokenizer = tiny_audio_llms.byte_tokenizer(CHATML, CHATML[0], chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(workdir / "llama")
    llama = transformers.LlamaConfig(**TEXT, vocab_size=len(tokenizer), tie_word_embeddings=True)
    transformers.LlamaForCausalLM(llama).save_pretrained(workdir / "llama")
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 32}
    whisper = transformers.WhisperConfig(
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        num_mel_bins=12,
        d_model=8,
        init_std=0.3,
    )
    transformers.WhisperModel(whisper).save_pretrained(workdir / "whisper")
    transformers.WhisperFeatureExtractor(feature_size=12).save_pretrained(workdir / "whisper")
    return workdir


@torch.no_grad()
def trained(workdir, experiment, audio, *more):
    """Its export, with noise in place of training."""
    encoder = f"tokenizers.audio={{type: encoder, model: '{workdir}/whisper', {audio}}}"
    settings = [f"model.pretrained={workdir}/llama", encoder, "data.mix=[dialogue]", *more]
    toy.tokenize(workdir, *settings)
    _, model = toy.export_untrained(toy.make_run(workdir, *settings, experiment=experiment))
    for parameter in model.parameters():
        parameter.add_(0.1 * parameter.requires_grad * torch.randn_like(parameter))
    save_file(model.exported_weights(), experiment / "model" / "model.safetensors")
    return experiment / "model"


def convert(monkeypatch, model, directory):
    arguments = ["export", str(model), str(directory), "--format", "transformers"]
    monkeypatch.setattr(sys, "argv", arguments)
    export.main()


@pytest.mark.parametrize("audio", ["trainable: false", "trainable: true, layer: 1"])
@torch.no_grad()
def test_transformers_alone_gives_the_same_answer(workdir, tmp_path, monkeypatch, audio):
    settings = (
        "model={projector: voxtral, lora: {rank: 2}}",
        "tasks.dialogue.instruction=Be 'brief\"<input>",
    )
    audio += f", stack: 4, chunk_seconds: 2, {AS_RECORDED}"
    ours = SpeechLM.from_pretrained(trained(workdir, tmp_path, audio, *settings))
    convert(monkeypatch, tmp_path, folder := tmp_path / "voxtral")
    processor = transformers.AutoProcessor.from_pretrained(folder)
    kind = transformers.VoxtralForConditionalGeneration
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())

    as_published = SpeechLM.from_pretrained(folder)
    short = soundfile.read(workdir / "data/test/u0.wav", dtype="float32")[0]
    answers = set()
    for clip in short, short.repeat(4), None:  # One chunk, two, and text alone.

        def messages(audio):
            parts = [{"type": "audio", "audio": audio}] * (clip is not None)  # noqa: B023
            return [{"role": "user", "content": [*parts, {"type": "text", "text": "Which one?"}]}]

        inputs = processor.apply_chat_template(
            messages(clip), add_generation_prompt=True, tokenize=True, return_dict=True
        )
        inputs.pop("input_features_mask", None)
        ids = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
        answers.add(answer := processor.decode(ids, skip_special_tokens=True).strip())
        assert ours.chat(messages((clip, 16000)), max_frames=12) == answer
        assert as_published.chat(messages((clip, 16000)), max_frames=12) == answer
    assert len(answers) == 3

    # More closely: the likelihood of an answer.
    said = {"system": "Be 'brief\"", "user": "<|audio|>", "assistant": "red"}
    text = "\n".join(f"<|im_start|>{role}\n{content}<|im_end|>" for role, content in said.items())
    inputs = processor(text, [short])
    log_probs = model(**inputs).logits[0, -5:-1, :-1].log_softmax(-1)
    expected = -log_probs[range(4), inputs["input_ids"][0, -4:]].sum().item()
    decoder = open_model(str(tmp_path))
    turns = [("audio", "user", short), ("text", "assistant", "red")]
    segments = [Segment(name, role, decoder.tokenizer(name).encode(x)) for name, role, x in turns]
    nats, _ = decoder.negative_log_likelihood(decoder.layout.example("dialogue", segments, [0]))
    assert nats == pytest.approx(expected, rel=1e-4)


def test_another_shape_is_refused_with_every_setting_to_change(workdir, tmp_path, monkeypatch):
    shape = "model={projector_size: 9, bidirectional_conditions: true, ctc_weight: 0.3}"
    model = trained(workdir, tmp_path, "stack: 5, trim: true", shape, "decode.text.ctc_weight=0.3")
    with pytest.raises(UserError) as refusal:
        convert(monkeypatch, model, tmp_path / "voxtral")
    named = [line.split(":")[0].strip() for line in str(refusal.value).splitlines()[1:]]
    audio = "stack", "chunk_seconds", "trim_silence", "normalize_loudness"
    own = ["model.projector", "model.projector_size", "model.bidirectional_conditions", "decode"]
    assert named == own + [f"tokenizers.audio.{key}" for key in audio]
    assert not (tmp_path / "voxtral").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gpt2", "a Llama chat model"),
        ("frozen_wav2vec2", "chat template(?s:.*)a Whisper"),
        ("bert", "is a masked_lm"),
    ],
)
def test_so_are_other_parts(family, plain_workdir, tmp_path, monkeypatch, name, message):
    toy.export_untrained(toy.make_run(plain_workdir, *family(name), experiment=tmp_path))
    with pytest.raises(UserError, match=message):
        convert(monkeypatch, tmp_path, tmp_path / "voxtral")


def test_a_whisper_is_copied_without_our_own_files(family, plain_workdir, tmp_path, monkeypatch):
    run = toy.make_run(plain_workdir, *family("whisper"), experiment=tmp_path)
    _, ours = toy.export_untrained(run)
    ours.family.finish_export(ModelFolder.open(tmp_path))
    convert(monkeypatch, tmp_path, folder := tmp_path / "plain")
    transformers.WhisperProcessor.from_pretrained(folder)
    theirs = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    torch.testing.assert_close(theirs.state_dict(), ours.backbone.state_dict())
    assert not hasattr(theirs.config, "vocabulary") and not (folder / "tokenizers").exists()
