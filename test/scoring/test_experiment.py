import json
import math
from dataclasses import replace

import numpy as np
import pytest
import sacrebleu
from markdown_it import MarkdownIt

from speechlm.errors import UserError
from speechlm.formats.datadir.tables import Rejection, write_rejections
from speechlm.formats.transcript import Word
from speechlm.scoring.report.summary import summary_lines

TEXTS = {"u1": "a b c", "u2": "d e"}


def test_results_hold_every_metric_with_its_interval(work):
    speakers = {"u1": "ann", "u2": "ann", "u3": "bob"}
    work.add(
        "asr",
        ("wer", "cer", "accuracy"),
        {"text": {**TEXTS, "u3": "f g h"}, "utt2spk": speakers},
        {"text": {"u1": "a x c", "u2": "d e", "u3": "f g h"}},
    )
    results = work.score()
    assert json.loads((work.experiment / "results.json").read_text()) == results
    result = results["asr/test"]
    assert (result["wer"], result["words"], result["substitutions"]) == (12.5, 8, 1)
    assert (result["cer"], result["cer_characters"]) == (pytest.approx(100 / 13), 13)
    assert result["accuracy"] == pytest.approx(200 / 3)
    assert result["ci95"][0] < 12.5 < result["ci95"][1]
    assert result["cer_ci95"][0] < 100 / 13 < result["cer_ci95"][1]
    assert result["speakers"] == {
        "ann": {"wer": 20, "utterances": 2},
        "bob": {"wer": 0, "utterances": 1},
    }
    [line] = summary_lines(results)
    assert line.startswith("asr/test  WER 12.50% (95% CI 0.00 to 33.33; exact 12.50%), CER 7.69%")


def test_an_utterance_without_output_is_scored_and_listed(work):
    directory = work.add("asr", ("wer",), {"text": TEXTS}, {"text": {"u1": "a b c"}})
    write_rejections(directory / "listed.tsv", [Rejection("u1", "wav.scp", "cut off")])
    result = work.score()["asr/test"]
    assert (result["wer"], result["deletions"], result["listed"]) == (40, 2, 2)


def test_only_the_decoded_sample_is_scored(work):
    work.add("asr", ("wer",), {"text": TEXTS}, {"text": {"u2": "d x"}}, ids=["u2"])
    result = work.score()["asr/test"]
    assert (result["wer"], result["utterances"], result["listed"]) == (50, 1, 0)


def test_a_decoded_id_without_a_reference_stops(work):
    work.add("asr", ("wer",), {"text": TEXTS}, {"text": {"gone": "a"}}, ids=["gone"])
    with pytest.raises(UserError, match=r"no reference .* 'gone'"):
        work.score()
    assert not (work.experiment / "results.json").exists()


def test_a_set_without_reference_words_gets_counts_and_a_note(work):
    references = {"text": {"u1": "", "u2": ""}, "utt2spk": {"u1": "s", "u2": "s"}}
    work.add("asr", ("wer",), references, {"text": {"u1": "x y", "u2": ""}})
    results = work.score()
    result = results["asr/test"]
    assert (result["wer"], result["insertions"], result["utterances"]) == (None, 2, 2)
    assert "references are all empty" in result["notes"][0]
    assert "WER n/a" in summary_lines(results)[0]


def test_reports_name_unit_and_normalizer_and_raw_files_stay(work):
    directory = work.add(
        "asr", ("mer",), {"text": {"u": "Hello, 世界."}}, {"text": {"u": "HELLO 世 界"}}
    )
    assert work.score(normalizer="basic")["asr/test"]["mer"] == 0
    for name in ("RESULTS.md", "report.html"):
        report = (work.experiment / name).read_text(encoding="utf-8")
        assert "normalizer: basic" in report
        assert "3 units (each a CJK character or other word)" in report
    assert (directory / "text").read_text(encoding="utf-8") == "u HELLO 世 界\n"


def test_translation_scores_are_sacrebleus(work):
    references = ["The cat sat on the mat.", "It is raining again, they say.", "Hang up now"]
    hypotheses = ["The cat sat on a mat.", "It is raining again, we say.", ""]
    tables = [{f"u{n}": text for n, text in enumerate(side)} for side in (references, hypotheses)]
    work.add("mt", ("bleu", "chrf"), {"text.en": tables[0]}, {"text": tables[1]})
    result = work.score()["mt/test"]
    for key, scorer in {"bleu": sacrebleu.BLEU(), "chrf": sacrebleu.CHRF()}.items():
        assert result[key] == pytest.approx(scorer.corpus_score(hypotheses, [references]).score)
        assert result[f"{key}_signature"] == str(scorer.get_signature())


def test_perplexity_is_per_token_over_the_set(work):
    likelihood = {
        "u1": f"{math.log(2)} 1 {math.log(9)}",
        "u2": f"{3 * math.log(32)} 3 {math.log(9)}",
    }
    work.add("textlm", ("perplexity",), {"text": TEXTS}, {"likelihood": likelihood})
    result = work.score()["textlm/test"]
    assert (result["perplexity"], result["unigram_perplexity"]) == pytest.approx((16, 3))


@pytest.mark.parametrize("lines", [{"u1": "1 1"}, {"u1": "1 1 1", "u2": "1 1"}, {"u1": "1 x 1"}])
def test_damaged_likelihoods_are_named(work, lines):
    work.add("textlm", ("perplexity",), {"text": TEXTS}, {"likelihood": lines})
    with pytest.raises(UserError, match="likelihood is damaged: each line must be `id nll tokens"):
        work.score()


def test_a_set_of_which_nothing_could_be_scored_lists_it_all(work):
    work.add("textlm", ("perplexity",), {"text": TEXTS}, {"likelihood": {}})
    assert summary_lines(work.score()) == ["textlm/test  no score on 2 utterances, 2 listed"]


def test_the_lag_is_reported_or_else_why_not_without_a_path(work):
    def unknown():
        raise UserError(f"{work.dump / 'bare'} has no word times.")

    words = [Word(word, end - 1, end) for end, word in enumerate("abc", 1)]
    outputs = {"text": TEXTS, "emitted": {"u1": "a 1.2 b 2.3 c 3.7"}}
    for name, times in {"timed": lambda: {"u1": words}, "bare": unknown, "whole": None}.items():
        work.add("asr", ("wer", "lag"), {"text": TEXTS}, outputs, set_name=name)
        work.sets[-1] = replace(work.sets[-1], word_times=times)
    timed, bare, whole = work.score().values()
    assert (timed["lag"], timed["lag_90"]) == (0.3, 0.7)
    row = "| 90th percentile 0.70 s, 99th percentile 0.70 s | after the ends of 3 right words |"
    assert row in (work.experiment / "RESULTS.md").read_text()
    assert bare["notes"] == ["There is no lag: .../bare has no word times."]
    assert whole["notes"] == ["There is no lag: the task has no `streaming`."]


def test_speech_is_scored_beside_its_baselines(work, voice):
    clean = {f"u{number}": voice(0.4, number) for number in range(7)}
    random = np.random.default_rng(0)

    def noisy(level):
        return {
            key: clip + level * random.standard_normal(len(clip)) for key, clip in clean.items()
        }

    outputs = {"wav.scp": noisy(0.05), "resynthesized.scp": clean}
    outputs["resynthesized_input.scp"] = noisy(0.3)
    references = {"wav.scp": clean, "noisy.scp": noisy(0.12)}
    metrics = ("intelligibility", "stoi", "mcd")
    work.add("se", metrics, references, outputs, input_audio_file="noisy.scp")
    result = work.score()["se/test"]
    assert result["stoi_resynthesized"] == pytest.approx(1)
    assert 1 > result["stoi"] > result["stoi_input"] > result["stoi_input_resynthesized"] > 0.01
    assert result["mcd"] > 0.5
    assert result["mcd_resynthesized"] == pytest.approx(0, abs=1e-3)
    # Without a judge, the next metric is the main one.
    assert "set score.judge" in result["notes"][0]
    assert result["ci95"][0] <= result["stoi"] <= result["ci95"][1]


@pytest.mark.parametrize("fault", ["absent", "unreadable"])
def test_speech_that_is_missing_counts_as_silence(work, voice, fault):
    clean = {"u1": voice(1.5, 1), "u2": voice(1.5, 2)}
    generated = {"u1": clean["u1"]} | ({"u2": "ids"} if fault == "unreadable" else {})
    work.add("tts", ("stoi", "mcd"), {"wav.scp": clean}, {"wav.scp": generated})
    result = work.score()["tts/test"]
    assert result["stoi"] == pytest.approx(0.5)
    assert result["mcd"] > 1
    assert result["listed"] == 1


def test_a_silent_reference_is_listed_and_has_no_score(work, voice):
    generated = {"u1": voice(0.2, 1), "u2": voice(0.2, 2)}
    for name, first in {"one": generated["u1"], "both": np.zeros(800)}.items():
        real = {"wav.scp": {"u1": first, "u2": np.zeros(800)}}
        work.add("tts", ("stoi", "mcd"), real, {"wav.scp": generated}, set_name=name)
    one, both = results = work.score().values()
    assert one["mcd"] == pytest.approx(0, abs=1e-3) and one["mcd_utterances"] == 1
    assert (one["listed"], both["listed"]) == (1, 2) and "mcd" not in both
    assert all("stoi" not in own and "less than 0.4 s" in own["notes"][0] for own in results)


def test_a_metric_of_the_other_modality_is_refused(work):
    work.add("asr", ("stoi",), {"text": TEXTS}, {"text": TEXTS})
    with pytest.raises(UserError, match="asr produces text, which stoi cannot score"):
        work.score()


def test_names_stay_text_in_the_markdown_table(work):
    name = "a|b<i>*c*_d_[e](f)"
    work.add(name, ("bleu",), {"text": TEXTS}, {"text": TEXTS})
    work.score(about={"facts": {"command": "run.sh ```\n<b>"}})
    markdown = (work.experiment / "RESULTS.md").read_text()
    html = MarkdownIt().enable("table").render(markdown)
    assert "<td>a|b&lt;i&gt;*c*_d_[e](f)/test</td>" in html
    assert "<td>nrefs:1|case:mixed|" in html
    assert "<b>" not in html


def test_error_rates_ignore_case_and_punctuation_unless_asked_and_bleu_does_not(work):
    references, hypotheses = ["WE'RE HERE AT LAST", "IT IS"], ["We’re here, at last.", "It's."]
    tables = [dict(zip("ab", side, strict=True)) for side in (references, hypotheses)]
    work.add("asr", ("chrf", "wer"), {"text": tables[0]}, {"text": tables[1]})
    result = work.score()["asr/test"]
    assert (result["wer"], result["wer_exact"]) == (pytest.approx(100 / 3), 100)
    assert result["chrf"] == pytest.approx(sacrebleu.corpus_chrf(hypotheses, [references]).score)
    assert (result["normalizer"], result["wer_normalizer"]) == ("none", "basic")
    result = work.score(normalizer="none")["asr/test"]
    assert (result["wer"], result["wer_normalized"]) == (100, pytest.approx(100 / 3))


def test_wer_of_a_script_without_spaces_comes_with_cer(work):
    work.add("asr", ("wer",), {"text": {"u": "你好，世界。"}}, {"text": {"u": "你好世间"}})
    assert work.score()["asr/test"]["cer"] == 25


def test_a_score_on_fewer_utterances_says_so_and_lists_the_rest(work):
    outputs = {"likelihood": {"u1": "1 1 1"}}
    work.add("textlm", ("perplexity",), {"text": TEXTS}, outputs, facts={"set_utterances": 20})
    results = work.score()
    assert results["textlm/test"]["perplexity_utterances"] == 1
    assert summary_lines(results)[0].endswith("on only 1) on 2 of 20 utterances, 1 listed")
    assert "| 1 of 20 |" in (work.experiment / "RESULTS.md").read_text()


def test_training_without_gain_and_validation_on_training_data_are_told(work):
    valid = {"is_training_set": True, "left_out_of_training": 0, "seen_in_training": 9}
    others = {"asr/valid": {"left_out_of_training": 2}}
    facts = {"training_improved": False, "validation": {"asr/train": valid, **others}}
    facts |= {"left_out_of_training": 3, "seen_in_training": 1}
    work.add("asr", ("wer",), {"text": TEXTS}, {"text": TEXTS}, facts=facts)
    printed = "\n".join(summary_lines(work.score()))
    pages = [(work.experiment / name).read_text() for name in ("RESULTS.md", "report.html")]
    for text in (printed, *pages):
        assert "did not improve on the starting model" in text
        assert "chosen on asr/train: a training set" in text
        assert "1 of its utterances were trained on" in text
        assert "2 training utterance(s) equal items of asr/valid" in text
    assert all("3 training utterance(s) equal its items" in page for page in pages)


@pytest.mark.parametrize("metric", ["mcd", "wer"])
def test_reference_audio_that_has_become_unreadable_stops(work, voice, monkeypatch, metric):
    monkeypatch.setattr("speechlm.formats.audio.loading.RETRY_AFTER_SECONDS", (0,))
    clips = {"u1": voice(0.3, 1), "u2": voice(0.3, 2)}
    if metric == "mcd":
        work.add("tts", ("mcd",), {"wav.scp": clips}, {"wav.scp": clips})
    else:
        references = {"text": TEXTS, "wav.scp": clips}
        work.add("asr", ("wer",), references, {"text": {}}, input_audio_file="wav.scp")
    (work.dump / "test" / "wav.scp-1.wav").unlink()
    with pytest.raises(UserError, match="u2 could be read in stage 2"):
        work.score()
    assert not (work.experiment / "results.json").exists()
