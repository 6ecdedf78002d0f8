import re

import pytest

from speechlm.scoring.report import confusion


def scored(work, references, answers, table="utt2mood"):
    right, said = ({f"u{n}": one for n, one in enumerate(side)} for side in (references, answers))
    work.add("mood", ("accuracy",), {table: right}, {"text": said})
    result = work.score()["mood/test"]
    page = (work.experiment / "report.html").read_text(encoding="utf-8")
    matrix = re.search(r'<table class="matrix".*?</table>', page, re.DOTALL)
    rows = re.findall("<tr>(.*?)</tr>", matrix[0] if matrix else "", re.DOTALL)
    return result, [re.sub("<.*?>", " ", row).split() for row in rows]


def test_a_rare_class_counts_as_much_as_a_common_one(work):
    result, matrix = scored(work, ["a"] * 7 + ["<b>"] * 2 + ["c"], [*"aaaaaaz", "<b>", "a", "a"])
    assert result["accuracy"] == pytest.approx(70)
    # Precision and recall: 6/8 and 6/7; 1/1 and 1/2; and c is never found.
    f1 = [2 * p * r / (p + r) for p, r in [(6 / 8, 6 / 7), (1, 1 / 2)]]
    assert result["macro_f1"] == pytest.approx(100 * sum(f1) / 3)
    assert matrix == [
        ["&lt;b&gt;", "a", "c", "z"],
        ["&lt;b&gt;", "1", "1", "0", "0"],
        ["a", "0", "6", "0", "1"],
        ["c", "0", "1", "0", "0"],
    ]


def test_rare_classes_share_a_row_and_none_is_lost(work, monkeypatch):
    monkeypatch.setattr(confusion, "MOST_CLASSES", 1)
    _, matrix = scored(work, "aabc", "abca")
    assert matrix == [["a", "others"], ["a", "1", "1"], ["others", "1", "1"]]


def test_sentences_are_not_taken_for_classes(work):
    result, matrix = scored(work, "ab", "aa", table="text")
    assert "macro_f1" not in result and not matrix
