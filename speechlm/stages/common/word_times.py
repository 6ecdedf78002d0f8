"""When the words of a set are said: as its own table tells, or else as a model finds."""

import logging
from collections.abc import Iterator
from functools import cached_property
from itertools import tee
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from speechlm.config import Config
from speechlm.errors import UserError, reworded
from speechlm.formats.audio.loading import load_validated
from speechlm.formats.datadir.sorted_table import SortedAudioTable
from speechlm.formats.datadir.tables import read_table, scan_table, write_rows
from speechlm.formats.spool import batched
from speechlm.formats.transcript import Word
from speechlm.progress import Progress
from speechlm.sequence.task import TIMES_TABLE, Task
from speechlm.stages.common.model_digests import model_digests
from speechlm.stages.common.stamps import read_stamp
from speechlm.storage import digest

if TYPE_CHECKING:
    from speechlm.models.decoder import Decoder

logger = logging.getLogger(__name__)

SHARD_UTTERANCES = 256
# An aligner's last frame may reach so far past a clip.
SLACK_SECONDS = 0.25


class SetTimes:
    """What the model finds is kept in shards, which all experiments share."""

    def __init__(
        self, config: Config, task: Task, checked: Path, root: Path, source: Path | None = None
    ) -> None:
        """`checked` is the set as stage 2 leaves it, and `source` the user's folder, for errors."""
        streaming, table = config.tasks[task.name].streaming, task.targets[-1].table
        assert streaming
        self._key, self._model = f"tasks.{task.name}.streaming.timing_model", streaming.timing_model
        self._checked, self._root, self._source = checked, root, source or checked
        self._seconds = {key: float(one) for key, one in read_table(checked / "utt2dur").items()}
        texts = read_table(checked / table)
        self._texts = {key: texts[key] for key in sorted(texts.keys() & self._seconds.keys())}

        own = read_table(checked / TIMES_TABLE) if (checked / TIMES_TABLE).is_file() else {}
        self._given = {key: self._parsed(key, own[key]) for key in self._texts if own.get(key)}
        lacking = [key for key, text in self._texts.items() if text and key not in self._given]
        if lacking and not self._model:
            raise UserError(
                f"{self._source} has no word times for {len(lacking)} utterance(s), such as "
                f"{lacking[0]!r}. Give them in {TIMES_TABLE}, or name a model that finds them "
                f"in {self._key}, such as openai/whisper-tiny."
            )
        tables = read_stamp(checked)["digests"]
        finder = model_digests(config, root).get(self._key, self._model)
        name = digest([tables["wav.scp"], tables[table], lacking, finder])
        folder = checked.parent / "examples" / checked.name / f"times-{name}"
        self._shards = {
            folder / str(n): s for n, s in enumerate(batched(lacking, SHARD_UTTERANCES))
        }

    def find(self, share: int = 0, shares: int = 1) -> None:
        """Writes every `shares`-th shard that is not there yet."""
        mine = [path for path in list(self._shards)[share::shares] if not path.is_file()]
        if not (total := sum(len(self._shards[path]) for path in mine)):
            return
        logger.info(f"finding the words of {self._source.name} with {self._model}")
        with Progress("Word times", total, "utterances") as progress:
            for path in mine:
                write_rows(path, sorted(self._aligned(self._shards[path])))
                progress.advance(len(self._shards[path]))

    def read(self) -> dict[str, list[Word]]:
        """After `find`. It lacks the clips that are too long for the model."""
        found = (row for path in self._shards for row in read_table(path).items())
        return self._given | {key: self._parsed(key, line) for key, line in found}

    def _aligned(self, keys: list[str]) -> Iterator[tuple[str, str]]:
        from speechlm.models.word_times import align_clips, audio_tokenizer

        decoder, task = self._aligner
        front_end = audio_tokenizer(decoder, task)
        room = min(front_end.space.max_frames or np.inf, decoder.room(task, [], "text"))
        # A published model's rate is not stored.
        rate = front_end.space.frame_rate or len(
            front_end.encode(np.ones(front_end.sample_rate, "f"))
        )
        wanted = {key for key in keys if self._seconds[key] * rate <= room}
        rows = SortedAudioTable(self._checked, "wav.scp", self._root).rows()
        ids, clips = tee(load_validated((r for r in rows if r[0] in wanted), front_end.sample_rate))
        found = align_clips(decoder, ((samples, self._texts[key]) for key, samples in clips))
        for words, (key, _) in zip(found, ids, strict=True):
            yield key, " ".join(f"{word.start} {word.end}" for word in words)

    @cached_property
    def _aligner(self) -> "tuple[Decoder, Task]":
        from speechlm.models.opening import open_model
        from speechlm.sequence.task import resolve_task

        with reworded(f"{self._key}: "):
            decoder = open_model(str(self._model))
        if "asr" not in decoder.vocabulary.tasks or not decoder.times_tokens or decoder.can_listen:
            raise UserError(
                f"{self._key}: {self._model} cannot find the words of a given text. Name a "
                "Whisper, or a recogniser that was trained with model.ctc_weight."
            )
        return decoder, resolve_task("asr", decoder.folder.config)

    def _parsed(self, key: str, line: str) -> list[Word]:
        words, seconds = self._texts[key].split(), self._seconds[key]
        try:
            starts, ends = np.array(line.split(), float).reshape(len(words), 2).T
        except ValueError:
            problem = f"needs a start and an end for each of its {len(words)} word(s)"
        else:
            if not ((starts >= 0) & (starts <= ends) & (ends <= seconds + SLACK_SECONDS)).all():
                problem = f"has a word that does not lie within its {seconds:.2f} s"
            elif (np.diff(starts) < 0).any():
                problem = "has words out of order"
            else:
                return list(map(Word, words, starts.tolist(), ends.tolist()))
        path = self._source / TIMES_TABLE
        rows = scan_table(path)[0].rows if path.is_file() else ()
        place = next((f"{path}:{number}" for own, _, number in rows if own == key), path)
        raise UserError(
            f"{place}: {key} {problem}. A line is `ID START END START END ...`, in seconds from "
            "the start of the utterance, with a decimal point."
        )
