import numpy as np
import pytest
from scipy import stats

from speechlm.scoring.resampling import difference_interval, interval, paired_p_value


def rate(sums):
    return 100 * sums[0] / sums[1]


def errors_and_words(seed, share, utterances=400):
    words = np.random.default_rng(0).integers(1, 20, utterances)
    return np.column_stack([np.random.default_rng(seed).binomial(words, share), words])


def test_interval_agrees_with_scipys_bootstrap():
    rows = errors_and_words(1, 0.2)
    expected = stats.bootstrap(
        tuple(rows.T),
        lambda errors, words, axis: 100 * errors.sum(axis) / words.sum(axis),
        paired=True,
        method="percentile",
        random_state=0,
    ).confidence_interval
    assert interval(rows, rate) == pytest.approx(list(expected), abs=0.12)


def test_interval_depends_on_the_seed_but_not_on_the_order():
    rows = errors_and_words(1, 0.2)
    assert interval(rows, rate) == interval(rows[::-1], rate) != interval(rows, rate, seed=1)


def test_difference_interval_is_paired():
    first = errors_and_words(1, 0.2)
    second = first + np.outer(first[:, 1], [1, 0])
    assert difference_interval(first, second, rate) is None  # Every draw gives 100.
    second[0, 0] += 1
    assert difference_interval(first, second, rate) == pytest.approx([100, 100], abs=0.1)


@pytest.mark.parametrize("seed", [2, 3, 4])
def test_p_value_agrees_with_enumerating_every_swap(seed):
    first, second = errors_and_words(1, 0.2, 12), errors_and_words(seed, 0.3, 12)
    exact = stats.permutation_test(
        (first[:, 0], second[:, 0]),
        lambda one, other, axis: one.sum(axis) - other.sum(axis),
        permutation_type="samples",
        n_resamples=np.inf,
    ).pvalue
    assert paired_p_value(first, second, rate) == pytest.approx(exact, abs=0.015)


def test_a_system_does_not_differ_from_itself():
    rows = errors_and_words(1, 0.2)
    assert paired_p_value(rows, rows, rate) == 1
