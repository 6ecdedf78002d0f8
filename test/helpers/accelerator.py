"""Runs an accelerator's kernels of attention on a CPU, as far as they are Python."""

from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from unittest import mock

import torch
from torch.nn.attention import flex_attention

from speechlm.nn import attention, block_sparse, varlen

CPU = torch.device("cpu")


@contextmanager
def counting_graphs():
    """Yields the list of what is compiled. A break in a graph raises, and no code is generated."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    with (
        mock.patch("torch.compile", partial(torch.compile, backend=backend, fullgraph=True)),
        # pytest's handlers would make the compiler describe each of its steps.
        mock.patch.object(torch._logging._internal.trace_log, "handlers", []),
    ):
        yield graphs
    torch.compiler.reset()
    block_sparse._compiled_attend.cache_clear()


@contextmanager
def kernels(*kinds):
    """`packed_attention` tries these. FlexAttention runs on torch's reference operators."""
    real = attention.PackedAttention
    with ExitStack() as stack:
        for owner, name, value in [
            (attention, "PackedAttention", lambda sizes, device, _: real(sizes, device, kinds)),
            (flex_attention, "_validate_device", lambda *_: None),
            (block_sparse, "_RUNS", {}),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        stack.enter_context(flash_attention())
        yield


@contextmanager
def flash_attention():
    with (
        mock.patch.object(varlen, "has_flash_attention", varlen.has_flash_attention.__wrapped__),
        torch.library._scoped_library("aten", "IMPL") as library,
    ):
        library.impl("_flash_attention_forward", _flash_forward, "CPU")
        library.impl("_flash_attention_backward", _flash_backward, "CPU")
        yield


def _flash(query, key, value, starts, key_starts, longest, most_keys, is_causal, scale):
    """What FlashAttention documents, with the checks that it makes."""
    assert query.dtype in (torch.bfloat16, torch.float16) and query.shape[-1] % 8 == 0
    assert starts.dtype == key_starts.dtype == torch.int32
    assert starts.diff().max() <= longest and key_starts.diff().max() <= most_keys
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    outputs = []
    for own, seen in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        q, k, v = query[slice(*own)], key[slice(*seen)], value[slice(*seen)]
        scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()) * (scale or q.shape[-1] ** -0.5)
        if is_causal:  # Aligned at the last key.
            scores = scores + torch.full((len(q), len(k)), -torch.inf).triu(len(k) - len(q) + 1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), v.float()))
    return torch.cat(outputs).to(query.dtype).contiguous()


def _flash_forward(query, *given, scale=None, **_):
    *arguments, _, is_causal, _ = given
    output = _flash(query, *arguments, is_causal, scale)
    return output, torch.zeros(query.shape[1], len(query)), *(torch.empty(0) for _ in range(3))


def _flash_backward(gradient, query, key, value, output, sums, *given, scale=None, **_):
    sizes, is_causal = given[:4], given[5]
    _, backward = torch.func.vjp(lambda *x: _flash(*x, *sizes, is_causal, scale), query, key, value)
    return tuple(one.contiguous() for one in backward(gradient))
