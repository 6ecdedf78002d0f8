import numpy as np
import pytest
import torch
from transformers import WhisperForConditionalGeneration, WhisperProcessor

from speechlm.errors import UserError
from speechlm.formats.audio import load_audio_file
from speechlm.scoring.judge import Judge, _spellings

MODEL = "openai/whisper-tiny"
DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


@pytest.fixture(scope="module")
def judge():
    try:
        return Judge(MODEL)
    except UserError as error:
        pytest.skip(str(error))


def test_packed_phrases_score_as_one_pass_for_each_spelling_would(judge, voice):
    clip = voice(0.5, 0, 16_000).astype(np.float32)
    model = WhisperForConditionalGeneration.from_pretrained(MODEL)
    processor = WhisperProcessor.from_pretrained(MODEL)
    features = processor(clip, sampling_rate=16_000, return_tensors="pt").input_features
    processor.tokenizer.set_prefix_tokens("en", "transcribe", predict_timestamps=False)
    expected = []
    with torch.inference_mode():
        encoded = model.get_encoder()(features.to(model.device))
        for spelling in _spellings("seven", "en"):
            tokens = processor.tokenizer(spelling, return_tensors="pt").input_ids.to(model.device)
            logits = model(encoder_outputs=encoded, decoder_input_ids=tokens[:, :-1]).logits[0]
            # The first four tokens are the prompt.
            expected.append(logits.log_softmax(-1)[3:].gather(1, tokens[0, 4:, None]).sum())
    assert {" Seven.", " 7", " seven"} <= set(_spellings("seven", "en"))
    total = torch.stack(expected).logsumexp(0).item()
    assert judge._log_likelihoods(clip, "en", DIGITS)[7] == pytest.approx(total, abs=1e-2)


@pytest.mark.usefixtures("judge")
def test_intelligibility_stands_beside_that_of_real_audio(corpora, work):
    def clip(digit):
        return load_audio_file(corpora / "fsdd" / "recordings" / f"{digit}_jackson_5.wav", 8000)

    real = {"u1": clip(1), "u2": clip(7), "u3": clip(9), "u4": clip(9)}
    texts = {"u1": "ONE", "u2": "seven", "u3": "nine", "u4": "nine"}
    # One wrong word and one that was not generated.
    outputs = {"wav.scp": {"u1": clip(1), "u2": clip(9), "u3": clip(9)}, "resynthesized.scp": real}
    work.add("tts", ("intelligibility",), {"wav.scp": real, "text": texts}, outputs)
    result = work.score(judge=MODEL, judge_choices=DIGITS)["tts/test"]
    scores = [result[f"judge_wer{which}"] for which in ("", "_real", "_resynthesized")]
    assert (scores, result["judge_utterances"]) == ([50, 0, 0], 4)


@pytest.mark.usefixtures("judge")
def test_without_fitting_choices_a_sample_is_transcribed(corpora, work):
    clip = load_audio_file(corpora / "ljspeech/LJSpeech-1.1/wavs/LJ001-0002.wav", 8000)
    clips = dict.fromkeys(["u1", "u2", "u3"], clip)
    texts = dict.fromkeys(clips, "In being comparatively modern, sir.")
    work.add("tts", ("intelligibility",), {"wav.scp": clips, "text": texts}, {"wav.scp": clips})
    # The choices are of no use for this set, and its language is not given.
    result = work.score(judge=MODEL, judge_utterances=2, judge_choices=DIGITS)["tts/test"]
    assert (result["judge"], result["judge_language"]) == (f"{MODEL}, transcribing freely", "en")
    assert (result["judge_wer"], result["judge_utterances"]) == (20, 2)


def test_spelt_letters_count_however_the_judge_writes_them(judge, work, voice, monkeypatch):
    monkeypatch.setattr("speechlm.scoring.judge.Judge", lambda *_: judge)
    monkeypatch.setattr(judge, "_transcribe", lambda clips, _: ["GCD-52."] * len(clips))
    clips = {"u1": voice(0.37, 5)}
    tables = {"wav.scp": clips, "text": {"u1": "G C B FIFTY TWO"}}
    work.add("tts", ("intelligibility",), tables, {"wav.scp": clips})
    result = work.score(judge=MODEL, judge_language="en", judge_spelling=True)["tts/test"]
    assert (result["judge_wer"], result["judge_normalizer"]) == (20, "whisper_english, spelt out")


def test_each_utterance_is_judged_in_its_own_language(judge, work, voice, monkeypatch):
    monkeypatch.setattr("speechlm.scoring.judge.Judge", lambda *_: judge)
    monkeypatch.setattr(judge, "_transcribe", lambda clips, language: [language] * len(clips))
    clips = {"u1": voice(0.3, 1), "u2": voice(0.3, 2)}
    references = {"wav.scp": clips, "text": {"u1": "de", "u2": "fr"}}
    for name, second in {"known": "fr-CA", "unknown": "tw"}.items():
        references["utt2lang"] = {"u1": "German", "u2": second}
        work.add("tts", ("intelligibility",), references, {"wav.scp": clips}, set_name=name)
    results = work.score(judge=MODEL)
    assert results["tts/known"]["judge_wer"] == 0
    assert "judge_wer" not in results["tts/unknown"]
    assert "knows no 'tw'" in results["tts/unknown"]["notes"][0]


@pytest.fixture
def spoken(work, voice):
    clips = {"u1": voice(0.3, 1)}
    references = {"wav.scp": clips, "text": {"u1": "a"}}
    work.add("tts", ("intelligibility",), references, {"wav.scp": clips})
    return work


@pytest.mark.usefixtures("judge")
def test_an_unknown_language_is_refused(spoken):
    with pytest.raises(UserError, match="judge_language"):
        spoken.score(judge=MODEL, judge_language="klingon")


def test_a_folder_without_a_whisper_model_is_refused(spoken, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(UserError, match=r"cannot load the judge .* gpt2"):
        spoken.score(judge=str(tmp_path))
