"""`speechlm evaluate` on untrained models, in this process."""

import contextvars
import csv
import shutil
import sys
import tarfile

import pytest
import toy

from speechlm import SpeechLM, UserError
from speechlm.bin import evaluate as command
from speechlm.formats.datadir.tables import read_rejections, read_table, write_table
from speechlm.stages import s7_decode, s8_score
from speechlm.stages.common import pipeline
from speechlm.stages.s7_decode.shard import ShardDecoder
from speechlm.stages.standalone.evaluate import evaluate
from speechlm.stages.standalone.model import NamedModel
from speechlm.storage import read_json, write_json

TASKS = "asr", "tts", "textlm", "dialogue", "who"
SETTINGS = (
    f"tokenizers.audio_output={toy.CONFIG['tokenizers']['audio_output']}",
    f"data.mix=[{', '.join(TASKS)}]",
    "tasks.who={conditions: [noisy.scp], targets: [utt2spk], metrics: [accuracy]}",
    "decode={text: {max_frames: 3}, audio: {max_frames: 2}}",
)


@pytest.fixture(scope="module", autouse=True)
def small_shards():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(s7_decode, "model_digest", lambda _: "untrained")
        patch.setattr(s7_decode, "SHARD_UTTERANCES", 2)
        yield


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """A run that has been through stage 8."""
    workdir = tmp_path_factory.mktemp("recipe")
    for seed, name in enumerate(["train", "valid", "test"]):
        toy.write_set(workdir / "data" / name, toy.random_sentences(5, seed))
    toy.write_config(workdir / "config.yaml")
    toy.tokenize(workdir, *SETTINGS)
    run = toy.make_run(workdir, *SETTINGS)
    toy.export_untrained(run)
    pipeline.execute(run, 7)
    record = {"format_version": 2, "best_steps": [0], "data": {}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(s8_score, "read_record", lambda _: record)
        s8_score.execute(run)
    return run


@pytest.fixture(scope="module")
def model(recipe):
    return NamedModel.open(str(recipe.experiment / "model"))


@pytest.fixture
def data(recipe, tmp_path):
    return shutil.copytree(recipe.workdir / "data" / "test", tmp_path / "test")


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != "stamp.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def run(model, data, output, *tasks):
    return "\n".join(evaluate(model, data, output, tasks))


def test_an_archive_gets_the_outputs_and_scores_of_stages_7_and_8(recipe, data, tmp_path):
    with tarfile.open(archive := tmp_path / "toy.tar.gz", "w:gz") as tar:
        tar.add(recipe.experiment / "model", "toy/model")
    before, output = files(data), tmp_path / "out"
    run(NamedModel.open(str(archive)), data, output)
    assert files(data) == before

    def outputs(folder):  # A likelihood's line ends with a baseline from the training data.
        return {k: v for k, v in files(folder / "decode").items() if "likelihood" not in k}

    assert outputs(output) == outputs(recipe.experiment)
    theirs, ours = (read_json(one / "results.json") for one in (recipe.experiment, output))
    assert list(ours) == list(theirs) == [f"{task}/test" for task in TASKS]
    for name, result in ours.items():
        assert result.pop("model") == "toy.tar.gz"
        assert str(tmp_path) not in result.pop("command")
        if name == "tts/test":  # Only the recipe has the training clips that voices are judged by.
            [note] = set(result.pop("notes")) - set(theirs[name].get("notes", ()))
            assert "score.speaker_model" in note and "speaker_accuracy" in theirs[name]
        assert result.items() <= theirs[name].items()
        assert {"ci95", "utterances"} <= result.keys()
    assert str(tmp_path) not in (output / "report.html").read_text()


@pytest.mark.parametrize(
    ("marks", "split", "count"),
    [("test test train train train", "train", 3), ("test test dev", "test", 2)],
)
def test_a_set_is_also_what_the_rows_are_marked_for(model, data, tmp_path, marks, split, count):
    keys = list(read_table(data / "text"))
    marked = dict.fromkeys(keys, "dev") | dict(zip(keys, marks.split(), strict=False))
    write_table(data / "utt2split", marked)
    list(evaluate(model, data, tmp_path / "out", ["asr"], split))
    decoded = read_table(tmp_path / "out/decode/asr" / split / "text")
    assert [marked[key] for key in decoded] == [split] * count


def test_the_command_reads_the_columns_that_it_is_told_of(recipe, data, tmp_path, monkeypatch):
    clips, texts = read_table(data / "wav.scp"), read_table(data / "text")
    with (manifest := tmp_path / "odd.csv").open("w") as file:
        rows = [[key, clips[key], texts[key], "wrong"] for key in clips]
        csv.writer(file).writerows([["id", "mic", "said", "text"], *rows])
    words = [recipe.experiment / "model", manifest, "--output", tmp_path / "out", "--task=asr"]
    options = ["--column=audio=mic", "--column", "text=said"]
    monkeypatch.setattr(sys, "argv", ["evaluate", *map(str, words), *options])
    contextvars.copy_context().run(command.main)
    ours, theirs = (
        read_json(one / "results.json") for one in (tmp_path / "out", recipe.experiment)
    )
    assert read_table(tmp_path / "out/data/odd/text") == texts
    assert ours["asr/odd"]["wer"] == theirs["asr/test"]["wer"]
    assert "--column audio=mic --column text=said" in ours["asr/odd"]["command"]


def test_a_published_whisper_reads_a_manifest_and_says_what_its_class_does(
    tiny_models, data, tmp_path
):
    whisper = str(tiny_models / "whisper")
    clips = read_table(data / "wav.scp")
    with (manifest := tmp_path / "my clips.csv").open("w") as file:
        rows = [[key, path, "red"] for key, path in clips.items()]
        csv.writer(file).writerows([["id", "audio", "text"], *rows, ["lost", "lost.wav", "blue"]])
    model = NamedModel.open(whisper, ["decode.text.max_frames=6"], "German", beam_size=2)
    run(model, manifest, output := tmp_path / "out")
    options = {"language": "de", "beam_size": 2, "max_frames": 6}
    said = SpeechLM.from_pretrained(whisper).transcribe(list(clips.values()), **options)
    decoded = output / "decode" / "asr" / "my_clips"
    assert read_table(decoded / "text") == dict(zip(clips, said, strict=True)) | {"lost": ""}
    assert "lost" in [one.id for one in read_rejections(decoded / "listed.tsv")]
    [(name, result)] = read_json(output / "results.json").items()
    assert (name, result["words"]) == ("asr/my_clips", 6)


def test_translations_are_not_scored_against_transcripts(tiny_models, data, tmp_path):
    (data / "src_text").rename(data / "text.translation")
    with pytest.raises(UserError, match="--column text=translation"):
        run(NamedModel.open(str(tiny_models / "whisper")), data, tmp_path / "out", "st")


def test_data_without_references_gets_outputs_and_no_stale_score(recipe, model, data, tmp_path):
    run(model, data, output := tmp_path / "out", "asr")
    for name in "text", "dialogue.jsonl", "utt2spk", "spk2utt":
        (data / name).unlink()
    assert run(model, data, output, "asr", "who").count("no score") == 2
    decoded = "decode/asr/test/text"
    assert read_table(output / decoded) == read_table(recipe.experiment / decoded)
    assert not (output / "results.json").exists()
    with pytest.raises(UserError, match="tts needs text"):
        run(model, data, output, "tts")


def test_the_data_may_be_a_url(recipe, model, data, tmp_path):
    run(model, f"file://{data}", tmp_path / "out", "asr")
    assert files(tmp_path / "out/decode/asr") == files(recipe.experiment / "decode/asr")


def test_it_resumes_and_decodes_again_only_what_has_changed(model, data, tmp_path, monkeypatch):
    run(model, data, tmp_path / "whole", "asr")
    decode, seen, output = ShardDecoder.decode, [], tmp_path / "out"

    def stopped_once(self, ids):
        seen.append(ids[0])
        if seen == ["u0000", "u0002"]:
            raise KeyboardInterrupt
        return decode(self, ids)

    monkeypatch.setattr(ShardDecoder, "decode", stopped_once)
    with pytest.raises(KeyboardInterrupt):
        run(model, data, output, "asr")
    assert not (output / "results.json").exists()
    run(model, data, output, "asr")
    assert seen == ["u0000", "u0002", "u0002", "u0004"]
    assert files(output / "decode") == files(tmp_path / "whole" / "decode")

    write_table(data / "text", dict.fromkeys(read_table(data / "text"), "red"))
    run(model, data, output, "asr")
    assert (len(seen), read_json(output / "results.json")["asr/test"]["words"]) == (4, 5)
    write_table(data / "wav.scp", read_table(data / "noisy.scp"))
    run(model, data, output, "asr")
    assert len(seen) == 7


def test_no_file_of_the_users_is_written_over(recipe, model, data, tmp_path):
    output = tmp_path / "out"
    write_json(output / "results.json", "mine")
    before = files(tmp_path), files(recipe.workdir)
    for refused in data, data / "scores", output, recipe.experiment, recipe.workdir:
        with pytest.raises(UserError, match=r"overlaps|not overwritten"):
            run(model, data, refused, "asr")
    assert (files(tmp_path), files(recipe.workdir)) == before

    (output / "results.json").rename(output / "mine.json")
    run(model, data, output, "asr")
    (output / "RESULTS.md").write_text("my notes")
    with pytest.raises(UserError, match=r"RESULTS\.md was written or edited"):
        run(model, data, output, "who")
    assert read_json(output / "mine.json") == "mine"
    assert (output / "RESULTS.md").read_text() == "my notes"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.lr=1", "trained already"),
        ("beam_size", "not KEY=VALUE"),
        ("decode.text.beam=2", "beam_size"),
        ("tasks.asd.metrics=[cer]", "Did you mean 'asr'"),
        ("decode.precision=fp8", "decode.precision"),
    ],
)
def test_a_wrong_setting_is_refused(model, override, message):
    with pytest.raises(UserError, match=message):
        NamedModel.open(model.name, [override])


def test_null_takes_away_a_tasks_own_search(model):
    own = "decode.tasks.asr={beam_size: 3}"
    assert NamedModel.open(model.name, [own]).config.decode.tasks["asr"].beam_size == 3
    assert not NamedModel.open(model.name, [own, "decode.tasks.asr=null"]).config.decode.tasks
