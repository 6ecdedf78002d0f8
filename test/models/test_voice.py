"""`copy_voice`, with random weights and synthetic frames."""

import numpy as np
import pytest
import torch
from reference import PlainModel

from speechlm.config import AugmentConfig, load_config
from speechlm.data.augment import augment
from speechlm.data.packing import pack
from speechlm.errors import UserError
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.sequence.builder import Segment, build_example, hide_conditions
from speechlm.sequence.task import resolve_task
from speechlm.sequence.vocabulary import Pace, Vocabulary
from speechlm.tokenizers.base import TokenSpace

CHANNELS, LEVELS = 6, 16
SPACES = {
    "text": TokenSpace(modality="text", streams=1, codebook_size=3),
    "voice": TokenSpace(modality="audio", streams=3 * CHANNELS, codebook_size=LEVELS, channels=6),
    "audio": TokenSpace(modality="audio", streams=2 * CHANNELS, codebook_size=LEVELS, channels=6),
}
VOCABULARY = Vocabulary(
    ["named", "prompted", "written"],
    SPACES,
    ["audio", "text"],
    "parallel",
    paces=dict.fromkeys(["named", "prompted"], Pace([2] * 4, 0, {})),
    non_autoregressive={"named": "audio", "prompted": "audio"},
    copied_voices={"prompted": "voice"},
)
TEXT = Segment("text", "user", np.array([[1], [2]]))


@pytest.fixture
def model():
    torch.manual_seed(0)
    return MultiStreamLM(CausalConfig(hidden_size=32, layers=1, heads=2), VOCABULARY)


def frames(name, role, count, generator):
    return Segment(name, role, generator.integers(LEVELS, size=(count, SPACES[name].streams)))


def written():
    return build_example(VOCABULARY, "written", [TEXT._replace(role="assistant")])


def loss(model, sequences):
    packed = pack(sequences, VOCABULARY)
    return model.loss(model(packed), packed, {}).loss


def test_packed_examples_copy_from_their_own_prompts_alone(model):
    generator, plain = np.random.default_rng(0), PlainModel(model)
    spoken = [
        [
            frames("voice", "user", heard, generator),
            TEXT,
            frames("audio", "assistant", n, generator),
        ]
        for heard, n in [(1, 40), (30, 3), (7, 9)]
    ]
    sequences = [build_example(VOCABULARY, "prompted", one) for one in spoken]
    sequences.insert(1, written())
    sequences.insert(0, build_example(VOCABULARY, "named", spoken[0][1:]))
    sequences.append(build_example(VOCABULARY, "prompted", hide_conditions(spoken[2], "voice")))
    expected = torch.stack([plain.loss(one)[0] for one in sequences])
    torch.testing.assert_close(loss(model, sequences), expected, rtol=1e-5, atol=1e-3)
    assert not sequences[-1].voice.any()
    levels = (sequences[3].voice + 0.5) * (LEVELS - 1)
    assert levels[4] == pytest.approx(spoken[1][0].tokens[1, CHANNELS : 2 * CHANNELS], abs=1e-5)


def changed(segments, seed, voice="voice", **settings):
    generator = np.random.default_rng(seed)
    return augment(segments, VOCABULARY, AugmentConfig(**settings), True, generator, voice)


def level_example(count):
    prompt, speech = (np.full((count, SPACES[name].streams), 8) for name in ("voice", "audio"))
    return [Segment("voice", "user", prompt), TEXT, Segment("audio", "assistant", speech)]


def test_prompt_and_target_go_through_one_filter_of_the_stated_spread():
    segments, gains = level_example(500), []
    for seed in range(100):
        prompt, text, speech = changed(segments, seed, equalize=0.1)
        heard, said = (one.tokens.reshape(-1, CHANNELS).mean(0) - 8 for one in (prompt, speech))
        assert heard == pytest.approx(said, abs=0.1) and text is TEXT
        gains.append(said)
    assert np.std(gains) == pytest.approx(0.1 * (LEVELS - 1), rel=0.15)
    assert (changed(segments, 0, None, equalize=0.1)[-1].tokens == 8).all(), "in another task"


def test_guidance_is_trained_without_the_voice_and_with_the_text():
    prompt, text, speech = changed(level_example(3), 0, condition_dropout=0.9)
    assert (prompt.tokens == -1).all() and text is TEXT and (speech.tokens == 8).all()


def test_a_batch_without_speech_uses_every_parameter_as_zero_needs(model):
    loss(model, [written()]).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


@pytest.mark.parametrize(
    ("task", "more", "message"),
    [
        ("tts_prompt: {copy_voice: true}", "", "needs `autoregressive: false`"),
        ("tts: {copy_voice: true, autoregressive: false}", "", "one clip as a condition"),
        (None, "{type: residual_mel}", "Give both the type dmel"),
        (None, "{type: dmel, channels: 20}", "the same `sample_rate` and `channels`"),
    ],
)
def test_it_is_refused_where_it_cannot_work(tmp_path, task, more, message):
    task = task or "tts_prompt: {copy_voice: true, autoregressive: false}"
    name = task.partition(":")[0]
    (path := tmp_path / "config.yaml").write_text(
        f"data: {{mix: [{name}]}}\ntasks: {{{task}}}\nmodel: {{stream_pattern: parallel}}\n"
        f"tokenizers: {{audio_output: {more or '{type: dmel}'}}}"
    )
    with pytest.raises(UserError, match=f"tasks.{name}: .*{message}"):
        resolve_task(name, load_config(path))
