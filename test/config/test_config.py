import random
import re
import subprocess
import sys
from dataclasses import replace

import pytest
from support import REPO

from speechlm.config import load_config, save_config
from speechlm.errors import UserError
from speechlm.sequence.task import resolve_task


@pytest.fixture
def load(tmp_path):
    def of(text, *overrides):
        (tmp_path / "c.yaml").write_text(text)
        return load_config(tmp_path / "c.yaml", overrides)

    return of


@pytest.mark.parametrize(
    ("text", "overrides", "has_lora", "corpora"),
    [
        ("model:\n  lora:\n    # rank: 4\ndata:\n  corpora:\n    b:", [], True, "ab"),
        ("model: null", ["model.lora=", "data=null"], True, "ab"),
        ("model: {lora: null}", [], False, "ab"),
        ("model: {<<: {lora: null}, lora: {rank: 4}}", [], True, "ab"),
        ("data: {corpora: {b: ~}}", [], True, "a"),
        ("", ["model.lora=null", "data={corpora: {a: null}}"], False, "b"),
    ],
)
def test_null_takes_an_inherited_part_away_and_a_blank_does_not(
    load, tmp_path, text, overrides, has_lora, corpora
):
    base = "model: {family: causal_lm, pretrained: lm, lora: {rank: 2}}\n"
    (tmp_path / "base.yaml").write_text(base + "data: {corpora: {a: {path: x}, b: {path: y}}}")
    config = load(f"base: base.yaml\n{text}", *overrides)
    assert (config.model.lora is not None, "".join(config.data.corpora)) == (has_lora, corpora)
    assert config.train.lr == (2e-4 if has_lora else 1e-5)


def test_a_number_without_a_point_is_a_number(load):
    config = load("train:\n  lr: 2e-5\n  max_steps: 1e4\n", "train.eps=1e-6")
    assert (config.train.lr, config.train.max_steps, config.train.eps) == (0.00002, 10000, 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\ntrian: {}", r"c.yaml:2: trian .*'train'"),
        ("train:\n  lr: 1\n  max_step: 3", r"c.yaml:3: train.max_step .*'max_steps'"),
        ("decode:\n  text:\n    beamsize: 3", r"c.yaml:3: decode.text.beamsize .*'beam_size'"),
        ("data:\n  mix:\n  - task: asr\n    wieght: 2", r"c.yaml:4: .*'weight'"),
        ("data:\n  mix: [asr, tss]", r"c.yaml:2: .*'tts'"),
        ("tokenizers:\n  audio:\n    type: dmell", r"c.yaml:3: .*'dmel'"),
        ("tokenizers:\n  audio:\n    type: codec", r"c.yaml:2: .*lacks 'model'"),
        ("train:\n  precision: bf17", r"c.yaml:2: .*'bf16'"),
        ("train:\n  max_steps: many", r"c.yaml:2: .*whole number"),
        ("train:\n  micro_batch_tokens: atuo", r"c.yaml:2: .*whole number, or auto"),
        ("train:\n  zero_stage: true", r"c.yaml:2: .*whole number"),
        ("train:\n  zero_stage: 4", r"c.yaml:2: .*3 or less"),
        ("train:\n  lr: .nan", r"c.yaml:2: .*a number"),
        ("decode:\n  audio: {guidance: 2}", r"c.yaml:2: .*condition_dropout"),
        ("augment:\n  equalize: 0.1", r"c.yaml:2: .*copy_voice"),
        ("decode:\n  text: {nbest: 2}", r"c.yaml:2: .*beam_size"),
        ("data:\n  corpora:\n    2020: {path: a}", r"c.yaml:2: data.corpora.2020 .*by no number"),
        ("train:\n  stream_weights:\n    audoi: [1]", r"c.yaml:3: .*no tokenizer.*'audio'"),
        ("", r"c.yaml:1: it holds no"),
        ("base: c.yaml", "its own `base`"),
    ],
)
def test_a_mistake_names_the_file_the_line_and_the_remedy(load, text, message):
    with pytest.raises(UserError, match=message):
        load(text)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.max_step=3", "'max_steps'"),
        ("data.mix.1.weight=2", "data.mix is a list of 1 item"),
        ("augment.speeds.0=0.9", "augment.speeds is written as no list"),
        ("augment.speeds=[3]", "from 0.5 to 2"),
        ("augment.time_masks=2", "needs `time_mask`"),
        ("augment.channel_masks=2", "needs `channel_mask`"),
        ("data.train_set=../a", "names a folder"),
        ("data.valid_set=null", "no entry of `mix` names one"),
        ("data.mix.0.weight=0", "a weight above 0"),
        ("data.corpora.2020.path=a", "by no number"),
        ("data.temperature=2", "is for data.corpora"),
        ("data={temperature: 2, corpora: {a: {share: 1}}}", "changes nothing"),
        ("tasks.asr.targets=[]", "name at least one file"),
        ("tasks.asr.instruction=<input> or <input>", "at most one <input>"),
        ("tokenizers.2nd.type=dmel", "named by a letter"),
        ("model.hidden_size=12", "even multiple"),
        ("train.decay_steps=3", "schedule: wsd"),
        ("train={lr: 0, new_lr: 1}", "train.freeze"),
        ("train={pipeline_stages: 2, zero_stage: 2}", "ZeRO-2"),
        ("train.stream_weights.audio=[0, 1]", "the first must be above 0"),
        ("decode.text={beam_size: 2, temperature: 1}", "does not sample"),
        ("decode.text.top_p=0.5", "top_p applies to sampling"),
        ("decode.text.guidance=2", "speech only"),
        ("decode.tasks.asd.beam_size=2", "'asr'"),
    ],
)
def test_a_mistake_in_an_override_names_the_override(load, override, message):
    with pytest.raises(UserError, match=f"^{re.escape(override)}: .*{message}"):
        load("train: {lr: 1}", override)


def test_overrides_beat_the_file_which_beats_its_base(load, tmp_path):
    (tmp_path / "b.yaml").write_text(
        "seed: 5\ntrain: {lr: 1, eps: 2, clip_norm: 3}\ntokenizers: {audio: {levels: 4}}"
    )
    config = load(
        "base: b.yaml\ntrain: {eps: 20, clip_norm: 30}\nmodel:\n",
        "train.clip_norm=300",
        "data.mix.0.weight=2",
        "tokenizers.audio.type=residual_mel",
    )
    assert (config.seed, config.train.lr, config.train.eps) == (5, 1, 20)
    assert (config.train.clip_norm, config.data.mix[0].weight) == (300, 2)
    assert config.tokenizers["audio"].streams == 4


def test_a_saved_config_loads_as_it_was(load, tmp_path):
    config = load(
        "data: {mix: [tts, {task: se, weight: 0.5}]}\ntrain: {lr: 1e-7, wandb_name: '1e3'}"
    )
    save_config(config, tmp_path / "saved.yaml")
    assert load_config(tmp_path / "saved.yaml") == config


def test_hardware_and_logging_are_no_part_of_the_identity(load):
    free = "zero_stage=3", "micro_batch_tokens=9", "log_every=1", "activation_checkpointing=true"
    assert load("{}", *(f"train.{key}" for key in free)).identity() == load("{}").identity()
    assert load("{}", "train.tokens_per_step=9").identity() != load("{}").identity()


@pytest.mark.parametrize("overrides", [[], ["train.precision=auto"]])
def test_an_experiment_from_before_auto_stays_in_fp32(load, tmp_path, overrides):
    old = replace(load("seed: 1", "train.precision=fp32"), written=("seed",))
    assert load("seed: 1").train.precision == "auto"
    config = load_config(tmp_path / "c.yaml", overrides, begun=lambda: old)
    assert config.train.precision == "fp32" and config.identity() == old.identity()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("{targets: [notes]}", "not the name of a data table"),
        ("{targets: [{file: text, tokenizer: audio}]}", "text holds text"),
        ("{targets: [text], aligned: true}", "aligned needs audio"),
    ],
)
def test_a_task_that_cannot_work_is_refused(load, task, message):
    with pytest.raises(UserError, match=f"tasks.mine: .*{message}"):
        resolve_task("mine", load(f"data: {{mix: [mine]}}\ntasks: {{mine: {task}}}"))


def test_a_mutated_config_gives_a_result_or_our_own_error(load, tmp_path):
    save_config(load("data: {mix: [asr, tts]}"), tmp_path / "whole.yaml")
    lines = (tmp_path / "whole.yaml").read_text().splitlines()
    values = ["", "[]", "{}", "[1, [2]]", "{a: 1}", "-1", "1e400", "null", "x", "true", "*a", "0"]
    generator, refused = random.Random(0), 0
    for _ in range(150):
        mutated, place = list(lines), generator.randrange(len(lines))
        key = lines[place].partition(":")[0]
        mutated[place] = generator.choice([f"{key}: {generator.choice(values)}"] * 3 + [key, ""])
        try:
            load("\n".join(mutated))
        except UserError:
            refused += 1
    assert 30 < refused < 150


def test_the_reference_page_is_current():
    script = REPO / "tools" / "write_config_reference.py"
    written = subprocess.check_output([sys.executable, script], text=True, timeout=60)
    assert written == (REPO / "docs" / "config.md").read_text(), f"run {script} > docs/config.md"


@pytest.mark.parametrize(
    "path", sorted(REPO.glob("egs/*/conf/*.yaml")), ids=lambda path: f"{path.parts[-3]}/{path.name}"
)
def test_every_recipes_config_is_valid(path):
    config = load_config(path)
    assert all(resolve_task(name, config).targets for name in config.tasks)
