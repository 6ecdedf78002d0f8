"""An example's masks follow from its seed alone."""

from functools import partial

import numpy as np
import pytest
import torch
import toy
from transformers import AutoModelForMaskedLM, WhisperModel

from speechlm.data.iter_factory import ShardedIterFactory
from speechlm.data.packing import pack
from speechlm.nn.dropout import Dropout, layer_dropout, residual_branches

RATE = "model.dropout=0.2"
SEEDS = [2**64 - 1, 5, 77, 2**63, 0]


def losses(model, sequences, seeds):
    packed = pack(sequences, model.vocabulary, seeds)
    return model.loss(model(packed), packed, {}).loss


@pytest.mark.parametrize(
    "name",
    [
        "log_mel",
        "lora",
        "gpt2",
        "openai-gpt",
        "opt",
        "bert",
        "whisper",
        "trainable_whisper",
        "trainable_wav2vec2",
    ],
)
@torch.no_grad()
def test_an_example_drops_the_same_in_any_batch(untrained, name):
    config, data, model = untrained(name, RATE)
    sequences, before = toy.examples(config, data, len(SEEDS)), torch.get_rng_state()
    together = losses(model, sequences, SEEDS)
    alone = [losses(model, [one], [seed]) for one, seed in zip(sequences, SEEDS, strict=True)]
    torch.testing.assert_close(together, torch.cat(alone), rtol=1e-4, atol=1e-4)
    assert torch.get_rng_state().equal(before), "torch's generator was used"
    assert (losses(model, sequences, [seed ^ 8 for seed in SEEDS]) != together).all()

    *_, without = untrained(name)
    assert losses(model.eval(), sequences, SEEDS).equal(losses(without, sequences, SEEDS))


@pytest.mark.parametrize("name", ["log_mel", "openai-gpt", "whisper_trimmed"])
def test_recomputation_finds_its_masks_after_another_micro_batch(untrained, name):
    gradients = []
    for recompute in (False, True):
        config, data, model = untrained(name, RATE)
        if recompute:
            model.checkpoint_activations()
        sequences = toy.examples(config, data, len(SEEDS))
        first = losses(model, sequences[:3], SEEDS[:3])
        losses(model, sequences[3:], SEEDS[3:])
        first.sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)


def test_compiled_layers_share_their_graph_and_not_their_masks():
    layers, graphs = [torch.nn.Sequential(torch.nn.Linear(8, 8)) for _ in range(3)], []
    dropout = layer_dropout(0.5, layers, 8, "")

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(lambda layer, rows: layer(rows), dynamic=True, backend=backend)
    counts = []
    for seed, layer in enumerate(layers):
        dropout.draw([seed], [20 + seed])
        rows = torch.randn(20 + seed, 8)
        torch.testing.assert_close(compiled(layer, rows), layer(rows))
        counts.append(len(graphs))
    assert 0 < counts[0] == counts[-1]


def test_the_gradient_passes_where_the_values_did():
    dropout, rows = Dropout(0.5, 6, ""), torch.randn(1, 5, 6, dtype=torch.float64)
    dropout.draw([1, 2], [3, 2])
    assert torch.autograd.gradcheck(dropout, rows.requires_grad_())


def test_masks_have_the_rate_and_share_nothing_by_row_channel_site_or_seed():
    dropout, holder = Dropout(0.25, 64, ""), torch.nn.Sequential(*map(torch.nn.Identity, "ab"))
    dropout.follow([(holder, "0"), (holder, "1")])
    dropout.draw([0, 1], [4000, 4000])
    masks = torch.stack([site(torch.ones(8000, 64)) for site in (dropout, *holder)]).numpy()
    assert np.unique(masks) == pytest.approx([0, 4 / 3])
    assert masks.mean(axis=1) == pytest.approx(1, abs=0.03)  # 4.6 standard errors
    pairs = [(masks[0], masks[1]), (masks[1], masks[2]), (masks[:, :4000], masks[:, 4000:])]
    pairs += [(masks[:, 1:], masks[:, :-1]), (masks[..., 1:], masks[..., :-1])]
    for one, other in pairs:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.02


def test_it_drops_where_the_model_itself_would(tiny_models):
    bert = AutoModelForMaskedLM.from_pretrained(tiny_models / "bert").bert.encoder.layer[0]
    whisper = WhisperModel.from_pretrained(tiny_models / "whisper").decoder.layers[0]
    names = [name for _, name in residual_branches([bert, whisper], 32)]
    # The wider outputs of `intermediate` and `fc1` pass as they are.
    assert names[:3] == ["attention.output.dense", "intermediate", "output.dense"]
    assert names[3:] == ["self_attn", "encoder_attn", "fc1", "fc2"]


def test_every_use_of_an_example_has_a_seed_of_its_own(toy_data):
    factory = partial(ShardedIterFactory, toy_data.train, toy_data.vocabulary, tokens_per_step=70)
    seeds = [
        seed
        for run in (0, 1)
        for epoch in (1, 2)
        for step in factory(micro_batch_tokens=999, seed=run).build_iter(epoch)
        for seed in step.micro_batches[0].packed.seeds
    ]
    assert len(set(seeds)) == len(seeds) > 100
