"""What stages 8 and 9 record is true, and tells nothing about the maker's machine."""

import gzip
import json
import os
import shlex
import subprocess
import tarfile
from dataclasses import replace
from types import SimpleNamespace

import pytest
import toy
from support import REPO
from warm_start import warm_starts

from speechlm.config import load_config
from speechlm.formats.datadir.tables import read_table, write_table
from speechlm.stages import s8_score as score
from speechlm.stages import s9_pack as pack
from speechlm.stages.common import pipeline, provenance
from speechlm.stages.common.run import Run
from speechlm.storage import read_json, write_json

BEAM = "decode.text.beam_size=3"


def shell(command, **variables):
    done = subprocess.run(
        ["bash", "-c", command],
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def make_run(recipe, workdir, *overrides, config="conf/default.yaml", tag="default"):
    return Run(
        config=load_config(recipe / config, [*overrides, f"data.workdir={workdir}"]),
        workdir=workdir,
        experiment=workdir / "exp" / tag,
        recipe=recipe,
        config_path=recipe / config,
        overrides=overrides,
    )


@pytest.fixture(scope="module")
@warm_starts()
def made(tmp_path_factory):
    """Trained by one command, and decoded with a beam by a second."""
    root = tmp_path_factory.mktemp("secret root")
    recipe, corpus, workdir = root / "secret recipe", root / "secret corpus", root / "secret work"
    script = toy.make_recipe(recipe, corpus)
    clips = read_table(corpus / "test/wav.scp") | {"u0000": f"{root}/secret disk/gone.wav"}
    write_table(corpus / "test/wav.scp", clips)
    overrides = "train.lr=0.01", "data.test_sets=['test', 'train']"
    start = [script, "--workdir", workdir, "--nj", 1, "--set", overrides[0]]
    start = shlex.join(map(str, [*start, "--test_sets", "test train"]))
    shell(f'{start} --corpus "$CORPUS" --stop_stage 6 --set train.log_every=2', CORPUS=corpus)
    (workdir / "exp/default/model/secret notes.txt").write_text("mine")
    printed = shell(f"{start} --stage 7 --set {BEAM}")
    run = make_run(recipe, workdir, *overrides[::-1], BEAM)
    results = read_json(run.experiment / "results.json")
    return SimpleNamespace(run=run, root=root, corpus=corpus, printed=printed, results=results)


def test_the_recorded_command_makes_the_scores_again(made, tmp_path):
    result = made.results["asr/test"]
    assert result["settings"]["decode.text.beam_size"] == 3
    assert result["command"] in (made.run.experiment / "RESULTS.md").read_text()
    assert "beam_size: 3" in (made.run.experiment / "report.html").read_text()
    workdir = tmp_path / "other"
    shell(
        f"{result['command']} --nj 1", RECIPE=made.run.recipe, CORPUS=made.corpus, WORKDIR=workdir
    )
    assert read_json(workdir / "exp/default/results.json") == made.results


def test_a_training_set_is_marked(made):
    test, train = made.results["asr/test"], made.results["asr/train"]
    assert (test["is_training_set"], test["seen_in_training"]) == (False, 0)
    assert (train["is_training_set"], train["seen_in_training"]) == (True, 40)
    assert "40 utterances, a training set" in made.printed
    for name in ("RESULTS.md", "report.html"):
        assert "Not a fair test: a training set" in (made.run.experiment / name).read_text()


def test_what_is_shared_names_no_folder_and_the_archive_holds_only_ours(made):
    archive = pack.archive_path(made.run)
    for name in ("results.json", "RESULTS.md", "report.html"):
        text = (made.run.experiment / name).read_text()
        assert "secret" not in text and str(REPO) not in text and str(made.root.parent) not in text
    assert ".../gone.wav" in text
    assert b"secret" not in gzip.decompress(archive.read_bytes())
    assert archive.read_bytes()[3:8] == bytes(5)  # gzip's header has no name and no time.
    with tarfile.open(archive) as tar:
        assert {(one.mode, one.uid, one.uname, one.type) for one in tar} == {(0o644, 0, "", b"0")}
        assert not [name for name in tar.getnames() if name.endswith((".wav", ".html", "text"))]


@pytest.mark.parametrize(
    ("stage", "name"),
    [(score, "results.json"), (score, "statistics.npz"), (pack, "default.tar.gz")],
)
def test_a_damaged_output_is_made_again(made, stage, name):
    for number in (8, 9):
        pipeline.execute(made.run, number)
    path = made.run.experiment / name
    size = path.stat().st_size
    os.truncate(path, size // 2)
    assert "damaged" in stage.problem(made.run)
    stage.execute(made.run)
    assert stage.problem(made.run) is None and path.stat().st_size == pytest.approx(size, rel=0.01)


def test_the_command_of_a_shipped_recipe_has_neither_hardware_nor_consent(tmp_path):
    overrides = "train={zero_stage: 2, lr: 1e-5}", "data.allow_commands=true"
    run = make_run(REPO / "egs/fsdd", tmp_path, *overrides, config="conf/multitask.yaml", tag="a b")
    write_json(tmp_path / "data/.prepared.json", {"corpus": None, "options": "--allow-commands"})
    assert provenance.Command(run).text == (
        "egs/fsdd/run.sh --workdir \"$WORKDIR\" --config conf/multitask.yaml --tag 'a b' "
        "--set train.lr=1e-05"
    )
    assert provenance.title(run) == "fsdd/a b"


def test_a_copied_recipe_is_named_by_its_origin(tmp_path, monkeypatch):
    monkeypatch.setenv("SPEECHLM_RECIPE", "fsdd")  # As its run.sh does.
    toy.write_config(tmp_path / "conf/default.yaml")
    command = provenance.Command(run := make_run(tmp_path, tmp_path))
    assert command.text == '"$RECIPE"/run.sh --workdir "$WORKDIR" --stage 2'
    assert "speechlm init fsdd" in command.placeholders["RECIPE"]
    assert provenance.title(run) == "fsdd/default"


def test_paths_become_placeholders_and_kept_defaults_are_spelt_out(tmp_path):
    toy.write_config(tmp_path / "secret.yaml")
    (tmp_path / "secret judge").mkdir()
    overrides = "train.init_from=/secret/model", "score.judge=secret judge"
    run = make_run(tmp_path / "recipe", tmp_path, *overrides, config=tmp_path / "secret.yaml")
    run = replace(run, config=replace(run.config, seed=7))
    options = """--list=/secret/a.txt --name 'it "is" $5' ~/secret"""
    write_json(tmp_path / "data/.prepared.json", {"corpus": "/secret", "options": options})
    command = provenance.Command(run)
    assert "/secret" not in provenance.shown_config(run).replace(".../secret", "")
    filled = {name: f"{name} x" for name in command.placeholders}
    words = shell(f"printf '%s\\n' {command.text}", **filled).splitlines()
    assert "secret" not in command.text + json.dumps(command.placeholders)
    assert words[words.index("--local_data_opts") + 1] == "DATA_OPTIONS x"
    assert """--list=PATH --name 'it "is" $5' PATH""" in command.placeholders["DATA_OPTIONS"]
    assert {"CONFIG x", "train.init_from=TRAIN_INIT_FROM x", "seed=7"} <= set(words)


def test_the_commit_is_not_that_of_a_repository_around_the_package(tmp_path):
    (tmp_path / "vendored/egs/TEMPLATE").mkdir(parents=True)
    git = 'git -C "$ROOT" -c user.name=a -c user.email=a@example.org'
    shell(f"{git} init -q && {git} commit -q --allow-empty -m first", ROOT=tmp_path)
    for root in (tmp_path, tmp_path / "vendored"):
        assert provenance.commit(root).startswith("unknown")
    (tmp_path / "egs/TEMPLATE").mkdir(parents=True)
    assert shell(f"{git} rev-parse HEAD", ROOT=tmp_path).startswith(provenance.commit(tmp_path))
