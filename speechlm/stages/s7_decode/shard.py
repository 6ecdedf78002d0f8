"""The work of a stage 7 job: from a shard's ids to lines of the output tables."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from speechlm.config import DecodeConfig
from speechlm.config.score import reference_tables
from speechlm.errors import UserError
from speechlm.formats.audio import write_wav
from speechlm.formats.audio.loading import load_validated
from speechlm.formats.datadir import UNKNOWN_SPEAKER
from speechlm.formats.datadir.tables import LISTED_FILE, REJECTED_FILE, read_rejections
from speechlm.generate.request import Request
from speechlm.models.decoder import Decoder
from speechlm.sequence.builder import Segment, TokenSequence
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.task import TURNS_TABLE, Part, Task
from speechlm.stages.s7_decode.decoded_files import Tables, audio_name
from speechlm.stages.s7_decode.inputs import Inputs
from speechlm.stages.s7_decode.unigram import UnigramModel
from speechlm.tokenizers.base import AudioTokenizer

# Shorter than this, a clip cannot hold a sound of speech.
SHORTEST_SECONDS = 0.05


class Undecodable(Exception):
    """The utterance's own fault, for which it is listed. Any other error stops the run."""


class ShardDecoder:
    """A subclass may `measure` more. Its name and `REVISION` then tell its output from others."""

    REVISION = 1
    reads_references = False
    """Whether it does so even for a task whose metrics do not."""

    def __init__(
        self, decoder: Decoder, task: Task, settings: DecodeConfig, inputs: Inputs, directory: Path
    ) -> None:
        self.decoder, self.task, self.inputs = decoder, task, inputs
        self._settings, self._directory = settings, directory
        self._rejected = {r.id: r.reason for r in read_rejections(inputs.folder / REJECTED_FILE)}
        self._languages = {} if inputs.language else decoder.languages_in(inputs.folder, task)
        self._keys: dict[Part, list[str]] = {}
        self._tokens: dict[Part, dict[str, np.ndarray]] = {}
        """Of the present shard, each part from its first use on."""

    def decode(self, ids: list[str]) -> Tables:
        self._keys, self._tokens = defaultdict(list), {}
        for utterance in ids:
            with suppress(Undecodable):
                for part, key in self._parts(utterance):
                    self._keys[part].append(key)
        measured = reference_tables(self.task.metrics).values()
        tables: Tables = defaultdict(dict, {name: {} for name in measured})
        requests = {}
        for utterance in ids:
            with self._listing(utterance, tables):
                requests[utterance] = self.request(utterance, tables)
        self.decoder.generate(self.task, list(requests.values()), self._settings)
        for utterance, request in requests.items():
            if request.problem:
                tables[LISTED_FILE][utterance] = request.problem
            else:
                self._write_outputs(utterance, request, tables)
            with self._listing(utterance, tables):
                for name, line in self.measure(utterance, request).items():
                    tables[name][utterance] = line
        if "likelihood" in measured:
            tables["likelihood"] = self._likelihoods(list(requests))
        if self.task.speaks:
            self._resynthesize(self.task.targets[-1], "resynthesized", ids, tables)
            for part in [p for p in self.task.conditions if p.modality == "audio"][-1:]:
                self._resynthesize(part, "resynthesized_input", ids, tables)
        return tables

    def measure(self, utterance: str, request: Request) -> dict[str, str]:
        """By table, the utterance's lines beside its outputs. The request has been answered."""
        return self.decoder.measure(request, partial(self._reference, utterance))

    def segments(self, utterance: str) -> list[Segment]:
        """The whole example: its conditions, and then its references."""
        return [self._segment(*pair) for pair in self._parts(utterance)]

    @contextmanager
    def _listing(self, utterance: str, tables: Tables) -> Iterator[None]:
        try:
            yield
        except Undecodable as error:
            tables[LISTED_FILE][utterance] = self._rejected.get(utterance, str(error))

    def _parts(self, utterance: str) -> list[tuple[Part, str]]:
        if not self.task.is_dialogue:
            return [(part, utterance) for part in self.task.parts]
        line = self.inputs.table(TURNS_TABLE).get(utterance, "")
        if not (turns := self.task.turns(utterance, line)):
            raise Undecodable("the assistant has no turn")
        return turns

    def _segment(self, part: Part, key: str) -> Segment:
        if part not in self._tokens:
            self._tokens[part] = self.inputs.tokens(self.decoder, part, self._keys[part])
        if (tokens := self._tokens[part].get(key)) is None:
            if part.modality == "label" and self.decoder.languages:  # It identifies the language.
                return Segment(part.tokenizer, part.role, np.empty((0, 1), np.int64))
            raise Undecodable(f"{part.table} has no usable entry for it")
        return Segment(part.tokenizer, part.role, tokens)

    def _reference(self, utterance: str) -> np.ndarray:
        return self._segment(*self._parts(utterance)[-1]).tokens

    def request(self, utterance: str, tables: Tables) -> Request:
        parts = self._parts(utterance)
        known = len(parts) - 1 if self.task.is_dialogue else len(self.task.conditions)
        segments = [self._segment(*pair) for pair in parts[:known]]
        for (part, _), segment in zip(parts, segments, strict=False):
            seconds = float(self.inputs.table("utt2dur").get(utterance, "inf"))
            if part.table == "wav.scp" and seconds < SHORTEST_SECONDS:
                raise Undecodable(
                    f"too short to decode ({seconds:.3f} s; the least is {SHORTEST_SECONDS})"
                )
            if part.modality == "label" and self._is_unseen(part, utterance, segment.tokens):
                tables[LISTED_FILE][utterance] = f"training never saw its value in {part.table}"
        seed = [self._settings.seed, zlib.crc32(utterance.encode())]
        given = self.decoder.test_start(self.task, partial(self._reference, utterance), seed)
        targets = [part.tokenizer for part, _ in parts[known:]]
        language = self.inputs.language or self._languages.get(utterance)
        return Request(segments, targets, seed, given, language)

    def _is_unseen(self, part: Part, utterance: str, label: np.ndarray) -> bool:
        tokenizer = self.decoder.tokenizer(part.tokenizer)
        if UNKNOWN_SPEAKER in tokenizer.labels and tokenizer.decode(label) == UNKNOWN_SPEAKER:
            return self.inputs.table(part.table)[utterance] not in (utterance, UNKNOWN_SPEAKER)
        return bool((label == tokenizer.space.unknown).any())

    def _write_outputs(self, utterance: str, request: Request, tables: Tables) -> None:
        parts = [part for part, _ in self._parts(utterance)][-len(request.targets) :]
        for number, (part, hypotheses) in enumerate(zip(parts, request.outputs, strict=True), 1):
            tokenizer, best = self.decoder.tokenizer(part.tokenizer), hypotheses[0]
            prefix = "" if number == len(parts) else f"target{number}_"
            if best.cut_off:
                reason = f"cut off at its limit ({len(best.tokens)} frames)"
                earlier = tables[LISTED_FILE].get(utterance)  # It may be the cause.
                tables[LISTED_FILE][utterance] = f"{reason}; {earlier}" if earlier else reason
            if isinstance(tokenizer, AudioTokenizer):
                self._save(f"{prefix}wav", utterance, tokenizer, best.tokens, tables)
                continue
            tables[f"{prefix}text"][utterance] = tokenizer.decode(best.tokens)
            for rank, found in enumerate(hypotheses if len(hypotheses) > 1 else [], 1):
                words = tokenizer.decode(found.tokens)
                tables[f"{prefix}nbest"][f"{utterance}-{rank}"] = f"{found.score:.4f} {words}"

    def _save(
        self, name: str, key: str, tokenizer: AudioTokenizer, tokens: np.ndarray, tables: Tables
    ) -> None:
        path = f"{name}/{audio_name(key)}"
        write_wav(self._directory / path, tokenizer.decode(tokens), tokenizer.sample_rate)
        tables[f"{name}.scp"][key] = path

    def _resynthesize(self, part: Part, name: str, ids: list[str], tables: Tables) -> None:
        """Through the output's tokenizer: the best that the model could have done."""
        tokenizer = self.decoder.tokenizer(self.task.targets[-1].tokenizer)
        assert isinstance(tokenizer, AudioTokenizer)
        sources = self.inputs.table(part.table)
        items = [(key, sources[key]) for key in ids if key in sources]
        for key, samples in load_validated(items, tokenizer.sample_rate):
            self._save(name, key, tokenizer, tokenizer.encode(samples), tables)

    def _likelihoods(self, ids: list[str]) -> dict[str, str]:
        lines, vocabulary = {}, self.decoder.vocabulary
        for utterance in ids:
            try:
                pieces = self._fitting(self.segments(utterance))
            except Undecodable:
                continue  # Stage 8 lists an id that has no line.
            predictable = all(t.tokenizer in vocabulary.predicted for t in pieces[0].targets)
            if predictable and all(piece.length <= self.decoder.context for piece in pieces):
                nlls, counts = zip(*map(self.decoder.negative_log_likelihood, pieces), strict=True)
                baseline = sum(map(self._unigram.nll, pieces)) if self._unigram else math.nan
                lines[utterance] = f"{sum(nlls):.6f} {sum(counts)} {baseline:.6f}"
        return lines

    def _fitting(self, segments: list[Segment]) -> list[TokenSequence]:
        """The example. A lone text or recording beyond the context is scored in windows."""
        layout, task, whole = self.decoder.layout, self.task, segments[-1]
        try:
            example = layout.example(task.name, segments, [0])
        except UserError as error:  # A chat template refuses it.
            raise Undecodable(str(error)) from None
        if len(segments) > 1 or example.length <= self.decoder.context:
            return [example]
        size = max(1, len(whole.tokens) - example.length + self.decoder.context)
        windows = np.array_split(whole.tokens, -(-len(whole.tokens) // size))
        pieces = [layout.example(task.name, [whole._replace(tokens=one)], [0]) for one in windows]
        for piece, window in zip(pieces[:-1], windows, strict=False):
            piece.targets[0].cells[len(window), 0] = EMPTY  # Only the last one ends.
        return pieces

    @cached_property
    def _unigram(self) -> UnigramModel | None:
        sets = self.inputs.training_examples(self.task)
        return UnigramModel(self.decoder.vocabulary, sets) if sets else None
