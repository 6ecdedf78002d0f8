"""Stage 6: damage, the user's own files, and what an export tells."""

import json
import os
import shutil

import pytest
import toy

from speechlm.errors import UserError
from speechlm.models.folder import ModelFolder
from speechlm.stages import s6_export as export
from speechlm.stages.common import experiment
from speechlm.stages.common.datasets import training_data
from speechlm.storage import read_json, write_json
from speechlm.train.checkpoints import Checkpoints, TrainState
from speechlm.train.start import frozen_digest, starting_model


def finished(run):
    """As if stage 5 had run."""
    workspace = run.workspace()
    experiment.begin(workspace, run.experiment)
    model = starting_model(run.config, training_data(workspace), {})
    for step in (1, 2):
        state = TrainState(step=step, frozen_digest=frozen_digest(model, run.config))
        checkpoints = Checkpoints(run.experiment / "checkpoints")
        toy.save_checkpoint(checkpoints, state, model.exported_weights(), {})
    experiment.finish(run.experiment, [1, 2])
    return run


@pytest.fixture
def run(toy_workdir, tmp_path):
    return finished(toy.make_run(toy_workdir, experiment=tmp_path))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("harm", ["cut", "deleted", "overwritten"])
def test_any_damaged_file_is_noticed_and_made_again(run, harm):
    export.execute(run)
    for path, content in (whole := contents(run.experiment / "model")).items():
        if harm == "deleted":
            path.unlink()
        else:
            path.write_bytes(content[:-3] + (b"" if harm == "cut" else b"xyz"))
            os.utime(path, (1, 1))
        assert path.name in export.problem(run)
        export.execute(run)
        assert export.problem(run) is None and contents(run.experiment / "model") == whole


def test_checkpoints_may_go_after_the_export_but_not_before(run):
    export.execute(run)
    shutil.rmtree(run.experiment / "checkpoints/step_2")
    assert experiment.is_finished(run.experiment) and export.problem(run) is None
    shutil.rmtree(run.experiment / "model")
    with pytest.raises(UserError, match=r"step_2/model.safetensors is missing"):
        export.execute(run)


def test_the_users_files_stay(run):
    (model := run.experiment / "model").mkdir()
    (model / "my_weights.pth").write_text("mine")
    export.execute(run)
    (model / "model.safetensors").write_text("edited")
    export.execute(run)
    assert (model / "my_weights.pth").read_text() == "mine"
    assert "my_weights.pth" not in export.exported_files(run)
    assert [path.read_text() for path in run.experiment.glob("model.replaced.*/*")] == ["edited"]


def test_another_model_in_its_place_stops_the_export(run):
    (model := run.experiment / "model").mkdir()
    (model / "config.json").write_text('{"model_type": "bert"}')
    before = contents(model)
    with pytest.raises(UserError, match=r"config.json is in the way"):
        export.execute(run)
    assert contents(model) == before


def test_an_export_tells_nothing_of_its_maker(plain_workdir, family, tiny_models, tmp_path):
    private = ["data.allow_commands=true", "train={wandb_name: secret, wandb_project: secret}"]
    settings = family("trainable_whisper", *private, "score.judge=../secret/judge")
    export.execute(finished(toy.make_run(plain_workdir, *settings, experiment=tmp_path)))
    everything = b"".join(contents(tmp_path / "model").values())
    for word in ("secret", tiny_models.name + "/", plain_workdir.name, str(tmp_path.parent)):
        assert word.encode() not in everything
    assert not ModelFolder.open(tmp_path).config.data.allow_commands


def test_an_earlier_releases_export_is_mended_without_its_checkpoints(run):
    export.execute(run)
    whole, stamp = contents(model := run.experiment / "model"), run.experiment / export.STAMP
    header = read_json(model / "config.json")
    header["config"]["score"]["judge"] = "/home/ann/judge"
    (model / "config.json").write_text(json.dumps(header))
    write_json(stamp, {key: read_json(stamp)[key] for key in ("record", "inputs", "digest")})
    (model / "model.safetensors").chmod(0o600)
    shutil.rmtree(run.experiment / "checkpoints")
    assert "earlier release" in export.problem(run)
    export.execute(run)
    assert export.problem(run) is None and contents(model) == whole
    assert len({path.stat().st_mode for path in whole}) == 1
