"""A dry run's figures against a model that is really built, and files that are really written."""

import re
import shutil
import subprocess
from dataclasses import replace

import pytest
import tiny
import torch
import toy
import transformers
from support import REPO
from warm_start import warm_starts

from speechlm.config import TrainConfig
from speechlm.data.packing import pack
from speechlm.errors import UserError
from speechlm.stages.common import experiment
from speechlm.stages.dry_run import DryRun, model
from speechlm.stages.dry_run.tokens import Tokens
from speechlm.train.start import starting_model

FP32 = TrainConfig(precision="fp32")


def foreseen(run, done=0):
    return model.weightless_network(run.config, Tokens(run.workspace(), done).vocabulary())


def shapes(network):
    return {name: (one.shape, one.requires_grad) for name, one in network.named_parameters()}


def size(*folders):
    return sum(path.stat().st_size for one in folders for path in one.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "name", ["gpt2", "bert", "lora", "whisper", "frozen_whisper", "trainable_wav2vec2"]
)
def test_the_network_is_foreseen_without_data(name, untrained, tiny_models, tmp_path):
    built = untrained(name)[2]
    (tmp_path / "config.yaml").write_text("seed: 0")
    network = foreseen(toy.make_run(tmp_path, *tiny.settings(tiny_models)[name]))
    assert all(parameter.is_meta for parameter in network.parameters())
    assert shapes(network) == shapes(built)


@pytest.mark.parametrize(
    "keys",
    [
        "type: encoder, model: MODELS/whisper, stack: 2",
        "type: encoder_kmeans, model: MODELS/wav2vec2, layer: 1, codebook_size: 4",
        "type: log_mel, channels: 10, stack: 2",
        "type: residual_mel, streams: 2, codebook_size: 4, channels: 10",
    ],
)
def test_an_audio_tokenizer_is_foreseen(keys, family, plain_workdir, tiny_models):
    setting = f"tokenizers.audio={{{keys.replace('MODELS', str(tiny_models))}}}"
    workspace = toy.make_run(plain_workdir, *family("llama", setting)).workspace()
    before, after = (Tokens(workspace, done).forecasts["audio"] for done in (2, 3))
    assert before.space == after.space
    assert before.space.frame_rate == pytest.approx(after.space.frame_rate, rel=0.01)
    assert before.parameters == pytest.approx(after.parameters, rel=0.2)  # With its header.


def test_the_tokens_take_the_disk_that_was_foreseen(tmp_path):
    for name in "train", "valid", "test":
        toy.write_set(tmp_path / "data" / name, toy.random_sentences(12, len(name)))
    audio = {"trim_silence": False, "channels": 80, "frame_rate": 100}
    toy.write_config(
        tmp_path / "config.yaml", tokenizers={"audio": audio}, augment={"speeds": [0.8, 1.0]}
    )
    toy.tokenize(tmp_path)
    expected = Tokens(toy.make_run(tmp_path).workspace(), done=2).store_bytes()
    assert expected == pytest.approx(size(tmp_path / "dump/tokens"), rel=0.05)


@pytest.mark.parametrize("settings", [[], ["model.lora={}"], ["train.freeze=[backbone.layers.0]"]])
def test_the_memory_is_that_of_a_training_step(toy_workdir, toy_data, settings):
    run = toy.make_run(toy_workdir, "model={hidden_size: 128, feed_forward_size: 384}", *settings)
    network, built = foreseen(run, done=3), starting_model(run.config, toy_data, {})
    assert shapes(network) == shapes(built)

    trainable = [one for one in built.parameters() if one.requires_grad]
    adam, packed = (
        torch.optim.AdamW(trainable),
        pack(toy.examples(run.config, toy_data), built.vocabulary),
    )
    built.loss(built(packed), packed, {}).loss.sum().backward()
    adam.step()
    moments = [state[key] for state in adam.state.values() for key in ("exp_avg", "exp_avg_sq")]
    held = [*built.parameters(), *(one.grad for one in trainable), *moments]
    assert model.state_bytes(network, FP32, 1) == sum(one.nbytes for one in held)


def test_activations_are_about_what_the_backward_pass_keeps(toy_workdir, toy_data):
    run = toy.make_run(toy_workdir, "model={hidden_size: 128, feed_forward_size: 384, layers: 4}")
    built = starting_model(run.config, toy_data, {})
    packed, kept = pack(toy.examples(run.config, toy_data, 24), built.vocabulary), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        scores = built(packed)
    for parameter in built.parameters():
        kept.pop(parameter.untyped_storage().data_ptr(), None)
    expected = model.activation_bytes(foreseen(run, 3), FP32) * sum(packed.lengths)
    assert scores and expected == pytest.approx(sum(kept.values()), rel=0.3)
    # With recomputation, one of the four layers and the input of each.
    least = model.activation_bytes(foreseen(run, 3), replace(FP32, activation_checkpointing=True))
    assert least == expected / sum(packed.lengths) / 4 + 4 * 128 * 4


@warm_starts()
def test_a_large_model_is_sized_from_its_config_before_stage_1(tiny_models, tmp_path):
    large = shutil.copytree(tiny_models / "llama", tmp_path / "large")
    (large / "model.safetensors").write_text("no weights")
    hf_config = transformers.LlamaConfig(vocab_size=12, hidden_size=2**16, num_hidden_layers=2)
    hf_config.save_pretrained(large)  # Its weights would take 150 GB.
    (config := tmp_path / "c.yaml").write_text(f"model: {{pretrained: {large}}}")
    options = ["--config", config, "--workdir", tmp_path / "work", "--dry_run", "true"]
    command = [REPO / "egs/TEMPLATE/run.sh", *options, "--ngpu", "8", "--set", "train.zero_stage=3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("would run") == 9 and not (tmp_path / "work").exists()
    assert "ranks: 8, with bf16, ZeRO-3" in done.stdout
    with torch.device("meta"):
        parameters = transformers.LlamaForCausalLM(hf_config).num_parameters()
    total = re.search(r"parameters: about ([\d,]+),", done.stdout)[1].replace(",", "")
    assert int(total) == pytest.approx(parameters, rel=0.01)


def test_each_way_of_sharing_holds_less(toy_workdir):
    run = toy.make_run(toy_workdir, "model.layers=4")
    network = foreseen(run, done=3)

    def held(**settings):
        return model.state_bytes(network, replace(FP32, **settings), ranks=4)

    one, two, three = (held(zero_stage=stage) for stage in (1, 2, 3))
    assert held() > one > two > three
    assert held(pipeline_stages=4) < held() and held(precision="bf16", zero_stage=1) < one


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tokenizers.audio={type: codec, model: /absent}", "tokenizers.audio.model is '/absent'"),
        ("tokenizers.audio={type: encoder, model: LLAMA}", "of the kind llama"),
        ("tokenizers.text={type: pretrained, model: /absent}", "tokenizers.text.model"),
        ("train.init_from=/absent", "no exported model"),
        ("train.freeze=[nothing]", "no parameter matches"),
        ("score.judge=LLAMA", "score.judge"),
        ("score.speaker_model=LLAMA", "score.speaker_model"),
    ],
)
def test_what_would_stop_the_run_stops_the_dry_run(tiny_models, tmp_path, setting, message):
    toy.write_config(tmp_path / "config.yaml", data={"mix": ["asr", "tts"]})
    run = toy.make_run(tmp_path, setting.replace("LLAMA", str(tiny_models / "llama")))
    with pytest.raises(UserError, match=message):
        DryRun(run, start=1).report()


def test_a_changed_setting_is_refused_even_if_the_data_must_be_checked_again(tmp_path):
    toy.write_plain_workdir(tmp_path)
    toy.write_config(tmp_path / "config.yaml")
    toy.tokenize(tmp_path)
    run = toy.make_run(tmp_path)
    experiment.begin(run.workspace(), run.experiment)
    (run.experiment / "checkpoints/step_1").mkdir(parents=True)
    (tmp_path / "data/audio/train/u0000 wav.wav").touch()
    lines = DryRun(run, start=2).report()
    assert lines[0] == "Stage 2 (validate): would run"
    assert "Stage 4 (tokenize): up to date, unless an earlier stage changes what it reads" in lines
    with pytest.raises(UserError, match=r"train\.lr was 0\.003, now 1"):
        DryRun(toy.make_run(tmp_path, "train.lr=1"), start=2).report()
