"""Search over a random model with a tiny vocabulary, against uncached stock transformers."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from reference import PlainModel

from speechlm.config import SearchConfig
from speechlm.generate.search import Bounds, beam_search, sample
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.models.causal_lm.predictor import Predictor
from speechlm.sequence.builder import Segment, build_example, build_prompt, hide_conditions
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.base import TokenSpace

SPACES = {
    "text": TokenSpace(modality="text", streams=1, codebook_size=4, unknown=0),
    "audio": TokenSpace(modality="audio", streams=3, codebook_size=30),
}
pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


def make_model(pattern="delay", seed=0, aligned=()):
    torch.manual_seed(seed)
    vocabulary = Vocabulary(["task"], SPACES, SPACES, pattern, aligned)
    model = MultiStreamLM(CausalConfig(hidden_size=32, layers=2, heads=2), vocabulary).eval()
    for parameter in model.parameters():
        parameter.mul_(8 if parameter.ndim > 1 else 1)
    return model


def conditions(frames):
    return [Segment("audio", "user", np.random.default_rng(frames).integers(30, size=(frames, 3)))]


def start(model, name, inputs, guidance=1.0):
    hidden = map(hide_conditions, inputs) if guidance != 1 else []
    prompts = (
        [build_prompt(model.vocabulary, "task", s, name) for s in x] for x in (inputs, hidden)
    )
    return Predictor(model, name, *prompts, guidance)


def bounds(name, shortest, longest):
    return Bounds(shortest, longest, np.empty((0, SPACES[name].streams), int))


def uncached(plain, name, segments, tokens):
    """The target's cells and their logits, from one pass over the finished sequence."""
    example = build_example(
        plain.vocabulary, "task", [*segments, Segment(name, "assistant", tokens)]
    )
    [(_, first, cells, _)] = example.targets
    return cells, plain.logits(name, plain.hidden(example.blocks)[first:])


@pytest.mark.parametrize(
    ("name", "pattern", "guidance"),
    [
        ("text", "delay", 1),
        ("audio", "delay", 1),
        ("audio", "parallel", 1),
        ("audio", "delay", 2.5),
    ],
)
def test_cached_decoding_equals_uncached(name, pattern, guidance):
    model = make_model(pattern)
    inputs, plain = [conditions(frames) for frames in (1, 40, 3, 17, 9)], PlainModel(model)
    # Long enough for the cache to grow, and uneven, so that sequences leave the batch.
    limits = [bounds(name, shortest, shortest + 12) for shortest in (0, 45, 2, 0, 20)]
    found = sample(start(model, name, inputs, guidance), limits, SearchConfig(), [None] * 5)
    end = SPACES[name].codebook_size
    for segments, limit, (tokens, _, cut_off, _) in zip(inputs, limits, found, strict=True):
        cells, logits = uncached(plain, name, segments, tokens)
        if guidance != 1:
            baseline = uncached(plain, name, hide_conditions(segments), tokens)[1]
            ends = logits.softmax(-1)[..., -1:]
            codes = (baseline + guidance * (logits - baseline))[..., :-1].softmax(-1)
            logits = torch.cat([codes * (1 - ends), ends], dim=-1).log()
        logits[:, 1:, end] = logits[: limit.min_frames, 0, end] = -torch.inf
        if name == "text":
            logits[..., 0] = -torch.inf
        best = logits.argmax(-1).numpy()
        assert cut_off == (best[len(tokens), 0] != end)
        assert len(tokens) == limit.max_frames or not cut_off
        best[len(tokens), 0] = end
        assert best[cells >= 0].tolist() == cells[cells >= 0].tolist()


def test_an_aligned_task_decodes_from_the_rows_that_it_was_trained_on():
    model, inputs = make_model(aligned=["task"]), [conditions(frames) for frames in (7, 1, 12)]
    limits = [bounds("audio", *[len(segment.tokens)] * 2) for [segment] in inputs]
    found = sample(start(model, "audio", inputs), limits, SearchConfig(), [None] * 3)
    for segments, (tokens, _, _, log_prob) in zip(inputs, found, strict=True):
        cells, logits = uncached(PlainModel(model), "audio", segments, tokens)
        chosen = logits.log_softmax(-1).gather(-1, torch.tensor(cells.clip(min=0))[..., None])
        assert log_prob == pytest.approx(chosen[cells >= 0].sum().item(), abs=1e-3)


@pytest.mark.parametrize("penalty", [0, 1, 2, -0.5])
@pytest.mark.parametrize("seed", range(3))
def test_a_wide_beam_equals_exhaustive_search(penalty, seed):
    model, inputs = make_model(seed=seed), [conditions(2), conditions(6)]
    plain, search = PlainModel(model), SearchConfig(beam_size=81, nbest=5, length_penalty=penalty)
    found = beam_search(start(model, "text", inputs), [bounds("text", 0, 4)] * 2, search)
    for segments, hypotheses in zip(inputs, found, strict=True):
        scores, willing, unended = {}, set(), {}
        for length in range(5):
            for words in itertools.product([1, 2, 3], repeat=length):
                cells, logits = uncached(plain, "text", segments, np.array(words, int)[:, None])
                steps = logits[:, 0].log_softmax(-1)[range(len(cells)), cells[:, 0]]
                if logits[length, 0, 1:].argmax() == 3:
                    willing.add(words)
                if length < 4 or words in willing:
                    scores[words] = steps.sum().item() / (length + 1) ** penalty
                else:
                    unended[words] = steps[:-1].sum().item() / (length + 1) ** penalty
        expected = sorted(scores, key=scores.get, reverse=True)
        if unended and max(unended.values()) > max(scores.values()):
            expected = [*(one for one in expected if one in willing), max(unended, key=unended.get)]
        assert [tuple(one.tokens[:, 0]) for one in hypotheses] == expected[:5]
        for words, one in zip(expected, hypotheses, strict=False):
            assert one.cut_off == (words in unended)
            assert one.cut_off or one.score == pytest.approx(scores[words], abs=1e-4)


def test_a_seeded_sample_does_not_depend_on_its_batch_mates():
    model, search = make_model(), SearchConfig(temperature=0.9, top_k=10, top_p=0.95)

    def draw(frames, seed=0):
        generators = [np.random.default_rng([seed, count]) for count in frames]
        predictor = start(model, "audio", [conditions(count) for count in frames])
        found = sample(predictor, [bounds("audio", 3, 9 + n) for n in frames], search, generators)
        return [one.tokens.tolist() for one in found]

    assert draw([5, 30, 2]) == draw([5]) + draw([30]) + draw([2]) != draw([5, 30, 2], seed=1)


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_p": 0.6}, {"top_k": 6, "top_p": 0.7}])
def test_samples_follow_the_distribution_that_transformers_would_use(options):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    model, draws = make_model("parallel"), 3000
    logits = uncached(PlainModel(model), "audio", conditions(2), np.zeros((1, 3), int))[1]
    scores = TemperatureLogitsWarper(0.7)(None, logits[:1, 0, :30])
    scores = TopKLogitsWarper(options.get("top_k", 30))(None, scores)
    expected = TopPLogitsWarper(options.get("top_p", 1.0))(None, scores)[0].softmax(-1).tolist()

    found = sample(
        start(model, "audio", [conditions(2)] * draws),
        [bounds("audio", 1, 1)] * draws,
        SearchConfig(temperature=0.7, **options),
        [np.random.default_rng(n) for n in range(draws)],
    )
    counts = Counter(one.tokens[0, 0] for one in found)
    assert all(expected[token] > 0 for token in counts)
    assert [counts[token] / draws for token in range(30)] == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("name", ["text", "audio"])
def test_an_output_starts_with_what_it_is_given(name):
    model, given = make_model(), np.full((4, SPACES[name].streams), 2)
    limit = [Bounds(6, 8, given)]
    found = sample(start(model, name, [conditions(3)]), limit, SearchConfig(), [None])
    if name == "text":
        found += beam_search(start(model, name, [conditions(3)]), limit, SearchConfig(beam_size=3))[
            0
        ]
    for one in found:
        assert one.tokens[:4].tolist() == given.tolist() and 6 <= len(one.tokens) <= 8
