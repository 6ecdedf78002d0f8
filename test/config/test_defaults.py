"""Defaults that follow from the model that training starts with."""

import json
import tarfile

import pytest
from support import REPO

from speechlm.config import load_config, to_plain
from speechlm.train import optimization

HF_CONFIGS = {
    "whisper": {"model_type": "whisper"},
    "bert": {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
    "llama": {"model_type": "llama", "architectures": ["LlamaForCausalLM"]},
}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, hf_config in HF_CONFIGS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(json.dumps(hf_config))
    (tmp_path / "c.yaml").write_text("seed: 0\n")
    return lambda *settings: load_config(tmp_path / "c.yaml", settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ([], ("causal_lm", 1e-3, None, 100, None, "never")),
        (["model.pretrained=whisper"], ("whisper", 1e-5, None, None, 3, "unless_beaten")),
        (["model.pretrained=bert"], ("masked_lm", 1e-5, None, None, 3, "unless_beaten")),
        (["model.pretrained=llama"], ("causal_lm", 1e-5, 1e-3, None, None, "unless_beaten")),
        (
            ["model={pretrained: llama, lora: {rank: 2}}"],
            ("causal_lm", 2e-4, 1e-3, None, None, "unless_beaten"),
        ),
        (
            ["model.pretrained=llama", "train.lr=0.1"],
            ("causal_lm", 0.1, None, None, None, "if_better"),
        ),
        (
            ["model.pretrained=whisper", "train.max_steps=900"],
            ("whisper", 1e-5, None, None, None, "unless_beaten"),
        ),
        (
            ["tokenizers.audio={type: encoder, model: whisper, trainable: true}"],
            ("causal_lm", 1e-5, 1e-3, 100, None, "never"),
        ),
    ],
)
def test_each_kind_of_start_has_its_defaults(load, settings, expected):
    config = load(*settings)
    keys = "lr", "new_lr", "warmup_steps", "max_epochs", "keep_start"
    assert (config.model.family, *(getattr(config.train, key) for key in keys)) == expected


def test_the_family_of_a_published_model_is_read_from_the_cache(load, hub, monkeypatch):
    name = hub("openai/whisper-tiny")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    assert load(f"model.pretrained={name}").model.family == "whisper"


@pytest.mark.parametrize("steps", [1, 3, 30, 100_000])
def test_a_fine_tuning_of_any_length_warms_up_and_is_validated_within_it(load, steps):
    train = load("model.pretrained=whisper").train
    early = range(1, min(100, steps // 10 + 1) + 1)
    assert max(optimization.learning_rate(train, step, steps) for step in early) == train.lr
    assert steps // optimization.valid_interval(train, steps) >= min(steps, 10)


@pytest.mark.parametrize("source", ["exp", "exp/model", "model.tar.gz"])
def test_the_sources_model_and_tokenizers_are_the_defaults(load, tmp_path, source):
    base = load_config(REPO / "egs/an4/conf/default.yaml", ["model.lora.rank=2"])
    (tmp_path / "exp/model").mkdir(parents=True)
    (tmp_path / "exp/model/config.json").write_text(json.dumps({"config": to_plain(base)}))
    with tarfile.open(tmp_path / "model.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "exp", "exp")
    config = load(f"train.init_from={source}", "model.dropout=0.3")
    assert config.tokenizers == base.tokenizers
    assert to_plain(config.model) == to_plain(base.model) | {"dropout": 0.3, "lora": None}
    assert (config.train.lr, config.train.keep_start) == (3e-4, "unless_beaten")
