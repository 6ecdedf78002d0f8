"""A text is found among what was heard, whatever either has more than the other."""

import numpy as np
import pytest

from speechlm.formats.matching import Letters, agreement, paired_letters


def words(generator, count):
    return [
        "".join(generator.choice(list("etaoinshrd"), generator.integers(2, 8)))
        for _ in range(count)
    ]


def partners(known, heard):
    """For each known word, the heard one that has most of its letters, or -1."""
    ours, theirs = Letters.of(known), Letters.of(heard)
    pairs = paired_letters(ours, theirs)
    owners = np.where(pairs < 0, -1, theirs.owners[pairs])
    return np.array([np.median(owners[ours.owners == word]) for word in range(len(known))])


@pytest.mark.parametrize("error_rate", [0, 0.1, 0.4])
def test_passages_that_one_side_lacks_draw_no_word_from_its_place(error_rate):
    generator = np.random.default_rng(0)
    opening, first, skipped, aside, second = (words(generator, n) for n in (150, 60, 120, 30, 200))
    heard = [
        "x" + word[1:].upper() + "," if generator.random() < error_rate else word
        for word in opening + first + second[:100] + aside + second[100:]
    ]
    expected = [*range(150, 210), *[-1] * 120, *range(210, 310), *range(340, 440)]
    assert (partners(first + skipped + second, heard) != expected).sum() <= 2


def test_a_refrain_is_matched_in_its_own_turn():
    verse = words(np.random.default_rng(0), 30)
    heard = verse[:9] + ["oops"] + verse[10:] + verse * 3
    assert (partners(verse * 4, heard) != np.arange(120)).sum() <= 1


def test_agreement_overlooks_case_accents_punctuation_and_spaces():
    assert agreement("R U B, café", "rub-Cafe.") == 1 and agreement("abcd", "abxd") == 0.75
