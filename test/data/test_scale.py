"""The loader at sizes beyond the toy corpus."""

import hashlib

import numpy as np
import pytest

from speechlm.data.plan import StepPlan, deal


def scattered_lengths(size, salt=0):
    return (20 + (np.arange(size) * 7919 + salt) ** 2 % 100003 % 700).astype(np.int32)


@pytest.mark.parametrize(
    ("sizes", "weights", "tokens", "seed", "epoch", "shuffle", "released"),
    [
        ([1000], [1], 4000, 0, 1, True, "111255d880e3c4cc"),
        ([1000], [1], 4000, 0, 1, False, "10c3388af1f93643"),
        ([300, 7, 20000], [2.25, 1, 0.4], 9000, 3, 2, True, "ded4a0b9308aa267"),
        ([50], [1], 1, 1, 1, True, "4e46171e17de6840"),
        ([50, 0, 30], [1, 1, 1.5], 500, 1, 7, True, "cf97a4a314218e68"),
        ([1_500_000, 200_000], [1, 0.7], 10**6, 5, 3, True, "86c51f8a40591c72"),
    ],
)
def test_steps_hold_the_examples_that_released_checkpoints_expect(
    sizes, weights, tokens, seed, epoch, shuffle, released
):
    lengths = [scattered_lengths(size, salt) for salt, size in enumerate(sizes)]
    plan = StepPlan(lengths, weights, tokens, seed)
    steps, content = plan.epoch(epoch, shuffle), hashlib.sha256()
    for number in range(plan.steps_per_epoch):
        content.update(np.array(steps.step(number), "<i8").tobytes() + b"|")
    assert content.hexdigest()[:16] == released


@pytest.mark.parametrize("tokens_per_rank", [4000, 8000, 16000])
@pytest.mark.parametrize("corpus", ["even", "long tail", "audiobook"])
def test_1024_ranks_get_the_same_tokens_within_3_percent(corpus, tokens_per_rank):
    generator, size = np.random.default_rng(0), 200_000
    nearly_full = generator.normal(780, 70, size)  # Cut at pauses to just under a limit.
    lengths = {
        "even": generator.uniform(20, 600, size),
        "long tail": generator.lognormal(5.8, 0.6, size).clip(20, 2000),
        "audiobook": np.where(np.arange(size) % 5, nearly_full, generator.uniform(80, 650, size)),
    }[corpus].astype(np.int32)
    plan = StepPlan([lengths], [1], 1024 * tokens_per_rank, seed=0).epoch(1, shuffle=True)
    for number in range(3):
        step = plan.step(number).lengths
        shares = [[n for batch in rank for n in batch] for rank in deal(step, 1024, 8000)]
        assert sorted(n for share in shares for n in share) == list(range(len(step)))
        loads = np.array([step[share].sum() for share in shares])
        assert np.abs(loads / loads.mean() - 1).max() < 0.03
