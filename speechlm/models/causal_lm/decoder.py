"""A causal LM writes a task's targets one after another, token by token."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from speechlm.config import DecodeConfig, SearchConfig
from speechlm.data.packing import Packed, pack
from speechlm.errors import UserError
from speechlm.generate.hypothesis import Bounds
from speechlm.generate.output import Head, Job, Output
from speechlm.generate.request import NO_WORDS, TOO_LONG, Request
from speechlm.generate.settings import unused
from speechlm.models.causal_lm.ctc import CtcPrefixes, forced_frames
from speechlm.models.causal_lm.fading import faded
from speechlm.models.causal_lm.layout import CausalLayout
from speechlm.models.causal_lm.loss import CTC
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.models.causal_lm.predictor import CausalPredictor, Prompt
from speechlm.models.causal_lm.retries import keep_best_try
from speechlm.models.decoder import Decoder
from speechlm.models.folder import ModelFolder
from speechlm.nn.network import ByHead
from speechlm.sequence.builder import Segment, aligned_frames, hide_conditions
from speechlm.sequence.delay import extra_rows
from speechlm.sequence.pace import expected_frames
from speechlm.sequence.prompts import Prompts
from speechlm.sequence.task import ASSISTANT, Task, resolve_task

# An output may be this much longer, for its input, than any that training saw.
LENGTH_SLACK = 1.25
SPARE_FRAMES = 4
# An answer has no such limit, but from this length on it is stopped if it only repeats itself.
LOOP_FRAMES = 128


class CausalDecoder(Decoder):
    model: MultiStreamLM
    layout: CausalLayout
    predictor_class = CausalPredictor

    def __init__(self, folder: ModelFolder, *more: Any, **named: Any) -> None:
        super().__init__(folder, *more, **named)
        tasks = [resolve_task(name, folder.config) for name in folder.config.tasks]
        if (templated := self.vocabulary.templated) or any(one.instructions for one in tasks):
            self.vocabulary.prompts = Prompts(tasks, self.tokenizer("text"), templated)

    def answer(self, task: Task, request: Request, config: DecodeConfig) -> Job:
        yield from self._write_targets(task, request, config)
        modality = task.parts[-1].modality
        tries = config.search(task.name, modality, is_last=True).tries
        if tries > 1 and "tries" not in unused(self.folder.config, task, modality):
            yield from keep_best_try(self, self._write_targets, task, request, config, tries)

    def _write_targets(self, task: Task, request: Request, config: DecodeConfig) -> Job:
        if self._has_no_words(task, request):
            request.outputs = [[NO_WORDS] for _ in request.targets]
        for name in request.targets[len(request.outputs) :]:
            search = self._search(task, request, name, config)
            try:
                bounds = self._bounds(task, request, name, search)
            except UserError as error:
                request.problem = str(error)
                return
            request.outputs += yield [self._output(task, request, name, search, bounds)]

    def room(self, task: Task, segments: Sequence[Segment], name: str) -> float:
        prompt = self.layout.prompt(task.name, segments, name).length
        return self.context - prompt - extra_rows(self.vocabulary.delays[name]) + 1

    @property
    def times_tokens(self) -> bool:
        return bool(self.model.config.ctc_weight)

    @torch.inference_mode()
    def token_frames(self, task: Task, request: Request, tokens: np.ndarray) -> np.ndarray | None:
        text = Segment(task.targets[-1].tokenizer, ASSISTANT, tokens[:1])  # CTC does not read it.
        example = self.layout.example(task.name, [*request.segments, text], request.seed)
        if example.transcript is None or len(task.targets) > 1 or example.length > self.context:
            return None
        logits = self.model.target_logits(pack([example], self.vocabulary))[CTC]
        log_probs = logits.log_softmax(-1, dtype=torch.float32).cpu().numpy()
        return forced_frames(log_probs, self.vocabulary.ctc_classes[tokens[:, 0]])

    @torch.inference_mode()
    def faded_losses(self, task: Task, request: Request, text: Segment) -> np.ndarray | None:
        """CTC's, which can do with little of a new backbone if an encoder comes before it."""
        model = self.model
        if not model.config.ctc_weight or model.config.pretrained or not model.listeners:
            return None
        if (example := self._example(task, request, text)) is None:
            return None
        packed = pack([example], self.vocabulary)
        with faded(model.layers()):
            return self._ctc_losses(model.target_logits(packed), packed, text)

    def _losses(self, logits: ByHead, packed: Packed, text: Segment) -> np.ndarray:
        """With CTC's share, as in training."""
        losses, weight = super()._losses(logits, packed, text), packed.transcripts.weight
        ctc = self._ctc_losses(logits, packed, text)
        return losses if ctc is None else (1 - weight) * losses + weight * ctc

    def _ctc_losses(self, logits: ByHead, packed: Packed, text: Segment) -> np.ndarray | None:
        """None unless CTC has a transcript and that is this text."""
        ctc, tokens, classes = packed.transcripts, text.tokens[:, 0], self.vocabulary.ctc_classes
        if not ctc.weight or not np.array_equal(ctc.classes, classes[tokens]):
            return None
        log_probs = logits[CTC].log_softmax(-1, dtype=torch.float32).cpu().numpy()
        return -CtcPrefixes(log_probs, classes).follow(tokens)

    def _has_no_words(self, task: Task, request: Request) -> bool:
        """Text is asked for a clip alone, and no mel channel of it leaves zero."""
        if task.is_dialogue or len(request.segments) != 1 or request.given is not None:
            return False
        [clip], spaces = request.segments, self.vocabulary.spaces
        return (
            spaces[clip.tokenizer].channels is not None
            and all(spaces[name].modality == "text" for name in request.targets)
            and np.abs(clip.tokens).max() < 1e-3  # Centred features keep a rounding error.
        )

    def _search(
        self, task: Task, request: Request, name: str, config: DecodeConfig
    ) -> SearchConfig:
        space = self.vocabulary.spaces[name]
        search = config.search(task.name, space.modality, request.is_at_last_target)
        if search.beam_size > 1 and space.streams > 1:
            raise UserError(
                f"beam search needs a tokenizer of one stream, and {name} has {space.streams}. "
                "Set beam_size to 1 for speech."
            )
        return search

    def _bounds(self, task: Task, request: Request, name: str, search: SearchConfig) -> Bounds:
        ratio = self.folder.length_ratios[task.name].get(name)
        if ratio is None:
            raise UserError(f"the model never learnt to answer with {name} in {task.name}")
        space, context = self.vocabulary.spaces[name], self.context
        given = request.given if request.is_at_last_target else None
        if given is None:
            given = np.empty((0, space.streams), np.int64)
        inputs = [segment for segment in request.segments if segment.role != ASSISTANT]
        for segment in inputs:
            if len(segment.tokens) > (
                self.vocabulary.spaces[segment.tokenizer].max_frames or math.inf
            ):
                raise UserError(f"{TOO_LONG} behind tokenizers.{segment.tokenizer}")

        is_chat = task.is_dialogue or (task.name in self.vocabulary.templated and not task.verbatim)
        is_answer = is_chat and space.modality == "text" and search.max_frames is None
        if task.aligned:
            shortest = longest = aligned_frames(self.vocabulary, inputs[-1], name)
            if len(given) > longest:
                raise UserError("the start is longer than the input that it must keep step with")
        elif space.modality == "label":
            shortest = longest = 1
        elif is_answer:  # A short question may well need a long one.
            shortest, longest = 0, context
        else:
            frames = max(1, sum(len(segment.tokens) for segment in inputs))
            longest = search.max_frames or (
                math.ceil(LENGTH_SLACK * ratio * frames) + SPARE_FRAMES + len(given)
            )
            shortest = int(space.modality == "audio")
        room = int(self.room(task, request.history(), name))
        # In training, paced speech ends with its text. One that goes on only invents words.
        paced = self._paced_frames(task, request)
        if len(given) < paced <= min(room, search.max_frames or room):
            shortest = longest = paced
        if room < (needed := max(len(given), min(longest, shortest + 1))):
            raise UserError(
                f"{TOO_LONG} ({context - room + needed} positions; model.max_length is {context})"
            )
        cramped = room < longest or search.max_frames is not None
        longest = max(min(longest, room), len(given))
        return Bounds(shortest, longest, given, cramped, LOOP_FRAMES if is_answer else math.inf)

    def _output(
        self, task: Task, request: Request, name: str, search: SearchConfig, bounds: Bounds
    ) -> Output:
        vocabulary, history = self.vocabulary, request.history()
        end = vocabulary.spaces[name].codebook_size
        frames = self._paced_frames(task, request)
        prompt = self.layout.prompt(task.name, history, name, frames)
        # CTC was trained on the first target alone.
        is_first = name == "text" and all(segment.role != ASSISTANT for segment in history)
        prompts = [Prompt(prompt, bool(search.ctc_weight and is_first and prompt.heard))]
        if search.guidance != 1:
            hidden = hide_conditions(history, vocabulary.copied_voices.get(task.name))
            prompts.append(Prompt(self.layout.prompt(task.name, hidden, name, frames)))
        return Output(
            prompts=prompts,
            size=max(one.sequence.length for one in prompts),
            head=Head(name, end, tuple(vocabulary.delays[name].tolist())),
            bounds=bounds,
            search=search,
            seed=[*request.seed, len(request.outputs)],
            on_tokens=request.on_tokens if request.is_at_last_target else None,
        )

    def _paced_frames(self, task: Task, request: Request) -> int:
        """How long the speech is to be, by the pace of the training data; 0 if it is not paced."""
        if task.name not in self.vocabulary.paces or not request.is_at_last_target:
            return 0
        return math.ceil(
            request.stretch * expected_frames(self.vocabulary, task.name, request.history())
        )
