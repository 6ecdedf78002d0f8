"""An audio LLM trains alike whole, under ZeRO-3 and in a pipeline, also if a rank hears nothing."""

import json

import pytest
import tiny_audio_llms
import torch
import toy
from safetensors.torch import load_file

SETTINGS = ["data.mix=[asr, mt]", "train={max_steps: 5, valid_every: 5, tokens_per_step: 400}"]
LORA = "model.lora={rank: 2}"
RECOMPUTE = "train.activation_checkpointing=true"
# By name, what is compared with plain data parallelism, and the settings of both.
LAYOUTS = {
    "full": (["train.zero_stage=3", RECOMPUTE], []),
    "lora": (["train.zero_stage=3"], [LORA]),
    "piped": (["train.pipeline_stages=2"], ["model.freeze_encoder=true"]),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory, train_scenarios, plain_workdir, partition_everything):
    output = tmp_path_factory.mktemp("audio_llm")
    folder = tiny_audio_llms.save("qwen2_audio", output / "published")
    common = [f"model.pretrained={folder}", *SETTINGS, partition_everything]
    toy.tokenize(plain_workdir, *common)
    scenarios = []
    for name, (layout, shared) in LAYOUTS.items():
        scenarios.append({"name": name, "set": [*common, *shared, *layout]})
        scenarios.append({"name": f"plain_{name}", "set": [*common, *shared, "train.zero_stage=0"]})
    return train_scenarios(2, output, scenarios, plain_workdir)


@pytest.mark.parametrize("name", LAYOUTS)
def test_it_ends_with_the_same_weights(runs, name):
    ours, plain = (runs / one for one in (name, f"plain_{name}"))
    figures = [[one["loss"] for one in toy.read_metrics(run, "train")] for run in (ours, plain)]
    assert len(figures[0]) == 5 and figures[0] == pytest.approx(figures[1], rel=1e-4)
    weights = [load_file(run / "checkpoints/step_5/model.safetensors") for run in (ours, plain)]
    # Adam turns the rounding of a gradient that is truly 0 into a whole step.
    torch.testing.assert_close(*weights, rtol=0, atol=1e-3)


def test_one_rank_had_only_text_while_the_other_had_audio(runs):
    def has_audio(rank):
        lines = (runs / "full" / f"rank{rank}.jsonl").read_text().splitlines()
        return [0 in batch for line in lines for batch in json.loads(line)["datasets"]]

    assert has_audio(0) != has_audio(1)
