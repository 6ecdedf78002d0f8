"""The worked example of a plug-in, through all stages. Each use has a process of its own."""

import json
import shutil
import subprocess
import tarfile
from types import SimpleNamespace

import pytest
import toy
from support import REPO, speechlm

from speechlm.formats.datadir.tables import read_table

pytestmark = pytest.mark.usefixtures("warm")

EXAMPLE = REPO / "egs" / "demo" / "plugins" / "z_loss.py"
WEIGHT = 0.05


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("plugins")
    recipe, corpus = root / "recipe", root / "corpus"
    script = toy.make_recipe(
        recipe,
        corpus,
        plugins=["z_loss.py"],
        model={"family": "z_loss", "z_loss_weight": WEIGHT},
        tasks={"asr": {"metrics": ["wer", "length_error"]}},
        train={"max_steps": 6},
    )
    plugin = shutil.copy(EXAMPLE, recipe / "z_loss.py")

    def run(*options, status=0):
        command = [script, "--corpus", corpus, "--nj", "1", *options]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    run()
    return SimpleNamespace(
        run=run, recipe=recipe, corpus=corpus, plugin=plugin, experiment=recipe / "exp" / "default"
    )


def test_the_family_trains_as_a_plain_loop_with_a_z_loss_does(trained):
    import reference

    from speechlm.config import load_config
    from speechlm.stages.common.datasets import training_data
    from speechlm.stages.common.workspace import Workspace

    config = load_config(trained.recipe / "conf" / "default.yaml")
    data = training_data(Workspace(trained.recipe, config))
    norms = [line["grad_norm"] for line in toy.read_metrics(trained.experiment, "train")]
    for weight in (WEIGHT, 0):
        _, history = reference.train_plainly(config, data, z_loss_weight=weight)
        is_same = norms == pytest.approx([norm for _, norm in history], rel=1e-4)
        assert is_same == (weight == WEIGHT)


def test_the_metric_is_scored_and_shown(trained):
    references = read_table(trained.corpus / "test" / "text")
    hypotheses = read_table(trained.experiment / "decode" / "asr" / "test" / "text")
    lengths = [(len(references[key].split()), len(hypotheses[key].split())) for key in references]
    expected = 100 * sum(abs(a - b) for a, b in lengths) / sum(a for a, _ in lengths)
    results = json.loads((trained.experiment / "results.json").read_text())
    assert results["asr/test"]["length_error"] == pytest.approx(expected) and expected > 0
    for page in ("RESULTS.md", "report.html"):
        assert "length error" in (trained.experiment / page).read_text()


def test_an_export_names_its_plugin_but_neither_carries_nor_imports_it(trained, tmp_path):
    archive = trained.experiment / "default.tar.gz"
    with tarfile.open(archive) as tar:
        assert not [name for name in tar.getnames() if name.endswith((".py", ".pyc"))]
    model = shutil.copytree(trained.experiment / "model", tmp_path / "model")
    assert json.loads((model / "config.json").read_text())["config"]["plugins"] == ["z_loss.py"]

    for folder in (tmp_path, model):
        (folder / "z_loss.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    key, clip = next(iter(read_table(trained.corpus / "test" / "wav.scp").items()))
    refused = speechlm("transcribe", model, clip, cwd=tmp_path)
    assert refused.returncode == 2 and not (tmp_path / "ran").exists()
    assert "needs the plug-in z_loss.py" in refused.stderr and "--plugin" in refused.stderr

    heard = speechlm("transcribe", "--plugin", trained.plugin, archive, clip)
    decoded = read_table(trained.experiment / "decode" / "asr" / "test" / "text")
    assert heard.stdout == f"{clip}\t{decoded[key]}\n", heard.stderr


def test_a_moved_plugin_changes_nothing_and_an_edited_one_is_another_experiment(trained):
    weights = trained.experiment / "model" / "model.safetensors"
    written = weights.stat().st_mtime_ns
    moved = shutil.copy(trained.plugin, trained.recipe / "conf" / "z_loss.py")
    trained.run("--set", f"plugins={moved}", "--stop_stage", "7")

    moved.write_text(moved.read_text().replace(".square()", ".abs()"))
    refusal = trained.run("--set", f"plugins={moved}", status=2)
    assert "z_loss.py" in refusal and "--tag" in refusal
    assert weights.stat().st_mtime_ns == written

    refusal = trained.run("--set", "plugins=[]", status=2)
    assert "needs the plug-in" in refusal and "plugins:" in refusal
