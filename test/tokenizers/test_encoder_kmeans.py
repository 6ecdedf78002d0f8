import itertools
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file
from scipy.spatial.distance import cdist

from speechlm.errors import UserError
from speechlm.tokenizers.folder import load_tokenizer
from speechlm.tokenizers.types.encoder_kmeans import EncoderKMeansConfig

RATE = 8000
LAYERS = 3


def save_encoder(folder, kind="wav2vec2", **options):
    """Saves a tiny recogniser, head and all, and returns its encoder."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=16,
        num_hidden_layers=LAYERS,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=(8, 8, 8),
        conv_kernel=(10, 8, 4),
        conv_stride=(5, 4, 4),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        initializer_range=0.2,  # So that each layer changes its input a great deal.
        **options,
    )
    model = transformers.AutoModelForCTC.from_config(config).eval()
    model.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(sampling_rate=RATE).save_pretrained(folder)
    return model.base_model


def settings(model, **options):
    return EncoderKMeansConfig(
        type="encoder_kmeans", model=str(model), **{"layer": 2, "codebook_size": 12, **options}
    )


def assert_batch_changes_nothing(tokenizer, voice):
    lengths = [6500, 0, 8000, 300, 7211, 250, 8000]
    clips = [voice(RATE, seed=seed)[:length] for seed, length in enumerate(lengths)]
    alone = [tokenizer.encode(clip).tolist() for clip in clips]
    assert [tokens.tolist() for tokens in tokenizer.encode_batch(clips)] == alone


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    save_encoder(folder)
    return folder


@pytest.mark.parametrize(
    ("kind", "layer", "norm_first"),
    [
        ("wav2vec2", 0, False),
        ("wav2vec2", LAYERS, False),
        ("wav2vec2", 2, True),
        ("hubert", 1, False),
        ("hubert", 0, True),
        ("wavlm", 2, False),
        ("wavlm", 1, True),
    ],
)
def test_a_token_is_the_centre_nearest_to_the_whole_encoders_hidden_state(
    build, clips, voice, tmp_path, kind, layer, norm_first
):
    encoder = save_encoder(tmp_path / "source", kind, do_stable_layer_norm=norm_first)
    build(settings(tmp_path / "source", layer=layer), clips, into=tmp_path / "kept")
    shutil.rmtree(tmp_path / "source")
    tokenizer = load_tokenizer(tmp_path / "kept")

    sound = voice(RATE)
    standardised = torch.tensor((sound - sound.mean()) / sound.std())[None]
    with torch.no_grad():
        hidden = encoder(standardised, output_hidden_states=True).hidden_states[layer][0]
    centres = load_file(tmp_path / "kept/codebook.safetensors")["codebook"]
    expected = cdist(hidden, centres).argmin(axis=1)
    assert len(set(expected)) > 3
    assert tokenizer.sample_rate == RATE
    assert tokenizer.encode(sound).tolist() == expected[:, None].tolist()
    assert_batch_changes_nothing(tokenizer, voice)


def test_an_encoder_that_would_hear_padding_gets_none(build, clips, voice, tmp_path):
    save_encoder(tmp_path / "source", "hubert", conv_pos_batch_norm=True)
    weights = load_file(path := tmp_path / "source/model.safetensors")
    weights["hubert.encoder.pos_conv_embed.batch_norm.bias"] += 3
    save_file(weights, path)
    assert_batch_changes_nothing(build(settings(path.parent), clips), voice)


def test_the_folder_holds_no_pickle_and_only_the_layers_needed(build, clips, source, tmp_path):
    kept = tmp_path / "kept"
    build(settings(source), clips, into=kept)
    assert {path.suffix for path in kept.rglob("*.*")} == {".json", ".safetensors"}
    names = load_file(kept / "encoder/model.safetensors")
    assert {name.split(".")[2] for name in names if name.startswith("encoder.layers")} == {"0", "1"}
    assert not any("lm_head" in name for name in names)


def test_deduplication_collapses_runs_and_nothing_else(build, clips, voice, source):
    plain = build(settings(source), clips).encode(voice(RATE)).tolist()
    collapsed = build(settings(source, deduplicate=True), clips).encode(voice(RATE)).tolist()
    assert collapsed == [token for token, _ in itertools.groupby(plain)]
    assert len(collapsed) < len(plain)


def test_a_clip_shorter_than_the_receptive_field_gives_one_frame(build, clips, voice, source):
    tokenizer = build(settings(source), clips)
    for length in (0, 1, 104, 105):
        assert tokenizer.encode(voice(RATE)[:length]).shape == (1, 1)


def test_decoding_is_refused_with_the_remedy(build, clips, source):
    tokenizer = build(settings(source), clips)
    assert not tokenizer.Config.CAN_DECODE
    with pytest.raises(UserError, match="audio_output"):
        tokenizer.decode(np.zeros((3, 1), np.int32))


def test_a_layer_above_the_top_is_refused(build, clips, source):
    with pytest.raises(UserError, match=r"tokenizers\.mine\.layer is 4, but .* has 3 layers"):
        build(settings(source, layer=4), clips)


def test_a_model_that_is_no_speech_encoder_is_refused(build, clips, tmp_path):
    transformers.GPT2Config().save_pretrained(tmp_path / "gpt")
    with pytest.raises(UserError, match=r"tokenizers\.mine\.model .* gpt2.* wav2vec2, hubert"):
        build(settings(tmp_path / "gpt"), clips)


def test_a_checkpoint_with_a_hole_is_not_filled_at_random(build, clips, source, tmp_path):
    weights = shutil.copytree(source, tmp_path / "holed") / "model.safetensors"
    kept = {name: value for name, value in load_file(weights).items() if "layers.1." not in name}
    save_file(kept, weights)
    with pytest.raises(UserError, match=r"tokenizers\.mine\.model .* lacks .* encoder\.layers\.1"):
        build(settings(weights.parent), clips)
