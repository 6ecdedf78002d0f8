"""The result does not depend on ranks, ZeRO stage or micro-batch size."""

import json

import pytest
import torch
import toy
from reference import mean_loss, train_plainly

from speechlm.stages.common.datasets import training_data

RANKS, STAGES = (1, 2, 3), (0, 1, 2, 3)
MANY = "data.mix.2.valid_set=many"
# One step of validation then holds hundreds of examples, in uneven micro-batches.
WIDE = ["train.max_steps=0", "train.tokens_per_step=3000", "train.micro_batch_tokens=170"]
FEW = ["data.valid_set=one", "data.mix=[textlm]", "train.max_steps=0"]


@pytest.fixture(scope="module", params=RANKS)
def trained(request, tmp_path_factory, train_scenarios, partition_everything):
    ranks, output = request.param, tmp_path_factory.mktemp("ranks")
    scenarios = []
    for stage in STAGES:
        zero = [f"train.zero_stage={stage}", partition_everything]
        micro = f"train.micro_batch_tokens={(1, 25, 40, 1000)[(ranks + stage) % 4]}"
        recompute = f"train.activation_checkpointing={ranks == 2}"
        scenarios.append({"name": f"zero{stage}", "set": [*zero, micro, recompute]})
        if stage in (0, 3):
            scenarios.append({"name": f"many{stage}", "set": [*zero, MANY, *WIDE]})
            scenarios.append({"name": f"few{stage}", "set": [*zero, *FEW]})
    offload = output / "offload.json"
    offload.write_text(json.dumps({"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}))
    settings = ["train.zero_stage=2", f"train.deepspeed_config={offload}"]
    scenarios.append({"name": "offload", "set": [*settings, "train.micro_batch_tokens=25"]})
    return train_scenarios(ranks, output, scenarios)


@pytest.fixture(scope="module")
def plain(toy_workdir, toy_data):
    return train_plainly(toy.make_run(toy_workdir).config, toy_data)


@torch.no_grad()
def plain_validation(model, config, datasets):
    examples = [(n, i) for n, dataset in enumerate(datasets) for i in range(len(dataset.examples))]
    return mean_loss(model, datasets, examples, config.train.stream_weights).item()


@pytest.fixture(scope="module")
def untrained_validation(toy_workdir):
    figures = {}
    for name, overrides in {"many": [MANY, *WIDE], "few": FEW}.items():
        run = toy.make_run(toy_workdir, *overrides)
        data = training_data(run.workspace())
        figures[name] = plain_validation(train_plainly(run.config, data)[0], run.config, data.valid)
    return figures


@pytest.mark.parametrize("name", [*(f"zero{stage}" for stage in STAGES), "offload"])
def test_twenty_steps_give_the_losses_of_a_plain_loop(trained, plain, name):
    losses, norms = zip(*plain[1], strict=True)
    lines = toy.read_metrics(trained / name, "train")
    assert [line["step"] for line in lines] == list(range(1, 21))
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-4)
    assert [line["grad_norm"] for line in lines] == pytest.approx(norms, rel=1e-3)
    assert max(norms) > 1, "clipping never came into play"
    assert lines[-1]["epoch"] > 1


@pytest.mark.parametrize("stage", STAGES)
def test_validation_after_training_is_that_of_the_plain_model(
    trained, plain, stage, toy_workdir, toy_data
):
    expected = plain_validation(plain[0], toy.make_run(toy_workdir).config, toy_data.valid)
    line = toy.read_metrics(trained / f"zero{stage}", "valid")[-1]
    assert line["loss"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("stage", (0, 3))
@pytest.mark.parametrize(("name", "set_name", "count"), [("many", "many", 1001), ("few", "one", 1)])
def test_validation_counts_each_example_once(
    trained, untrained_validation, stage, name, set_name, count, toy_workdir
):
    [line] = toy.read_metrics(trained / f"{name}{stage}", "valid")
    lines = (toy_workdir / "data" / set_name / "text").read_text().splitlines()
    assert line[f"textlm/{set_name}/examples"] == count
    # Each line's id stands for its end token.
    assert line[f"textlm/{set_name}/tokens"] == sum(len(text.split()) for text in lines)
    assert line["loss"] == pytest.approx(untrained_validation[name], rel=1e-5)
