import pytest
import torch

from speechlm.nn.window import WindowCache, windowed_attention


def plain(query, key, value, window):
    """One sequence of two heads, a row at a time."""
    rows = []
    for row in range(len(query)):
        seen = torch.arange(max(0, row - window + 1), row + 1)
        scores = torch.einsum("hd,khd->hk", query[row], key[seen]) * 0.5
        scores -= torch.tensor([[1 / 4], [1 / 16]]) * (row - seen)
        rows.append(torch.einsum("hk,khd->hd", scores.softmax(-1), value[seen]))
    return torch.stack(rows)


@pytest.mark.parametrize("lengths", [[1], [4], [13, 2, 6], [3, 9]])
def test_a_row_sees_the_last_rows_of_its_own_sequence(lengths):
    rows = torch.randn(3, sum(lengths), 2, 6, generator=torch.Generator().manual_seed(0))
    expected = torch.cat([plain(*one, 4) for one in rows.split(lengths, dim=1)])
    positions = torch.cat([torch.arange(length) for length in lengths])
    torch.testing.assert_close(windowed_attention(positions, 4)(None, *rows, 0.5), expected)


def test_the_cache_gives_the_same_a_row_at_a_time():
    streams = torch.randn(5, 3, 11, 2, 6, generator=torch.Generator().manual_seed(0))
    cache = WindowCache(4)
    found = [cache("layer", *streams[:, :, row].unbind(1), 0.5) for row in range(11)]
    expected = torch.stack([plain(*one, 4) for one in streams], dim=1)
    torch.testing.assert_close(torch.stack(found), expected)
