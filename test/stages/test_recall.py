"""What run.sh makes of a command for a trained experiment. Its planning runs in this process."""

import shutil
import sys

import pytest
import toy

from speechlm import UserError
from speechlm.bin import plan
from speechlm.stages.common import experiment, pipeline, provenance, recall

BEAM = "--set", "decode.text.beam_size=4"


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """`exp/big` has been trained by a command with --config, --test_sets and --set."""
    for seed, name in enumerate(["train", "valid", "test"]):
        toy.write_set(tmp_path / "data" / name, toy.random_sentences(3, seed))
    toy.write_config(tmp_path / "conf/default.yaml")
    toy.write_config(tmp_path / "conf/mine.yaml", model={"layers": 3})

    def ask(*words):
        monkeypatch.setattr(sys, "argv", ["plan", "--recipe", str(tmp_path), "--tag=big", *words])
        return plan._build_run(plan._parse())

    typed = "--config", "conf/mine.yaml", "--test_sets", "valid", "--set", "train.lr=0.5"
    run = ask(*typed, "--set", "data={allow_commands: true}")
    recall.remember(run)
    for stage in (2, 3):
        pipeline.execute(run, stage)
    experiment.begin(run.workspace(), run.experiment)
    experiment.finish(run.experiment, [20])
    return ask


def test_the_settings_outlive_the_command_and_the_config_file(ask, tmp_path):
    def check(beam_size, *words):
        run = ask("--stage", "7", *words)
        config = run.config
        assert (config.model.layers, config.train.lr, config.data.test_sets) == (3, 0.5, ("valid",))
        assert config.decode.text.beam_size == beam_size and not config.data.allow_commands
        assert run.workspace().changes == []

    check(1)
    check(4, *BEAM)
    check(1, "--config", "conf/mine.yaml")
    mine = tmp_path / "conf/mine.yaml"
    toy.write_config(mine, model={"layers": 3}, decode={"text": {"beam_size": 2}})
    check(2)
    toy.write_config(mine, model={"layers": 3}, train={"max_steps": 99})
    assert ask("--stage", "7").config.train.max_steps == 20
    mine.unlink()
    check(4, *BEAM)
    shutil.rmtree(tmp_path / "dump/.commands")  # As for an experiment of an earlier release.
    check(1)
    [change] = ask("--stage", "7", "--set", "train.lr=0.1").workspace().changes
    assert "train.lr was 0.5" in change
    assert ask("--stage", "5").workspace().changes  # Training is told everything.


def test_only_stage_1_fetches_a_corpus(ask, tmp_path):
    url = "--corpus", f"file://{tmp_path}/data/test"
    place = ask(*url, "--stage", "2").corpus
    assert ask(*url, "--dry_run", "true").corpus == place and not place.exists()
    assert ask(*url).corpus == place
    assert (place / "text").read_text() == (tmp_path / "data/test/text").read_text()


def test_a_signed_url_is_not_shown(ask):
    run = ask("--set", "data.corpora.mine.path=https://secret.example/a.tar?key=secret")
    shown = provenance.shown_config(run) + provenance.Command(run).text
    assert ".../a.tar" in shown and "secret" not in shown


def test_a_plugin_that_only_the_experiment_names_is_not_run(ask, tmp_path):
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    record = tmp_path / "exp/big/config.yaml"
    record.write_text(record.read_text().replace("plugins: []", f"plugins: [{tmp_path}/theirs.py]"))
    (tmp_path / "conf/mine.yaml").unlink()
    assert "theirs.py" in record.read_text() and ask("--stage", "7").config.model.layers == 3
    assert not (tmp_path / "ran").exists()


def test_consent_that_only_the_experiment_gives_does_not_count(ask, tmp_path):
    record = tmp_path / "exp/big/config.yaml"
    record.write_text(record.read_text().replace("allow_commands: false", "allow_commands: true"))
    (tmp_path / "conf/mine.yaml").unlink()
    for words, is_allowed in ([], False), (["--allow_commands", "true"], True):
        run = ask("--stage", "7", *words)
        assert (run.config_path, run.config.data.allow_commands) == (record, is_allowed)


@pytest.mark.parametrize("stage", ["5", "7"])
@pytest.mark.parametrize("content", [None, "", "train: {lr: x}"])
def test_a_lost_or_damaged_record_of_the_settings_is_named(ask, tmp_path, stage, content):
    (record := tmp_path / "exp/big/config.yaml").unlink()
    if content is not None:
        record.write_text(content)
    with pytest.raises(UserError, match=f"^{record}"):
        ask("--stage", stage)


def test_deepspeeds_file_is_found_beside_the_config_or_missed_before_any_work(ask, tmp_path):
    words = "--tag", "new", "--set", "train.deepspeed_config=ds.json"
    with pytest.raises(UserError, match=r"train.deepspeed_config: .*ds.json cannot be read"):
        plan._check(ask(*words))
    (path := tmp_path / "conf/ds.json").write_text("{}")
    plan._check(run := ask(*words))
    assert run.config.train.deepspeed_config == str(path)


def test_a_decode_tag_keeps_its_settings_and_takes_no_folder_of_the_users(ask, tmp_path):
    recall.remember_tag(ask("--decode_tag", "b4", *BEAM))
    again = ask("--decode_tag", "b4", "--set", "score.normalizer=lower")
    assert (again.config.decode.text.beam_size, again.config.score.normalizer) == (4, "lower")
    assert (again.results, again.last_stage) == (tmp_path / "exp/big/decode_b4", 8)
    other = ask("--decode_tag", "b4", "--set", "decode.text.temperature=0.5")
    assert other.config.decode.text.beam_size == 1

    (mine := tmp_path / "exp/big/decode_mine").mkdir()
    (mine / "results.json").touch()
    with pytest.raises(UserError, match="not written by speechlm"):
        plan._check(ask("--decode_tag", "mine"))
    for words in ("--decode_tag", "../up"), ("--decode_tag", "b4", "--stage", "9"):
        with pytest.raises(UserError, match="decode_tag"):
            ask(*words)
