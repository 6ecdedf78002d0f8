"""From tokens to tokens, for any task: what every family's decoder does."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
import torch

from speechlm.config import DecodeConfig
from speechlm.data.packing import Packed, pack
from speechlm.devices import computing_on
from speechlm.errors import UserError
from speechlm.generate.live import LiveRecognizer
from speechlm.generate.output import Job, Predictor
from speechlm.generate.request import Request
from speechlm.generate.scheduler import Scheduler
from speechlm.generate.spelling import encode_text
from speechlm.models.folder import ModelFolder
from speechlm.nn.network import ByHead, Network
from speechlm.sequence.builder import Segment, TokenSequence
from speechlm.sequence.task import Task
from speechlm.tokenizers.base import Tokenizer
from speechlm.tokenizers.folder import load_tokenizer


class Decoder(ABC):
    """A family's subclass must give `predictor_class` and `answer`."""

    predictor_class: ClassVar[Callable[..., Predictor]]
    """Called with the network."""
    takes_context = False
    """Whether it reads `Request.context`."""
    can_listen = False
    """Whether it has `listen`."""

    def __init__(
        self, folder: ModelFolder, model: Network, tokenizers: dict[str, Tokenizer] | None = None
    ) -> None:
        self.folder, self.vocabulary, self.model = folder, folder.vocabulary, model.eval()
        self.layout = model.family.layout(folder.vocabulary)
        self.context = model.family.context_length(self.vocabulary.native_space)
        self._tokenizers = tokenizers or {}
        # With no way back to the decoder, so that dropping it frees the device's memory at once.
        self.scheduler = Scheduler(partial(type(self).predictor_class, self.model))

    def tokenizer(self, name: str) -> Tokenizer:
        if name not in self.vocabulary.spaces:
            raise UserError(f"this model saw no {name} in training, so it cannot handle any.")
        if name not in self._tokenizers:
            with computing_on(str(self.model.device)):
                self._tokenizers[name] = load_tokenizer(self.folder.tokenizer_dir(name))
        return self._tokenizers[name]

    @property
    def languages(self) -> list[str]:
        """The codes that `Request.language` takes."""
        return []

    def identify(self, tokens: np.ndarray) -> str:
        """Which of its `languages`, if it has any, the audio is in."""
        raise NotImplementedError

    def languages_in(self, directory: Path, task: Task) -> dict[str, str]:
        """`Request.language` for those utterances of a set that have one."""
        return {}

    def encode_start(self, text: str, name: str) -> np.ndarray:
        """`Request.given`, from a user's text for the tokenizer `name`."""
        return encode_text(self.tokenizer(name), text)

    def test_start(
        self, task: Task, reference: Callable[[], np.ndarray], seed: Sequence[int]
    ) -> np.ndarray | None:
        """`Request.given` in stage 7. Only some tasks have the `reference` tokens to read."""
        if not task.prompt_share:
            return None
        tokens = reference()
        return tokens[: int(len(tokens) * task.prompt_share)]

    def measure(self, request: Request, reference: Callable[[], np.ndarray]) -> dict[str, str]:
        """By table, lines that stage 7 writes for an answered request beside its outputs."""
        return {}

    @property
    def times_tokens(self) -> bool:
        """Whether it has `token_frames`."""
        return False

    def token_frames(self, task: Task, request: Request, tokens: np.ndarray) -> np.ndarray | None:
        """(tokens, 2): where in the request's audio, in its frames, each begins and has ended."""
        return None

    def clip_seconds(self, task: Task) -> Sequence[float] | None:
        """The usual and the longest clip that it learnt from, if it cannot take others as well."""
        return self.folder.clip_seconds.get(task.name)

    def room(self, task: Task, segments: Sequence[Segment], name: str) -> float:
        """The frames that fit after `segments` for an answer in the tokenizer `name`."""
        return math.inf

    @abstractmethod
    def answer(self, task: Task, request: Request, config: DecodeConfig) -> Job:
        """Fills in the request's `outputs`, or its `problem`."""

    def listen(self, task: Task) -> LiveRecognizer:
        raise UserError(
            "this model needs a whole recording; use transcribe. For live audio, train one with "
            f"tasks.{task.name}.streaming, as egs/an4/conf/streaming.yaml does."
        )

    def generate(self, task: Task, requests: Sequence[Request], config: DecodeConfig) -> None:
        """Answer them all. The longest go first, so that batch mates are alike and end together."""
        ordered = sorted(requests, key=lambda one: -sum(len(part.tokens) for part in one.segments))
        jobs = (self.answer(task, request, config) for request in ordered)
        futures = [self.scheduler.submit(job, config.batch_size) for job in jobs]
        try:
            for future in futures:
                self.scheduler.run(future.done)
                future.result()
        finally:
            for future in futures:
                future.cancel()

    @torch.inference_mode()
    def negative_log_likelihood(self, example: TokenSequence) -> tuple[float, int]:
        """Nats summed over the example's target tokens, and their number."""
        packed = pack([example], self.vocabulary)
        sums = self.model.loss(self.model(packed), packed, {})
        return sums.nll.item(), round(sums.tokens.item())

    @torch.inference_mode()
    def token_losses(self, task: Task, request: Request, text: Segment) -> np.ndarray | None:
        """Nats for each token of `text`, then for its end, in place of the request's last output.

        None if the model cannot take them together.
        """
        if (example := self._example(task, request, text)) is None:
            return None
        packed = pack([example], self.vocabulary)
        return self._losses(self._logits(request, packed), packed, text)

    def faded_losses(self, task: Task, request: Request, text: Segment) -> np.ndarray | None:
        """The same, with the layers weakened that learn transcripts by heart, if it can do so."""
        return None

    def _example(self, task: Task, request: Request, text: Segment) -> TokenSequence | None:
        example = self.layout.example(task.name, [*request.history()[:-1], text], request.seed)
        return example if example.length <= self.context else None

    def _logits(self, request: Request, packed: Packed) -> ByHead:
        return self.model.target_logits(packed)

    def _losses(self, logits: ByHead, packed: Packed, text: Segment) -> np.ndarray:
        labels = packed.labels[text.tokenizer]
        rows = np.flatnonzero(~labels.auxiliary)[-len(text.tokens) - 1 :]
        log_probs = logits[text.tokenizer][rows, 0].log_softmax(-1, dtype=torch.float32)
        return -log_probs[np.arange(len(rows)), labels.cells[rows, 0].numpy()].cpu().numpy()
