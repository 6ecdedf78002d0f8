import json

import pytest

from speechlm.config.yaml_files import parse_yaml_value, read_yaml
from speechlm.errors import UserError


def read(tmp_path, text):
    (tmp_path / "c.yaml").write_text(text, encoding="utf-8")
    return read_yaml(tmp_path / "c.yaml")


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("2e-5", 0.00002),
        ("1.5E3", 1500.0),
        ("10_000", 10000),
        ("010", 10),
        ("1:30", "1:30"),
        ("2024-13-45", "2024-13-45"),
        ("'2e-5'", "2e-5"),
        ("[a, true]", ["a", True]),
        ("{no: 1}", {"no": 1}),
        ("", None),
    ],
)
def test_values_are_read_as_people_mean_them(tmp_path, text, value):
    for result in (parse_yaml_value(text), read(tmp_path, f"lr: {text}\n")[0]["lr"]):
        assert (result, type(result)) == (value, type(value))


def test_every_key_has_its_line_also_through_a_merge(tmp_path):
    value, lines = read(tmp_path, "a: &x\n  p: 1\n  q: 2\nb:\n  <<: *x\n  q:\n    - 7\n    - 8\n")
    assert value["b"] == {"p": 1, "q": [7, 8]}
    assert [lines["b", "p"], lines["b", "q"], lines["b", "q", 1]] == [2, 6, 8]


def test_json_indented_with_tabs(tmp_path):
    settings = {"optimizer": {"lr": 1e-7, "betas": [0.9, 0.95]}, "on": None}
    value, lines = read(tmp_path, json.dumps(settings, indent="\t"))
    assert (value, lines["optimizer", "lr"]) == (settings, 3)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\nb: 2\na: 3\n", ":3: .*'a'.*line 1"),
        ("a:\n\tb: 1\n", ":2: .*tab"),
        ("é:\n  b: 1\n\tc: 1\n", ":3: .*tab"),
        ("a: 1\n[b]: 2\n", ":2: .*plain name"),
        ("é: 1\nb: @c\n", ":2: .*'@'"),
        ("a: 1\nb: *c\n", ":2: .*alias"),
        ("a: 1\nb: [1\n", "line 2"),
        ("a: 1\nb: \x07\n", ":2: .*control"),
        ("a:\xa01\nb: 2\n", "no-break space"),
        ("a: !!python/name:len ''\n", ":1: .*tag"),
        ("a: !!int x\n", ":1: .*int"),
        ("a: &a [*a]\n", "limit"),
        pytest.param("[" * 101 + "]" * 101, "limit of 100", id="deep flow"),
        # Some releases of libyaml come upon a limit of their own first.
        pytest.param("[" * 900_000, "limit of 100|maximum nesting", id="deeper than the C stack"),
        pytest.param("- " * 400_000, "limit", id="deep block"),
        pytest.param(BOMB, "limit", id="alias bomb"),
        pytest.param(f"a: &a {'x' * 9000}\nb: [{'*a,' * 200}]", "limit", id="long alias"),
        pytest.param(f"a: &a {{{'x' * 900}: }}\nb: [{'*a,' * 2000}]", "limit", id="long key"),
        pytest.param("- 我\n" * 170_000, "limit of 1 MB for a config", id="size"),
    ],
)
def test_mistakes_name_line_and_cause(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, text)
