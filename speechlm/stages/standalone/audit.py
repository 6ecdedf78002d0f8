"""`speechlm audit`: a corpus's transcripts, the most doubtful first."""

import logging
import math
import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.datadir.output_dir import guarded_outputs
from speechlm.formats.spool import Row, Spool, ordered, spilling_near
from speechlm.generate.request import Request
from speechlm.generate.spelling import respelt
from speechlm.models.word_times import tokens_before
from speechlm.scoring.doubt import doubt
from speechlm.scoring.report.audit_page import WORST_UTTERANCES, Suspect, render_audit
from speechlm.stages.s7_decode import Decoding
from speechlm.stages.s7_decode.decoded_files import Tables
from speechlm.stages.s7_decode.inputs import Inputs
from speechlm.stages.s7_decode.shard import ShardDecoder
from speechlm.stages.standalone.model import NamedModel
from speechlm.stages.standalone.unanswered import unanswered
from speechlm.stages.standalone.work import work_folder
from speechlm.tokenizers.base import Tokenizer

logger = logging.getLogger(__name__)

PAGE = "audit.html"
DOUBT_TABLE = "doubt"


class Auditor(ShardDecoder):
    REVISION = 4
    reads_references = True

    def request(self, utterance: str, tables: Tables) -> Request:
        return replace(super().request(utterance, tables), keeps_encoding=True)

    def measure(self, utterance: str, request: Request) -> dict[str, str]:
        written = self.segments(utterance)[-1]
        if request.problem:
            return {}
        tokenizer = self.decoder.tokenizer(written.tokenizer)
        transcript = respelt(tokenizer, self.inputs.table(self.task.targets[-1].table)[utterance])
        text = written._replace(tokens=tokenizer.encode(transcript))
        hypothesis = tokenizer.decode(request.outputs[-1][0].tokens)
        losses = self.decoder.token_losses(self.task, request, text)
        faded = None if losses is None else self.decoder.faded_losses(self.task, request, text)
        word_of = partial(_word_of, tokenizer, transcript)
        score, reason = doubt(transcript, hypothesis, losses, word_of, faded)
        return {DOUBT_TABLE: f"{score:.4f} {reason}"}


def _word_of(tokenizer: Tokenizer, text: str, token: int) -> str:
    words = list(re.finditer(r"\S+", text))
    counts = tokens_before(tokenizer, text, (word.end() for word in words))
    return words[counts[:-1].searchsorted(token, "right")][0]


def audit(
    model: NamedModel, source: Path | str, output: Path, split: str | None = None
) -> Iterator[tuple[str, float, str]]:
    """Each id, its score and the reason. One that cannot be judged has an infinite score."""
    task = model.task("asr")
    with work_folder(output, source, "audit", [PAGE]) as work, spilling_near(output):
        data = work.check(held_out=False, split=split)
        if lacking := {task.conditions[0].table, task.targets[-1].table} - data.digests.keys():
            raise UserError(
                f"{source} has no {min(lacking)}, and an audit compares transcripts with audio. "
                "Add the table, or a column for it. `speechlm label` makes transcripts."
            )
        decoding = work.decode(model, data, task, Auditor)
        ranked = ordered(_rows(decoding))
        with guarded_outputs([output]) as [fresh]:
            title = f"Transcripts of {data.name} (model: {model.label})"
            (fresh / PAGE).write_text(_page(title, decoding, ranked), "utf-8")
    logger.info(f"Listen to the most doubtful in {output / PAGE}")
    return ((key, -negated, reason) for negated, key, reason in ranked)


def _rows(decoding: Decoding) -> Iterator[Row]:
    """With the score negated, to sort by."""
    lines = Inputs(decoding.directory).table(DOUBT_TABLE)
    for key, _, reason in unanswered(decoding, lines):
        yield -math.inf, key, f"not judged: {reason}"
    for key, line in lines.items():
        score, _, reason = line.partition(" ")
        yield -float(score), key, reason


def _page(title: str, decoding: Decoding, ranked: Spool) -> str:
    task, given, heard = decoding.use.task, Inputs(decoding.checked), Inputs(decoding.directory)
    audio, text = (given.table(part.table) for part in (task.conditions[0], task.targets[-1]))
    judged = (row for row in ranked if row[0] > -math.inf)
    worst = [
        Suspect(key, -negated, reason, text[key], heard.table("text")[key], audio[key])
        for negated, key, reason in islice(judged, WORST_UTTERANCES)
    ]
    lines = heard.table(DOUBT_TABLE)
    return render_audit(title, worst, len(lines), unanswered(decoding, lines))
