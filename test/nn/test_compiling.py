"""A layer is one graph, attention included, whatever the lengths."""

import pytest
import torch
from accelerator import counting_graphs, kernels

from speechlm.data.packing import pack
from speechlm.nn.block_sparse import BlockSparseAttention
from speechlm.nn.compiling import compiled
from speechlm.nn.varlen import VarlenAttention


@pytest.mark.parametrize(
    ("name", "kinds", "operator", "kinds_of_layer"),
    [
        ("ctc", [], "grouped_attention", 1),
        ("ctc", [BlockSparseAttention], "flex_attention", 1),
        ("lora", [VarlenAttention], "_varlen_attn", 1),
        ("whisper_trimmed", [VarlenAttention], "_varlen_attn", 2),
    ],
)
def test_all_layers_and_lengths_share_a_graph(untrained, name, kinds, operator, kinds_of_layer):
    _, data, model = untrained(name, "model.dropout=0.1")
    model.to(torch.float16 if VarlenAttention in kinds else torch.float32)
    layout, examples = model.family.layout(data.vocabulary), data.train[0].examples
    sequences = [layout.example("asr", examples.segments(n), [0]) for n in range(24)]
    batches = [pack(sequences[:count], data.vocabulary) for count in (1, 24, 2, 7)]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def results():
        losses = [model.loss(model(packed), packed, {}).loss for packed in batches]
        gradients = torch.autograd.grad(sum(map(sum, losses)), trained, materialize_grads=True)
        return torch.cat(losses), torch.cat([one.flatten().float() for one in gradients])

    expected = results()
    with kernels(*kinds), counting_graphs() as graphs:
        for layer in model.layers():
            layer.forward = compiled(layer.forward)
        model.checkpoint_activations()
        found = results()
    assert all(operator in graph.code for graph in graphs)
    # Around FlexAttention, a global of transformers' `kernels` package makes one more.
    assert kinds_of_layer <= len(graphs) <= kinds_of_layer + (BlockSparseAttention in kinds)
    for ours, plain in zip(found, expected, strict=True):
        assert (ours - plain).norm() < (
            1e-5 if model.dtype == torch.float32 else 0.02
        ) * plain.norm()
