"""A family's own settings, and a family from a plug-in."""

import json
import subprocess
import sys

import pytest
import torch
import toy
import yaml

from speechlm.config import load_config, to_plain
from speechlm.config.schema import leaves
from speechlm.data.packing import pack
from speechlm.errors import UserError
from speechlm.models.folder import HEADER, WEIGHTS, ModelFolder
from speechlm.registry import FAMILIES
from speechlm.sequence.task import resolve_task

PLUGIN = """
from dataclasses import dataclass

import speechlm
from speechlm.models.{package} import {base}


@speechlm.register("penalised")
class Penalised({base}):
    @dataclass(frozen=True, kw_only=True)
    class Config({base}.Config):
        z_loss_weight: float = 0.0

    def penalty(self, logits):
        return self.config.z_loss_weight * logits.logsumexp(dim=-1).square()
"""
# As every config that an earlier release saved holds them.
EVERY_FAMILYS_KEYS = {
    "bidirectional_conditions": False,
    "ctc_weight": 0.0,
    "mask_share": 0.3,
    "whisper": {"language": None, "language_weight": 1.0, "trim": False, "translate_tasks": ["st"]},
}


@pytest.fixture
def plugin(tmp_path):
    """Writes the plug-in, and returns the overrides that choose it."""

    def write(package="causal_lm", base="CausalLM"):
        (path := tmp_path / "penalised.py").write_text(PLUGIN.format(package=package, base=base))
        return [f"plugins=[{path}]", "model.family=penalised", "model.z_loss_weight=0.25"]

    yield write
    FAMILIES.registered.pop("penalised", None)


def config_of(folder, model, *overrides):
    (folder / "config.yaml").write_text(yaml.safe_dump({"model": model}))
    return load_config(folder / "config.yaml", overrides)


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("llama", {"bidirectional_conditions", "ctc_weight"}),
        ("bert", {"mask_share"}),
        ("whisper", {"whisper"}),
    ],
)
def test_a_config_that_holds_every_familys_keys_keeps_its_identity(
    tiny_models, tmp_path, name, own
):
    model = {"pretrained": str(tiny_models / name)}
    config = config_of(tmp_path, model | EVERY_FAMILYS_KEYS)
    assert config == config_of(tmp_path, model)
    assert to_plain(config.model).keys() & EVERY_FAMILYS_KEYS.keys() == own
    identity = list(leaves(config.identity()["model"]))
    assert all(leaf in identity for leaf in leaves(EVERY_FAMILYS_KEYS))


@pytest.mark.parametrize(
    ("name", "key", "value", "owner"),
    [
        ("llama", "whisper", {"trim": True}, "whisper"),
        ("bert", "bidirectional_conditions", True, "causal_lm"),
        ("whisper", "ctc_weight", 0.3, "causal_lm"),
    ],
)
def test_a_setting_of_another_family_is_refused(tiny_models, tmp_path, name, key, value, owner):
    with pytest.raises(UserError, match=rf"yaml:\d: model.{key} is for the family {owner}"):
        config_of(tmp_path, {"pretrained": str(tiny_models / name), key: value})


@pytest.mark.parametrize(("name", "task"), [("llama", "mlm"), ("whisper", "textlm")])
def test_a_metric_that_the_family_cannot_measure_is_refused(tiny_models, tmp_path, name, task):
    config = config_of(tmp_path, {"pretrained": str(tiny_models / name)}, f"data.mix=[{task}]")
    with pytest.raises(UserError, match=r"needs model.family to be .*masked_lm"):
        resolve_task(task, config)


def test_reading_a_config_loads_no_torch(tiny_models, tmp_path):
    config_of(tmp_path, {"pretrained": str(tiny_models / "whisper")})
    script = "import sys, pathlib, speechlm.config as c; c.load_config(pathlib.Path(sys.argv[1]))\n"
    script += "sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, tmp_path / "config.yaml"], check=True, timeout=60)


def test_a_penalty_is_added_at_each_target_in_training_only(untrained, plugin):
    config, data, model = untrained("ctc", *plugin(), "train.stream_weights={text: [2]}")
    layout, examples = model.family.layout(data.vocabulary), data.train[0].examples
    sequences = [layout.example("asr", examples.segments(n), [0]) for n in range(3)]
    packed = pack(sequences, data.vocabulary)
    validation, training = (
        model.loss(model.train(mode)(packed), packed, config.train.stream_weights)
        for mode in (False, True)
    )

    alone = [model.target_logits(pack([one], data.vocabulary))["text"] for one in sequences]
    weight = 2 * 0.25 * (1 - config.model.ctc_weight)
    expected = torch.stack([weight * (one.exp().sum(-1).log() ** 2).sum() for one in alone])
    torch.testing.assert_close(training.loss - validation.loss, expected)
    torch.testing.assert_close(training[1:], validation[1:])
    head = model.heads["text_head"].weight
    ours, theirs = (
        torch.autograd.grad(loss.sum(), head)
        for loss in (training.loss - validation.loss, expected)
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_a_plugin_takes_no_published_model_from_the_family_that_it_extends(
    tiny_models, tmp_path, plugin
):
    model, overrides = {"pretrained": str(tiny_models / "whisper")}, plugin("whisper", "Whisper")
    assert config_of(tmp_path, model, overrides[0]).model.family == "whisper"
    assert config_of(tmp_path, model, *overrides).tokenizers["audio"].trains_encoder


def test_an_export_names_only_the_plugins_that_it_needs(toy_workdir, toy_data, tmp_path, plugin):
    (unneeded := tmp_path / "unneeded.py").touch()
    plugins = f"plugins=[{unneeded}, {tmp_path / 'penalised.py'}]"
    config = toy.make_run(toy_workdir, *plugin(), plugins).config
    ModelFolder(tmp_path, config, toy_data.vocabulary, {}, {}, [1]).write_header()
    (tmp_path / WEIGHTS).touch()
    assert json.loads((tmp_path / HEADER).read_text())["config"]["plugins"] == ["penalised.py"]
    assert ModelFolder.open(tmp_path).config.model.z_loss_weight == 0.25

    # Another family can start from it, without the keys that it lacks.
    adapted = toy.make_run(toy_workdir, f"train.init_from={tmp_path}", "model.family=causal_lm")
    assert adapted.config.model.family == "causal_lm"

    del FAMILIES.registered["penalised"]
    with pytest.raises(UserError, match=r"needs the plug-in penalised\.py, which is not loaded"):
        ModelFolder.open(tmp_path)
