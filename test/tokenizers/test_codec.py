import json
import shutil
from dataclasses import replace
from unittest.mock import create_autospec

import numpy as np
import pytest
import torch
import transformers
from pystoi import stoi

from speechlm.errors import UserError
from speechlm.formats.audio import load_audio_file
from speechlm.tokenizers.folder import load_tokenizer
from speechlm.tokenizers.types.codec import CodecConfig, CodecTokenizer

# Every codec below has four codebooks of 16 entries, and 200 frames a second.
RATE, HOP = 8000, 40
SEANET = {"sampling_rate": RATE, "hidden_size": 16, "num_filters": 4, "codebook_size": 16}
DAC = {"encoder_hidden_size": 4, "decoder_hidden_size": 16, "downsampling_ratios": [2, 4, 5]}
HUBERT = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
    "conv_dim": [8, 8],
    "conv_kernel": [10, 9],
    "conv_stride": [5, 8],
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
HF_CONFIGS = {
    "encodec": {**SEANET, "upsampling_ratios": [5, 4, 2], "target_bandwidths": [0.8, 3.2]},
    "dac": {**DAC, "sampling_rate": RATE, "n_codebooks": 4, "codebook_size": 16},
    "mimi": {
        **SEANET,
        "upsampling_ratios": [5, 4],
        "num_quantizers": 4,
        "codebook_dim": 8,
        "vector_quantization_hidden_dimension": 8,
        "upsample_groups": 16,
        "num_hidden_layers": 1,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
    },
    "xcodec": {
        "sample_rate": RATE,
        "codebook_size": 16,
        "target_bandwidths": [0.8, 3.2],
        "acoustic_model_config": {**DAC, "upsampling_ratios": [5, 4, 2], "hidden_size": 16},
        "semantic_model_config": HUBERT,
    },
}


@torch.no_grad()
def save_codec(folder, kind, **options):
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(
        transformers.AutoConfig.for_model(kind, **HF_CONFIGS[kind], **options)
    )
    # As initialised, codebooks are zero and biases drown the signal, so all frames get one code.
    for name, value in model.state_dict().items():
        if name.endswith((".embed", ".embed_sum")):
            value.normal_(0, 0.02)
        elif "bias" in name:
            value.zero_()
        elif name.endswith("original0"):  # The gain of a weight-normalised convolution.
            value.fill_(0.7)
        elif name.endswith("weight") and value.dim() == 3:
            value.normal_(0, 0.7 * value[0].numel() ** -0.5)
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module", params=HF_CONFIGS)
def codec(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    return folder, save_codec(folder, request.param)


@pytest.mark.parametrize("streams", [1, 4])
def test_tokens_and_sound_are_those_of_the_codecs_own_forward_pass(build, voice, codec, streams):
    folder, model = codec
    tokenizer = build(CodecConfig(type="codec", model=str(folder), streams=streams))
    sound = voice(RATE, seconds=0.5)
    limit = {"dac": {"n_quantizers": streams}, "mimi": {"num_quantizers": streams}}.get(
        model.config.model_type, {"bandwidth": 0.8 * streams}
    )
    with torch.no_grad():
        expected = model(torch.tensor(sound)[None, None], **limit)

    tokens = tokenizer.encode(sound)
    assert (tokenizer.sample_rate, tokenizer.space.codebook_size) == (RATE, 16)
    assert tokens.shape == (len(sound) // HOP, streams)
    assert all(len(set(stream)) > 3 for stream in tokens.T)
    assert tokens.T.tolist() == expected.audio_codes.reshape(streams, -1).tolist()
    decoded, wanted = tokenizer.decode(tokens), expected.audio_values.flatten().clamp(-1, 1)
    assert decoded.dtype == np.float32
    assert wanted.std() > 1e-4
    np.testing.assert_allclose(decoded, wanted, atol=1e-6)


def test_a_forecast_tells_what_is_stored(codec):
    folder, model = codec
    space, numbers = CodecTokenizer.forecast(
        CodecConfig(type="codec", model=str(folder), streams=2)
    )
    assert (space.streams, space.codebook_size, space.frame_rate) == (2, 16, RATE / HOP)
    assert numbers == sum(tensor.numel() for tensor in model.state_dict().values())


def test_a_partial_frame_counts_and_no_frames_are_no_sound(build, voice, codec):
    tokenizer = build(CodecConfig(type="codec", model=str(codec[0]), streams=2))
    for length, frames in [(0, 1), (1, 1), (HOP, 1), (HOP + 1, 2), (7 * HOP - 1, 7)]:
        tokens = tokenizer.encode(voice(RATE)[:length])
        assert tokens.shape == (frames, 2)
        # DAC's odd strides lose a few samples.
        assert frames * HOP - 8 <= len(tokenizer.decode(tokens)) <= frames * HOP
    assert tokenizer.decode(np.zeros((0, 2), np.int32)).shape == (0,)


@pytest.mark.parametrize(
    ("kind", "options", "calls"),
    [
        ("mimi", {"sliding_window": 20}, 4),
        ("encodec", {}, 5),
        ("encodec", {"use_causal_conv": False}, 7),
        ("encodec", {"norm_type": "time_group_norm"}, 7),
        ("dac", {}, 7),
        ("xcodec", {}, 7),
    ],
)
def test_clips_in_a_batch_get_the_tokens_that_they_get_alone(
    build, voice, tmp_path, monkeypatch, kind, options, calls
):
    model = save_codec(tmp_path / "source", kind, **options)
    config = CodecConfig(type="codec", model=str(tmp_path / "source"), normalize_loudness=True)
    tokenizer = build(replace(config, streams=4))
    lengths = [80 * HOP, 0, 6 * HOP, 100 * HOP - 7, 4 * HOP, 91 * HOP + 1, 5 * HOP, 100 * HOP]
    clips = [voice(RATE, seed=seed)[:length] for seed, length in enumerate(lengths)]
    alone = [tokenizer.encode(clip).tolist() for clip in clips]
    encode = create_autospec(type(model).encode, side_effect=type(model).encode)
    monkeypatch.setattr(type(model), "encode", encode)
    assert [tokens.tolist() for tokens in tokenizer.encode_batch(clips)] == alone
    assert encode.call_count == calls
    assert tokenizer.encode_batch([]) == []


def test_too_many_streams_are_refused(build, codec):
    with pytest.raises(UserError, match=r"tokenizers\.mine\.streams is 5, but .* has 4 codebooks"):
        build(CodecConfig(type="codec", model=str(codec[0]), streams=5))


def test_a_pickled_source_is_copied_as_safetensors_and_not_needed_again(build, voice, tmp_path):
    source, kept = tmp_path / "source", tmp_path / "kept"
    torch.save(save_codec(source, "dac").state_dict(), source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    before = build(CodecConfig(type="codec", model=str(source), streams=2), into=kept).encode(
        voice(RATE)
    )
    shutil.rmtree(source)
    assert {path.suffix for path in kept.rglob("*.*")} == {".json", ".safetensors"}
    assert load_tokenizer(kept).encode(voice(RATE)).tolist() == before.tolist()


def test_published_mimi_named_by_its_commit(build, hub, corpora, tmp_path, monkeypatch):
    config = CodecConfig(type="codec", model=hub("kyutai/mimi"), copy_weights=False)
    tokenizer = build(config, into=(kept := tmp_path / "kept"))
    assert sum(path.stat().st_size for path in kept.rglob("*")) < 2000
    whole = load_audio_file(corpora / "ljspeech/LJSpeech-1.1/wavs/LJ001-0002.wav", 24000)
    clips = [whole[: 20 * 1920], whole[1920 : 17 * 1920]]
    model = transformers.MimiModel.from_pretrained(config.model)
    with torch.no_grad():
        codes = [model.encode(torch.tensor(clip)[None, None]).audio_codes[0] for clip in clips]
    tokens = tokenizer.encode_batch(clips)
    assert [one.T.tolist() for one in tokens] == [one[:8].tolist() for one in codes]
    assert stoi(clips[0], sound := tokenizer.decode(tokens[0]), 24000) > 0.85
    assert tokenizer.decodes_start
    assert tokenizer.decode_start(tokens[0][:5]) == pytest.approx(sound[: 5 * 1920], abs=1e-5)

    (kept / "revision.json").write_text(json.dumps({"commit": "0" * 40}))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=f"needs kyutai/mimi at the commit {'0' * 40}"):
        load_tokenizer(kept)


def test_a_folder_has_no_commit_to_be_named_by(tmp_path):
    with pytest.raises(UserError, match="needs `model` to be a hub name"):
        CodecConfig(type="codec", model=str(tmp_path), copy_weights=False)


def test_a_damaged_copy_is_named(build, tmp_path):
    save_codec(tmp_path / "source", "dac")
    build(
        CodecConfig(type="codec", model=str(tmp_path / "source"), streams=2), into=tmp_path / "kept"
    )
    (tmp_path / "kept/codec/model.safetensors").write_bytes(b"cut short")
    with pytest.raises(UserError, match=r"kept is damaged"):
        load_tokenizer(tmp_path / "kept")


def test_a_missing_folder_is_refused(build, tmp_path):
    with pytest.raises(UserError, match=r"tokenizers\.mine\.model .* cannot be loaded .* folder"):
        build(CodecConfig(type="codec", model=str(tmp_path / "absent")))


@pytest.mark.parametrize(
    ("kind", "options", "remedy"),
    [
        ("wav2vec2", {}, "encodec, dac, mimi, xcodec"),
        ("encodec", {"audio_channels": 2}, "plain mono"),
        ("encodec", {"normalize": True}, "plain mono"),
        ("encodec", {"chunk_length_s": 1.0, "overlap": 0.01}, "plain mono"),
    ],
)
def test_an_unsupported_model_is_refused(build, tmp_path, kind, options, remedy):
    transformers.AutoConfig.for_model(kind, **options).save_pretrained(tmp_path / "source")
    with pytest.raises(UserError, match=rf"tokenizers\.mine\.model .* {remedy}"):
        build(CodecConfig(type="codec", model=str(tmp_path / "source")))
