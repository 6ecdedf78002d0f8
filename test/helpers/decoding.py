"""Running outputs through the scheduler without a decoder."""

from functools import partial

import numpy as np
import torch

from speechlm.config import SearchConfig
from speechlm.generate.hypothesis import Bounds
from speechlm.generate.output import Head, Output, Predictor
from speechlm.generate.scheduler import Scheduler
from speechlm.models.causal_lm.predictor import CausalPredictor, Prompt

NOTHING = np.empty((0, 1), np.int64)


def write(new_predictor, outputs, batch_size=4096):
    """Each output's hypotheses."""
    found, scheduler = [], Scheduler(new_predictor)

    def job():
        found.extend((yield outputs))

    future = scheduler.submit(job(), batch_size)
    scheduler.run()
    future.result(0)
    return found


def causal_output(model, name, sequences, bounds, search=None, seed=(0,)):
    vocabulary = model.vocabulary
    return Output(
        prompts=list(map(Prompt, sequences)),
        size=max(one.length for one in sequences),
        head=Head(name, vocabulary.end(name), tuple(vocabulary.delays[name].tolist())),
        bounds=bounds,
        search=search or SearchConfig(),
        seed=seed,
    )


def write_causal(model, outputs, batch_size=4096):
    return write(partial(CausalPredictor, model), outputs, batch_size)


def greedy_text(model, sequences, counts, batch_size=4096):
    """Exactly that many tokens after each sequence."""
    pairs = zip(sequences, counts, strict=True)
    outputs = [causal_output(model, "text", [one], Bounds(n, n, NOTHING)) for one, n in pairs]
    return [found.tokens[:, 0].tolist() for [found] in write_causal(model, outputs, batch_size)]


class Scripted(Predictor):
    """A prompt is a `rule(prefix)` that gives the likely next tokens; the others share the rest."""

    END = 5

    def __init__(self):
        self._sequences = []

    def add(self, new, running):
        self._sequences += [(output.prompts[0], ()) for output in new]
        return {}

    def log_probs(self, head, sequences, guidance):
        rows = []
        for rule, prefix in map(self._sequences.__getitem__, sequences):
            likely = rule(prefix)
            rest = (1 - sum(likely.values())) / (self.END + 1 - len(likely))
            rows.append([likely.get(token, rest) for token in range(self.END + 1)])
        return torch.tensor(rows).log()[:, None]

    def advance(self, parents, blocks):
        tokens = [token for _, cells in blocks for token in cells[:, 0].tolist()]
        grown = zip(map(self._sequences.__getitem__, parents), tokens, strict=True)
        self._sequences = [(rule, (*prefix, token)) for (rule, prefix), token in grown]


def scripted_output(rule, bounds=None, **options):
    head, bounds = Head("text", Scripted.END), bounds or Bounds(0, 99, NOTHING)
    search = SearchConfig(**options)
    return Output(prompts=[rule], size=1, head=head, bounds=bounds, search=search, seed=[0])
