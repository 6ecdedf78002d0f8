"""`speechlm align`'s inputs, and the data directory of their utterances that it writes."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from speechlm.errors import UserError
from speechlm.formats.audio import AudioSource
from speechlm.formats.audio.loading import load_audio
from speechlm.formats.audio.locations import files_named, is_command
from speechlm.formats.datadir.output_dir import RECORD, guarded_outputs
from speechlm.formats.datadir.tables import REJECTED_FILE, Rejection, write_rejections
from speechlm.formats.prepare import require_utterances
from speechlm.formats.readers.detect import read_corpus
from speechlm.formats.readers.entries import Entry, corpus_of
from speechlm.formats.readers.transcript_files import words_in
from speechlm.text_files import MAX_LINE_CHARACTERS, read_text

logger = logging.getLogger(__name__)

CONFIDENCE_TABLE, UNSURE_FILE = "utt2confidence", "unsure.tsv"
# Of audio that is not a whole file, and so is loaded first.
RATE = 16_000


class Item(NamedTuple):
    """A recording with its text."""

    name: str
    source: AudioSource | UserError
    text: str
    speaker: str = ""
    language: str = ""
    table: str = "wav.scp"
    """The one that is named if it cannot be aligned."""

    def audio(self) -> Any:
        """As `SpeechLM` takes it."""
        if isinstance(source := self.source, UserError):
            raise source
        location = source.location
        is_file = not is_command(location) and files_named(location) == [location]
        return (
            location
            if is_file and source == AudioSource(location)
            else (load_audio(source, RATE), RATE)
        )


class Utterance(NamedTuple):
    start: float
    end: float
    text: str
    confidence: float
    """The share of its letters that the model heard there; 0 for text that is not said."""
    heard: str


def item_of(audio: str, transcript: Path) -> Item:
    text = words_in(transcript, read_text(transcript, MAX_LINE_CHARACTERS))
    if not text.strip():
        raise UserError(f"{transcript} holds no text. Name the recording's transcript.")
    if not os.path.isfile(audio):
        raise UserError(f"{audio} is no file. Name a recording, or a corpus without TEXTFILE.")
    return Item(audio, AudioSource(os.path.abspath(audio)), text)


def items_of(path: Path) -> list[Item]:
    corpus = read_corpus(path)
    require_utterances(corpus, path)
    for table, kind in ("wav.scp", "audio"), ("text", "text"):
        if table not in corpus.tables:
            raise UserError(f"{path} has no {kind}. Put each recording beside its text file.")
    faults = {row.id: row for row in corpus.rejected}
    languages = corpus.tables.get("utt2lang", {})

    def item(key: str) -> Item:
        if fault := faults.get(key):
            return Item(key, UserError(fault.reason), "", table=fault.file)
        if not (text := corpus.text(key)).strip():
            return Item(key, UserError("its transcript is empty or missing"), "", table="text")
        return Item(key, corpus.source(key), text, corpus.speaker(key), languages.get(key, ""))

    return list(map(item, corpus.ids().union(faults)))


def check_output(output: Path) -> None:
    if not (output / RECORD).is_file() and (output.is_file() or any(output.glob("*"))):
        raise UserError(f"{output} is not empty, and is not overwritten. Name a new folder.")


def write_aligned(
    aligned: Iterable[tuple[Item, Iterable[Utterance] | UserError]],
    output: Path,
    least: float,
) -> None:
    """The utterances of which the model heard at least that share. The others are listed."""
    faults, unsure, confidences = list[Rejection](), list[Rejection](), dict[str, str]()

    def entries() -> Iterator[Entry]:
        for item, utterances in aligned:
            if isinstance(utterances, UserError):
                faults.append(Rejection(item.name, item.table, str(utterances)))
                continue
            source = item.source
            assert isinstance(source, AudioSource)
            name = item.name if item.speaker else "_".join(Path(item.name).stem.split())
            for number, one in enumerate(utterances, 1):
                key = f"{name}-{number:05}"
                start, end = (round(source.start + time, 3) for time in (one.start, one.end))
                if one.confidence < least or not one.heard or end <= start:
                    about = (
                        f"{start} to {end} s; the text is {one.text!r}, and {one.heard!r} was heard"
                    )
                    unsure.append(
                        Rejection(key, "text", f"the confidence is {one.confidence:.4f} ({about})")
                    )
                    continue
                confidences[key] = f"{one.confidence:.4f}"
                audio = source._replace(start=start, end=end)
                yield Entry(
                    item.name, number, key, audio, one.text, item.speaker or name, item.language
                )

    corpus = corpus_of(entries())
    corpus.tables[CONFIDENCE_TABLE] = confidences
    corpus.rejected += faults
    with guarded_outputs([output]) as [fresh]:
        corpus.write(fresh)
        if unsure:
            write_rejections(fresh / UNSURE_FILE, unsure)
    logger.info(f"{output}: {len(confidences)} utterance(s)")
    if unsure:
        logger.info(f"{len(unsure)} doubtful one(s) are left out; see {output / UNSURE_FILE}")
    if faults:
        logger.warning(f"{len(faults)} could not be aligned; see {output / REJECTED_FILE}")
    if unsure and not confidences:
        raise UserError(
            "no part of the text was heard. Check that it is the recording's, and that the "
            "model knows its language."
        )
