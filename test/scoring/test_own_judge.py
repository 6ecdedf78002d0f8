"""With no judge, a model that listens scores the words of its own speech."""

import shutil

import pytest
from support import REPO

from speechlm import SpeechLM, UserError
from speechlm.scoring.report.summary import summary_lines

DEMO = REPO / "test" / "fixtures" / "formats_3" / "demo"


def test_the_words_come_first_and_the_other_keys_keep_their_meaning(work):
    model, texts = SpeechLM.from_pretrained(DEMO), {"a": "four two", "b": "six one"}
    real = {key: model.speak(text, speaker="john").samples for key, text in texts.items()}
    said = real | {"b": model.speak("six six", speaker="john").samples}
    tables = {"wav.scp": real, "text": texts}
    work.add("tts", ("mcd",), tables, {"wav.scp": said}, input_text_file="text")

    unheard = work.score()
    assert "words not checked, MCD" in summary_lines(unheard)[0]
    shutil.copytree(DEMO, work.experiment / "model")
    results = work.score()
    result = results["tts/test"]
    assert (result["judge_wer"], result["judge_wer_real"]) == (25, 0)
    assert result["ci95"] == unheard["tts/test"]["ci95"] and "mcd_ci95" not in result
    assert summary_lines(results)[0].startswith("tts/test  WER by its own recognition 25.00%")
    assert "WER by its own recognition" in (work.experiment / "report.html").read_text()


def test_a_set_without_transcripts_is_not_judged(work, voice):
    clips = {"wav.scp": {"a": voice(0.3, 1)}}
    work.add("se", ("intelligibility",), clips, clips)
    [note] = work.score(judge=str(DEMO))["se/test"]["notes"]
    assert note == "Intelligibility was skipped: the set has no transcripts."


def test_another_model_of_ones_own_is_refused_as_the_judge(work, voice):
    clips = {"wav.scp": {"a": voice(0.3, 1)}}
    work.add("tts", ("intelligibility",), clips | {"text": {"a": "four"}}, clips)
    with pytest.raises(UserError, match=r"demo: it is no Whisper\. Set score\.judge"):
        work.score(judge=str(DEMO))
