"""Confidences, their calibration, and doubts."""

import numpy as np
import pytest
from scipy.special import expit, logit

from speechlm.generate.hypothesis import Hypothesis
from speechlm.scoring.confidence import Calibration, raw_confidence, word_accuracy
from speechlm.scoring.doubt import doubt


def sure_of(tokens, cut_off=False):
    log_prob = np.log(0.9) * (len(tokens) + 1)
    return raw_confidence(Hypothesis(np.array(tokens, int).reshape(-1, 1), 0, cut_off, log_prob))


def test_loops_and_cut_off_answers_have_no_confidence():
    speech = list(range(10, 110))
    assert sure_of(speech) == sure_of([1, 0, 0, 0, 0]) == pytest.approx(0.9)
    loops = [7] * 5, [1, 2, 3] * 5, speech * 3, [*speech, *[1, 2] * 5, 3], []
    assert [sure_of(speech, cut_off=True), *map(sure_of, loops)] == [0] * 6
    assert sure_of(speech + speech[:50]) < 0.87
    assert Calibration(0.01, 9)(0.0) == 0


def test_calibration_finds_the_curve_that_the_accuracies_were_drawn_from():
    generator = np.random.default_rng(0)
    raw = generator.uniform(0.05, 0.99, 2000)
    accuracies = generator.binomial(6, expit(0.5 * logit(raw) - 1)) / 6
    assert Calibration.fit(raw, accuracies) == pytest.approx((0.5, -1), abs=0.06)


@pytest.mark.parametrize("accuracies", [np.ones(20), np.zeros(20), np.linspace(1, 0, 20)])
def test_calibration_keeps_the_order_whatever_the_set(accuracies):
    raw = np.linspace(0.5, 1, 20)
    scaled = list(map(Calibration.fit(raw, accuracies), raw))
    assert scaled == sorted(set(scaled))
    assert np.mean(scaled) == pytest.approx(accuracies.mean(), abs=0.05)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "accuracy"),
    [("A B C D", "a, b x d.", 0.75), ("a", "b c d", 0), ("今天很好", "今天不好", 0.75)],
)
def test_word_accuracy(reference, hypothesis, accuracy):
    assert word_accuracy(reference, hypothesis, "basic") == accuracy


@pytest.mark.parametrize(
    ("transcript", "losses", "reason"),
    [
        ("A B C D", [0, 0, np.inf, 0, 0], "the model hears the same words"),
        ("A B X D", [0, 0, 9, 1, 0], 'its least likely word is "X"; the model hears "ABCD."'),
        ("A B", [0, 0, 9], "it ends before the speech does"),
        ("W X Y Z", [9, 9, 9, 9, 0], "little of it fits the audio"),
        ("A B X D", None, "judged without a loss"),
    ],
)
def test_each_fault_raises_the_doubt_and_is_named(transcript, losses, reason):
    word_of = transcript.split().__getitem__
    found = doubt(transcript, "ABCD.", losses and np.array(losses), word_of)
    assert found.reason.startswith(reason)
    assert doubt("A B C D", "ABCD.", np.full(5, 0.1), word_of).score < found.score < 30


@pytest.mark.parametrize(("faded", "part"), [([0, np.inf, 0], '"B"'), ([0, 0, 9], "its end")])
def test_what_only_the_whole_model_accepts_is_doubted(faded, part):
    recited, sound = (
        doubt("A B", "A B", np.zeros(3), "AB".__getitem__, np.array(one))
        for one in (faded, [0.1] * 3)
    )
    assert recited.reason == f"{part} may be learnt by heart; the model hears the same words"
    assert sound.reason == "the model hears the same words"
    assert sound.score + 1 < recited.score < 3
