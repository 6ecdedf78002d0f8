"""SpecAugment and span masking have the sizes that their settings state."""

import numpy as np
import pytest
import toy

from speechlm.config import AugmentConfig
from speechlm.data.augment import augment, mask_spans
from speechlm.data.iter_factory import ShardedIterFactory
from speechlm.errors import UserError
from speechlm.sequence.builder import Segment, build_example
from speechlm.sequence.vocabulary import PAD, Vocabulary
from speechlm.tokenizers.base import TokenSpace

SPACES = {
    "audio": TokenSpace(modality="audio", streams=80, codebook_size=16, channels=80),
    "text": TokenSpace(modality="text", streams=1, codebook_size=30),
}
VOCABULARY = Vocabulary(tasks=["asr"], spaces=SPACES, predicted=["text"], stream_pattern="delay")


def example(frames=400, letters=120):
    # Only the lowest and the highest level, so that their mean stands out.
    levels = 14 * (np.indices((frames, 80)).sum(axis=0) % 2)
    text = np.arange(letters)[:, None] % 30
    return [Segment("audio", "user", levels), Segment("text", "assistant", text)]


def runs(hidden):
    edges = np.diff([0, *hidden, 0]).nonzero()[0]
    return edges[1::2] - edges[::2]


def masked(frames, **settings):
    config = AugmentConfig(mask_with_mean=True, **settings)
    for seed in range(300):
        audio, _ = augment(example(frames), VOCABULARY, config, True, np.random.default_rng(seed))
        assert set(np.unique(audio.tokens)) <= {0, 7, 14}
        yield audio.tokens == 7


@pytest.mark.parametrize("frames, widest", [(200, 20), (600, 50)])
def test_a_time_mask_is_no_wider_than_its_frames_or_its_share(frames, widest):
    settings = {"time_mask": 0.1, "time_mask_frames": 50}
    widths = [one.all(axis=1).sum() for one in masked(frames, time_masks=1, **settings)]
    assert (min(widths), max(widths)) == (0, widest)
    assert 5 < max(len(runs(one[:, 0])) for one in masked(frames, time_masks=10, **settings)) <= 10


def test_two_bands_of_up_to_thirty_channels():
    bands = [runs(one.all(axis=0)) for one in masked(20, channel_mask=0.375, channel_masks=2)]
    assert max(map(len, bands)) == 2
    assert max(max(two) for two in bands if len(two) == 2) == 30


def test_spans_hide_half_the_text_from_the_context_and_nothing_from_the_loss():
    config = AugmentConfig(span_mask=0.5, span_mask_tokens=3, span_mask_probability=0.8)
    plain, hidden = build_example(VOCABULARY, "asr", example(10)), []
    for seed in range(500):
        changed = mask_spans(plain, config, np.random.default_rng(seed))
        assert changed.targets is plain.targets
        assert all(map(np.array_equal, changed.blocks[:-1], plain.blocks[:-1]))
        if (mask := changed.blocks[-1][:, 0] == PAD).any():
            assert np.array_equal(changed.blocks[-1][~mask], plain.blocks[-1][~mask])
            hidden.append(mask)
    assert len(hidden) / 500 == pytest.approx(0.8, abs=0.05)
    assert {one.sum() for one in hidden} == {60}
    assert np.concatenate([*map(runs, hidden)]).mean() == pytest.approx(3, abs=0.1)
    assert np.abs(np.mean(hidden, axis=0) - 0.5).max() < 0.1


@pytest.mark.parametrize("letters", [0, 1, 2, 3])
def test_a_short_text_is_never_hidden_whole(letters):
    plain = build_example(VOCABULARY, "asr", example(10, letters))
    changed = mask_spans(plain, AugmentConfig(span_mask=0.9), np.random.default_rng(0))
    assert (changed.blocks[-1] == PAD).sum() == max(letters - 1, 0)


def test_the_loader_masks_spans(toy_data):
    def unseen(augmentation):
        options = {"tokens_per_step": 400, "micro_batch_tokens": 999, "augmentation": augmentation}
        factory = ShardedIterFactory(toy_data.train[:1], toy_data.vocabulary, **options)
        [batch] = next(iter(factory.build_iter(1))).micro_batches
        return int((batch.packed.inputs.scales == 0).sum())

    assert unseen(AugmentConfig(span_mask=0.5)) > unseen(None)


def test_span_masking_is_refused_where_it_would_not_apply(plain_workdir, family):
    with pytest.raises(UserError, match=r"augment\.span_mask is not for whisper"):
        toy.make_run(plain_workdir, *family("whisper"), "augment.span_mask=0.5")
