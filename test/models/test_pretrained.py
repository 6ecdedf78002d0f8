"""Pretrained backbones, against transformers' own forward pass and `generate`."""

import numpy as np
import pytest
import torch
import toy
from decoding import greedy_text
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM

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


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("llama", "model={{family: causal_lm, pretrained: '{}/whisper'}}", "family to whisper"),
        ("llama", "model={{family: causal_lm, pretrained: '{}/bert'}}", "family to masked_lm"),
        ("llama", "model.pretrained={}/absent", "cannot be loaded"),
        ("llama", "model.lora.targets=[qproj]", "no layer is called 'qproj'.*q_proj"),
        ("openai-gpt", "model.bidirectional_conditions=true", "Remove that setting"),
        ("bert", "data.mix=[mt]", "built-in task for that family is mlm"),
        ("whisper", "data.mix=[mt]", "Whisper takes audio"),
        ("whisper", "tokenizers.audio.type=dmel", "fixed for Whisper"),
    ],
)
def test_what_cannot_work_is_refused(untrained, tiny_models, name, override, message):
    with pytest.raises(UserError, match=message):
        untrained(name, override.format(tiny_models))
