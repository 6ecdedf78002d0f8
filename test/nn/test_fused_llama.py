"""The decoding step of an accelerator, on a simulated GPU, against transformers' own layers."""

from unittest import mock

import pytest
import torch
from architectures import LAYERS, build, texts, tiny_config
from decoding import NOTHING, causal_output, write_causal
from simulated_gpu import DEVICE, simulated_gpu

from speechlm.generate.hypothesis import Bounds
from speechlm.nn import fused_llama
from speechlm.nn.precision import set_precision
from speechlm.sequence.builder import TokenSequence

LLAMA_3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0}
LLAMA_3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
FUSED = [
    ("llama", {"num_key_value_heads": 8, "rope_parameters": LLAMA_3}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("mistral", {"sliding_window": None}),
    ("qwen2", {}),
    ("qwen3", {"num_key_value_heads": 8}),
]
OTHERS = [("llama", {"hidden_act": "gelu"}), ("granite", {"residual_multiplier": 0.5})]


def replayed_operators(ours, theirs, tries_triton=False):
    """Of one step, after checking the tokens and their scores."""
    prompts, count = texts(), 5
    sequences = [TokenSequence([ours.vocabulary.rows("text", text)], []) for text in prompts]
    outputs = [causal_output(ours, "text", [x], Bounds(count, count, NOTHING)) for x in sequences]
    with simulated_gpu() as gpu, mock.patch.object(fused_llama, "TRIES_TRITON", tries_triton):
        set_precision(ours.eval(), "fp32", DEVICE)
        found = write_causal(ours, outputs, batch_size=2)
    on_cpu = write_causal(theirs.eval(), outputs)
    for [one], [expected] in zip(found, on_cpu, strict=True):
        assert one.tokens.tolist() == expected.tokens.tolist()
        assert one.score == pytest.approx(expected.score, abs=1e-4)
    return gpu["most_operators"]


@pytest.mark.parametrize(("kind", "changes"), FUSED + OTHERS)
def test_known_layers_take_few_operators_and_all_give_the_same_answers(kind, changes):
    ours, theirs = (build(tiny_config(kind, **changes))[0] for _ in range(2))
    for_each_layer = replayed_operators(ours, theirs) / LAYERS
    assert for_each_layer < 22 if (kind, changes) in FUSED else for_each_layer > 28


def test_where_triton_fails_the_answers_are_the_same_and_the_log_says_so_once(caplog):
    def fail(layer, rows, *_):
        rows.zero_()
        raise RuntimeError("Failed to find C compiler.\nPlease specify one.")

    ours, theirs = (build(tiny_config("llama"))[0] for _ in range(2))
    with mock.patch.object(fused_llama._FusedLayer, "step", fail), caplog.at_level("INFO"):
        assert replayed_operators(ours, theirs, tries_triton=True) < 22 * LAYERS
    [message] = [one for one in caplog.messages if "Triton" in one]
    assert message.endswith("torch's kernels: Failed to find C compiler.")


class Halved(torch.nn.Linear):
    def forward(self, input):
        return super().forward(input) / 2


def with_own_class(layer):
    layer.__class__ = Halved


def with_hook(layer):
    layer.register_forward_hook(lambda *given: given[-1] / 2)


@pytest.mark.parametrize("change", [with_own_class, with_hook])
def test_what_a_plugin_changes_in_a_layer_is_kept(change):
    ours, theirs = (build(tiny_config("llama"))[0] for _ in range(2))
    for model in (ours, theirs):
        change(model.backbone.model.layers[1].mlp.up_proj)
    assert replayed_operators(ours, theirs) > 28 * LAYERS
