"""Each kernel of packed attention, and the cache, against one sequence at a time."""

import numpy as np
import pytest
import torch
from accelerator import CPU, counting_graphs, kernels
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from speechlm.nn import block_sparse
from speechlm.nn.attention import KERNELS, packed_attention
from speechlm.nn.beam_cache import BeamCache
from speechlm.nn.block_sparse import BLOCK, BlockSparseAttention
from speechlm.nn.cache import KeyValueCache
from speechlm.nn.cpu.attention import ExplicitAttention
from speechlm.nn.grouped import GroupedAttention, grouped_attention
from speechlm.nn.varlen import VarlenAttention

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


def attention_of(case):
    lengths, prefixes, keys = (sizes.tolist() for sizes in case)
    return packed_attention(lengths, CPU, prefixes, keys)


def assert_as_if_alone(attend, case, dtype=torch.float64, **tolerance):
    rows = [x.to(dtype).requires_grad_() for x in random_rows(case[0].sum(), case[2].sum())]
    precise = [x.detach().double().requires_grad_() for x in rows]
    output, expected = attend(*rows, 0.3), one_at_a_time(case, *precise)
    direction = torch.randn_like(output)
    torch.testing.assert_close(
        (output, *torch.autograd.grad(output, rows, direction)),
        (expected, *torch.autograd.grad(expected, precise, direction.double())),
        check_dtype=False,
        **tolerance,
    )


def as_one_operator(*case):
    sizes = torch.from_numpy(np.concatenate(case))
    return lambda query, key, value, scale: grouped_attention(query, key, value, sizes, scale)


@pytest.mark.parametrize("kernel", [ExplicitAttention, GroupedAttention, as_one_operator])
@pytest.mark.parametrize("case", CASES)
def test_each_sequence_attends_as_if_alone(kernel, case):
    assert_as_if_alone(kernel(*CASES[case]), CASES[case])


def test_block_sparse_attention_has_one_graph_for_every_mask_and_length():
    tiny = np.array([5]), np.array([2]), np.array([5])
    whole_blocks = np.array([200, 56]), np.array([128, 0]), np.array([200, 56])
    with kernels(), counting_graphs() as graphs:
        for case in (tiny, whole_blocks, *CASES.values()):
            assert_as_if_alone(BlockSparseAttention(*case, CPU), case)
    assert len(graphs) == 1


@pytest.mark.parametrize("case", [case for case in CASES if "prefix" not in case])
def test_varlen_attention_is_told_each_sequence_and_its_mask(case):
    with kernels():
        attend = VarlenAttention(*CASES[case], CPU)
        assert_as_if_alone(attend, CASES[case], torch.float16, atol=0.01, rtol=0.01)


@pytest.mark.parametrize(
    ("case", "dtype", "head_size", "expected"),
    [
        ("causal", torch.bfloat16, 64, VarlenAttention),
        ("encoder", torch.float16, 192, VarlenAttention),
        ("causal", torch.float32, 64, BlockSparseAttention),
        ("causal", torch.bfloat16, 12, BlockSparseAttention),
        ("prefix", torch.bfloat16, 64, BlockSparseAttention),
        ("prefix", torch.bfloat16, 192, type(None)),
    ],
)
def test_an_accelerator_takes_a_kernel_that_can_do_it(
    monkeypatch, case, dtype, head_size, expected
):
    monkeypatch.setattr(BlockSparseAttention, "_passes_trial", lambda *_: True)
    heads = torch.zeros(1, 2, head_size, dtype=dtype)
    with kernels(*KERNELS):
        assert type(attention_of(CASES[case]).kernel(heads, heads, heads)) is expected


def test_explicit_scores_are_not_rounded_to_half_precision():
    rows = [3 * x.bfloat16() for x in random_rows(LENGTHS.sum(), LENGTHS.sum())]
    expected = one_at_a_time(CASES["causal"], *(x.float() for x in rows)).bfloat16()
    torch.testing.assert_close(ExplicitAttention(*CASES["causal"])(*rows, 0.3), expected)


def test_one_long_sequence_among_short_ones_keeps_no_square_of_scores():
    def bytes_kept(lengths):
        rows, sizes = [x.requires_grad_() for x in random_rows(sum(lengths), sum(lengths))], []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes), id):
            packed_attention(lengths, torch.device("cpu"))(None, *rows, None)
        return sum(sizes)

    assert bytes_kept([2000] + [30] * 50) < 2 * bytes_kept([35] * 100)


def test_varlen_attention_declines_a_device_without_its_kernel():
    heads = torch.zeros(1, 2, 64, dtype=torch.bfloat16)
    assert not VarlenAttention(*CASES["causal"], CPU).runs(heads, heads, heads)


def listed(counts, indices):
    rows = zip(counts[0, 0].tolist(), indices[0, 0].tolist(), strict=True)
    return {(row, column) for row, (count, own) in enumerate(rows) for column in own[:count]}


@pytest.mark.parametrize("case", CASES)
def test_the_listed_blocks_are_those_with_a_visible_key_and_the_full_ones_hide_none(case):
    """Without a compiler, FlexAttention ignores the lists, on which an accelerator relies."""
    mask = BlockSparseAttention(*(3 * sizes for sizes in CASES[case]), CPU).mask
    queries, keys = map(torch.arange, mask.seq_lengths)
    visible = mask.mask_mod(0, 0, queries[:, None], keys)
    blocks = visible.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    needed, full = (
        set(map(tuple, chosen.nonzero().tolist()))
        for chosen in (blocks.any(dim=(1, 3)), blocks.all(dim=(1, 3)))
    )
    assert listed(mask.kv_num_blocks, mask.kv_indices) == needed - full
    assert listed(mask.full_kv_num_blocks, mask.full_kv_indices) == full
    assert {(q, k) for k, q in listed(mask.q_num_blocks, mask.q_indices)} == needed - full
    assert {(q, k) for k, q in listed(mask.full_q_num_blocks, mask.full_q_indices)} == full
    assert 0 < len(needed) < len(queries) * len(keys) / BLOCK**2
    assert full or "encoder" in case


@pytest.mark.parametrize("fails", ["forward", "backward", "never"])
def test_an_accelerator_does_without_a_kernel_that_cannot_be_built(monkeypatch, fails):
    case, calls = CASES["prefix, short"], []

    def refuse(*_):
        raise RuntimeError("Failed to find C compiler")

    def kernel(query, key, value, mask, scale):
        calls.append(fails == "forward" and refuse())
        places = torch.arange(len(query))
        visible = mask.mask_mod(0, 0, places[:, None], places)
        heads = (x.transpose(0, 1) for x in (query, key, value))
        output = scaled_dot_product_attention(*heads, visible, scale=scale, enable_gqa=True)
        if fails == "backward":
            output.register_hook(refuse)
        return output.transpose(0, 1)

    monkeypatch.setattr(block_sparse, "_compiled_attend", lambda: kernel)
    rows = [x.double().requires_grad_() for x in random_rows(case[0].sum(), case[0].sum())]
    with kernels(*KERNELS):
        output = checkpoint(attention_of(case), None, *rows, 0.3, use_reentrant=False)
        outputs = output, one_at_a_time(case, *rows)
        torch.testing.assert_close(*(torch.autograd.grad(x.square().sum(), rows) for x in outputs))
    assert len(calls) == {"forward": 0, "backward": 1, "never": 3}[fails]


@pytest.mark.parametrize("kind", ["plain", "fixed_shapes", "beams", "ragged"])
def test_the_cache_follows_sequences_that_join_fork_and_end(kind, monkeypatch):
    monkeypatch.setattr("speechlm.nn.cache.RAGGED_FROM_SEQUENCES", 1)
    generator, histories = np.random.default_rng(0), []
    cache = (
        BeamCache()
        if kind == "beams"
        else KeyValueCache(torch.device("cpu"), kind == "fixed_shapes")
    )

    def rows(count):
        """The values are narrower than the keys, as in latent attention."""
        return (torch.randn(count, heads, size) for heads, size in ((4, 16), (2, 16), (2, 8)))

    def attended(attend, query, *shared):
        """The ragged kernel is for heads that have keys of their own."""
        own = (x.repeat_interleave(2, dim=1) if kind == "ragged" else x for x in shared)
        return attend("layer", query, *own, 0.3)

    for step in range(90):
        cache.reserve(4 + step // 10, step + 10)
        if step % 7 == 0:
            lengths = generator.integers(1, 10, size=2).tolist()
            cache.reserve(len(histories) + 2, step + 10)
            query, key, value = rows(sum(lengths))
            attended(cache.add(lengths), query, key, value)
            histories += zip(key.split(lengths), value.split(lengths), strict=True)
        parents = generator.integers(len(histories), size=generator.integers(1, 5 + step // 10))
        cache.select(parents)
        query, key, value = rows(len(parents))
        histories = [
            (torch.cat([histories[p][0], k[None]]), torch.cat([histories[p][1], v[None]]))
            for p, k, v in zip(parents, key, value, strict=True)
        ]
        expected = [plain(q[None], *h, 999) for q, h in zip(query, histories, strict=True)]
        order, places, visible = map(torch.from_numpy, cache.plan_step())
        output = attended(cache.extend(places, visible), query[order], key[order], value[order])
        torch.testing.assert_close(output[cache.slots], torch.cat(expected))
