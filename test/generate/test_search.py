"""Search over a random model with a tiny vocabulary, against uncached stock transformers."""

import itertools
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from decoding import causal_output, write_causal
from reference import PlainModel
from simulated_gpu import DEVICE, simulated_gpu

from speechlm.config import SearchConfig
from speechlm.data.packing import pack
from speechlm.generate.hypothesis import Bounds
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.models.causal_lm.predictor import CausalPredictor
from speechlm.nn.precision import set_precision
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


def make_model(pattern="delay", seed=0, aligned=(), spaces=SPACES, **more):
    torch.manual_seed(seed)
    vocabulary = Vocabulary(["task"], spaces, spaces, pattern, aligned, **more)
    model = MultiStreamLM(CausalConfig(hidden_size=32, layers=2, heads=2), vocabulary).eval()
    for parameter in model.parameters():
        parameter.mul_(8 if parameter.ndim > 1 else 1)
    return model


def conditions(frames):
    return [Segment("audio", "user", np.random.default_rng(frames).integers(30, size=(frames, 3)))]


def output(model, name, segments, limit, seed=0, **options):
    histories = [segments, hide_conditions(segments)][: 1 + (options.get("guidance", 1) != 1)]
    prompts = [build_prompt(model.vocabulary, "task", one, name) for one in histories]
    return causal_output(model, name, prompts, limit, SearchConfig(**options), [seed])


def search(model, name, inputs, limits, batch_size=4096, **options):
    pairs = enumerate(zip(inputs, limits, strict=True))
    outputs = [output(model, name, *pair, seed, **options) for seed, pair in pairs]
    return write_causal(model, outputs, batch_size)


def bounds(name, shortest, longest):
    return Bounds(shortest, longest, np.empty((0, SPACES[name].streams), int))


def uncached(plain, name, segments, tokens):
    """The target's cells and their logits, from one pass over the finished sequence."""
    example = build_example(
        plain.vocabulary, "task", [*segments, Segment(name, "assistant", tokens)]
    )
    [(_, first, cells, _)] = example.targets
    return cells, plain.logits(name, plain.hidden(example.blocks)[first:], cells, example.voice)


@pytest.mark.parametrize(
    ("name", "pattern", "guidance"),
    [
        ("text", "delay", 1),
        ("audio", "delay", 1),
        ("audio", "parallel", 1),
        ("audio", "delay", 2.5),
        ("audio", "depth", 1),
        ("audio", "depth", 2.5),
    ],
)
def test_cached_decoding_equals_uncached(name, pattern, guidance):
    model = make_model(pattern)
    inputs, plain = [conditions(frames) for frames in (1, 40, 3, 17, 9)], PlainModel(model)
    # Uneven, so that sequences leave the batch and join it, and the cache grows under some.
    limits = [bounds(name, shortest, shortest + 12) for shortest in (0, 45, 2, 99, 20)]
    found = search(model, name, inputs, limits, batch_size=3, guidance=guidance)
    end = SPACES[name].codebook_size
    for segments, limit, [(tokens, _, cut_off, _)] in zip(inputs, limits, found, strict=True):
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


DIRECT = {"pattern": "depth", "non_autoregressive": {"task": "audio"}}
LEVELS = SPACES | {"audio": replace(SPACES["audio"], channels=3)}
COPYING = DIRECT | {"spaces": LEVELS, "copied_voices": {"task": "audio"}}


@pytest.mark.parametrize("kind", [{}, DIRECT, DIRECT | {"spaces": LEVELS}, COPYING])
def test_an_aligned_task_decodes_from_the_rows_that_it_was_trained_on(kind):
    model, inputs = make_model(aligned=["task"], **kind), [conditions(n) for n in (7, 1, 12)]
    limits = [bounds("audio", *[len(segment.tokens)] * 2) for [segment] in inputs]
    found = search(model, "audio", inputs, limits, batch_size=2)
    for segments, [(tokens, _, _, log_prob)] in zip(inputs, found, strict=True):
        cells, logits = uncached(PlainModel(model), "audio", segments, tokens)
        chosen = logits.log_softmax(-1).gather(-1, torch.tensor(cells.clip(min=0))[..., None])
        assert log_prob == pytest.approx(chosen[cells >= 0].sum().item(), 1e-6, 1e-3)


@pytest.mark.parametrize("penalty", [0, 1, 2, -0.5])
@pytest.mark.parametrize("seed", range(3))
def test_a_wide_beam_equals_exhaustive_search(penalty, seed):
    model, inputs = make_model(seed=seed), [conditions(2), conditions(6)]
    plain, options = PlainModel(model), {"beam_size": 81, "nbest": 5, "length_penalty": penalty}
    found = search(model, "text", inputs, [bounds("text", 0, 4)] * 2, **options)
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


MIXED = [
    ("text", {}),
    ("text", {"beam_size": 3, "nbest": 2}),
    ("text", {"temperature": 1.5}),
    ("audio", {"temperature": 0.9, "top_k": 10, "top_p": 0.95}),
    ("audio", {"temperature": 0.7, "guidance": 2}),
    ("audio", {}),
]


@pytest.mark.parametrize("place", [nullcontext, simulated_gpu])
@pytest.mark.parametrize(
    ("pattern", "aligned"), [("delay", ()), ("delay", ["task"]), ("depth", ["task"])]
)
def test_an_answer_does_not_depend_on_what_else_is_in_the_batch(place, pattern, aligned):
    model = make_model(pattern, aligned=aligned)
    kinds = [kind for kind in MIXED if not aligned or kind[0] == "audio"]

    def answers(numbers, batch_size=1, seed=0):
        outputs = []
        for n in numbers:
            (name, options), frames = kinds[n % len(kinds)], 1 + n * 7 % 50
            limit = bounds(name, *([frames] * 2 if aligned else [n, n + 9]))
            outputs.append(output(model, name, conditions(frames), limit, seed + n, **options))
        found = write_causal(model, outputs, batch_size)
        return [
            (one.tokens.tolist(), pytest.approx(one.score, abs=1e-3)) for f in found for one in f
        ]

    alone = [hypothesis for number in range(24) for hypothesis in answers([number])]
    assert [one[0] for one in answers(range(24), 64, seed=1)] != [one[0] for one in alone]
    with place() as gpu:
        if gpu is not None:
            set_precision(model, "fp32", DEVICE)
        for batch_size in (5, 64):
            together = answers(range(24), batch_size)
            assert [(tokens, score.expected) for tokens, score in together] == alone
    assert gpu is None or gpu["replays"] > 4 * gpu["graphs"] > 0


@pytest.mark.parametrize("pattern", ["delay", "parallel", "depth"])
@pytest.mark.parametrize(("name", "options"), [MIXED[2], MIXED[4]])
def test_a_gpu_that_runs_ahead_of_the_host_gives_the_same_answers(pattern, name, options):
    model, events = make_model(pattern), []

    def answers():
        outputs = []
        for n in range(12):
            given = np.ones((n % 3, SPACES[name].streams), int)
            limit = Bounds(n % 4, 20 + n, given, loop_frames=25)
            outputs.append(output(model, name, conditions(1 + n), limit, n, **options))
        return [one for [one] in write_causal(model, outputs, batch_size=3)]

    def noting(method):
        own = getattr(CausalPredictor, method)

        def call(predictor, *given):
            events.append((method, gpu["waits"]))
            return own(predictor, *given)

        return mock.patch.object(CausalPredictor, method, call)

    expected = answers()
    assert any(not one.cut_off for one in expected)
    with simulated_gpu() as gpu, noting("log_probs"), noting("advance"):
        set_precision(model, "fp32", DEVICE)
        found = answers()
    assert [one.tokens.tolist() for one in found] == [one.tokens.tolist() for one in expected]
    assert [one.score for one in found] == pytest.approx([one.score for one in expected], abs=1e-3)
    steps = [(a, b) for a, b in pairwise(events) if (a[0], b[0]) == ("log_probs", "advance")]
    assert sum(a[1] == b[1] for a, b in steps) > len(steps) / 4


@pytest.mark.parametrize("options", [{}, {"top_k": 4}, {"top_p": 0.6}, {"top_k": 6, "top_p": 0.7}])
def test_samples_follow_the_distribution_that_transformers_would_use(options):
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    model, draws = make_model("parallel"), 3000
    logits = uncached(PlainModel(model), "audio", conditions(2), np.zeros((1, 3), int))[1]
    scores = TemperatureLogitsWarper(0.7)(None, logits[:1, 0, :30])
    scores = TopKLogitsWarper(options.get("top_k", 30))(None, scores)
    expected = TopPLogitsWarper(options.get("top_p", 1.0))(None, scores)[0].softmax(-1).tolist()

    inputs, limits = [conditions(2)] * draws, [bounds("audio", 1, 1)] * draws
    found = search(model, "audio", inputs, limits, temperature=0.7, **options)
    counts = Counter(one.tokens[0, 0] for [one] in found)
    assert all(expected[token] > 0 for token in counts)
    assert [counts[token] / draws for token in range(30)] == pytest.approx(expected, abs=0.03)


def test_deep_samples_are_scored_as_training_scores_them_after_a_given_start():
    model, given = make_model("depth"), np.arange(6).reshape(2, 3)
    [[one]] = search(model, "audio", [conditions(3)], [Bounds(6, 6, given)], temperature=2)
    cells, logits = uncached(PlainModel(model), "audio", conditions(3), one.tokens)
    segments = [*conditions(3), Segment("audio", "assistant", one.tokens)]
    packed = pack([build_example(model.vocabulary, "task", segments)], model.vocabulary)
    trained, scored = model.target_logits(packed)["audio"], torch.tensor(cells >= 0)
    torch.testing.assert_close(trained[scored], logits[scored], atol=1e-3, rtol=1e-3)
    chosen = logits.log_softmax(-1)[scored][range(19), cells[cells >= 0]]
    assert one.tokens[:2].tolist() == given.tolist()
    assert one.log_prob == pytest.approx(chosen.sum().item(), abs=1e-2)


@pytest.mark.parametrize("name", ["text", "audio"])
def test_an_output_starts_with_what_it_is_given(name):
    model, given = make_model(), np.full((4, SPACES[name].streams), 2)
    limit = [Bounds(6, 8, given)]
    for beam_size in (1, 3) if name == "text" else (1,):
        [[one]] = search(model, name, [conditions(3)], limit, beam_size=beam_size)
        assert one.tokens[:4].tolist() == given.tolist() and 6 <= len(one.tokens) <= 8
