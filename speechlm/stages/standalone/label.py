"""`speechlm label`: a data directory with a model's transcripts, and a confidence for each."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from speechlm.errors import UserError
from speechlm.formats.aligned import CONFIDENCE_TABLE, UNSURE_FILE
from speechlm.formats.datadir.output_dir import guarded_outputs
from speechlm.formats.datadir.tables import (
    REJECTED_FILE,
    Rejection,
    commonest_reason,
    write_rejections,
)
from speechlm.formats.disk_table import DiskSet, DiskTable
from speechlm.formats.readers.kaldi import read_kaldi_dir
from speechlm.formats.spool import spilling_near
from speechlm.generate.request import Request
from speechlm.scoring.confidence import Calibration, raw_confidence, word_accuracy
from speechlm.stages.s7_decode import Decoding
from speechlm.stages.s7_decode.decoded_files import Tables
from speechlm.stages.s7_decode.inputs import Inputs
from speechlm.stages.s7_decode.shard import ShardDecoder
from speechlm.stages.standalone.model import NamedModel
from speechlm.stages.standalone.unanswered import unanswered
from speechlm.stages.standalone.work import CheckedSet, check_folder, work_folder

logger = logging.getLogger(__name__)

WORK = ".label"
RAW_TABLE = "confidence"
FEWEST_TO_CALIBRATE = 20


class Labeller(ShardDecoder):
    def request(self, utterance: str, tables: Tables) -> Request:
        return replace(super().request(utterance, tables), retries_loops=True)

    def measure(self, utterance: str, request: Request) -> dict[str, str]:
        return {} if request.problem else {RAW_TABLE: f"{raw_confidence(request.outputs[-1][0]):g}"}


def label(
    model: NamedModel,
    source: Path | str,
    output: Path,
    split: str | None = None,
    labelled: Path | None = None,
    min_confidence: float = 0.0,
) -> None:
    """The confidences are calibrated on the corpus `labelled`, if there is one."""
    task = model.task("asr")
    if not (output / WORK).is_dir() and (output.is_file() or any(output.glob("*"))):
        raise UserError(
            f"{output} was not written by `speechlm label`, and is not overwritten. "
            "Name a new folder."
        )
    calibrating = output / WORK / "labelled"
    if labelled:
        check_folder(calibrating, labelled, "label")
    with work_folder(output / WORK / "data", source, "label") as work, spilling_near(output):
        data = work.check(held_out=False, split=split, without=["text"])
        _require(task.conditions[0].table, source, data)
        scale = _calibrate(model, labelled, calibrating) if labelled else Calibration()
        _write(work.decode(model, data, task, Labeller), data, scale, min_confidence, output)


def _require(table: str, source: Path | str, data: CheckedSet) -> None:
    if table not in data.digests:
        raise UserError(f"{source} has no {table}. Add the table, or a column for it.")


def _calibrate(model: NamedModel, source: Path, directory: Path) -> Calibration:
    task = model.task("asr")
    with work_folder(directory, source, "label") as work:
        data = work.check(held_out=False)
        for part in task.conditions[0], task.targets[-1]:
            _require(part.table, source, data)
        decoded = Inputs(work.decode(model, data, task, Labeller).directory)
    references, hypotheses = (
        Inputs(data.folder).table(task.targets[-1].table),
        decoded.table("text"),
    )
    normalizer = model.config.score.normalizer or "basic"
    pairs = (
        (float(raw), word_accuracy(references[key], hypotheses[key], normalizer))
        for key, raw in decoded.table(RAW_TABLE).items()
        if float(raw) and key in references
    )
    raw, accuracies = np.fromiter(pairs, np.dtype((float, 2))).T
    if len(raw) < FEWEST_TO_CALIBRATE:
        raise UserError(
            f"{source} has {len(raw)} utterance(s) with a transcript and a whole answer from the "
            f"model, and calibration needs {FEWEST_TO_CALIBRATE}. Name a larger set."
        )
    logger.info(
        f"Calibrated on {len(raw)} utterances, whose mean word accuracy is {accuracies.mean():.1%} "
        f"(normalizer: {normalizer}), where the model itself expects {raw.mean():.1%}"
    )
    return Calibration.fit(raw, accuracies)


def _write(
    decoding: Decoding, data: CheckedSet, scale: Calibration, least: float, output: Path
) -> None:
    decoded = Inputs(decoding.directory)
    raw, texts = decoded.table(RAW_TABLE), decoded.table("text")
    confidences = DiskTable((key, f"{scale(float(value)):.4f}") for key, value in raw.items())
    kept = DiskSet.of(key for key, value in confidences.items() if float(value) >= least)
    faults = unanswered(decoding, raw)
    if not confidences:
        raise UserError(f"no utterance could be transcribed. {commonest_reason(faults)}")
    if not kept:
        raise UserError(
            f"no transcript has a confidence of {least}; the highest is "
            f"{max(confidences.values())}. Lower --min-confidence: the decoding is kept."
        )
    corpus = read_kaldi_dir(data.prepared)
    corpus.tables |= {"text": texts, CONFIDENCE_TABLE: confidences}
    corpus = corpus.select(kept)
    corpus.rejected = faults
    with guarded_outputs([output]) as [fresh]:
        corpus.write(fresh)
        if len(kept) < len(confidences):
            unsure = (
                Rejection(key, "text", f"the confidence is {value} ({texts[key]})")
                for key, value in confidences.items()
                if key not in kept
            )
            write_rejections(fresh / UNSURE_FILE, unsure)
    mean = sum(map(float, corpus.tables[CONFIDENCE_TABLE].values())) / len(kept)
    logger.info(f"{output}: {len(kept)} utterance(s), with a mean confidence of {mean:.2f}")
    if left := len(confidences) - len(kept):
        logger.info(f"{left} below {least} are left out; see {output / UNSURE_FILE}")
    if faults:
        logger.warning(f"{len(faults)} could not be transcribed; see {output / REJECTED_FILE}")
