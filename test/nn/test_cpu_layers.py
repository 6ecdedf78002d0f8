"""The layers that are replaced on a CPU, against torch's and transformers' own."""

import copy
import platform

import pytest
import torch
from transformers import LlamaConfig, LlamaModel

from speechlm.nn import attention
from speechlm.nn.attention import IMPLEMENTATION, packed_attention
from speechlm.nn.backbones import run_packed
from speechlm.nn.cpu import linear as cpu_linear
from speechlm.nn.cpu.int8 import use_int8
from speechlm.nn.cpu.llama import decodes_directly, join_projections, use_cpu_llama
from speechlm.nn.dropout import layer_dropout

needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="oneDNN needs an x86 CPU")


def output_and_gradients(module, rows, run):
    rows = rows.clone().requires_grad_()
    output = run(module, rows)
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
    return output, torch.autograd.grad(output, [rows, *module.parameters()], direction)


@needs_x86
@pytest.mark.parametrize(("count", "outputs"), [(128, 8), (131, 40)])
def test_onednn_gives_what_a_linear_layer_gives(monkeypatch, count, outputs):
    monkeypatch.setattr(cpu_linear, "ONEDNN_IS_FASTER", True)
    torch.manual_seed(0)
    plain, rows = torch.nn.Linear(24, outputs), torch.randn(1, count, 24)
    cpu_linear.use_cpu_linear(ours := copy.deepcopy(plain))
    assert type(ours) is not type(plain)
    results = [output_and_gradients(one, rows, lambda m, x: m(x)) for one in (ours, plain)]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    with torch.inference_mode():
        torch.testing.assert_close(ours(rows), results[1][0], atol=1e-4, rtol=1e-4)
        monkeypatch.setattr(cpu_linear, "FEWEST_PACKED", 0)
        cpu_linear.pack_weights(ours)
        ours.weight.zero_()  # So that only the packed copy gives the result.
        for some in rows, rows[:, :3]:
            torch.testing.assert_close(ours(some), plain(some), atol=1e-4, rtol=1e-4)


@needs_x86
@pytest.mark.parametrize("scale", [None, 1, 0.3, 8])  # The last overflows.
@torch.inference_mode()
def test_onednn_attends_as_torch_does(monkeypatch, scale):
    monkeypatch.setattr(attention, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(attention.PackedAttention, "_plain", None)
    lengths = [1000, 1013]
    rows = torch.randn(3, sum(lengths), 2, 8, generator=torch.Generator().manual_seed(0))
    rows[1] += 3  # Far below 0 for some queries, whose weights must not underflow.
    attend = torch.nn.functional.scaled_dot_product_attention
    expected = [attend(*one, scale=scale) for one in rows.transpose(1, 2).split(lengths, 2)]
    output = packed_attention(lengths, rows.device, lengths)(None, *rows, scale)
    torch.testing.assert_close(output, torch.cat(expected, 1).transpose(0, 1), atol=1e-4, rtol=0)


@needs_x86
@pytest.mark.parametrize("bias", [False, True])
@torch.inference_mode()
def test_in_int8_each_row_is_near_fp32_whatever_the_others_hold(bias):
    torch.manual_seed(0)
    plain, rows = torch.nn.Linear(256, 300, bias), torch.randn(1, 131, 256)
    rows *= torch.logspace(-3, 3, 131)[:, None]
    rows[0, 7] = 0
    use_int8(ours := copy.deepcopy(plain))
    output, expected = ours(rows), plain(rows)
    assert not torch.equal(output, expected)
    assert ((output - expected).norm(dim=-1) <= 0.02 * expected.norm(dim=-1)).all()
    torch.testing.assert_close(ours(rows[0, :3]), output[0, :3])


@pytest.mark.parametrize(
    ("lengths", "wanted"),
    [([1], None), ([9, 3, 8], None), ([90, 70], None), ([9, 3, 8], [0, 7, 8, 19])],
)
@pytest.mark.parametrize("joined_below", [32 * 48, 1 << 17])  # Attention alone, or all.
def test_a_packed_llama_gives_what_transformers_gives_for_each_sequence(
    monkeypatch, lengths, wanted, joined_below
):
    monkeypatch.setattr("speechlm.nn.cpu.llama.FEWEST_PACKED", joined_below)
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
        only = {"wanted_rows": torch.tensor([wanted])} if wanted else {}
        return model(inputs_embeds=rows, position_ids=positions, attend=attend, **only)[0]

    def alone(model, rows):
        whole = torch.cat([model(inputs_embeds=one)[0] for one in rows.split(lengths, 1)], 1)
        return whole[:, wanted] if wanted else whole

    # Off centre, which tells this norm from one that subtracts the mean.
    rows = torch.randn(1, sum(lengths), 32) + 0.5
    results = output_and_gradients(ours, rows, packed), output_and_gradients(plain, rows, alone)
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)

    ours.forward = None  # Decoding does without it.
    positions = torch.cat([torch.arange(length) for length in lengths])
    only = {"wanted_rows": torch.tensor(wanted)} if wanted else {}
    for prepare in cpu_linear.use_cpu_linear, join_projections:
        prepare(ours)
        with torch.inference_mode():
            attend = packed_attention(lengths, rows.device)
            output = run_packed(ours, rows[0], positions, attend, **only)
        torch.testing.assert_close(output, results[1][0][0], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("part", ["layers.0", "layers.0.mlp.up_proj", "norm"])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_decoding_passes_by_no_hook_but_dropout_s(part, kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 1}
    config = LlamaConfig(num_hidden_layers=1, attn_implementation=IMPLEMENTATION, **sizes)
    use_cpu_llama(llama := LlamaModel(config))
    layer_dropout(0.1, llama.layers, 8, "backbone").eval()
    rows, calls = torch.randn(3, 8), []
    with torch.inference_mode():
        assert decodes_directly(llama, rows)
        getattr(llama.get_submodule(part), f"register_{kind}")(lambda *_: calls.append(part))
        run_packed(llama, rows, torch.arange(3), packed_attention([3], rows.device))
    assert calls == [part]
