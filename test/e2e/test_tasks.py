"""One model overfits a few examples of every task, and run.sh decodes them back."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import toy
from support import speechlm

from speechlm import SpeechLM, UserError
from speechlm.formats.datadir.tables import read_table

pytestmark = pytest.mark.usefixtures("warm")

# Each starts with its own word, so that a beginning tells which it is.
SENTENCES = ["red green", "green blue white", "blue red red", "white green"]
TEXT_TASKS = ["asr", "st", "st_transcript", "mt", "textlm", "speaker_id"]
SPEECH_TASKS = ["tts", "tts_prompt", "audiolm", "se", "vc"]
NEW_TASK = {"conditions": ["wav.scp"], "targets": ["utt2spk"], "metrics": ["accuracy"]}


@pytest.fixture(scope="module")
def workdir(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks") / "wörk dir"
    script = toy.make_recipe(
        folder,
        folder.parent / "corpus",
        data={
            "mix": [*TEXT_TASKS, *SPEECH_TASKS, "dialogue"],
            "valid_set": "train",
            "test_sets": ["train"],
        },
        tasks={"speaker_id": NEW_TASK, "dialogue": {"metrics": ["wer", "perplexity"]}},
        model={"hidden_size": 64, "heads": 4, "feed_forward_size": 128},
        augment={"condition_dropout": 0.05},
        train={
            "max_steps": 400,
            "tokens_per_step": 400,
            "lr": 0.006,
            "warmup_steps": 20,
            "valid_every": 400,
            "log_every": 100,
        },
        decode={"text": {"beam_size": 3, "nbest": 2}},
    )
    toy.write_set(folder.parent / "corpus" / "train", SENTENCES)
    command = [script, "--corpus", folder.parent / "corpus"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    assert 'hear it say "red green"' in result.stdout
    return folder


def decoded(workdir, task):
    return workdir / "exp" / "default" / "decode" / task / "train"


@pytest.mark.parametrize(
    ("task", "output", "reference"),
    [
        *((task, "text", "text") for task in TEXT_TASKS[:-1]),
        ("st_transcript", "target1_text", "src_text"),
        ("dialogue", "text", "src_text"),
    ],
)
def test_text_comes_back(workdir, task, output, reference):
    expected = read_table(workdir / "data" / "train" / reference)
    assert read_table(decoded(workdir, task) / output) == expected


@pytest.mark.parametrize(
    ("task", "tables"),
    [
        ("se", ["noisy.scp"]),
        ("vc", ["source.scp", "utt2spk"]),
        ("tts_prompt", ["prompt.scp", "text"]),
    ],
)
def test_python_gives_the_speech_that_stage_7_does(workdir, task, tables):
    model, folder = SpeechLM.from_pretrained(workdir / "exp/default/model"), decoded(workdir, task)
    conditions = [read_table(workdir / "data/train" / table)["u0001"] for table in tables]
    written, _ = soundfile.read(folder / read_table(folder / "wav.scp")["u0001"])
    assert model.generate(task, *conditions).output.samples == pytest.approx(written, abs=1e-3)


@pytest.mark.parametrize("task", SPEECH_TASKS)
def test_speech_comes_back_token_for_token(workdir, task):
    folder = decoded(workdir, task)
    generated, ceiling = read_table(folder / "wav.scp"), read_table(folder / "resynthesized.scp")
    assert len(generated) == len(SENTENCES)
    for key, path in generated.items():
        assert (folder / path).read_bytes() == (folder / ceiling[key]).read_bytes()
    assert len({(folder / path).read_bytes() for path in generated.values()}) == len(SENTENCES)


def test_a_task_defined_in_yaml_alone_is_trained_decoded_and_scored(workdir):
    speakers = read_table(workdir / "data" / "train" / "utt2spk")
    assert read_table(decoded(workdir, "speaker_id") / "text") == speakers
    results = json.loads((workdir / "exp" / "default" / "results.json").read_text())
    assert results["speaker_id/train"]["accuracy"] == 100


def test_every_task_gets_its_scores(workdir):
    results = json.loads((workdir / "exp" / "default" / "results.json").read_text())
    assert results["asr/train"]["wer"] == results["dialogue/train"]["wer"] == 0
    assert results["mt/train"]["chrf"] == pytest.approx(100)
    assert results["se/train"]["stoi"] == results["se/train"]["stoi_resynthesized"]
    assert results["vc/train"]["mcd"] == results["vc/train"]["mcd_resynthesized"]
    for task in ("textlm", "audiolm", "dialogue"):
        scores = results[f"{task}/train"]
        assert 1 <= scores["perplexity"] < 2 < scores["unigram_perplexity"]
    assert len(read_table(decoded(workdir, "asr") / "nbest")) == 2 * len(SENTENCES)


@pytest.fixture(scope="module")
def unpacked(workdir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")
    subprocess.run(["tar", "xf", workdir / "exp/default/default.tar.gz", "-C", folder], check=True)
    assert "speechlm transcribe" in (folder / "default" / "README.md").read_text()
    return folder / "default" / "model"


def test_the_model_holds_no_pickle_and_no_outside_path(workdir, unpacked):
    files = [path for path in unpacked.rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors", ".model"}
    assert not any(str(workdir.parent).encode() in path.read_bytes() for path in files)


def test_the_python_interface_runs_every_kind_of_task(workdir, unpacked, tmp_path):
    model, data = SpeechLM.from_pretrained(unpacked), workdir / "data" / "train"
    wavs = list(read_table(data / "wav.scp").values())
    assert model.transcribe(wavs) == SENTENCES
    samples, rate = soundfile.read(wavs[1], dtype="int16")
    assert model.transcribe((np.stack([samples, samples], axis=1), rate)) == SENTENCES[1]

    expected = (decoded(workdir, "tts") / "wav" / "u0001.wav").read_bytes()
    prompt = read_table(data / "prompt.scp")["u0001"]
    for voice in ({"speaker": "bob"}, {"prompt": prompt}, {"speaker": "bob", "guidance": 1.2}):
        model.speak(f"{SENTENCES[1].title()}!", **voice).save(tmp_path / "said.wav")
        assert (tmp_path / "said.wav").read_bytes() == expected
    hot = [
        model.speak("red", temperature=5.0, max_frames=9, seed=seed).samples.tolist()
        for seed in (1, 1, 2)
    ]
    assert hot[0] == hot[1] != hot[2]

    assert model.generate("st_transcript", wavs[0]).outputs == ("rot grün", "red green")
    assert model.generate("textlm", start="green").output == SENTENCES[1]
    assert model.generate("mt", "grün blau weiß", max_frames=1, beam_size=1, nbest=1).cut_off
    turns = [("system", "text", "white"), ("user", "audio", wavs[2])]
    assert model.generate("dialogue", turns).output == SENTENCES[2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.speak("red", speaker="bib"), "'bob'"),
        (lambda model: model.speak("purple"), "nothing like 'purple'"),
        (lambda model: model.speak(" "), "empty"),
        (lambda model: model.speak("red", beam_size=2), "one stream"),
        (lambda model: model.speak("red", temprature=1), "'temperature'"),
        (lambda model: model.generate("sing"), "not trained on sing"),
        (lambda model: model.generate("mt"), "takes 1 input"),
        (lambda model: model.generate("asr", (np.ones(10**6), 8000)), "max_length is 2048"),
    ],
)
def test_a_callers_mistake_is_explained(unpacked, call, message):
    with pytest.raises(UserError, match=message):
        call(SpeechLM.from_pretrained(unpacked))


def test_the_commands_transcribe_and_speak(workdir, unpacked, tmp_path):
    wav = shutil.copy(read_table(workdir / "data" / "train" / "wav.scp")["u0002"], tmp_path)
    heard = speechlm("transcribe", unpacked, tmp_path / "absent.wav", wav)
    assert heard.stdout == f"{tmp_path / 'absent.wav'}\t\n{wav}\t{SENTENCES[2]}\n"
    assert heard.returncode == 2 and "Traceback" not in heard.stderr

    output = tmp_path / "said.wav"
    said = speechlm("speak", unpacked, SENTENCES[0], "--speaker", "ann", "--output", output)
    assert said.returncode == 0, said.stderr
    assert output.read_bytes() == (decoded(workdir, "tts") / "wav" / "u0000.wav").read_bytes()
