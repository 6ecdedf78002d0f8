"""A masked LM fills in every mask of a given text at once."""

import re
from collections.abc import Callable, Sequence

import numpy as np

from speechlm.config import DecodeConfig
from speechlm.data.packing import pack
from speechlm.generate.hypothesis import Bounds, Hypothesis, scored
from speechlm.generate.output import Head, Job, Output, Predictor
from speechlm.generate.request import TOO_LONG, Request
from speechlm.models.decoder import Decoder
from speechlm.models.masked_lm.layout import MaskedLayout
from speechlm.nn.network import Network
from speechlm.sequence.task import Task
from speechlm.tokenizers.base import Tokenizer


def encode_masked(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """The whole text, with [MASK] or <mask> for each token to fill in."""
    mask = np.array([[tokenizer.space.specials["mask"]]])
    first, *rest = re.split(r"\[MASK\]|<mask>", text)
    pieces = [tokenizer.encode(first)]
    for piece in rest:
        pieces += [mask, _after_a_word(tokenizer, piece)]
    return np.concatenate(pieces).astype(np.int64)


def _after_a_word(tokenizer: Tokenizer, text: str) -> np.ndarray:
    """At the start of a text, RoBERTa's tokens have no space before them, and XLM-R's have one."""
    word = "A" if text.isupper() else "a"  # A text in capitals may be lowered.
    before, both = tokenizer.encode(word), tokenizer.encode(word + text)
    is_apart = not text[:1].isalnum() and np.array_equal(both[: len(before)], before)
    return both[len(before) :] if is_apart else tokenizer.encode(text)


class MaskedPredictor(Predictor):
    def __init__(self, model: Network) -> None:
        self._model, self._mask = model, model.vocabulary.spaces["text"].specials["mask"]

    def add(
        self, new: Sequence[Output], running: Sequence[Output]
    ) -> dict[Output, list[Hypothesis]]:
        packed = pack([output.prompts[0] for output in new], self._model.vocabulary)
        log_probs = self._model.target_logits(packed)["text"].float().log_softmax(dim=-1)
        scores, choices = (x.cpu().numpy() for x in log_probs.max(dim=-1))
        answers, row = {}, 0
        for output in new:
            filled = output.bounds.given.copy()
            masked, mine = filled == self._mask, slice(row, row + len(filled))
            filled[masked] = choices[mine][masked]
            answers[output] = [scored(filled, scores[mine][masked].sum(), False, output.search)]
            row += len(filled)
        return answers


class MaskedDecoder(Decoder):
    layout: MaskedLayout
    predictor_class = MaskedPredictor

    def encode_start(self, text: str, name: str) -> np.ndarray:
        return encode_masked(self.tokenizer(name), text)

    def test_start(
        self, task: Task, reference: Callable[[], np.ndarray], seed: Sequence[int]
    ) -> np.ndarray:
        return self.layout.mask(reference(), seed)

    def measure(self, request: Request, reference: Callable[[], np.ndarray]) -> dict[str, str]:
        """How many masks were filled rightly, and how many there were."""
        tokens = reference()
        masked = request.given != tokens
        filled = request.outputs[0][0].tokens if request.outputs else request.given
        return {"masked": f"{np.sum(masked & (filled == tokens))} {np.sum(masked)}"}

    def answer(self, task: Task, request: Request, config: DecodeConfig) -> Job:
        if (given := request.given) is None:
            request.problem = "a masked LM writes no new text; give one with masks as `start`"
            return
        prompt = self.layout.prompt(task.name, request.segments, given)
        if prompt.length > self.context:
            request.problem = f"{TOO_LONG} ({prompt.length} of {self.context} positions)"
            return
        output = Output(
            prompts=[prompt],
            size=prompt.length,
            head=Head("text", self.vocabulary.end("text")),
            bounds=Bounds(len(given), len(given), given),
            search=config.search(task.name, "text", is_last=True),
            seed=request.seed,
        )
        request.outputs = yield [output]
