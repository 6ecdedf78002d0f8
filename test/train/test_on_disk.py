"""Tensors that are built, read and written without all of them being in memory."""

import sys

import psutil
import pytest
import torch
import toy
from safetensors.torch import save_file
from torch import nn

from speechlm.stages.common.datasets import training_data
from speechlm.train.on_disk import parameters_in
from speechlm.train.start import starting_model
from speechlm.train.tensor_file import FilePlan, Share, Spec, TensorFile

TENSORS = {
    "weight": torch.randn(5, 7),
    "größe": torch.randn(3).bfloat16(),
    "bias": torch.randn(2),
    "count": torch.tensor(9),
    "mask": torch.tensor([True, False, True]),
    "nothing": torch.empty(0, 4),
}


@pytest.mark.parametrize("writers", [1, 3])
def test_shares_make_the_file_that_the_library_writes(tmp_path, writers):
    layout = FilePlan({name: Spec.of(tensor) for name, tensor in TENSORS.items()}, {"format": "pt"})
    layout.create(tmp_path / "ours")
    for writer in reversed(range(writers)):
        shares = {}
        for name, tensor in TENSORS.items():
            parts = tensor.flatten().tensor_split(writers)
            shares[name] = Share(Spec.of(tensor), sum(map(len, parts[:writer])), parts[writer])
        layout.write(tmp_path / "ours", shares.items())
    save_file(TENSORS, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def test_the_librarys_file_is_read_whole_and_in_parts(tmp_path):
    save_file(TENSORS, tmp_path / "theirs")
    file = TensorFile(tmp_path / "theirs")
    torch.testing.assert_close(dict(file), TENSORS, rtol=0, atol=0)
    assert file.read("weight", range(9, 12)).equal(TENSORS["weight"][1, 2:5])


@pytest.mark.parametrize(
    "model", [["log_mel"], ["llama", "model.lora={rank: 2}"], ["trainable_wav2vec2"], ["bert"]]
)
def test_a_model_built_on_disk_has_the_same_bits(tmp_path, plain_workdir, family, model):
    run = toy.make_run(plain_workdir, *family(*model))
    data = training_data(run.workspace())
    with parameters_in(tmp_path):
        built = starting_model(run.config, data, {})
    assert all(one.untyped_storage().filename for one in built.parameters() if one.ndim > 1)
    expected = starting_model(run.config, data, {}).state_dict()
    torch.testing.assert_close(built.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="other kernels keep the pages as they like")
def test_it_takes_no_memory_even_after_it_has_run(tmp_path):
    def resident():
        return sum(one.rss for one in psutil.Process().memory_maps() if str(tmp_path) in one.path)

    with parameters_in(tmp_path):
        model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
        output = model(torch.ones(512))
        assert resident() == 0
    assert model(torch.ones(512)).equal(output) and resident() >= 4 * 512 * 512 * 4
