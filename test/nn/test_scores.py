"""The chunked loss against torch's own, on all logits at once."""

import pytest
import torch
import toy
from accelerator import counting_graphs
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

from speechlm.data.packing import pack
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.nn import scores
from speechlm.nn.compiling import compiled
from speechlm.sequence.builder import Target, TokenSequence, build_example
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.base import TokenSpace

SMALL = CausalConfig(hidden_size=16, layers=1, heads=2)


def plain_losses(model, packed, stream_weights, smoothing):
    losses = torch.zeros(len(packed.lengths))
    for name, logits in model.target_logits(packed).items():
        labels = packed.labels[name]
        for stream, cells in enumerate(labels.cells.T):
            options = {"ignore_index": -1, "reduction": "none", "label_smoothing": smoothing}
            terms = cross_entropy(logits[:, stream], cells, **options) * labels.weights
            weight = stream_weights[name][stream] if name in stream_weights else 1
            losses = losses.index_add(0, labels.owners, weight * terms)
    return losses


def assert_as_plain(model, packed, stream_weights):
    model.label_smoothing = 0.1
    sums = model.loss(model(packed), packed, stream_weights)
    expected, shares = plain_losses(model, packed, stream_weights, 0.1), torch.rand(len(sums.loss))
    torch.testing.assert_close(sums.loss, expected)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = (
        torch.autograd.grad(x @ shares, trained, materialize_grads=True)
        for x in (sums.loss, expected)
    )
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    logits = model.target_logits(packed)
    hits = [(logits[name].argmax(-1) == one.cells).sum() for name, one in packed.labels.items()]
    assert (sums.correct + sums.auxiliary_correct).sum() == sum(hits)


def test_chunks_keep_the_weights_of_streams_and_the_smoothing(toy_data, monkeypatch):
    monkeypatch.setattr(scores, "MOST_LOGITS", 300)
    sets = [dataset.examples for dataset in toy_data.train]
    sequences = [build_example(toy_data.vocabulary, s.task.name, s.segments(0)) for s in sets]
    model, packed = MultiStreamLM(SMALL, toy_data.vocabulary), pack(sequences, toy_data.vocabulary)
    assert_as_plain(model, packed, {"audio_output": (1.0, 0.25)})


@pytest.mark.parametrize("name", ["gemma2", "bert", "whisper"])
def test_chunks_keep_what_a_pretrained_head_does(untrained, monkeypatch, name):
    monkeypatch.setattr(scores, "MOST_LOGITS", 100)
    config, data, model = untrained(name)
    assert_as_plain(model, pack(toy.examples(config, data), data.vocabulary), {})


def long_text(rows, classes):
    spaces = {"text": TokenSpace(modality="text", streams=1, codebook_size=classes - 1)}
    vocabulary = Vocabulary(["textlm"], spaces, ["text"], "delay")
    text = torch.randint(classes - 1, (rows, 1)).numpy()
    sequence = TokenSequence([vocabulary.rows("text", text)], [Target("text", 0, text)])
    return MultiStreamLM(SMALL, vocabulary), pack([sequence], vocabulary)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.size = max(self.size, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_no_more_than_a_chunk_of_logits_is_made_or_kept(monkeypatch):
    monkeypatch.setattr(scores, "MOST_LOGITS", chunk := 40 * 3000)
    (model, packed), kept = long_text(400, 3000), []

    def keep(tensor):
        kept.append(tensor.numel() * (tensor.ndim == 3 and tensor.shape[-1] == 3000))
        return tensor.detach()

    with Largest() as largest:
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            loss = model.loss(model(packed), packed, {}).loss
        loss.sum().backward()
    assert largest.size == max(kept) == chunk and sum(kept) <= 2 * chunk


@pytest.mark.parametrize(
    ("dtype", "is_compiled", "chunks"),
    [(torch.float32, True, 8), (torch.bfloat16, False, 8), (torch.bfloat16, True, 2)],
)
@torch.no_grad()
def test_chunks_are_larger_where_no_copy_in_fp32_is_made(monkeypatch, dtype, is_compiled, chunks):
    monkeypatch.setattr(scores, "MOST_LOGITS", 10 * 50)
    (model, packed), calls = long_text(80, 50), []
    model.is_compiled = is_compiled
    model.heads["text_head"].register_forward_hook(lambda *_: calls.append(1))
    model.to(dtype)(packed)
    assert len(calls) == chunks


def test_compiled_scores_have_one_graph_for_all_chunks(monkeypatch):
    monkeypatch.setattr(scores, "MOST_LOGITS", 30 * 50)
    with counting_graphs() as graphs:
        score = compiled(scores.token_scores)
        for rows in (70, 1, 50, 9):
            model, packed = long_text(rows, 50)
            model.score = score
            assert_as_plain(model, packed, {})
    assert len(graphs) == 1


def test_with_even_chunks_a_head_runs_equally_often_for_any_rows(monkeypatch):
    monkeypatch.setattr(scores, "MOST_LOGITS", 100_000)
    counts = []
    for rows in (1, 200):
        (model, packed), calls = long_text(rows, 50), []
        model.even_chunks = True
        model.heads["text_head"].register_forward_hook(lambda *_, calls=calls: calls.append(1))
        model.loss(model(packed), packed, {}).loss.sum().backward()
        counts.append(len(calls))
    assert counts[0] == counts[1] > 2
