import pytest

from speechlm.normalizers.spelling import spelt_out


@pytest.mark.parametrize(
    ("reference", "hypothesis", "words"),
    [
        ("H O W E", "H-O-W-E.", "h o w e"),
        ("ERASE O J T THIRTY FIVE", "Erase OJT35.", "erase o j t 3 5"),
        ("OH SEVEN NINE TWO", "07 92.", "0 7 9 2"),
        ("FIFTY ONE FIFTY SIX", "51-56", "5 1 5 6"),
        ("ONE TEN", "One ten.", "1 1 0"),
        ("ENTER ONE", "ENTER 1", "enter 1"),
        ("JUNE ELEVENTH NINETEEN SIXTY", "June 11, 1960.", "june 1 1 1 9 6 0"),
        ("MARCH FIRST", "March 1st", "march 1"),
    ],
)
def test_what_is_said_alike_is_written_alike(reference, hypothesis, words):
    assert spelt_out(reference, hypothesis) == (words, words)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "heard"),
    [
        ("O B", "0-B", "0 b"),
        ("A B EIGHT", "AD-A", "a d a"),
        ("ERASE", "Arrays", "arrays"),
        ("A", "", ""),
    ],
)
def test_a_mishearing_stays_one(reference, hypothesis, heard):
    said, written = spelt_out(reference, hypothesis)
    assert said != written == heard
