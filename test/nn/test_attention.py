"""Each kernel of packed attention, and the cache, against one sequence at a time."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn.attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from speechlm.nn import block_sparse
from speechlm.nn.attention import AcceleratorAttention, GroupedAttention, packed_attention
from speechlm.nn.block_sparse import BLOCK, BlockSparseAttention
from speechlm.nn.cache import KeyValueCache
from speechlm.nn.cpu.attention import ExplicitAttention

LENGTHS = np.array([150, 3, 40, 1, 200, 37])
KEYS = np.array([20, 300, 5, 130, 7, 6])
CASES = {
    "causal": (LENGTHS, 0 * LENGTHS, LENGTHS),
    "prefix": (LENGTHS, np.array([140, 0, 9, 1, 30, 37]), LENGTHS),
    "both ways": (LENGTHS, LENGTHS, LENGTHS),
    "encoder": (LENGTHS, KEYS, KEYS),
}
# On a CPU, those are long enough to run alone, and these are padded in groups.
CASES |= {
    f"{name}, short": tuple(np.concatenate([sizes, sizes // 8 + (sizes > 0)]) for sizes in case)
    for name, case in CASES.items()
}


def random_rows(queries, keys):
    torch.manual_seed(0)
    return torch.randn(queries, 4, 16), torch.randn(keys, 2, 16), torch.randn(keys, 2, 16)


def plain(query, key, value, prefix):
    key, value = (x.repeat_interleave(2, dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * 0.3
    places = torch.arange(len(key))
    hidden = (places > torch.arange(len(query))[:, None]) & (places >= prefix)
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), value)


def one_at_a_time(case, query, key, value):
    lengths, prefixes, keys = case
    pieces = query.split(list(lengths)), key.split(list(keys)), value.split(list(keys)), prefixes
    return torch.cat([plain(*one) for one in zip(*pieces, strict=True)])


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("kernel", [ExplicitAttention, GroupedAttention, BlockSparseAttention])
@pytest.mark.parametrize("case", CASES)
def test_each_sequence_attends_as_if_alone(kernel, case):
    lengths, _, keys = CASES[case]
    rows = random_rows(lengths.sum(), keys.sum())
    expected = one_at_a_time(CASES[case], *rows)
    torch.testing.assert_close(kernel(*CASES[case])(None, *rows, 0.3), expected)


@pytest.mark.parametrize("kernel", [ExplicitAttention, GroupedAttention])
@pytest.mark.parametrize("case", CASES)
def test_gradients_are_those_of_each_sequence_alone(kernel, case):
    lengths, _, keys = CASES[case]
    rows = [x.double().requires_grad_() for x in random_rows(lengths.sum(), keys.sum())]
    outputs = kernel(*CASES[case])(None, *rows, 0.3), one_at_a_time(CASES[case], *rows)
    direction = torch.randn_like(rows[0])
    torch.testing.assert_close(*(torch.autograd.grad(x, rows, direction) for x in outputs))


def test_explicit_scores_are_not_rounded_to_half_precision():
    rows = [3 * x.bfloat16() for x in random_rows(LENGTHS.sum(), LENGTHS.sum())]
    expected = one_at_a_time(CASES["causal"], *(x.float() for x in rows)).bfloat16()
    torch.testing.assert_close(ExplicitAttention(*CASES["causal"])(None, *rows, 0.3), expected)


def test_one_long_sequence_among_short_ones_keeps_no_square_of_scores():
    def bytes_kept(lengths):
        rows, sizes = [x.requires_grad_() for x in random_rows(sum(lengths), sum(lengths))], []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id):
            packed_attention(lengths, torch.device("cpu"))(None, *rows, None)
        return sum(sizes)

    assert bytes_kept([2000] + [30] * 50) < 2 * bytes_kept([35] * 100)


@pytest.mark.parametrize("case", CASES)
def test_the_listed_blocks_are_those_with_a_visible_key(case):
    """Without a compiler, FlexAttention ignores the list, on which an accelerator relies."""
    lengths, _, keys = CASES[case]
    mask = BlockSparseAttention(*CASES[case]).block_mask(torch.device("cpu"))
    visible = mask.mask_mod(0, 0, torch.arange(lengths.sum())[:, None], torch.arange(keys.sum()))
    needed = [[bool(b.any()) for b in rows.split(BLOCK, 1)] for rows in visible.split(BLOCK)]
    assert mask.to_dense()[0, 0].bool().tolist() == needed
    assert not np.all(needed)


def test_the_compiled_kernel_has_the_right_gradients_and_serves_new_lengths(request, monkeypatch):
    """As an accelerator traces it; the graphs then run on torch's reference operators."""
    graphs = []

    def backend(graph, inputs):
        assert all(one.shape[-1] >= 16 for one in inputs if getattr(one, "requires_grad", False))
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))
    # Ours must replace this limit. monkeypatch would undo it by hiding the setting for good.
    limit = torch._dynamo.config.patch(recompile_limit=1)
    limit.__enter__()
    request.addfinalizer(lambda: limit.__exit__(None, None, None))
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    kernel = block_sparse._kernel.__wrapped__("accelerator")
    monkeypatch.setattr(block_sparse, "_kernel", lambda _: kernel)
    counts = []
    for lengths in map(np.array, ([500, 90], [20, 9], [400, 3, 290], [60, 5])):
        case = lengths, lengths // 3, lengths
        rows = [torch.randn(lengths.sum(), heads, 6, requires_grad=True) for heads in (4, 2, 2)]
        outputs = (
            kind(*case)(None, *rows, None) for kind in (BlockSparseAttention, GroupedAttention)
        )
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), rows) for x in outputs))
        counts.append(len(graphs))
    assert 0 < counts[0] < counts[1] == counts[3]


@pytest.mark.parametrize("fails", ["forward", "backward", "never"])
def test_an_accelerator_does_without_a_kernel_that_cannot_be_built(monkeypatch, fails):
    case, calls = CASES["prefix, short"], []

    def refuse(*_):
        raise RuntimeError("Failed to find C compiler")

    def kernel(query, key, value, block_mask, **options):
        calls.append(fails == "forward" and refuse())
        places = torch.arange(query.shape[2])
        visible = block_mask.mask_mod(0, 0, places[:, None], places)
        output = scaled_dot_product_attention(query, key, value, visible, **options)
        if fails == "backward":
            output.register_hook(refuse)
        return output

    monkeypatch.setattr(block_sparse, "_kernel", lambda _: kernel)
    monkeypatch.setattr(block_sparse, "_RUNS", {})
    rows = [x.double().requires_grad_() for x in random_rows(case[0].sum(), case[0].sum())]
    attend = AcceleratorAttention(*case, torch.device("cpu"))
    outputs = checkpoint(attend, None, *rows, 0.3, use_reentrant=False), one_at_a_time(case, *rows)
    torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), rows) for x in outputs))
    assert len(calls) == {"forward": 0, "backward": 1, "never": 3}[fails]


def test_the_cache_follows_sequences_that_fork_and_end():
    generator, lengths = np.random.default_rng(0), [5, 2, 9]
    cache, (query, key, value) = KeyValueCache(lengths, torch.device("cpu")), random_rows(16, 16)
    cache.prefill()("layer", query, key, value, 0.3)
    histories = list(zip(key.split(lengths), value.split(lengths), strict=True))
    for _ in range(60):
        parents = generator.integers(len(histories), size=generator.integers(1, 8))
        cache.select(parents)
        query, key, value = (torch.randn(len(parents), heads, 16) for heads in (4, 2, 2))
        histories = [
            (torch.cat([histories[p][0], k[None]]), torch.cat([histories[p][1], v[None]]))
            for p, k, v in zip(parents, key, value, strict=True)
        ]
        expected = [plain(q[None], *h, 999) for q, h in zip(query, histories, strict=True)]
        output = cache.extend()("layer", query, key, value, 0.3)
        torch.testing.assert_close(output, torch.cat(expected))
