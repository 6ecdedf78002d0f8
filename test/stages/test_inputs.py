"""Stages 1 to 4: what makes them stale, what they leave alone, and what they keep from training."""

import json
import os
import shutil
from dataclasses import replace

import live
import pytest
import soundfile
import toy
from support import REPO

import speechlm.registry
from speechlm.bin import validate
from speechlm.config import load_config, save_config
from speechlm.errors import UserError
from speechlm.formats.audio.commands import CONSENT_VARIABLE
from speechlm.formats.audio.locations import AudioSource, location_of
from speechlm.formats.datadir import write_data_dir
from speechlm.formats.datadir.tables import read_rejections, read_table, write_table
from speechlm.stages import s2_validate
from speechlm.stages.common import experiment, pipeline, unsayable
from speechlm.stages.common.datasets import (
    list_left_out,
    open_examples,
    tell_of_unused_weights,
    training_data,
)
from speechlm.stages.common.record import begun_config
from speechlm.stages.common.stamps import REVISIONS
from speechlm.stages.s1_prepare.naming import name_sets
from speechlm.storage import staged_dir
from speechlm.tokenizers.types.dmel import DMelConfig

SETS = {
    "train": ["red", "green", "blue", "white", "red red", "blue green"],
    "valid": ["green green"],
    "test": ["white red", "blue blue"],
}


@pytest.fixture
def workdir(tmp_path):
    for name, sentences in SETS.items():
        toy.write_set(tmp_path / "data" / name, sentences)
    toy.write_config(tmp_path / "config.yaml")
    return tmp_path


def workspace_of(workdir, *overrides):
    return toy.make_run(workdir, *overrides).workspace()


def trained_on(workdir, *overrides):
    workspace = workspace_of(workdir, *overrides)
    examples = open_examples(workspace, workspace.train[0])
    return {examples.id(number) for number in range(len(examples))}


def begin(workdir, *overrides):
    """An experiment as far as its first checkpoint."""
    toy.tokenize(workdir, *overrides)
    run = toy.make_run(workdir, *overrides)
    experiment.begin(run.workspace(), run.experiment)
    (run.experiment / "checkpoints/step_1").mkdir(parents=True)
    return run


def change_default(monkeypatch, section, name, value):
    monkeypatch.setitem(section.__init__.__kwdefaults__, name, value)
    monkeypatch.setattr(section.__dataclass_fields__[name], "default", value)


def test_a_set_that_becomes_a_test_set_is_not_said_to_have_changed(workdir):
    pipeline.execute(toy.make_run(workdir), 2)
    problem = s2_validate.problem(toy.make_run(workdir, "data.test_sets=[test, valid]"))
    assert problem == f"{workdir}/data/valid was checked before it was a test set"


def test_a_changed_default_gives_new_tokens_but_not_to_a_begun_experiment(workdir, monkeypatch):
    run = begin(workdir)
    before = run.workspace().tokenizer_dir("audio")
    change_default(monkeypatch, DMelConfig, "levels", 8)
    new = toy.make_run(workdir, experiment=workdir / "exp/new")
    assert new.config.tokenizers["audio"].levels == 8
    assert "audio tokenizer" in pipeline.module(3).problem(new)

    kept = load_config(workdir / "config.yaml", begun=lambda: begun_config(run.experiment))
    assert kept.tokenizers["audio"].levels == 16
    again = replace(run, config=kept)
    pipeline.check_earlier(again, 5, start=2)
    experiment.check_identity(again.workspace(), run.experiment)
    assert again.workspace().tokenizer_dir("audio") == before


@pytest.mark.parametrize(
    "setting", ["train.eps=1e-6", "model.lora={}", "model.lora.rank=8", "data.mix.0.weight=2"]
)
def test_a_setting_that_is_no_longer_given_is_not_kept(workdir, setting):
    run = begin(workdir, setting)
    config = load_config(workdir / "config.yaml", begun=lambda: begun_config(run.experiment))
    with pytest.raises(UserError, match=setting.split(".")[1].partition("=")[0]):
        experiment.check_identity(replace(run, config=config).workspace(), run.experiment)


@pytest.mark.parametrize("stage", ["validate", "train_tokenizers", "tokenize"])
def test_a_mended_stage_is_stale_but_not_for_a_begun_experiment(workdir, monkeypatch, stage):
    run, number = begin(workdir), pipeline.STAGES.index(stage) + 1
    monkeypatch.setitem(REVISIONS, stage, REVISIONS[stage] + 1)
    assert pipeline.module(number).problem(replace(run, experiment=workdir / "exp/new"))
    pipeline.check_earlier(run, 4, start=2)
    experiment.check_identity(run.workspace(), run.experiment)


SPEAKER_ID = "tasks.who={conditions: [wav.scp], targets: [utt2spk]}", "data.mix=[who]"


def set_speakers(folder, name_of):
    write_table(folder / "utt2spk", {key: name_of(key) for key in read_table(folder / "text")})
    (folder / "spk2utt").unlink(missing_ok=True)


@pytest.mark.parametrize("name", ["valid", "test"])
@pytest.mark.parametrize("task", [["data.mix=[tts]"], SPEAKER_ID])
def test_a_task_that_names_speakers_needs_some_that_it_has_learnt(workdir, name, task):
    set_speakers(workdir / "data" / name, lambda _: "eve")
    pipeline.execute(toy.make_run(workdir), 2)
    with pytest.raises(UserError, match=f"no value of .*{name}/utt2spk, .* --share-speakers"):
        pipeline.execute(toy.make_run(workdir, *task), 2)


def test_a_classifier_needs_a_class_that_it_has_learnt(workdir):
    for name in SETS:
        ids = read_table(workdir / "data" / name / "text")
        write_table(workdir / "data" / name / "utt2accent", dict.fromkeys(ids, name))
    task = "tasks.who={conditions: [wav.scp], targets: [utt2accent]}", "data.mix=[who]"
    with pytest.raises(UserError, match="valid/utt2accent, such as 'valid', is in the training"):
        pipeline.execute(toy.make_run(workdir, *task), 2)


def test_transcripts_are_not_learnt_as_translations(workdir):
    for name in SETS:
        (workdir / "data" / name / "src_text").rename(workdir / "data" / name / "text.translation")
    with pytest.raises(UserError, match=r"train has text\.translation, .*text=translation`"):
        pipeline.execute(toy.make_run(workdir, "data.mix=[st]"), 2)
    run = toy.make_run(workdir, "data.mix=[asr, st]", "tasks.st.targets=[text.translation]")
    assert s2_validate.is_up_to_date(run)


def test_a_further_test_set_may_have_only_new_speakers(workdir):
    shutil.copytree(workdir / "data/test", workdir / "data/other")
    set_speakers(workdir / "data/other", lambda _: "eve")
    run = toy.make_run(workdir, "data.mix=[tts]", "data.test_sets=[other, test]")
    pipeline.execute(run, 2)
    assert s2_validate.is_up_to_date(run)


def test_speakers_cannot_be_identified_where_none_is_named(workdir):
    for name in SETS:
        set_speakers(workdir / "data" / name, str)
    with pytest.raises(UserError, match="utt2spk names no speakers, which the task who"):
        pipeline.execute(toy.make_run(workdir, *SPEAKER_ID), 2)


def test_an_earlier_releases_experiment_keeps_a_label_for_each_unknown_speaker(
    workdir, monkeypatch
):
    def labels(run):
        pipeline.execute(run, 3)
        return json.loads((run.workspace().tokenizer_dir("label") / "labels.json").read_text())

    ids = sorted(read_table(workdir / "data/train/text"))
    set_speakers(workdir / "data/train", str)
    with monkeypatch.context() as patch:
        patch.setitem(REVISIONS, "train", 1)
        patch.setattr(s2_validate, "require_seen_labels", bool)
        run = begin(workdir, "data.mix=[tts]")
    assert labels(replace(run, experiment=workdir / "exp/new")) == ["unknown_speaker"]
    assert labels(run) == ids
    shutil.rmtree(workdir / "dump/tokenizers")
    assert labels(run) == ids and s2_validate.is_up_to_date(run)
    experiment.check_identity(run.workspace(), run.experiment)


def test_a_begun_experiments_lost_tokenizer_is_made_from_the_data_it_began_with(
    workdir, monkeypatch
):
    run = begin(workdir)
    folder = run.workspace().tokenizer_dir("text")
    before = (folder / "sentencepiece.model").read_bytes()

    # A mended stage 2 makes other transcripts of the same data/.
    toy.write_set(other := workdir / "mended/train", ["red"] * 6)
    validate_dir = s2_validate.validate_dir

    def mended(source, *arguments, **options):
        return validate_dir(other if source.name == "train" else source, *arguments, **options)

    monkeypatch.setattr(s2_validate, "validate_dir", mended)
    monkeypatch.setitem(REVISIONS, "validate", REVISIONS["validate"] + 1)
    pipeline.execute(run, 2)
    assert set(read_table(workdir / "dump/train/text").values()) == {"red"}

    shutil.rmtree(folder)
    pipeline.execute(run, 3)
    assert (folder / "sentencepiece.model").read_bytes() == before
    experiment.check_identity(run.workspace(), run.experiment)


@pytest.mark.parametrize(
    "pattern",
    [
        "train/wav.scp",
        "test/text",
        "train/stamp.json",
        "tokenizers/audio-*/tables.safetensors",
        "tokenizers/text-*/tokenizer.json",
        "tokenizers/text-*/stamp.json",
        "examples/train/asr-*/lengths.npy",
    ],
)
def test_a_damaged_file_of_ours_is_made_again(workdir, pattern):
    toy.tokenize(workdir)
    trained_on(workdir)
    [path] = workdir.glob(f"dump/{pattern}")
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    if not pattern.startswith("examples"):
        with pytest.raises(UserError, match="Run stage"):
            pipeline.check_earlier(toy.make_run(workdir), 5, start=2)
    toy.tokenize(workdir)
    assert len(trained_on(workdir)) == 6
    assert len(path.read_bytes()) == len(whole)


@pytest.mark.parametrize("is_checked", [False, True])
def test_another_tools_file_in_dump_stops_stage_2(workdir, is_checked):
    if is_checked:
        toy.tokenize(workdir)
        toy.write_set(workdir / "data/train", ["red", "green"])
    (workdir / "dump/train").mkdir(parents=True, exist_ok=True)
    (workdir / "dump/train/feats.ark").write_text("mine")
    with pytest.raises(UserError, match=r"feats\.ark was not written by speechlm"):
        toy.tokenize(workdir)
    assert (workdir / "dump/train/feats.ark").read_text() == "mine"


@pytest.mark.parametrize("name", ["config.yaml", "model/my_weights.pth", "results.json"])
def test_a_users_file_in_the_experiment_stops_training(workdir, name):
    toy.tokenize(workdir)
    run = toy.make_run(workdir)
    (run.experiment / name).parent.mkdir(parents=True, exist_ok=True)
    (run.experiment / name).write_text("mine")
    with pytest.raises(UserError, match="was not written by speechlm"):
        experiment.begin(run.workspace(), run.experiment)
    assert (run.experiment / name).read_text() == "mine"


def from_corpus(workdir, corpus, *overrides):
    run = toy.make_run(workdir, *overrides)
    return replace(run, recipe=REPO / "egs/TEMPLATE", corpus=corpus)


@pytest.mark.parametrize("corpus", ["data/train", "data/train/wav.scp", "data", "."])
def test_a_corpus_that_stage_1_would_overwrite_is_refused(workdir, corpus):
    toy.write_set(workdir / "data/train", toy.random_sentences(30, seed=0))
    before = {path: path.read_bytes() for path in workdir.glob("data/train/*")}
    with pytest.raises(UserError, match=r"overlaps the source|failed with status 2"):
        pipeline.execute(from_corpus(workdir, (workdir / corpus).resolve()), 1)
    assert {path: path.read_bytes() for path in workdir.glob("data/train/*")} == before


def test_tables_made_by_hand_are_not_replaced_from_another_corpus(workdir):
    toy.write_set(workdir / "corpus/all", toy.random_sentences(30, seed=0))
    with pytest.raises(UserError, match=r"was not written by stage 1.*--stage 2"):
        pipeline.execute(from_corpus(workdir, workdir / "corpus/all"), 1)
    assert list(read_table(workdir / "data/train/text").values()) == SETS["train"]


def test_a_complete_data_folder_needs_no_corpus(workdir):
    run = from_corpus(workdir, None)
    assert pipeline.up_to_date_until(run, 1) == 1
    shutil.move(workdir / "data/valid", workdir / "valid")
    with pytest.raises(UserError, match="failed with status 2"):
        pipeline.execute(run, 1)
    shutil.move(workdir / "valid", workdir / "data/valid")
    assert pipeline.execute(run, 1) == 0
    (workdir / "data/.partial").mkdir()  # A run was killed while it moved the tables in.
    assert pipeline.up_to_date_until(run, 1) == 0


def test_the_tables_beside_a_wav_scp_are_inputs_of_stage_1(tmp_path):
    toy.write_set(source := tmp_path / "corpus/all", toy.random_sentences(30, seed=0))
    toy.write_config(tmp_path / "work/config.yaml")
    run = from_corpus(tmp_path / "work", source / "wav.scp")
    pipeline.execute(run, 1)
    assert pipeline.module(1).problem(run) is None
    write_table(source / "text", dict.fromkeys(read_table(source / "text"), "purple"))
    assert pipeline.module(1).problem(run)
    pipeline.execute(run, 1)
    assert set(read_table(tmp_path / "work/data/train/text").values()) == {"purple"}
    write_table(source / "utt2lang", dict.fromkeys(read_table(source / "text"), "en"))
    assert pipeline.module(1).problem(run)

    source.rename(tmp_path / "gone")  # data/ is still of use, unless --corpus names what is gone.
    assert pipeline.module(1).problem(run)
    assert pipeline.module(1).problem(replace(run, corpus=None)) is None


@pytest.mark.parametrize("name", ["testing_list.txt", "splits/test.lst"])
def test_a_new_list_beside_a_named_manifest_is_an_input_of_stage_1(tmp_path, name):
    toy.write_set(source := tmp_path / "corpus/all", toy.random_sentences(30, seed=0))
    toy.write_config(tmp_path / "work/config.yaml")
    run = from_corpus(tmp_path / "work", source / "wav.scp")
    pipeline.execute(run, 1)
    held_out = sorted(read_table(tmp_path / "work/data/train/text"))[:2]
    (source / name).parent.mkdir(exist_ok=True)
    (source / name).write_text("\n".join(held_out))
    assert pipeline.module(1).problem(run)
    pipeline.execute(run, 1)
    assert sorted(read_table(tmp_path / "work/data/test/text")) == held_out


def test_replaced_weights_are_noticed_and_moved_ones_are_not(workdir, tiny_models):
    source = shutil.copytree(tiny_models / "llama", workdir / "my_lm")
    (workdir / "config.yaml").write_text("model: {pretrained: my_lm}")
    run = begin(workdir)
    assert run.config.model.pretrained == str(source)

    moved = shutil.copytree(source, workdir / "moved", copy_function=shutil.copy)
    elsewhere = toy.make_run(workdir, f"model.pretrained={moved}")
    experiment.check_identity(elsewhere.workspace(), run.experiment)

    weights = (source / "model.safetensors").read_bytes()
    (source / "model.safetensors").write_bytes(weights[:-4] + b"\0\0\0\x40")
    assert pipeline.module(3).problem(run)
    toy.tokenize(workdir)
    with pytest.raises(UserError, match=r"the files at model\.pretrained .* have changed"):
        experiment.check_identity(run.workspace(), run.experiment)


PLUGIN = """
import speechlm
from speechlm.registry import {registry}

@speechlm.register("{name}")
class Mine({registry}["{base}"]):
    pass
"""


@pytest.mark.parametrize(
    ("registry", "base", "key"),
    [("TOKENIZERS", "dmel", "tokenizers.audio.type"), ("FAMILIES", "causal_lm", "model.family")],
)
def test_a_plugin_is_known_by_its_code(workdir, monkeypatch, registry, base, key):
    known = getattr(speechlm.registry, registry)

    def load(file_name, more=""):
        """As a new process would."""
        (path := workdir / file_name).write_text(
            PLUGIN.format(registry=registry, name="mine", base=base) + more
        )
        monkeypatch.setitem(known.registered, "mine", None)
        return f"plugins=[{path}]", f"{key}=mine"

    def tokens():
        return set(workdir.glob("dump/tokens/train/wav.scp-*"))

    run = begin(workdir, *load("first.py"))
    before = tokens()
    moved = load("moved.py")
    toy.tokenize(workdir, *moved)
    experiment.check_identity(workspace_of(workdir, *moved), run.experiment)
    assert tokens() == before

    changed = load("changed.py", "    VERSION = 2")
    toy.tokenize(workdir, *changed)
    assert len(tokens()) == (2 if registry == "TOKENIZERS" else 1)
    with pytest.raises(UserError, match=r"code of the \w+ mine \(.*changed\.py\) has changed"):
        experiment.check_identity(workspace_of(workdir, *changed), run.experiment)


def audio_tokens(workdir):
    toy.tokenize(workdir)
    [folder] = workdir.glob("dump/tokens/train/wav.scp-*")
    return folder.name, [path.read_bytes() for path in sorted(folder.rglob("tokens.bin"))]


def test_relative_audio_starts_at_the_work_folder_wherever_that_is(tmp_path, monkeypatch):
    work, decoy = tmp_path / "work", tmp_path / "decoy"
    for name, sentences in SETS.items():
        toy.write_set(work / "data" / name, sentences)
    toy.write_config(work / "config.yaml")
    expected = audio_tokens(work)
    shutil.rmtree(work / "dump")

    clips = read_table(work / "data/train/wav.scp")
    decoy.mkdir()
    for key, name in ("u0000", "plain.wav"), ("u0001", "piped.wav"), ("u0002", "bare"):
        os.rename(clips[key], work / name)
        shutil.copy(clips["u0005"], decoy / name)
    relative = {"u0000": "plain.wav", "u0001": "cat piped.wav |", "u0002": "cat bare |"}
    write_table(work / "data/train/wav.scp", clips | relative)
    monkeypatch.chdir(decoy)
    monkeypatch.setenv(CONSENT_VARIABLE, "1")
    assert audio_tokens(work) == expected

    moved = shutil.copytree(work, tmp_path / "moved", ignore=shutil.ignore_patterns("tokens"))
    for name in "plain.wav", "piped.wav", "bare":
        (work / name).unlink()
    assert audio_tokens(moved) == expected


def test_a_codecs_folder_is_found_beside_the_config(tmp_path):
    (tmp_path / "my_codec").mkdir()
    (tmp_path / "c.yaml").write_text("tokenizers: {audio: {type: codec, model: my_codec}}")
    assert load_config(tmp_path / "c.yaml").tokenizers["audio"].model == str(tmp_path / "my_codec")


def test_audio_that_is_also_held_out_is_listed_and_not_trained_on(workdir):
    clips = read_table(workdir / "data/train/wav.scp")
    for name, key in (("test", "u0004"), ("valid", "u0001")):  # As FLAC, under another name.
        twin = workdir / f"{name} twin.flac"
        soundfile.write(twin, *soundfile.read(clips[key], dtype="int16"))
        table = workdir / "data" / name / "wav.scp"
        write_table(table, read_table(table) | {"u0000": str(twin)})
    text = workdir / "data/train/text"
    write_table(text, read_table(text) | {"u0004": "secret"})
    toy.tokenize(workdir)
    listed = {r.id: r.reason for r in read_rejections(workdir / "dump/train/rejected.tsv")}
    assert listed.keys() == {"u0001", "u0004"} and "test/u0000" in listed["u0004"]
    assert trained_on(workdir) == clips.keys() - listed.keys()
    workspace = workspace_of(workdir)
    assert b"secret" not in (workspace.tokenizer_dir("text") / "sentencepiece.model").read_bytes()
    counts = workspace.leaks(workspace.test[0])
    assert counts == {"is_training_set": False, "left_out_of_training": 1, "seen_in_training": 0}


@pytest.mark.parametrize("corpus", ["", "mine"])
@pytest.mark.parametrize("copy", ["sp0.9-{}", "{}_sp1.1", "rev1-{}"])
def test_a_perturbed_copy_of_a_held_out_utterance_is_not_trained_on(tmp_path, copy, corpus):
    """Each set counts anew, and each clip has samples of its own."""
    texts = {
        "train": {"1": "red", "2": "blue", copy.format(2): "blue", copy.format(3): "green"},
        "valid": {"1": "red", "2": "white"},
        "test": {"3": "green"},
    }
    takes = iter(range(7))
    for name, own in texts.items():
        clips = {key: str(tmp_path / f"{name}-{key}.wav") for key in own}
        for key, clip in clips.items():
            soundfile.write(clip, toy.say([own[key]], "ann", take=next(takes)), toy.RATE)
        tables = {"wav.scp": clips, "text": own}
        if name == "train" and copy.startswith("rev"):
            tables["utt2uniq"] = {key: key[-1] for key in own}
        write_data_dir(tmp_path / "data" / name, tables)
    if corpus:
        name_sets(tmp_path / "data", corpus, None)
        for name in texts:
            (tmp_path / f"data/{corpus}_{name}").rename(tmp_path / "data" / name)
    toy.write_config(tmp_path / "config.yaml")
    toy.tokenize(tmp_path)
    prefix = corpus and f"{corpus}-"
    assert trained_on(tmp_path) == {prefix + key for key in ("1", "2", copy.format(2))}
    (row,) = read_rejections(tmp_path / "dump/train/rejected.tsv")
    assert (row.id, row.reason.split()[-1]) == (prefix + copy.format(3), f"(test/{prefix}3)")


def test_held_out_clean_speech_is_no_target_under_another_noise(workdir):
    for name in SETS:  # As in Lhotse, where a cut's own recording is the noisy one.
        (workdir / "data" / name / "wav.scp").rename(workdir / "data" / name / "clean.scp")
        (workdir / "data" / name / "noisy.scp").rename(workdir / "data" / name / "wav.scp")
    train, test = (read_table(workdir / "data" / name / "clean.scp") for name in ("train", "test"))
    write_table(workdir / "data/train/clean.scp", dict(train) | {"u0001": test["u0000"]})
    task = "tasks.se={conditions: [wav.scp], targets: [clean.scp]}"
    toy.tokenize(workdir, task, "data.mix=[se]")
    assert listed(workdir, "train") == ["u0001"]


def test_a_held_out_conversation_is_kept_from_the_tokenizer_too(workdir):
    twin = {
        "example_id": "a#1",
        "messages": [["user", "text", "secret"], ["assistant", "text", "x"]],
    }
    for name, folder in (("train", workdir / "data/train"), ("test", workdir / "data/chat")):
        toy.write_set(workdir / name, SETS[name])
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        lines = (workdir / name / "dialogue.jsonl").read_text()
        (folder / "dialogue.jsonl").write_text(f"{lines}{json.dumps(twin)}\n")
    toy.tokenize(workdir, settings := "data={mix: [dialogue], test_sets: [chat]}")
    assert listed(workdir, "train") == ["a#1"] and len(trained_on(workdir, settings)) == 6
    model = (
        workspace_of(workdir, settings).tokenizer_dir("text") / "sentencepiece.model"
    ).read_bytes()
    assert b"white" in model and b"secret" not in model


def test_another_question_about_a_held_out_clip_is_not_trained_on(workdir):
    held_out = read_table(workdir / "data/test/wav.scp")["u0000"]
    own = read_table(workdir / "data/train/wav.scp")["u0000"]
    with (workdir / "data/train/dialogue.jsonl").open("a") as file:
        for key, clips in ("same", [held_out]), ("pair", [own, held_out]), ("own", [own, own]):
            turns = [*(["user", "audio", clip] for clip in clips), ["assistant", "text", "red"]]
            file.write(json.dumps({"example_id": key, "messages": turns}) + "\n")
    for path in (workdir / "data/train").iterdir():
        if path.name != "dialogue.jsonl":
            path.unlink()
    toy.tokenize(workdir, settings := "data.mix=[dialogue]")
    assert listed(workdir, "train") == ["pair", "same"] and "own" in trained_on(workdir, settings)


def test_conversations_may_all_share_a_voice_but_not_the_clip_that_is_asked_about(workdir):
    voice, *clips = list(read_table(workdir / "data/train/wav.scp").values())[:4]
    sets = {
        "chat": {"new": [voice, clips[0]], "alone": [clips[1]], "same": [clips[1], voice]},
        "held": {"asked": [voice, clips[1]]},
    }
    for name, rows in sets.items():
        (workdir / "data" / name).mkdir()
        with (workdir / "data" / name / "dialogue.jsonl").open("w") as file:
            for key, own in rows.items():
                turns = [*(["user", "audio", clip] for clip in own), ["assistant", "text", "red"]]
                file.write(json.dumps({"example_id": key, "messages": turns}) + "\n")
    entry = "task: dialogue, train_set: chat, valid_set: held, test_sets: [held]"
    toy.tokenize(workdir, f"data.mix=[{{{entry}}}]")
    assert listed(workdir, "chat") == ["alone", "same"]


def test_a_question_about_a_part_of_a_held_out_clip_is_not_trained_on(workdir):
    held_out = read_table(workdir / "data/test/wav.scp")["u0000"]
    own = read_table(workdir / "data/train/wav.scp")["u0000"]
    parts = {"part": held_out, "own": own, "run": f"/bin/touch {workdir}/ran |"}
    (workdir / "data/chat").mkdir()
    with (workdir / "data/chat/dialogue.jsonl").open("w") as file:
        for key, clip in parts.items():
            turn = ["user", "audio", location_of(AudioSource(clip, 0.01, 0.1))]
            row = {"example_id": key, "messages": [turn, ["assistant", "text", "red"]]}
            file.write(json.dumps(row) + "\n")
    toy.tokenize(workdir, "data.mix=[asr, {task: dialogue, train_set: chat}]")
    assert listed(workdir, "chat") == ["part", "run"] and not (workdir / "ran").exists()


def test_the_clip_of_a_held_out_conversation_is_not_trained_on_in_another_task(workdir):
    clip = read_table(workdir / "data/train/wav.scp")["u0004"]
    row = {"example_id": "c", "messages": [["user", "audio", clip], ["assistant", "text", "red"]]}
    (workdir / "data/chat").mkdir()
    (workdir / "data/chat/dialogue.jsonl").write_text(json.dumps(row))
    toy.tokenize(workdir, settings := "data.mix=[asr, {task: dialogue, test_sets: [chat]}]")
    workspace = workspace_of(workdir, settings)
    assert [workspace.left_out(use) for use in workspace.train] == [{"u0004"}] * 2


def test_the_experiment_lists_what_its_last_start_left_out(workdir):
    toy.write_set(workdir / "data/valid", ["green green", "red"])
    toy.tokenize(workdir)
    whole = training_data(workspace_of(workdir))
    limit = int(whole.train[0].examples.lengths[0])  # That of one word.
    list_left_out(training_data(workspace_of(workdir, f"model.max_length={limit}")), workdir)
    assert [(row.id, row.file) for row in read_rejections(workdir / "rejected.tsv")] == [
        ("u0000", "asr/valid text"),
        ("u0004", "asr/train text"),
        ("u0005", "asr/train text"),
    ]
    list_left_out(whole, workdir)
    assert not (workdir / "rejected.tsv").exists()


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.mix=[asr, asr]", "one task twice"),
        ("data.mix=[asr, {task: mt, weight: 0}]", "mt is evaluated but never trained"),
        ("data.corpora.a.valid_set=null", "none of data.corpora has a valid_set"),
        ("data.test_sets=[tokens]", "cannot be called 'tokens'"),
        ("tasks.asr.conditions=[noise.scp]", "has no noise.scp.*'noisy.scp'"),
        ("train.stream_weights.text=[1, 1]", "has 2 weight.*: 1 for text"),
    ],
)
def test_a_config_that_does_not_fit_its_sets_is_refused(workdir, setting, message):
    with pytest.raises(UserError, match=message):
        toy.tokenize(workdir, setting)
        training_data(workspace_of(workdir, setting))


@pytest.mark.parametrize("name", ["audio", "text"])
def test_stream_weights_that_have_no_effect_are_named(workdir, caplog, name):
    toy.tokenize(workdir)
    workspace = workspace_of(workdir, f"train.stream_weights.{name}=[2]")
    tell_of_unused_weights(workspace.config, training_data(workspace))
    assert (f"stream_weights.{name} has no effect" in caplog.text) == (name == "audio")


def spoil(workdir, name, key):
    text = workdir / "data" / name / "text"
    write_table(text, read_table(text) | {key: "red " * 20})


def listed(workdir, name):
    return [row.id for row in read_rejections(workdir / "dump" / name / "rejected.tsv")]


@pytest.mark.parametrize(
    ("task", "is_checked"),
    [
        ("{conditions: [wav.scp], targets: [text], metrics: [cer]}", True),
        ("{conditions: [text], targets: [wav.scp], paced: true}", True),
        ("{conditions: [wav.scp], targets: [text], verbatim: true}", True),
        ("{conditions: [wav.scp], targets: [text], metrics: [bleu, wer]}", False),
        ("{conditions: [wav.scp], targets: [text]}", False),
        ("{conditions: [text], targets: [wav.scp], metrics: [mcd]}", False),
        ("{conditions: [wav.scp], targets: [text], metrics: [wer], verbatim: false}", False),
    ],
)
def test_an_unsayable_transcript_is_listed_where_the_audio_should_say_it(workdir, task, is_checked):
    spoil(workdir, "train", "u0004")
    spoil(workdir, "test", "u0001")
    pipeline.execute(toy.make_run(workdir), 2)  # What recognition has listed does not stay.
    toy.tokenize(workdir, *(settings := (f"tasks.own={task}", "data.mix=[own]")))
    assert listed(workdir, "train") + listed(workdir, "test") == ["u0004", "u0001"] * is_checked
    assert len(trained_on(workdir, *settings)) == 6 - is_checked
    assert len(read_table(workdir / "dump/test/text")) == 2


def test_a_set_of_unsayable_transcripts_stops(workdir):
    for key in read_table(workdir / "data/train/text"):
        spoil(workdir, "train", key)
    with pytest.raises(UserError, match=r"nothing to train on.*tasks.asr.verbatim: false"):
        pipeline.execute(toy.make_run(workdir), 2)


def test_a_models_tags_in_data_made_by_hand_are_learnt_only_if_asked_for(workdir):
    text = workdir / "data/train/text"
    write_table(text, {key: f"<eng><asr> {words}" for key, words in read_table(text).items()})
    with pytest.raises(UserError, match=r"train/text has a model's tags.*asr.verbatim: false"):
        pipeline.execute(toy.make_run(workdir), 2)
    toy.tokenize(workdir, setting := "tasks.asr.verbatim=false")
    assert len(trained_on(workdir, setting)) == 6


def test_validate_checks_transcripts_against_their_time_when_asked(workdir, monkeypatch, capsys):
    spoil(workdir, "train", "u0004")
    for options, ids in ([], []), (["--verbatim"], ["u0004"]):
        monkeypatch.setattr(
            "sys.argv", ["validate", str(workdir / "data/train"), "--json", *options]
        )
        validate.main()
        report = json.loads(capsys.readouterr().out)
        assert [row["id"] for row in report["rejected"]] == ids
        assert report["utterances"] == 6 - len(ids)


def test_a_begun_experiment_keeps_the_unsayable_transcript_that_it_began_with(workdir, monkeypatch):
    spoil(workdir, "train", "u0004")
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(unsayable, "MOST_LETTERS_A_SECOND", 1e9)
        run = begin(workdir)
    toy.tokenize(workdir)
    experiment.check_identity(run.workspace(), run.experiment)
    assert "u0004" in trained_on(workdir) and listed(workdir, "train") == []
    shutil.rmtree(run.experiment)
    toy.tokenize(workdir)
    assert "u0004" not in trained_on(workdir)


@pytest.mark.parametrize(
    ("sentence", "seconds"),
    [  # Each in the time of a very fast speaker.
        ("the quick brown fox jumps over the lazy dog ", 1.3),
        ("A B C D E F G H I J ", 1.2),
        ("今天天气很好我们去公园散步", 1.3),
        ("今 天 天 气 很 好 我 们 去 公 园 散 步 ", 1.3),
        ("きょうはいいてんきですね", 0.9),
        ("오늘 날씨가 정말 좋네요 ", 1.0),
        ("วันนี้อากาศดีมากเราไปเดินเล่นกัน", 1.1),
        ("आज मौसम बहुत अच्छा है ", 0.8),
        ("<unk> [background noise] yes!!!!!!!!!!!! ", 0.15),
    ],
)
def test_the_limit_is_far_from_speech_in_any_script(sentence, seconds):
    assert 10 * seconds / 4 < unsayable.least_seconds(10 * sentence) < 10 * seconds


def test_a_training_set_named_for_testing_is_trained_on_and_counted(workdir):
    settings = "data.valid_set=train", "data.test_sets=[train]"
    toy.tokenize(workdir, *settings)
    workspace = workspace_of(workdir, *settings)
    assert len(trained_on(workdir, *settings)) == 6
    assert workspace.leaks(workspace.test[0])["seen_in_training"] == 6


def test_a_test_set_that_is_a_copy_of_the_training_set_stops(workdir):
    shutil.copytree(workdir / "data/train", workdir / "data/test", dirs_exist_ok=True)
    with pytest.raises(UserError, match="nothing to train on"):
        toy.tokenize(workdir)


def test_a_text_pair_is_left_out_only_if_both_sides_are_held_out(tmp_path):
    pairs = {
        "train": [("ja", "yes"), ("Nein", "no"), ("gut", "good"), ("so", "well"), ("cat", "katze")],
        "valid": [("gut", "well")],
        "test": [("nein", "no"), ("katze", "cat")],
    }
    for name, rows in pairs.items():
        columns = zip(("src_text", "text"), zip(*rows, strict=True), strict=True)
        tables = {table: {f"p{n}": v for n, v in enumerate(values)} for table, values in columns}
        write_data_dir(tmp_path / "data" / name, tables)
    toy.write_config(tmp_path / "config.yaml", data={"mix": ["mt"]})
    toy.tokenize(tmp_path)
    assert trained_on(tmp_path) == {"p0", "p2", "p3"}


def test_segments_are_held_out_by_their_times_and_channel(workdir):
    samples = toy.say(["red", "green", "blue", "white"] * 5, "ann")
    soundfile.write(call := workdir / "call.wav", [[x, -x / 2] for x in samples], toy.RATE)
    times = {
        "train": {"before": "0 1.05 0", "inside": "1.2 1.6 0", "other": "1 2 1", "mix": "1 2"},
        "test": {"held": "1 2 0"},
    }
    for name, spans in times.items():
        shutil.rmtree(workdir / "data" / name)
        tables = {"wav.scp": {"call": str(call)}, "text": dict.fromkeys(spans, "red")}
        tables["segments"] = {key: f"call {span}" for key, span in spans.items()}
        write_data_dir(workdir / "data" / name, tables)
    toy.tokenize(workdir)
    assert trained_on(workdir) == {"before", "other"}


def test_a_new_test_set_changes_nothing_that_has_been_trained(workdir):
    run = begin(workdir)
    toy.write_set(workdir / "data/new", ["red", "white white"])
    table, trained = workdir / "data/new/wav.scp", read_table(workdir / "data/train/wav.scp")
    write_table(table, read_table(table) | {"u0000": trained["u0000"]})
    toy.tokenize(workdir, "data.test_sets=[new]")
    workspace = workspace_of(workdir, "data.test_sets=[new]")
    experiment.check_identity(workspace, run.experiment)
    counts = workspace.leaks(workspace.test[0])
    assert counts == {"is_training_set": False, "left_out_of_training": 0, "seen_in_training": 1}


def test_test_sets_that_are_asked_for_join_those_that_the_mix_names(workdir):
    mix = [{"task": task, "test_sets": ["test"]} for task in ("asr", "mt")]
    toy.write_config(workdir / "config.yaml", data={"mix": mix})
    toy.write_set(workdir / "data/new", ["red"])
    (workdir / "data/new/src_text").unlink()
    uses = workspace_of(workdir, "data.test_sets=[new]").test
    assert [use.name for use in uses] == ["asr/test", "mt/test", "asr/new"]
    with pytest.raises(UserError, match="would change nothing"):
        toy.make_run(workdir, "data.mix=[{task: asr, train_set: a}]", "data.train_set=b")


def test_a_language_that_whisper_lacks_is_named_at_stage_2(workdir, tiny_models):
    model = {"family": "whisper", "pretrained": str(tiny_models / "whisper")}
    (workdir / "config.yaml").write_text(json.dumps({"model": model}))
    write_table(workdir / "data/train/utt2lang", {f"u000{n}": "tw" for n in range(6)})
    with pytest.raises(UserError, match="'tw', which Whisper does not know"):
        pipeline.execute(toy.make_run(workdir), 2)


@pytest.mark.parametrize("is_resumed", [False, True])
def test_whisper_trains_in_the_languages_of_the_set_or_those_it_first_heard(
    workdir, tiny_models, is_resumed
):
    model = {"pretrained": str(tiny_models / "whisper")}
    languages = {f"u000{n}": "de" if n % 3 else "en" for n in range(6)}
    if is_resumed:
        write_table(workdir / "exp/toy/identified/asr/train/utt2lang", languages)
    else:
        model["whisper"] = {"language": "de"}
        write_table(workdir / "data/train/utt2lang", languages | {"u0001": "tw"})
    (workdir / "config.yaml").write_text(json.dumps({"model": model}))
    run = begin(workdir)
    data = live.timed(run, training_data(run.workspace()))
    examples, marks = data.train[0].examples, data.vocabulary.spaces["text"].specials
    tokens = {examples.id(n): examples.segments(n)[1].tokens.item() for n in range(6)}
    assert tokens == {key: marks[f"@{code}"] for key, code in languages.items()}


def test_consent_to_commands_is_not_recorded(workdir):
    run = begin(workdir, "data.allow_commands=true")
    save_config(run.config, copy := run.config_copy(workdir))
    for path in (run.experiment / "config.yaml", copy):
        assert not load_config(path).data.allow_commands


@pytest.mark.parametrize("umask", [0o022, 0o027])
def test_what_a_library_writes_privately_follows_the_umask(tmp_path, umask):
    import numpy as np
    from safetensors.numpy import save_file

    before = os.umask(umask)
    try:
        with staged_dir(tmp_path / "model") as partial:
            save_file({"a": np.zeros(1)}, partial / "model.safetensors")
    finally:
        os.umask(before)
    assert (tmp_path / "model/model.safetensors").stat().st_mode & 0o777 == 0o666 & ~umask


def test_labels_that_differ_only_in_spelling_are_named(workdir, caplog):
    toy.tokenize(workdir, "data.mix=[tts]")
    assert "two labels" not in caplog.text
    speakers = dict(read_table(workdir / "data/train/utt2spk"))
    name = speakers["u0000"]
    write_table(workdir / "data/train/utt2spk", speakers | {"u0000": name.upper()})
    toy.tokenize(workdir, "data.mix=[tts]")
    assert f"train/utt2spk has {name!r}, and train {name.upper()!r}. tts takes" in caplog.text
