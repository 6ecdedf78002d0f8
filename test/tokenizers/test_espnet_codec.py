"""Most of these need the `espnet` extra; docs/tokenizers.md tells how to run them."""

import shutil
import sys
from argparse import Namespace
from copy import deepcopy

import numpy as np
import pytest
import torch
import yaml

from speechlm.errors import UserError
from speechlm.tokenizers.folder import load_tokenizer
from speechlm.tokenizers.types.espnet_codec import EspnetCodecConfig

INFERENCE = "espnet2.bin.gan_codec_inference"
RATE, HOP = 8000, 40
GENERATOR = {
    "hidden_dim": 8,
    "encdec_n_filters": 4,
    "encdec_ratios": [5, 4, 2],
    "encdec_lstm": 1,
    "quantizer_n_q": 6,
    "quantizer_bins": 16,
    "quantizer_kmeans_iters": 5,
    "quantizer_target_bandwidth": [0.8, 3.2],  # Four of the six codebooks.
}


@pytest.fixture(scope="module")
def espnet():
    reason = "needs the full ESPnet (the espnet extra, on Python 3.12)"
    return pytest.importorskip(INFERENCE, reason=reason, exc_type=ImportError)


@torch.no_grad()
def save_codec(espnet, folder, kind, sound):
    """Saves a random codec as an ESPnet training run does, and returns it."""
    torch.manual_seed(0)
    config = {
        "codec": kind,
        "codec_conf": {"sampling_rate": RATE, "generator_params": GENERATOR},
        "model_conf": {},
        "use_preprocessor": True,
        "iterator_type": "chunk",
        "chunk_length": RATE,
        "output_dir": str(folder),
    }
    if kind == "encodec":  # Its default for this does not fit its own discriminator.
        config["codec_conf"]["discriminator_params"] = {
            "msstft_discriminator_params": {"filters": 2}
        }
    model = espnet.GANCodecTask.build_model(Namespace(**deepcopy(config))).eval()
    generator = model.codec.generator
    for name, value in generator.named_parameters():
        if "bias" in name:
            value.zero_()
    # The first pass through the quantiser fits its codebooks.
    generator.quantizer(generator.encoder(torch.tensor(sound)[None, None]), generator.frame_rate)
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    torch.save(model.state_dict(), folder / "9epoch.pth")
    return model


@pytest.fixture(scope="module")
def source(espnet, voice, tmp_path_factory):
    folder = tmp_path_factory.mktemp("soundstream")
    save_codec(espnet, folder, "soundstream", voice(RATE))
    return folder


@pytest.mark.parametrize("kind", ["soundstream", "encodec", "dac"])
def test_tokens_and_sound_are_espnets_own_with_the_source_gone(
    espnet, build, voice, tmp_path, kind
):
    source, kept, sound = tmp_path / "source", tmp_path / "kept", voice(RATE)
    source.mkdir()
    model = save_codec(espnet, source, kind, sound)
    build(EspnetCodecConfig(type="espnet_codec", model=str(source), streams=3), into=kept)
    shutil.rmtree(source)
    assert {path.suffix for path in kept.iterdir()} == {".json", ".yaml", ".safetensors"}
    assert str(source) not in (kept / "config.yaml").read_text()

    tokenizer = load_tokenizer(kept)
    tokens = tokenizer.encode(sound)
    with torch.no_grad():
        codes = model.encode(torch.tensor(sound))[:3]
        wanted = model.decode(codes).flatten().clamp(-1, 1)
    assert (tokenizer.sample_rate, tokenizer.space.codebook_size) == (RATE, 16)
    assert all(len(set(stream)) > 3 for stream in tokens.T)
    assert tokens.T.tolist() == codes[:, 0].tolist()
    np.testing.assert_allclose(tokenizer.decode(tokens), wanted, atol=1e-6)

    for length, frames in [(0, 1), (1, 1), (HOP + 1, 2)]:
        assert tokenizer.decode(tokenizer.encode(sound[:length])).shape == (frames * HOP,)
    assert tokenizer.decode(tokens[:0]).shape == (0,)


def test_a_tag_goes_through_espnets_downloader(espnet, build, voice, source, monkeypatch):
    zoo = {
        "lab/tiny": {"train_config": source / "config.yaml", "model_file": source / "9epoch.pth"}
    }
    monkeypatch.setattr(espnet, "download_pretrained", zoo.__getitem__)
    by_tag = build(EspnetCodecConfig(type="espnet_codec", model="lab/tiny", streams=2))
    by_file = build(
        EspnetCodecConfig(type="espnet_codec", model=str(source / "9epoch.pth"), streams=2)
    )
    assert by_tag.encode(voice(RATE)).tolist() == by_file.encode(voice(RATE)).tolist()
    with pytest.raises(UserError, match=r"tokenizers\.mine\.model is 'lab/gone', which cannot be"):
        build(EspnetCodecConfig(type="espnet_codec", model="lab/gone"))


def test_more_streams_than_the_top_bandwidth_gives_are_refused(build, source):
    with pytest.raises(UserError, match=r"tokenizers\.mine\.streams is 5, but .* has 4 codebooks"):
        build(EspnetCodecConfig(type="espnet_codec", model=str(source), streams=5))


def test_the_checkpoint_of_another_model_is_refused(build, source, tmp_path):
    shutil.copy(source / "config.yaml", tmp_path)
    torch.save({"ctc.weight": torch.zeros(1)}, tmp_path / "asr.pth")
    with pytest.raises(UserError, match=r"tokenizers\.mine\.model .* lacks .* codec\.generator"):
        build(EspnetCodecConfig(type="espnet_codec", model=str(tmp_path)))


def test_funcodec_is_refused(espnet, build, tmp_path):
    generator = {**GENERATOR, "encdec_ratios": [[4, 1], [4, 2]], "codec_domain": ["time"] * 2}
    codec = {"codec": "funcodec", "codec_conf": {"generator_params": generator}}
    config = {**codec, "model_conf": {}, "use_preprocessor": False}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    torch.save(espnet.AudioCoding(tmp_path / "config.yaml").model.state_dict(), tmp_path / "1.pth")
    with pytest.raises(UserError, match=r"tokenizers\.mine\.model .* funcodec.* soundstream"):
        build(EspnetCodecConfig(type="espnet_codec", model=str(tmp_path)))


def test_a_folder_of_several_checkpoints_is_refused(build, tmp_path):
    for name in ("1epoch.pth", "2epoch.pth"):
        (tmp_path / name).touch()
    with pytest.raises(UserError, match=r"tokenizers\.mine\.model .* 2 \.pth files"):
        build(EspnetCodecConfig(type="espnet_codec", model=str(tmp_path)))


def test_a_missing_extra_is_named_with_its_install_command(build, monkeypatch):
    monkeypatch.setitem(sys.modules, INFERENCE, None)
    with pytest.raises(UserError, match=r"`espnet` extra .* pip install .*espnet"):
        build(EspnetCodecConfig(type="espnet_codec", model="lab/tiny"))
