"""A user's text is matched to the training text, but never so that it says something else."""

from types import SimpleNamespace

import numpy as np
import pytest

from speechlm.errors import UserError
from speechlm.generate.spelling import encode_text, respelt

DIGITS = SimpleNamespace(
    space=SimpleNamespace(unknown=-1),
    encode=lambda text: np.array([["0123456789 ".find(sign)] for sign in text]),
)


def test_punctuation_around_a_number_is_dropped():
    assert respelt(DIGITS, '"5," (6) 7.') == "5 6 7"


@pytest.mark.parametrize("number", ["-5", "(-5)", ".5", "1.5"])
def test_a_sign_or_a_point_that_the_model_cannot_read_is_refused(number):
    with pytest.raises(UserError, match="nothing like"):
        encode_text(DIGITS, f"4 {number}")


def test_accents_are_decomposed_if_the_training_texts_were():
    letters = SimpleNamespace(
        space=DIGITS.space, encode=lambda text: np.array([["te\u0301".find(one)] for one in text])
    )
    assert respelt(letters, "Été") == "e\u0301te\u0301"
