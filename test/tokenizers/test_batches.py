import numpy as np
import pytest
import torch

from speechlm.tokenizers.common.batches import ACCELERATOR_SECONDS, in_batches
from speechlm.tokenizers.types.encoder import EncoderConfig


def test_a_batch_is_bounded_and_mostly_audio_and_the_order_is_kept():
    seconds = [*np.random.default_rng(0).uniform(0, 30, 200), 500, 0, 0]
    batches = []

    def run(batch):
        batches.append(batch)
        return batch

    assert in_batches(run, seconds, seconds, torch.device("cuda")) == seconds
    assert batches[0] == [500] and len(batches) < 50
    for batch in batches[1:]:
        assert len(batch) * max(batch) <= ACCELERATOR_SECONDS
        assert min(batch) >= 0.75 * max(batch)


@pytest.mark.parametrize(
    ("kind", "trim"), [("whisper", False), ("whisper", True), ("wav2vec2", False)]
)
def test_features_in_a_batch_are_those_of_each_clip_alone(build, voice, tiny_models, kind, trim):
    model = str(tiny_models / kind)
    tokenizer = build(EncoderConfig(type="encoder", model=model, trim=trim, stack=2))
    # The longest takes three of this Whisper's windows.
    clips = [voice(16_000, seconds, seed) for seed, seconds in enumerate([0.8, 2.9, 0.01, 1, 0.85])]
    for clip, features in zip(clips, tokenizer.encode_batch(clips), strict=True):
        np.testing.assert_allclose(features, tokenizer.encode(clip), atol=2e-5, strict=True)
