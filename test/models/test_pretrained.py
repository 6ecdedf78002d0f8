"""Pretrained backbones, against transformers' own forward pass and `generate`."""

import shutil

import numpy as np
import pytest
import torch
import toy
from decoding import greedy_text
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM

from speechlm import SpeechLM
from speechlm.data.packing import pack
from speechlm.errors import UserError
from speechlm.sequence.builder import Target, TokenSequence

PACKS = {"llama": True, "gpt2": True, "openai-gpt": False, "mistral": False, "gemma2": False}
PACKS |= {"opt": True}
PUBLISHED = {
    "HuggingFaceTB/SmolLM2-135M": True,
    "openai-community/gpt2": True,
    "openai-community/openai-gpt": False,
}


def plain_text(vocabulary, lengths):
    """Sequences of the backbone's own tokens alone, and their ids."""
    generator = np.random.default_rng(0)
    texts = [generator.integers(4, vocabulary.end("text"), (length, 1)) for length in lengths]
    sequences = [TokenSequence([vocabulary.rows("text", t)], [Target("text", 0, t)]) for t in texts]
    return sequences, [torch.from_numpy(text.T) for text in texts]


@torch.no_grad()
def check_logits(config, data, model):
    theirs = AutoModelForCausalLM.from_pretrained(
        config.model.pretrained, dtype=torch.float32, attn_implementation="eager"
    )
    sequences, ids = plain_text(data.vocabulary, [30, 1, 17, 4])
    expected = torch.cat([theirs(one).logits[0] for one in ids])
    logits = model.target_logits(pack(sequences, data.vocabulary))["text"][:, 0, :-1]
    torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4 * expected.std().item())


@pytest.mark.parametrize("kind", PACKS)
def test_logits_over_its_own_tokens_are_those_of_transformers(untrained, kind):
    config, data, model = untrained(kind)
    assert model.training and model.packs == PACKS[kind]
    check_logits(config, data, model)


@pytest.mark.parametrize("name", PUBLISHED)
def test_so_are_those_of_published_models(untrained, hub, name):
    config, data, model = untrained("llama", f"model.pretrained={hub(name)}")
    assert model.packs == PUBLISHED[name]
    check_logits(config, data, model)


@torch.no_grad()
def test_with_another_tokenizer_the_backbone_runs_on_new_embeddings_alone(untrained, tiny_models):
    own = "tokenizers.text={type: sentencepiece, model_type: word}", "model.max_length=96"
    _, data, model = untrained("gpt2", *own)
    theirs = AutoModelForCausalLM.from_pretrained(tiny_models / "gpt2").transformer
    sequences, _ = plain_text(data.vocabulary, [9, 2])
    rows = (model.embedding.weight[one.blocks[0].T] for one in sequences)
    hidden = torch.cat([theirs(inputs_embeds=one)[0][0] for one in rows])
    logits = model.target_logits(pack(sequences, data.vocabulary))["text"][:, 0]
    torch.testing.assert_close(logits, hidden @ model.heads["text_head"].weight.T)


@pytest.mark.parametrize(
    ("task", "frozen"), [("tts", ["lm_head"]), ("audiolm", ["model.embed_tokens", "lm_head"])]
)
def test_just_the_parts_that_no_task_uses_are_frozen(untrained, task, frozen):
    config, data, model = untrained("mistral", f"data.mix=[{task}]", "model.max_length=96")
    packed = pack(toy.examples(config, data, 2), data.vocabulary)
    model.loss(model(packed), packed, {}).loss.sum().backward()
    unused = [name for name, one in model.named_parameters() if one.grad is None]
    assert unused == [f"backbone.{name}.weight" for name in frozen]
    assert not any(model.get_parameter(name).requires_grad for name in unused)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "openai-gpt"])
@torch.no_grad()
def test_greedy_search_gives_the_tokens_of_generate(untrained, tiny_models, kind):
    _, data, model = untrained(kind)
    theirs = AutoModelForCausalLM.from_pretrained(tiny_models / kind)
    sequences, ids = plain_text(data.vocabulary, [9, 2, 5])
    found = greedy_text(model.eval(), sequences, counts := [3, 12, 7])
    for ours, prompt, count in zip(found, ids, counts, strict=True):
        options = {"max_new_tokens": count, "eos_token_id": None, "pad_token_id": -1}
        expected = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
        assert ours == expected[0, -count:].tolist()


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "openai-gpt",
        "bert",
        "ctc",
        "log_mel",
        "whisper_trimmed",
        "trainable_whisper",
        "trainable_wav2vec2",
    ],
)
def test_an_example_has_the_same_loss_packed_as_alone(untrained, name):
    config, data, model = untrained(name)

    def losses(sequences):
        packed = pack(sequences, data.vocabulary)
        return model.loss(model(packed), packed, {}).loss

    sequences = toy.examples(config, data)
    alone = torch.cat([losses([one]) for one in sequences])
    torch.testing.assert_close(losses(sequences), alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2", "openai-gpt", "opt", "bert", "ctc", "whisper"])
def test_layers_run_in_spans_give_the_logits_of_the_whole(untrained, name):
    config, data, model = untrained(name)
    packed, state = pack(toy.examples(config, data), data.vocabulary), ()
    for layer in range(len(model.layers())):
        state = model.run(packed, range(layer, layer + 1), state)
    torch.testing.assert_close(state, model(packed))


@torch.no_grad()
def test_the_masked_lm_sees_a_text_pair_as_bert_does(untrained, tiny_models):
    config, data, model = untrained("bert", "model.mask_share=0.5")
    theirs, sequences = AutoModelForMaskedLM.from_pretrained(tiny_models / "bert"), []
    start, separator, mask = 1, 2, 3
    expected = []
    for number, sequence in enumerate(sequences := toy.examples(config, data)):
        source, target = (s.tokens[:, 0] for s in data.train[0].examples.segments(number))
        hidden = sequence.targets[0].cells[:, 0] >= 0
        assert hidden.sum() == max(1, round(len(target) / 2))
        first, second = [start, *source, separator], [*np.where(hidden, mask, target), separator]
        types = torch.tensor([[0] * len(first) + [1] * len(second)])
        logits = theirs(torch.tensor([first + second]), token_type_ids=types).logits[0]
        rows = logits[len(first) : -1][torch.from_numpy(hidden)]
        labels = torch.from_numpy(target[hidden])
        expected.append(torch.nn.functional.cross_entropy(rows, labels, reduction="sum"))
    packed = pack(sequences, data.vocabulary)
    torch.testing.assert_close(model.loss(model(packed), packed, {}).loss, torch.stack(expected))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "whisper"])
@torch.no_grad()
def test_merged_adapters_compute_what_the_adapted_model_does(untrained, kind):
    config, data, adapted = untrained(kind, "model.lora={rank: 2}")
    *_, merged = untrained(kind)
    packed = pack(toy.examples(config, data), data.vocabulary)
    before = adapted(packed)["text"]
    for name, parameter in adapted.backbone.named_parameters():
        assert parameter.requires_grad == ("lora_" in name)
        if "lora_B" in name:
            parameter.normal_(std=0.05)
    merged.load_exported(adapted.exported_weights())
    assert not torch.allclose(merged(packed)["text"], before, atol=0.01)
    logits = (model.target_logits(packed) for model in (merged, adapted))
    torch.testing.assert_close(*logits, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("encoder", ["whisper", "wav2vec2"])
@torch.no_grad()
def test_dumped_features_are_those_that_the_trainable_encoder_starts_with(untrained, encoder):
    _, dumped, _ = untrained(f"frozen_{encoder}")
    _, data, model = untrained(f"trainable_{encoder}")
    stored, read = (one.train[0].examples.segments(3)[0].tokens for one in (dumped, data))
    live = model.listeners["audio_input"].encoder(torch.from_numpy(read), [2 * len(read)], [0])
    # The two pad the clip's end differently, which wav2vec2's normalisation spreads a little.
    live = live.reshape(len(read), -1)[: len(stored) - 2]
    assert (live - torch.from_numpy(stored[:-2])).abs().mean() < 0.05 * stored.std()


@torch.no_grad()
def test_an_encoder_that_is_cut_off_gives_that_layer_of_transformers(
    untrained, tiny_models, tmp_path
):
    folder = shutil.copytree(tiny_models / "wav2vec2", tmp_path / "stable")
    theirs = AutoModel.from_pretrained(folder, do_stable_layer_norm=True)
    theirs.save_pretrained(folder)
    cut = f"tokenizers.audio.model={folder}", "tokenizers.audio.layer=1"
    encoder = untrained("trainable_wav2vec2", *cut)[2].listeners["audio_input"].encoder
    clip = torch.randn(1, 3200)
    expected = theirs(clip, output_hidden_states=True).hidden_states[1]
    torch.testing.assert_close(encoder.network(clip)[0], expected)


def test_a_clip_beyond_a_trainable_whispers_window_is_listed(untrained):
    _, data, _ = untrained("trainable_whisper", "augment.speeds=[0.5, 1]")
    examples = data.train[0].examples
    # At half the speed, only five words take over a second.
    texts = enumerate(toy.random_sentences(24, 0))
    expected = [f"u{number:04d}" for number, text in texts if len(text.split()) == 5]
    assert [one.id for one in examples.left_out()] == expected != []
    assert all("over the 25 positions" in one.reason for one in examples.left_out())
    assert len(examples) == 48 - len(expected)


def test_a_masked_lm_takes_a_full_context_and_no_more(family, plain_workdir, tmp_path):
    toy.export_untrained(toy.make_run(plain_workdir, *family("bert"), experiment=tmp_path))
    model = SpeechLM.from_pretrained(tmp_path)
    assert model.generate("mlm", "rot " * 91, start="red [MASK]").output.startswith("red")
    with pytest.raises(UserError, match="97 of 96 positions"):
        model.generate("mlm", "rot " * 92, start="red [MASK]")


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("llama", "model={{family: causal_lm, pretrained: '{}/whisper'}}", "family to whisper"),
        ("llama", "model={{family: causal_lm, pretrained: '{}/bert'}}", "family to masked_lm"),
        ("llama", "model.pretrained={}/absent", "cannot be loaded"),
        ("llama", "model.lora.targets=[qproj]", "no layer is called 'qproj'.*q_proj"),
        ("openai-gpt", "model.bidirectional_conditions=true", "Remove that setting"),
        ("bert", "data.mix=[mt]", "built-in task for that family is mlm"),
        ("bert", "tasks.mlm.conditions=[wav.scp]", "takes texts as conditions"),
        ("bert", "tokenizers.text.type=sentencepiece", "must be that of .*bert; remove it"),
        ("bert", "model.pretrained=null", "is masked_lm; name a model"),
        ("ctc", "data.mix=[audiolm]", "ctc_weight needs a task that writes text"),
        ("llama", "decode.text.ctc_weight=0.3", "needs a model trained with model.ctc_weight"),
        ("llama", "tokenizers.text.chat_template=chatml", "must be auto, none, or a template"),
        ("llama", "tokenizers.text.chat_template='{{% if'", "chat_template cannot be used"),
        ("llama", "train.freeze=['*']", "matches every parameter"),
        ("frozen_wav2vec2", "tokenizers.audio.chunk_seconds=1", "is only for a Whisper"),
        ("whisper", "tasks.asr.instruction=Write", "reads no instruction"),
        ("whisper", "data.mix=[mt]", "Whisper takes audio"),
        ("whisper", "tokenizers.audio.type=dmel", "fixed for Whisper"),
    ],
)
def test_what_cannot_work_is_refused(untrained, tiny_models, name, override, message):
    with pytest.raises(UserError, match=message):
        untrained(name, override.format(tiny_models))
