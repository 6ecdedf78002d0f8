import pytest
from data_scripts import prepare, refusal


def make_corpus(folder, lines):
    wavs = folder / "LJSpeech-1.1" / "wavs"
    wavs.mkdir(parents=True)
    (wavs.parent / "metadata.csv").write_text("\n".join(lines), encoding="utf-8")
    for line in lines:
        (wavs / f"{line.partition('|')[0]}.wav").touch()
    return wavs.parent


def sizes(sets):
    return [len(sets[name]["text"]) for name in ("train", "valid", "test")]


@pytest.mark.parametrize(
    ("count", "expected"), [(3, [1, 1, 1]), (32, [26, 3, 3]), (3000, [2500, 250, 250])]
)
def test_the_split_scales_and_quotes_are_text(tmp_path, count, expected):
    lines = [f'LJ{n}|"No. {n}|"Number  {n}, Müller' for n in range(count)]
    sets = prepare("ljspeech", make_corpus(tmp_path / "a b", lines), tmp_path)
    assert sizes(sets) == expected
    texts = sets["train"]["text"] | sets["valid"]["text"] | sets["test"]["text"]
    assert texts == {f"LJ{n}": f'"number {n}, müller' for n in range(count)}


def test_the_split_follows_the_seed_and_keeps_equal_texts_together(tmp_path):
    corpus = make_corpus(tmp_path, [f"LJ{n}|x|Text {n % 20}" for n in range(60)])
    first = prepare("ljspeech", corpus, tmp_path)
    assert sizes(first) == [48, 6, 6]
    assert not set(first["train"]["text"].values()) & set(first["test"]["text"].values())
    assert prepare("ljspeech", corpus.parent, tmp_path) == first
    assert prepare("ljspeech", corpus, tmp_path, "--seed", 2) != first


def test_clips_without_audio_are_left_out(tmp_path):
    corpus = make_corpus(tmp_path, [f"LJ{n}|x|{n}" for n in range(5)])
    (corpus / "wavs" / "LJ2.wav").unlink()
    assert sum(sizes(prepare("ljspeech", corpus, tmp_path))) == 4
    assert (tmp_path / "store/dropped.tsv").read_text().startswith("LJ2\tno audio")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["a|A|a", "b|B"], "metadata.csv:2: the line is not"),
        (["a|A|a", "a|B|b"], "already used on line 1"),
        (["a|A|a", "b|B|b"], "too few sentences"),
    ],
)
def test_mistakes(tmp_path, lines, message):
    assert message in refusal("ljspeech", make_corpus(tmp_path, lines), tmp_path)


def test_the_real_sample(corpora, tmp_path):
    assert sizes(prepare("ljspeech", corpora / "ljspeech", tmp_path)) == [26, 3, 3]
