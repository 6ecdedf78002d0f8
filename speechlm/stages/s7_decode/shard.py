"""The work of a stage 7 job: from a shard's ids to lines of the output tables."""

import zlib
from collections import defaultdict
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from speechlm.config.score import reference_tables
from speechlm.formats.audio import AudioSource, write_wav
from speechlm.formats.audio.loading import load_validated
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import LISTED_FILE, REJECTED_FILE, read_rejections, read_table
from speechlm.generate.request import Request
from speechlm.models.decoder import Decoder
from speechlm.sequence.builder import Segment, TokenSequence
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.task import TURNS_TABLE, Part
from speechlm.stages.common.datasets import open_examples
from speechlm.stages.common.uses import Use
from speechlm.stages.common.workspace import Workspace
from speechlm.stages.s7_decode.decoded_files import Tables, audio_name
from speechlm.stages.s7_decode.unigram import UnigramModel
from speechlm.tokenizers.base import AudioTokenizer
from speechlm.tokenizers.token_store import encode_ids

# Shorter than this, a clip cannot hold a sound of speech.
SHORTEST_SECONDS = 0.05


class _Undecodable(Exception):
    """The utterance's own fault, for which it is listed. Any other error stops the run."""


class ShardDecoder:
    def __init__(self, decoder: Decoder, workspace: Workspace, use: Use, directory: Path) -> None:
        self._decoder, self._workspace, self._use, self._task = decoder, workspace, use, use.task
        self._directory, self._set = directory, workspace.dump / use.set_name
        self._stores = workspace.stores(use, testing=True)
        self._turns = read_table(self._set / TURNS_TABLE) if use.task.is_dialogue else {}
        self._seconds = read_table(self._set / "utt2dur")
        self._rejected = {r.id: r.reason for r in read_rejections(self._set / REJECTED_FILE)}
        self._audio_tables: dict[str, dict[str, AudioSource]] = {}
        self._languages = decoder.languages_in(self._set, use.task)

    def decode(self, ids: list[str]) -> Tables:
        measured = reference_tables(self._task.metrics).values()
        tables: Tables = defaultdict(dict, {name: {} for name in measured})
        requests = {}
        for utterance in ids:
            try:
                requests[utterance] = self._request(utterance, tables)
            except _Undecodable as error:
                tables[LISTED_FILE][utterance] = self._rejected.get(utterance, str(error))
        self._decoder.generate(self._task, list(requests.values()), self._workspace.config.decode)
        for utterance, request in requests.items():
            if request.problem:
                tables[LISTED_FILE][utterance] = request.problem
            else:
                self._write_outputs(utterance, request, tables)
            lines = self._decoder.measure(request, partial(self._reference, utterance))
            for name, line in lines.items():
                tables[name][utterance] = line
        if "likelihood" in measured:
            tables["likelihood"] = self._likelihoods(list(requests))
        if self._task.speaks:
            self._resynthesize(self._task.targets[-1], "resynthesized", ids, tables)
            for part in [p for p in self._task.conditions if p.modality == "audio"][-1:]:
                self._resynthesize(part, "resynthesized_input", ids, tables)
        return tables

    def _parts(self, utterance: str) -> list[tuple[Part, str]]:
        if not self._task.is_dialogue:
            return [(part, utterance) for part in self._task.parts]
        if not (turns := self._task.turns(utterance, self._turns.get(utterance, ""))):
            raise _Undecodable("the assistant has no turn")
        return turns

    def _segment(self, part: Part, key: str) -> Segment:
        store = self._stores[part]
        if (row := store.find(encode_ids([key]))[0]) < 0:
            if part.modality == "label" and self._decoder.languages:  # It identifies the language.
                return Segment(part.tokenizer, part.role, np.empty((0, 1), np.int64))
            raise _Undecodable(f"{part.table} has no usable entry for it")
        return Segment(part.tokenizer, part.role, store.read(row))

    def _reference(self, utterance: str) -> np.ndarray:
        return self._segment(*self._parts(utterance)[-1]).tokens

    def _request(self, utterance: str, tables: Tables) -> Request:
        parts = self._parts(utterance)
        known = len(parts) - 1 if self._task.is_dialogue else len(self._task.conditions)
        segments = [self._segment(*pair) for pair in parts[:known]]
        for (part, _), segment in zip(parts, segments, strict=False):
            seconds = float(self._seconds.get(utterance, "inf"))
            if part.table == "wav.scp" and seconds < SHORTEST_SECONDS:
                raise _Undecodable(
                    f"too short to decode ({seconds:.3f} s; the least is {SHORTEST_SECONDS})"
                )
            unknown = self._decoder.vocabulary.spaces[part.tokenizer].unknown
            if part.modality == "label" and (segment.tokens == unknown).any():
                tables[LISTED_FILE][utterance] = f"training never saw its value in {part.table}"
        seed = [self._workspace.config.decode.seed, zlib.crc32(utterance.encode())]
        given = self._decoder.test_start(self._task, partial(self._reference, utterance), seed)
        targets = [part.tokenizer for part, _ in parts[known:]]
        return Request(segments, targets, seed, given, self._languages.get(utterance))

    def _write_outputs(self, utterance: str, request: Request, tables: Tables) -> None:
        parts = [part for part, _ in self._parts(utterance)][-len(request.targets) :]
        for number, (part, hypotheses) in enumerate(zip(parts, request.outputs, strict=True), 1):
            tokenizer, best = self._decoder.tokenizer(part.tokenizer), hypotheses[0]
            prefix = "" if number == len(parts) else f"target{number}_"
            if best.cut_off:
                tables[LISTED_FILE][utterance] = f"cut off at its limit ({len(best.tokens)} frames)"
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
        tokenizer = self._decoder.tokenizer(self._task.targets[-1].tokenizer)
        assert isinstance(tokenizer, AudioTokenizer)
        if part.table not in self._audio_tables:
            table = SortedAudioTable(self._set, part.table, self._workspace.root)
            self._audio_tables[part.table] = dict(table.rows())
        sources = self._audio_tables[part.table]
        items = [(key, sources[key]) for key in ids if key in sources]
        for key, samples in load_validated(items, tokenizer.sample_rate):
            self._save(name, key, tokenizer, tokenizer.encode(samples), tables)

    def _likelihoods(self, ids: list[str]) -> dict[str, str]:
        lines, vocabulary = {}, self._decoder.vocabulary
        for utterance in ids:
            try:
                segments = [self._segment(*pair) for pair in self._parts(utterance)]
            except _Undecodable:
                continue  # Stage 8 lists an id that has no line.
            pieces = self._fitting(segments)
            predictable = all(t.tokenizer in vocabulary.predicted for t in pieces[0].targets)
            if predictable and all(piece.length <= self._decoder.context for piece in pieces):
                nlls, counts = zip(*map(self._decoder.negative_log_likelihood, pieces), strict=True)
                baseline = sum(map(self._unigram.nll, pieces))
                lines[utterance] = f"{sum(nlls):.6f} {sum(counts)} {baseline:.6f}"
        return lines

    def _fitting(self, segments: list[Segment]) -> list[TokenSequence]:
        """The example. A lone text or recording beyond the context is scored in windows."""
        layout, task, whole = self._decoder.layout, self._task, segments[-1]
        example = layout.example(task.name, segments, [0])
        if len(segments) > 1 or example.length <= self._decoder.context:
            return [example]
        size = max(1, len(whole.tokens) - example.length + self._decoder.context)
        windows = np.array_split(whole.tokens, -(-len(whole.tokens) // size))
        pieces = [layout.example(task.name, [whole._replace(tokens=one)], [0]) for one in windows]
        for piece, window in zip(pieces[:-1], windows, strict=False):
            piece.targets[0].cells[len(window), 0] = EMPTY  # Only the last one ends.
        return pieces

    @cached_property
    def _unigram(self) -> UnigramModel:
        uses = [use for use in self._workspace.train if use.task == self._task]
        sets = [open_examples(self._workspace, use) for use in uses]
        return UnigramModel(self._decoder.vocabulary, sets)
