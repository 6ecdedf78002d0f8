"""A masked LM fills in every mask of a given text at once."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from speechlm.config import DecodeConfig
from speechlm.data.packing import pack
from speechlm.generate.request import TOO_LONG, Request
from speechlm.generate.search import scored
from speechlm.models.decoder import Decoder
from speechlm.models.masked_lm.layout import MaskedLayout
from speechlm.sequence.task import Task
from speechlm.threads import fit_threads


class MaskedDecoder(Decoder):
    layout: MaskedLayout

    def encode_start(self, text: str, name: str) -> np.ndarray:
        """The whole text, with [MASK] for each token to fill in."""
        tokenizer = self.tokenizer(name)
        mask = np.array([[tokenizer.space.specials["mask"]]])
        first, *rest = map(tokenizer.encode, text.split("[MASK]"))
        pieces = [first]
        for tokens in rest:
            pieces += [mask, tokens]
        return np.concatenate(pieces).astype(np.int64)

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

    @torch.inference_mode()
    def generate(self, task: Task, requests: Sequence[Request], config: DecodeConfig) -> None:
        ready, search = [], config.search(task.name, "text", is_last=True)
        for request in requests:
            if request.given is None:
                request.problem = "a masked LM writes no new text; give one with masks as `start`"
                continue
            prompt = self.layout.prompt(task.name, request.segments, request.given)
            if prompt.length > self.context:
                request.problem = f"{TOO_LONG} ({prompt.length} of {self.context} positions)"
            else:
                ready.append((request, request.given, prompt))
        mask = self.vocabulary.spaces["text"].specials["mask"]
        for first in range(0, len(ready), config.batch_size):
            batch = ready[first : first + config.batch_size]
            fit_threads()
            packed = pack([prompt for *_, prompt in batch], self.vocabulary)
            logits = self.model.target_logits(packed)["text"]
            scores, choices = (x.cpu().numpy() for x in logits.log_softmax(dim=-1).max(dim=-1))
            row = 0
            for request, given, _ in batch:
                masked, mine, filled = given == mask, slice(row, row + len(given)), given.copy()
                filled[masked] = choices[mine][masked]
                request.outputs.append([scored(filled, scores[mine][masked].sum(), False, search)])
                row += len(given)
