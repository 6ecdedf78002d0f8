"""run.sh from end to end, on two ranks, and what it redoes afterwards."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import soundfile
import toy
from safetensors.numpy import load_file
from support import REPO
from warm_start import warm_starts

from speechlm.formats.datadir.tables import read_rejections, read_table, write_table

BAD_CLIPS = {"v_short", "w_unreadable", "x_long"}


class Recipe:
    def __init__(self, root):
        self.root, self.corpus, self.workdir = root, root / "the cörpus", root / "wörk dir"
        self.script = root / "my recipe" / "run.sh"
        self.experiment = self.workdir / "exp" / "default"
        self.decoded = self.experiment / "decode" / "asr" / "test"

    def run(self, *options, status=0):
        result = subprocess.run(
            [self.script, "--workdir", self.workdir, *map(str, options)],
            capture_output=True,
            encoding="utf-8",
            timeout=400,
            check=False,
            cwd="/",
            env=os.environ | {"LC_ALL": "C"},
        )
        assert result.returncode == status and "Traceback" not in result.stderr, result.stderr
        return result

    def files(self):
        paths = (path for path in self.workdir.rglob("*") if path.is_file())
        return {
            str(path.relative_to(self.workdir)): path.stat().st_mtime_ns
            for path in paths
            if path.parent.name != "log"
        }

    def written_by(self, *options, status=0):
        before = self.files()
        self.run(*options, status=status)
        return {name for name, when in self.files().items() if before.get(name) != when}

    def edit(self, name, **changes):
        write_table(
            self.workdir / "data" / name, read_table(self.workdir / "data" / name) | changes
        )


def new_recipe(root, **sections):
    recipe = Recipe(root)
    toy.make_recipe(recipe.script.parent, recipe.corpus, **sections)
    return recipe


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """Its test set also holds three clips that cannot be decoded, and an empty reference."""
    settings = {"max_steps": 200, "tokens_per_step": 200, "valid_every": 50, "log_every": 50}
    recipe = new_recipe(
        tmp_path_factory.mktemp("run") / "root", train=settings, model={"max_length": 60}
    )
    test = recipe.corpus / "test"
    soundfile.write(test / "v_short.wav", toy.say(["red"], "ann")[:160], toy.RATE)
    (test / "w_unreadable.wav").write_text("no audio")
    soundfile.write(test / "x_long.wav", toy.say(["red"] * 30, "ann"), toy.RATE)
    soundfile.write(test / "y_empty.wav", toy.say(["red"], "ann"), toy.RATE)
    for key in [*sorted(BAD_CLIPS), "y_empty"]:
        words = "" if key == "y_empty" else "red"
        for name, value in {
            "wav.scp": test / f"{key}.wav",
            "text": words,
            "utt2spk": "ann",
        }.items():
            write_table(test / name, read_table(test / name) | {key: str(value)})
    for name in ("dialogue.jsonl", "src_text", "noisy.scp", "source.scp", "prompt.scp"):
        (test / name).unlink()
    recipe.result = recipe.run("--corpus", recipe.corpus, "--nproc", 2, "--nj", 8)
    shutil.copytree(recipe.root, recipe.root.with_name("pristine"))
    return recipe


@pytest.fixture
def recipe(finished):
    """The finished run, put back as it was after the test."""
    with warm_starts():
        yield finished
    shutil.rmtree(finished.root)
    shutil.copytree(finished.root.with_name("pristine"), finished.root)


def test_two_ranks_reach_a_score_which_ends_the_output(finished):
    assert "2 rank(s)" in finished.result.stderr and "ETA" in finished.result.stderr
    *_, scores, model = finished.result.stdout.splitlines()
    results = json.loads((finished.experiment / "results.json").read_text())["asr/test"]
    assert f"WER {results['wer']:.2f}%" in scores and results["wer"] < 60
    assert model == f"Model: {finished.experiment / 'model'}"
    assert (
        len(json.loads((finished.experiment / "model" / "config.json").read_text())["steps"]) == 3
    )
    assert list(finished.workdir.glob("dump/tokenizers/audio-*/samples/*_resynthesized.wav"))


def test_every_test_id_gets_a_line_and_the_bad_are_listed(finished):
    from speechlm import SpeechLM

    hypotheses, wavs = (
        read_table(finished.decoded / "text"),
        read_table(finished.corpus / "test/wav.scp"),
    )
    assert hypotheses.keys() == wavs.keys()
    assert {item.id for item in read_rejections(finished.decoded / "listed.tsv")} == BAD_CLIPS
    model = SpeechLM.from_pretrained(finished.experiment / "model")
    for key, words in hypotheses.items():
        assert words == ("" if key in BAD_CLIPS else model.transcribe(wavs[key]))
        assert set(words.split()) <= toy.WORDS.keys()


def test_a_second_run_writes_nothing(recipe):
    assert recipe.written_by() == set()
    assert recipe.written_by("--stage", 3, "--nproc", 3, "--set", "train.zero_stage=2") == set()


def test_a_dry_run_writes_nothing_and_tells_the_sizes_of_the_real_files(recipe):
    recipe.edit("test/text", u0000="purple")
    recipe.run("--stop_stage", 2)
    shutil.rmtree(recipe.workdir / "dump/examples")  # A real run would write there at once.
    (recipe.experiment / "default.tar.gz").unlink()
    before = {path: path.stat().st_mtime_ns for path in recipe.workdir.rglob("*")}
    said = recipe.run("--dry_run", "true").stdout
    assert {path: path.stat().st_mtime_ns for path in recipe.workdir.rglob("*")} == before
    assert re.findall(r"Stage (\d) .*would run", said) == ["8", "9"]
    assert "train: 40 utterances" in said

    checkpoints = list(recipe.experiment.glob("checkpoints/step_*"))
    kept, one = re.search(r"for (\d+) checkpoints of ([\d.]+) kB", said).groups()
    real = sum(path.stat().st_size for path in checkpoints[0].iterdir())
    assert len(checkpoints) < int(kept) and 1000 * float(one) == pytest.approx(real, rel=0.05)
    weights = load_file(exported := recipe.experiment / "model/model.safetensors")
    assert f"parameters: {sum(one.size for one in weights.values()):,}," in said
    export = float(re.search(r"disk: ([\d.]+) kB in", said)[1])
    assert 1000 * export == pytest.approx(exported.stat().st_size, rel=0.05)


def note_calls(recipe, *, then):
    """Gives each of cmd.sh's variables a runner that notes its name and options."""
    calls, runner = recipe.root / "calls", recipe.root / "a runner"
    runner.write_text(f'#!/bin/bash\necho "$*" >> "{calls}"\nshift\n{then}\n')
    runner.chmod(0o755)
    names = "local_cmd", "train_cmd", "cuda_cmd", "decode_cmd"
    (recipe.script.parent / "cmd.sh").write_text(
        "".join(f"{name}=\"'{runner}' {name}\"\n" for name in names)
    )
    calls.write_text("")
    return calls


def test_a_stage_goes_through_its_runner_only_if_it_has_work(recipe):
    calls = note_calls(recipe, then='exec run.py "$@"')
    assert recipe.run().stderr.count("up to date") == 9 and calls.read_text() == ""
    shutil.rmtree(recipe.decoded)
    shutil.rmtree(recipe.workdir / "dump/tokens/test")
    (recipe.experiment / "default.tar.gz").unlink()
    recipe.run("--nj", 1)
    started = re.findall(r"(?m)^(\w+) (JOB=1:1 )?.* speechlm\.bin\.(\w+)", calls.read_text())
    assert started[:2] == [
        ("train_cmd", "JOB=1:1 ", "tokenize_data"),
        ("decode_cmd", "JOB=1:1 ", "decode_data"),
    ]
    assert started[-1] == ("local_cmd", "", "pack_model")


def test_ngpu_asks_the_runner_for_accelerators(recipe):
    calls = note_calls(recipe, then="exit 1")
    recipe.run("--stage", 5, "--tag", "new", "--ngpu", 4, "--num_nodes", 2, status=2)
    shutil.rmtree(recipe.decoded)
    recipe.run("--stage", 7, "--ngpu", 4, status=2)
    training, decoding = calls.read_text().splitlines()
    assert training.startswith("cuda_cmd --gpu 4 --num-nodes 2 /")
    assert decoding.startswith("decode_cmd --gpu 1 JOB=1:1 /") and "--cpu" not in decoding
    assert "not both" in recipe.run("--ngpu", 1, "--nproc", 2, status=2).stderr


@pytest.mark.parametrize(
    ("task", "ngpu", "runner"), [("tts", 2, "far --gpu 1"), ("asr", 2, "near"), ("tts", 0, "near")]
)
def test_only_scoring_speech_asks_for_an_accelerator(tmp_path, task, ngpu, runner):
    recipe = new_recipe(tmp_path, data={"mix": [task]})
    (recipe.script.parent / "cmd.sh").write_text("local_cmd=near decode_cmd=far")
    script = shutil.copy(REPO / "egs/TEMPLATE/speechlm.sh", recipe.script.parent)
    with open(script, "a") as file:
        file.write('echo "${score_cmd}"\n')
    assert recipe.run("--stop_stage", 0.5, "--ngpu", ngpu).stdout == f"{runner}\n"


def test_ngpu_starts_a_rank_for_each_and_never_trains_on_a_cpu(recipe):
    (recipe.script.parent / "path.sh").write_text("export DS_ACCELERATOR=cpu")
    command = [recipe.script, "--workdir", recipe.workdir, "--stage", 5, "--tag", "new"]
    with toy.Background(recipe.root / "log", *command, "--ngpu", 2) as job:
        ranks = set()

        def has_both_ranks():
            for process in psutil.Process(job.process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    if "--require-accelerator" in process.cmdline():
                        ranks.add(process.environ().get("LOCAL_RANK"))
            return ranks >= {"0", "1"}

        job.wait_until(has_both_ranks)
        assert job.wait() == 2 and "no accelerator" in job.output, job.output
    assert not (recipe.workdir / "exp/new/checkpoints").exists()


def test_two_nodes_train_together_and_a_killed_rank_is_named(recipe):
    command = [recipe.script, "--workdir", recipe.workdir, "--stage", 5, "--tag", "new"]
    command += ["--num_nodes", 2, "--nproc", 1, "--set", "train.max_steps=100000"]
    with toy.Background(recipe.root / "log", *command) as job:
        job.wait_until(lambda: "step 50/" in job.output)
        for process in psutil.Process(job.process.pid).children(recursive=True):
            if "speechlm.bin.train" in process.cmdline() and process.environ()["RANK"] == "1":
                process.kill()
        assert job.wait() == 2, job.output
    assert "2 rank(s)" in job.output and "If the host's memory ran out" in job.output
    log = recipe.workdir / "exp/new/log/train.1.node1.log"
    assert str(log) in job.output and "rank 1 was ended by SIGKILL" in log.read_text()


def test_a_copy_of_the_script_runs_a_stage_of_the_users_own(recipe):
    shutil.copy(REPO / "egs/TEMPLATE/speechlm.sh", recipe.script.parent)
    edit = 'sed -i "s/^u0000 .*/u0000 purple/" "${workdir}/data/test/text"'
    toy.add_stage(recipe.script.parent / "speechlm.sh", 1.5, edit)

    def stages(*options):
        return re.findall(r"Stage ([\d.]+):", recipe.run(*options).stderr)

    assert stages("--stop_stage", 1) == ["1"]
    assert stages("--stage", 2, "--stop_stage", 3) == ["2", "3"]
    # Stage 2 was up to date when this run began.
    assert stages("--stop_stage", 2) == ["1", "1.5", "2"]
    assert read_table(recipe.workdir / "dump/test/text")["u0000"] == "purple"
    assert stages("--stage", 1.5, "--stop_stage", 1.5) == ["1.5"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_to_the_script_alone_ends_its_stage(tmp_path, number):
    recipe, noted = new_recipe(tmp_path), tmp_path / "pid"
    (recipe.script.parent / "local/data.sh").write_text(f"echo $$ > {noted}; exec sleep 300")
    with toy.Background(tmp_path / "log", recipe.script) as job:
        job.wait_until(lambda: noted.exists() and noted.read_text())
        sleeper = psutil.Process(int(noted.read_text()))
        job.process.send_signal(number)
        if number != signal.SIGKILL:
            assert job.wait() == 75 and "Stage 1 (prepare) was stopped" in job.output, job.output
        deadline = time.monotonic() + 30
        with suppress(psutil.NoSuchProcess):
            while sleeper.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.05)


def test_a_new_test_set_is_scored_beside_the_earlier_one(recipe):
    recipe.run("--stage", 2, "--stop_stage", 8, "--test_sets", "valid")
    results = json.loads((recipe.experiment / "results.json").read_text())
    assert results.keys() == {"asr/valid", "asr/test"}


def test_an_output_that_does_not_end_is_cut_off_listed_and_scored(recipe):
    recipe.run("--stage", "decode", "--set", "decode.text.max_frames=1")
    listed = {r.id for r in read_rejections(recipe.decoded / "listed.tsv") if "cut off" in r.reason}
    assert listed and {len(read_table(recipe.decoded / "text")[key].split()) for key in listed} == {
        1
    }


def test_a_decode_tag_writes_only_to_its_own_folder(recipe):
    (recipe.script.parent / "conf/default.yaml").rename(recipe.root / "away.yaml")
    try:
        written = recipe.written_by("--decode_tag", "b2", "--set", "decode.text.beam_size=2")
        assert recipe.written_by("--tag", "default", "--stage", 7, "--decode_tag", "b2") == set()
    finally:
        (recipe.root / "away.yaml").rename(recipe.script.parent / "conf/default.yaml")
    assert all(name.startswith("exp/default/decode_b2/") for name in written)
    own = {name.removeprefix("exp/default/decode_b2/") for name in written}
    assert {"asr/test/text", "results.json", "report.html"} <= own
    result = json.loads((recipe.experiment / "decode_b2/results.json").read_text())["asr/test"]
    assert result["settings"]["decode.text.beam_size"] == 2
    assert "--decode_tag b2" in result["command"]


def test_consent_to_commands_reaches_the_jobs_of_its_own_run_alone(recipe):
    clip = read_table(recipe.corpus / "valid/wav.scp")["u0000"]
    recipe.edit("valid/wav.scp", u0000=f"cat '{clip}' |")
    shutil.rmtree(tokens := recipe.workdir / "dump/tokens/valid")
    recipe.run("--stop_stage", 3, "--allow_commands", "true")
    assert "is a shell command" in recipe.run("--stop_stage", 4, "--nj", 1, status=2).stderr
    recipe.run("--stop_stage", 4, "--nj", 1, "--allow_commands", "true")
    [header] = tokens.glob("wav.scp-*/tokens.json")
    assert json.loads(header.read_text())["utterances"] == 6


def test_a_changed_reference_is_only_scored_again(recipe):
    recipe.edit("test/text", u0000="purple")
    assert "--stage 2" in recipe.run("--stage", 8, status=2).stderr
    written = recipe.written_by("--stage", 2)
    assert "exp/default/results.json" in written
    assert not any(folder in name for name in written for folder in ("token", "decode", "model"))


def test_a_changed_transcript_redoes_its_tokens_and_leaves_the_experiment(recipe):
    recipe.edit("train/text", u0000="purple")
    written = recipe.written_by(status=2)
    assert {
        Path(name).parts[-2].split("-")[0] for name in written if name.endswith("tokens.json")
    } == {"text"}
    assert not any(name.startswith(("exp/", "dump/tokenizers/audio")) for name in written)
    error = recipe.run("--stage", 7, status=2).stderr
    assert "train/text has changed" in error and "--tag default2" in error


def test_a_changed_tokenizer_setting_needs_stage_3_and_a_new_tag(recipe):
    setting = "--set", "tokenizers.audio.levels=8"
    assert "--stage 3" in recipe.run("--stage", 5, *setting, status=2).stderr
    written = recipe.written_by("--stage", 3, *setting, status=2)
    assert written and all("/audio-" in name or "/wav.scp-" in name for name in written)
    error = recipe.run("--stage", 5, *setting, status=2).stderr
    assert "levels was 16, now 8" in error and "--tag" in error and "stage5_train.log" in error


def test_a_tokenizer_that_cannot_be_trained_leaves_the_old_one(recipe):
    settings = "--set", "tokenizers.text={model_type: bpe, vocab_size: 3}"
    assert recipe.written_by("--stage", 3, *settings, status=2) == set()
    assert (
        "tokenizers.text.vocab_size"
        in (recipe.workdir / "dump/log/stage3_train_tokenizers.log").read_text()
    )


def test_a_changed_checkpoint_needs_a_new_export(recipe):
    for path in recipe.experiment.glob("checkpoints/*/model.safetensors"):
        path.touch()
    assert "--stage 6" in recipe.run("--stage", 7, status=2).stderr


@pytest.mark.parametrize(
    ("stamp", "number"),
    [(".exported.json", 6), ("decode/asr/test/stamp.json", 7), (".scored.json", 8)],
)
def test_a_run_goes_back_to_a_stage_that_has_been_mended(recipe, stamp, number):
    path = recipe.experiment / stamp
    path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": 0, "key": "old"}))
    said = recipe.run("--stage", 9, "--nj", 1).stderr
    assert re.findall(r"Stage (\d):", said) == [str(n) for n in range(number, 10)]
    assert json.loads(path.read_text())["revision"] > 0


def test_going_back_to_a_mended_stage_never_starts_a_training(recipe):
    path = recipe.workdir / "dump/test/stamp.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"revision": 0}))
    said = recipe.run("--stage", 7, "--tag", "new", status=2).stderr
    assert "Stage 2: validate" in said and "new is not trained. Run stage 5" in said


def test_a_renamed_experiment_exports_and_decodes(recipe):
    before, moved = read_table(recipe.decoded / "text"), recipe.experiment.with_name("other")
    recipe.experiment.rename(moved)
    for name in ("model", "decode"):
        shutil.rmtree(moved / name)
    recipe.run("--stage", 5, "--tag", "other", "--nj", 1)
    assert read_table(moved / "decode" / "asr" / "test" / "text") == before


def test_a_smaller_corpus_leaves_no_old_id_and_loses_nothing_of_the_users(recipe):
    data = recipe.workdir / "data"
    (data / "train" / "notes").write_text("mine")
    recipe.edit("train/text", u0001="white white")
    recipe.edit("valid/text", u0001="blue blue")
    for name in ("wav.scp", "text"):
        table = read_table(recipe.corpus / "train" / name)
        write_table(recipe.corpus / "train" / name, dict(list(table.items())[:30]))
    assert "--stage 1" in recipe.run("--stage", 3, status=2).stderr
    written = recipe.written_by("--stop_stage", 4, "--nj", 2)
    for name in (name for name in written if name.endswith("tokens.json") and "/train/" in name):
        assert json.loads((recipe.workdir / name).read_text())["utterances"] == 30
    assert (data / "train" / "notes").read_text() == "mine"
    assert read_table(data / "valid" / "text")["u0001"] == "blue blue"
    [backup] = data.glob(".backup-*/train/text")
    assert read_table(backup)["u0001"] == "white white"


def test_the_number_of_jobs_changes_no_output(tmp_path):
    recipe, archives = new_recipe(tmp_path), []
    for name in ("train", "valid", "test"):
        toy.write_set(recipe.corpus / name, ["red", "green blue", "white"])
    for jobs in (32, 1):
        recipe.workdir = tmp_path / str(jobs)
        recipe.run("--corpus", recipe.corpus, "--stop-stage=tokenize", "--nj", jobs)
        assert len(list(recipe.workdir.glob("dump/log/tokenize.*.log"))) == min(jobs, 3)
        paths = recipe.workdir.rglob("tokens.bin")
        archives.append({path.relative_to(recipe.workdir): path.read_bytes() for path in paths})
    assert archives[0] == archives[1] != {}


@pytest.mark.parametrize(
    "option", [["--stop-stage", "1"], ["--stop_stage", "prepare"], ["--stop-stage=1"]]
)
def test_every_spelling_stops_at_the_stage(finished, option):
    assert [line for line in finished.run(*option).stderr.splitlines() if "Stage" in line][
        -1
    ].endswith("Stage 1: prepare")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--stgae", "3"], "--stgae. Did you mean --stage?"),
        (["--stage"], "--stage needs a value"),
        (["--stage", "--nj", "2"], "--stage needs a value"),
        (["--stage", "12"], "--stage: the stages are 1 to 9. Did you mean 9?"),
        (["--stage", "trian"], "'train'"),
        (["--stage", "5", "--stop_stage", "3"], "--stage 5 comes after --stop_stage 3"),
        (["--tag", "../up"], "no slash"),
        (["--nj", "0"], "--nj: '0' is not"),
        (["--set", "score.normalizer=basik"], "'basic'"),
        (["--stage", "3"], "Run stage 1"),
    ],
)
def test_a_wrong_option_stops_before_any_work(finished, tmp_path, options, message):
    error = finished.run("--workdir", tmp_path / "new", *options, status=2).stderr
    assert message in error and not (tmp_path / "new").exists()


@warm_starts()
def test_a_model_that_cannot_be_trained_is_refused_before_any_work(finished, tmp_path, tiny_models):
    (config := tmp_path / "c.yaml").write_text(f"model: {{pretrained: {tiny_models / 'llama'}}}")
    options = (
        "--config",
        config,
        "--set",
        "model.lora.targets=[nothing]",
        "--corpus",
        finished.corpus,
    )
    error = finished.run("--workdir", tmp_path / "new", *options, status=2).stderr
    assert "'nothing'" in error and not (tmp_path / "new" / "data").exists()


def test_signals_stop_training_and_decoding_and_the_same_command_goes_on(tmp_path):
    recipe = new_recipe(
        tmp_path,
        data={"mix": ["tts"]},
        train={"max_steps": 60, "valid_every": 60},
        decode={"audio": {"temperature": 1}},
    )
    toy.write_set(recipe.corpus / "test", toy.random_sentences(260, seed=5))
    options = ["--corpus", recipe.corpus, "--nproc", 2, "--nj", 1, "--stop_stage", 7]
    command = [recipe.script, "--workdir", recipe.workdir, *options]
    metrics, decoded = recipe.experiment / "metrics.jsonl", recipe.experiment / "decode/tts/test"

    with toy.Background(tmp_path / "log", *command) as job:
        job.wait_until(lambda: metrics.exists() and metrics.stat().st_size)
        os.killpg(job.process.pid, signal.SIGINT)  # As Ctrl-C does.
        assert job.wait() == 75 and "Traceback" not in job.output, job.output
    last = toy.read_metrics(recipe.experiment, "train")[-1]["step"]
    assert [path.name for path in recipe.experiment.glob("checkpoints/*")] == [f"step_{last}"]

    with toy.Background(tmp_path / "log", *command) as job:
        job.wait_until((decoded / "shards" / "0.json").exists)
    assert "resuming from" in job.output
    first = (decoded / "wav" / "u0000.wav").stat().st_mtime_ns
    assert "shards are already decoded" in recipe.run(*options).stderr
    assert (decoded / "wav" / "u0000.wav").stat().st_mtime_ns == first

    def speech():
        paths = read_table(decoded / "wav.scp").values()
        return [soundfile.read(decoded / path)[0] for path in paths]

    interrupted = speech()
    shutil.rmtree(decoded)
    recipe.run(*options, "--nj", 2, "--set", "decode.batch_size=7")
    assert len(interrupted) == 260
    assert all(np.array_equal(*pair) for pair in zip(interrupted, speech(), strict=True))
