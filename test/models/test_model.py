import pytest
import torch
from reference import PlainModel

from speechlm.data.packing import pack
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.nn.loss import sum_losses, target_weights
from speechlm.sequence.builder import build_example

WEIGHTS = {"audio_output": (1.0, 0.25)}


@pytest.fixture
def model(toy_data):
    torch.manual_seed(0)
    model = MultiStreamLM(CausalConfig(hidden_size=32, layers=2, heads=2), toy_data.vocabulary)
    with torch.no_grad():
        for parameter in model.parameters():
            # Large weights, so that attention across examples would show.
            parameter.mul_(8 if parameter.ndim > 1 else 1)
    return model


@pytest.fixture
def sequences(toy_data):
    sets = [dataset.examples for dataset in toy_data.train]
    return [
        build_example(toy_data.vocabulary, examples.task.name, examples.segments(n))
        for n in range(12)
        for examples in sets
    ]


def test_a_packed_row_gives_each_example_the_loss_and_gradient_it_has_alone(model, sequences):
    packed, plain = pack(sequences, model.vocabulary), PlainModel(model)
    model.label_smoothing = 0.1
    sums = sum_losses(model(packed), packed, WEIGHTS)
    losses, weights = zip(*(plain.loss(one, WEIGHTS, 0.1) for one in sequences), strict=True)
    torch.testing.assert_close(sums.loss, torch.stack(losses), rtol=1e-4, atol=1e-5)
    assert sums.weight.tolist() == target_weights(packed, WEIGHTS).tolist() == list(weights)

    sums.loss.sum().backward()
    sum(losses).backward()
    theirs = dict(plain.backbone.named_parameters())
    pairs = [(ours, theirs[name]) for name, ours in model.backbone.named_parameters()]
    for ours, expected in [*pairs, (model.embedding.weight, plain.table)]:
        assert (ours.grad - expected.grad).norm() < 1e-4 * expected.grad.norm()


def test_logits_are_computed_only_where_there_is_a_target(model, sequences):
    asr = sequences[0]
    logits = model.target_logits(pack([asr], model.vocabulary))
    assert len(logits["text"]) == len(asr.targets[0].cells) < asr.length
    assert len(logits["audio_output"]) == 0 and "audio" not in logits
