"""The layers that are replaced on a CPU, against torch's and transformers' own."""

import copy
import platform

import pytest
import torch
from transformers import LlamaConfig, LlamaModel

from speechlm.nn.attention import IMPLEMENTATION, packed_attention
from speechlm.nn.cpu import linear as cpu_linear
from speechlm.nn.cpu.llama import use_cpu_llama


def output_and_gradients(module, rows, run):
    rows = rows.clone().requires_grad_()
    output = run(module, rows)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, torch.autograd.grad(output, [rows, *module.parameters()], direction)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN's linear layer needs an x86 CPU")
@pytest.mark.parametrize(("count", "outputs"), [(128, 8), (131, 40)])
def test_onednn_gives_what_a_linear_layer_gives(monkeypatch, count, outputs):
    monkeypatch.setattr(cpu_linear, "_IS_FASTER", True)
    torch.manual_seed(0)
    plain, rows = torch.nn.Linear(24, outputs), torch.randn(1, count, 24)
    cpu_linear.use_cpu_linear(ours := copy.deepcopy(plain))
    assert type(ours) is not type(plain)
    results = [output_and_gradients(one, rows, lambda m, x: m(x)) for one in (ours, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("lengths", [[1], [9, 3, 8], [90, 70]])
def test_a_packed_llama_gives_what_transformers_gives_for_each_sequence(lengths):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
    plain = LlamaModel(LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes))
    plain.embed_tokens = None
    for weight in plain.parameters():
        torch.nn.init.normal_(weight, std=1 if weight.ndim == 1 else 0.2)
    use_cpu_llama(ours := copy.deepcopy(plain))
    ours.set_attn_implementation(IMPLEMENTATION)

    def packed(model, rows):
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        attend = packed_attention(lengths, rows.device)
        return model(inputs_embeds=rows, position_ids=positions, attend=attend)[0]

    def alone(model, rows):
        return torch.cat([model(inputs_embeds=one)[0] for one in rows.split(lengths, 1)], 1)

    # Off centre, which tells this norm from one that subtracts the mean.
    rows = torch.randn(1, sum(lengths), 32) + 0.5
    results = output_and_gradients(ours, rows, packed), output_and_gradients(plain, rows, alone)
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
