"""CTC in training and in search, against torch's loss and an enumeration of all paths."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
import toy
from torch.nn.functional import ctc_loss

from speechlm.config import DecodeConfig, SearchConfig
from speechlm.data.packing import pack
from speechlm.generate.request import Request
from speechlm.models.causal_lm.ctc import CtcPrefixes
from speechlm.models.causal_lm.decoder import CausalDecoder
from speechlm.models.causal_lm.loss import CTC
from speechlm.models.folder import ModelFolder
from speechlm.sequence.builder import Segment


def all_transcripts(log_probs):
    totals, blank = Counter(), log_probs.shape[1] - 1
    for path in itertools.product(range(blank + 1), repeat=len(log_probs)):
        spelt = tuple(label for label, _ in itertools.groupby(path) if label != blank)
        totals[spelt] += np.exp(log_probs[np.arange(len(path)), path].sum())
    return totals


@pytest.mark.parametrize("frames", [6, 3])
def test_prefix_scores_are_sums_over_all_paths(frames):
    utterance = np.log(np.random.default_rng(0).dirichlet(np.ones(3), frames))
    totals, scorer, prefixes = (
        all_transcripts(utterance),
        CtcPrefixes(utterance, np.arange(3)),
        [()],
    )
    for length in range(1, 5):
        for prefix, scores in zip(prefixes, np.exp(scorer.scores), strict=True):
            going_on = [
                sum(p for text, p in totals.items() if text[:length] == (*prefix, c))
                for c in (0, 1)
            ]
            assert scores == pytest.approx([*going_on, totals[prefix]], abs=1e-9)
        scorer.advance(np.arange(len(prefixes)).repeat(2), np.tile([0, 1], len(prefixes)))
        prefixes = [(*prefix, c) for prefix in prefixes for c in (0, 1)]


@torch.no_grad()
def both_losses(model, layout, segments):
    packed = pack([layout.example("asr", segments, [0])], model.vocabulary)
    logits, text = model(packed), model.vocabulary.ctc_classes[segments[1].tokens[:, 0]]
    frames = logits[CTC].log_softmax(dim=-1)
    assert len(frames) == len(segments[0].tokens)
    lengths = [len(frames)], [len(text)]
    ctc = ctc_loss(frames, torch.tensor(text), *lengths, frames.shape[1] - 1, reduction="sum")
    return model.loss(logits, packed, {}), ctc.item()


@pytest.mark.parametrize("case", [["ctc"], ["log_mel"], ["llama", "model.ctc_weight=0.4"]])
def test_the_loss_and_the_beams_scores_mix_attention_and_ctc(untrained, tmp_path, case):
    config, data, model = untrained(*case)
    examples = data.train[0].examples
    folder = ModelFolder(tmp_path, config, data.vocabulary, {"asr": {"text": 0.3}}, {}, [])
    decoder = CausalDecoder(folder, model)
    sums, ctc = both_losses(model, decoder.layout, examples.segments(0))
    assert sums.loss.item() == pytest.approx(0.6 * sums.nll.item() + 0.4 * ctc, rel=1e-5)

    requests = [Request(examples.segments(n)[:1], ["text"], [0]) for n in range(3)]
    search = SearchConfig(beam_size=4, nbest=2, ctc_weight=0.3, length_penalty=0, max_frames=2)
    decoder.generate(examples.task, requests, DecodeConfig(text=search))
    for request in requests:
        for found in request.outputs[0]:
            segments = [*request.segments, Segment("text", "assistant", found.tokens)]
            sums, ctc = both_losses(model, decoder.layout, segments)
            assert -found.score == pytest.approx(0.7 * sums.nll.item() + 0.3 * ctc, rel=1e-4)


@pytest.mark.parametrize("with_greedy", [False, True])
def test_beams_that_share_a_prompt_take_less_of_the_batch(untrained, tmp_path, with_greedy):
    config, data, model = untrained("ctc")
    examples = data.train[0].examples
    folder = ModelFolder(tmp_path, config, data.vocabulary, {"asr": {"text": 0.3}}, {}, [])
    decoder, clip = CausalDecoder(folder, model), examples.segments(0)[:1]
    prompt = decoder.layout.prompt("asr", clip, "text").length
    for beams in [1] * with_greedy + [4] * 12:
        search = DecodeConfig(text=SearchConfig(beam_size=beams, max_frames=3))
        job = decoder.answer(examples.task, Request(clip, ["text"], [0]), search)
        decoder.scheduler.submit(job, batch_size=10)
    decoder.scheduler.run(lambda: decoder.scheduler.running)
    sharing = 10 * (prompt + 3) // (prompt + 4 * 3)
    running = decoder.scheduler.running
    assert 2 <= running <= 3 if with_greedy else running == sharing > 3


@pytest.mark.parametrize("two_way", [True, False])
def test_conditions_see_later_conditions_only_if_asked_and_never_the_target(untrained, two_way):
    config, data, model = untrained("ctc", f"model.bidirectional_conditions={two_way}")

    def first_frame(row):
        [sequence] = toy.examples(config, data, 1)
        if row is not None:
            sequence.blocks[row][-1] += 1
        return model(pack([sequence], data.vocabulary))[CTC][0]

    assert torch.equal(first_frame(2), first_frame(None)) != two_way
    assert torch.equal(first_frame(-1), first_frame(None))
