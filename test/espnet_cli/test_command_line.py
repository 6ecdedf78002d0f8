"""`speechlm train` with ESPnet's flags, specifiers, registry and configs."""

import contextlib
import copy
import json
import random
import re
import shlex
import shutil
import sys

import pytest
import torch
import toy
import yaml
from deepspeed.runtime import lr_schedules
from safetensors.torch import load_file
from warm_start import warm_starts

from speechlm.bin import train as train_command
from speechlm.config import TrainConfig, load_config, save_config
from speechlm.config.loading import build_config
from speechlm.config.schema import leaves
from speechlm.errors import UserError
from speechlm.espnet.specifiers import REGISTRY_VARIABLE, dataset_files, parse_specifiers
from speechlm.espnet.training_config import Translation
from speechlm.formats.audio.commands import CONSENT_VARIABLE, commands_allowed
from speechlm.stages.common import experiment
from speechlm.train.deepspeed.config import deepspeed_json
from speechlm.train.optimization import learning_rate

TRAIN_YAML = """\
job_type: speechlm
seed: 7
multimodal_io:
  text:
    tokenizer_name: ./llama
model:
  model_choice: parallel
  model_hf_tag: ./llama
  activation_checkpointing: true
data_loading:
  batchfy_method: bucket
  batch_size: 50
trainer:
  deepspeed_config: ds.json
  max_step: 40
  save_interval: 20
  log_interval: 2
  freeze_param: [multimodal_io_dict.discrete_audio, model.layers.0]
"""
DEEPSPEED = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": False},
    "zero_optimization": {"stage": 2, "contiguous_gradients": True},
    "optimizer": {
        "type": "Adam",
        "params": {"lr": 1e-3, "betas": [0.9, 0.95], "adam_w_mode": True},
    },
    "scheduler": {"type": "WarmupCosineLR", "params": {"warmup_num_steps": 4}},
}
SMALL = ["model.max_length=96", "tokenizers.audio_output.codebook_size=8"]
ASR = ["--train-unregistered-specifier", "audio_to_text:a:a set.json"]
ASR += ["--valid-unregistered-specifier", "audio_to_text:b:b set.json"]


@pytest.fixture
def project(tmp_path, monkeypatch, tiny_models):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_models / "llama", tmp_path / "llama")
    (tmp_path / "train.yaml").write_text(TRAIN_YAML)
    (tmp_path / "ds.json").write_text(json.dumps(DEEPSPEED, indent=1))
    for name, count in (("a", 10), ("b", 4)):
        toy.write_set(tmp_path / "kaldi" / name, toy.random_sentences(count, count))
        files = {
            f"{name} set": [("audio1", "wav.scp", "kaldi_audio"), ("text1", "text", "text")],
            f"{name}_chat": [("dialogue", "dialogue.jsonl", "dialogue")],
        }
        for stem, entries in files.items():
            listed = [{"name": n, "path": f"kaldi/{name}/{f}", "reader": r} for n, f, r in entries]
            samples = [f"u{number:04d}" for number in range(count)]
            document = {"data_entry": listed, "samples": samples}
            (tmp_path / f"{stem}.json").write_text(json.dumps(document))
    (tmp_path / "registry.yaml").write_text("chat: {path: a_chat.json}\nother: {size: 3}\n")
    monkeypatch.setenv(REGISTRY_VARIABLE, ":absent.yaml:registry.yaml")
    return tmp_path


@warm_starts()
def test_all_four_tasks_train_on_two_ranks_from_espnets_files(project):
    options = ["--train-config", "train.yaml", "--stats-dir", "stats", "--output-dir", "exp"]
    options += [
        "--train-unregistered-specifier",
        "audio_to_text:a:a set.json:1.5 text_only:a:a set.json",
    ]
    options += ["--train-unregistered-specifier", "text_to_audio:a:a set.json:0.5"]
    options += ["--train-registered-specifier", "dialogue:chat:2", "--save-loader-state"]
    options += ["--valid-unregistered-specifier", "audio_to_text:b:b set.json"]
    options += ["--wandb-mode", "disabled", "--log-level", "INFO", *SMALL]
    command = [*toy.torchrun(2), "-m", "speechlm.bin.train", *options]
    with toy.Background(project / "log", *command) as job:
        assert job.wait() == 0, job.output
    assert "is not used" not in job.output

    before, after = (load_file(project / f / "model.safetensors") for f in ("llama", "exp/model"))
    for layer, is_frozen in ((0, True), (1, False)):
        name = f"model.layers.{layer}.mlp.up_proj.weight"
        assert torch.equal(after[f"backbone.{name}"], before[name]) == is_frozen
        assert torch.allclose(after[f"backbone.{name}"], before[name], atol=0.05)
    config = load_config(project / "exp" / "config.yaml")
    train = config.train
    assert (config.seed, train.max_steps, train.valid_every, train.log_every) == (7, 20, 10, 1)
    assert (train.tokens_per_step, train.micro_batch_tokens, train.zero_stage) == (200, 50, 2)
    assert (train.lr, train.betas, train.clip_norm) == (1e-3, (0.9, 0.95), 0.5)
    assert (train.schedule, train.warmup_steps, train.weight_decay) == ("cosine", 4, 0)
    first_epoch = [
        line for line in toy.read_metrics(project / "exp", "train") if line["epoch"] == 1
    ]
    seen = {
        name: sum(line.get(f"{name}/examples", 0) for line in first_epoch)
        for name in ("asr/a", "textlm/a", "tts/a", "dialogue/chat")
    }
    assert seen == {"asr/a": 15, "textlm/a": 10, "tts/a": 5, "dialogue/chat": 20}
    valid = toy.read_metrics(project / "exp", "valid")[-2:]
    assert [line["examples"] for line in valid] == [4, 4] and valid[1]["loss"] < valid[0]["loss"]


@pytest.mark.parametrize(
    ("unregistered", "registered", "message"),
    [
        (["audio_to_txt:a:a_chat.json"], [], "'audio_to_text'"),
        (["text_only:a"], [], "task:name:data_json"),
        (["text_only:a:a_chat.json:0"], [], "above 0"),
        (["text_only:a:a_chat.json:1,5"], [], "above 0"),
        (["text_only:a:absent.json"], [], "no file"),
        (["dialogue:a:a_chat.json dialogue:a:b_chat.json"], [], "its own name"),
        ([], ["dialogue:chats"], "'chat'"),
        ([], ["dialogue:other"], f"{REGISTRY_VARIABLE} lists. absent.yaml does not exist"),
    ],
)
def test_a_wrong_specifier_is_explained(project, unregistered, registered, message):
    with pytest.raises(UserError, match=message):
        dataset_files(parse_specifiers(unregistered, registered))


def test_codec_settings_are_mapped(project):
    codec = {"codec_choice": "Xcodec", "codec_hf_model_tag": "x", "codec_max_token_per_frame": 2}
    codec |= {"stream_weights": [1, 0.5], "delay_interleave": True}
    document = {"multimodal_io": {"discrete_audio": codec}}
    document["preprocessor"] = {"audio_input": "discrete_audio", "audio_cfg": 0.05}
    (project / "codec.yaml").write_text(yaml.safe_dump(document))
    assert Translation(project / "codec.yaml", ranks=1).plain == {
        "tokenizers": {"audio": {"type": "codec", "model": "x", "streams": 2}},
        "model": {"stream_pattern": "delay"},
        "augment": {"condition_dropout": 0.05},
        "train": {"stream_weights": {"audio": [1, 0.5]}},
    }


def translated(project, trainer=None, deepspeed=None, **sections):
    """Its own keys, as they reach the config."""
    (project / "own.json").write_text(json.dumps(deepspeed or {}, indent=1))
    document = {"trainer": {"deepspeed_config": "own.json"} | (trainer or {})} | sections
    (project / "own.yaml").write_text(yaml.safe_dump(document))
    translation = Translation(project / "own.yaml", ranks=2)
    return build_config(translation.plain, translation.places, [], project / "own.yaml")


def adam(**params):
    return {"deepspeed": {"optimizer": {"type": "Adam", "params": params}}}


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"deepspeed": {"optimizer": {"type": "SGD"}}}, "own.json:3: optimizer.type is 'SGD'"),
        ({"deepspeed": {"scheduler": {"type": "OneCycle"}}}, "OneCycle.*WarmupCosineLR"),
        (adam(adam_w_mode=False, weight_decay=0.1), "adam_w_mode"),
        (adam(amsgrad=True), "amsgrad"),
        (adam(momentum=0.9), "optimizer.params.momentum"),
        ({"deepspeed": {"train_batch_size": 3, "train_micro_batch_size_per_gpu": 1}}, "2 rank"),
        ({"deepspeed": {"bf16": {"enabled": True}, "fp16": {"enabled": True}}}, "choose one"),
        ({"trainer": {"type": "titan", "optimizer": {"name": "SGD"}}}, "AdamW alone"),
        ({"trainer": {"type": "titan", "titan_config": {"pp_degree": 2}}}, "pp_degree"),
        ({"trainer": {"optimizer": {"lr": 0.1}}}, "trainer.optimizer.lr"),
        ({"trainer": {"max_step": 0}}, "own.yaml:3: trainer.max_step is 0"),
        ({"trainer": {"type": "lightning"}}, "deepspeed, titan"),
        ({"trainer": {"model_init": "normal"}}, "trainer.model_init"),
        ({"preprocessor": {"loss_region": "all"}}, "own.yaml:2: preprocessor.loss_region"),
        ({"multimodal_io": {"discrete_audio": {"ssl_choice": "ESPnet"}}}, "ssl_choice"),
        ({"model": {"model_conf": {"attention_dropout": 0.1}}}, "attention_dropout"),
        ({"model": {"layers": 2}}, "KEY=VALUE"),
        ({"job_type": "asr", "model": {"model_choice": "x"}}, "(?s)job_type.*model_choice"),
        (
            {"model": {"model_hf_tag": "a"}, "multimodal_io": {"text": {"tokenizer_name": "b"}}},
            "tokenizer_name",
        ),
    ],
)
def test_a_key_that_cannot_be_honoured_stops(tmp_path, monkeypatch, files, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message):
        translated(tmp_path, **files)


@pytest.mark.parametrize(
    ("kind", "params"),
    [
        ("WarmupLR", {}),
        ("WarmupLR", {"warmup_min_lr": 0.1, "warmup_max_lr": 0.25, "warmup_type": "linear"}),
        ("WarmupDecayLR", {"total_num_steps": 900, "warmup_max_lr": 0.5, "warmup_min_lr": 0.1}),
        ("WarmupDecayLR", {"total_num_steps": 5000, "warmup_max_lr": 0.5, "warmup_type": "linear"}),
        ("WarmupCosineLR", {"total_num_steps": 900, "warmup_min_ratio": 0.3, "cos_min_ratio": 0.1}),
        ("WarmupCosineLR", {"total_num_steps": 1000, "warmup_type": "linear"}),
    ],
)
def test_the_rates_are_those_of_deepspeeds_own_scheduler(tmp_path, monkeypatch, kind, params):
    monkeypatch.chdir(tmp_path)
    params = params | {"warmup_num_steps": 300}
    own = adam(lr=0.5)["deepspeed"] | {"scheduler": {"type": kind, "params": params}}
    own |= {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1}
    train = translated(tmp_path, {"max_step": 4000}, own).train
    assert train.max_steps == 1000
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler = getattr(lr_schedules, kind)(optimizer, **params)
    for step in range(1, 1001):
        scheduler.step()
        expected = optimizer.param_groups[0]["lr"]
        assert learning_rate(train, step, 1000) == pytest.approx(expected, abs=0.002), step


def test_titans_keys_are_honoured(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trainer = {"type": "titan", "max_step": 50, "optimizer": {"name": "AdamW", "beta2": 0.99}}
    trainer["lr_scheduler"] = {"warmup_steps": 5, "min_lr_ratio": 0.3, "decay_end_step": 40}
    trainer["titan_config"] = {"dp_shard": -1, "gradient_clipping": 2}
    trainer["titan_config"]["activation_checkpoint"] = "full"
    trainer["titan_config"]["mixed_precision_param"] = "bfloat16"
    train = translated(tmp_path, trainer).train
    assert (train.betas, train.weight_decay, train.clip_norm) == ((0.9, 0.99), 0.1, 2)
    assert train.precision == "bf16" and train.activation_checkpointing
    rates = [learning_rate(train, step, 50) for step in (5, 40, 50)]
    assert rates == pytest.approx([1e-4, 3e-5, 3e-5])


@pytest.mark.parametrize("frozen", [[], ["multimodal_io_dict.continuous_audio"]])
def test_the_encoder_is_loaded_and_trains_unless_it_is_frozen(tmp_path, monkeypatch, frozen):
    monkeypatch.chdir(tmp_path)
    encoder = {"encoder_choice": "huggingface", "encoder_hf_model_tag": "x", "dtype": "bfloat16"}
    sections = {"multimodal_io": {"continuous_audio": encoder}}
    audio = translated(tmp_path, {"freeze_param": frozen}, **sections).tokenizers["audio"]
    assert (audio.type, audio.model, audio.trainable) == ("encoder", "x", not frozen)


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"max_grad_norm": 0.1}, "max_grad_norm is not a DeepSpeed setting"),
        ({"loss_scale": 128}, "loss_scale is not a DeepSpeed setting"),
        ({"bfloat16": {"enabled": True}}, "train.precision"),
        ({"gradient_allreduce_op": "sum"}, "gradient_allreduce_op"),
    ],
)
def test_a_deepspeed_key_that_would_be_passed_over_stops(tmp_path, own, message):
    (path := tmp_path / "ds.json").write_text(json.dumps(own))
    with pytest.raises(UserError, match=message):
        deepspeed_json(TrainConfig(deepspeed_config=str(path)), parameters=10)


def command(monkeypatch, *options):
    """Up to where training would start."""
    monkeypatch.setattr(sys, "argv", ["train", "--output-dir", "exp", *options, *SMALL])
    return train_command._build_run(train_command._parse())


@pytest.mark.parametrize(
    "mine", ["model/my_weights.pth", "config.yaml", "data/a/text", "dump/a/feats.ark"]
)
def test_a_users_file_in_the_output_folder_stops_the_run(project, monkeypatch, mine):
    (path := project / "exp" / mine).parent.mkdir(parents=True)
    path.write_text(TRAIN_YAML)
    config = str(path) if mine == "config.yaml" else "train.yaml"
    with pytest.raises(UserError, match=mine.split("/")[0]):
        command(monkeypatch, "--train-config", config, *ASR)
    assert path.read_text() == TRAIN_YAML


@pytest.mark.parametrize(
    ("path", "message"), [("checkpoints/step_5", "got to step_10"), ("w.pt", "ESPnet's weights")]
)
def test_a_resume_path_in_the_output_folder_is_not_ignored(project, monkeypatch, path, message):
    for step in (5, 10):
        (project / "exp" / "checkpoints" / f"step_{step}").mkdir(parents=True)
    (project / "exp" / "w.pt").write_bytes(b"PK")
    with pytest.raises(UserError, match=message):
        command(monkeypatch, "--train-config", "train.yaml", "--resume-path", f"exp/{path}", *ASR)


def test_a_size_that_the_pretrained_model_would_ignore_stops_before_any_work(project, monkeypatch):
    with pytest.raises(UserError, match="has its own size"):
        command(monkeypatch, "--train-config", "train.yaml", *ASR, "model.layers=12")
    assert not (project / "exp").exists()


def test_a_run_whose_files_have_changed_goes_on_as_its_refusal_says(project, monkeypatch):
    run = command(monkeypatch, "--train-config", "train.yaml", *ASR)
    experiment.begin(run.workspace(), run.experiment)
    (run.experiment / "checkpoints/step_1").mkdir(parents=True)
    (project / "train.yaml").write_text(TRAIN_YAML.replace("seed: 7", "seed: 8"))
    with pytest.raises(UserError, match="seed was 7, now 8") as raised:
        command(monkeypatch, "--train-config", "train.yaml", *ASR)
    again = command(monkeypatch, *shlex.split(str(raised.value).splitlines()[-1])[-2:], *ASR)
    assert again.config == run.config


@pytest.mark.parametrize("has_specifiers", [True, False])
def test_the_config_can_give_consent(project, monkeypatch, has_specifiers):
    monkeypatch.setenv(CONSENT_VARIABLE, "0")
    toy.write_config(project / "own.yaml")
    run = command(monkeypatch, "--train-config", "own.yaml", *ASR)
    save_config(run.config, project / "saved.yaml")
    assert not commands_allowed()
    options = ASR * has_specifiers
    command(monkeypatch, "--train-config", "saved.yaml", *options, "data.allow_commands=true")
    assert commands_allowed()


def test_a_share_of_a_validation_set_is_refused(project, monkeypatch):
    with pytest.raises(UserError, match=r"factor 0\.5"):
        command(monkeypatch, "--train-config", "train.yaml", *ASR[:3], f"{ASR[3]}:0.5")


def test_a_command_in_a_dataset_needs_consent(project, monkeypatch):
    table = project / "kaldi" / "b" / "wav.scp"
    table.write_text(re.sub(r" (/.*)", r" touch MARK; cat '\1' |", table.read_text(), count=1))
    with pytest.raises(UserError, match="--allow-commands"):
        command(monkeypatch, "--train-config", "train.yaml", *ASR)
    assert not list(project.rglob("MARK"))


@pytest.mark.parametrize(
    ("audio_input", "frozen"),
    [("continuous_audio", ["backbone.model"]), ("discrete_audio", ["backbone.model", "embedding"])],
)
def test_a_frozen_model_can_still_learn_to_listen(tmp_path, audio_input, frozen):
    document = {
        "trainer": {"freeze_param": ["model"]},
        "preprocessor": {"audio_input": audio_input},
    }
    (tmp_path / "own.yaml").write_text(yaml.safe_dump(document))
    assert Translation(tmp_path / "own.yaml", ranks=1).freeze(is_pretrained=True) == frozen


def test_a_begun_run_keeps_the_defaults_that_it_had(project):
    implied = Translation(project / "train.yaml", ranks=1).plain["train"]
    kept = Translation(project / "train.yaml", 1, ["train.warmup_shape", "train.betas"]).plain
    assert implied.pop("warmup_shape") == "log" and kept["train"] == implied


def test_a_misspelt_espnet_key_stops(project):
    (project / "train.yaml").write_text(TRAIN_YAML.replace("max_step", "max_stepp"))
    with pytest.raises(UserError, match=r"train.yaml:15: trainer.max_stepp .*'trainer.max_step'"):
        Translation(project / "train.yaml", ranks=1)


def test_a_resume_path_that_is_no_model_is_an_error(project, monkeypatch):
    with pytest.raises(UserError, match="--resume-path: typo is no exported model"):
        command(monkeypatch, "--train-config", "train.yaml", "--resume-path", "typo")


@pytest.mark.parametrize("name", ["train.yaml", "ds.json", "registry.yaml"])
def test_a_mutated_file_gives_a_config_or_our_own_error(project, name):
    original, generator, accepted = (
        yaml.safe_load((project / name).read_text()),
        random.Random(0),
        0,
    )
    keys = [key[:depth] for key, _ in leaves(original) for depth in range(1, len(key) + 1)]
    for _ in range(60):
        document = section = copy.deepcopy(original)
        *parents, last = generator.choice(keys)
        for parent in parents:
            section = section[parent]
        section[last] = generator.choice([None, -1, 0.5, "x", "auto", [], [{}], {"a": 1}, True])
        (project / name).write_text(json.dumps(document))
        with contextlib.suppress(UserError):
            parse_specifiers([], ["dialogue:chat"])
            translation = Translation(project / "train.yaml", ranks=1)
            build_config(translation.plain, translation.places, [], project / "train.yaml")
            accepted += 1
    assert 0 < accepted < 60
