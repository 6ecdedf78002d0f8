"""From any supported source to a clean Kaldi directory."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.audio.commands import commands_allowed
from speechlm.formats.audio.locations import is_absent, is_command, is_url
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import known_modality
from speechlm.formats.datadir.output_dir import apart_from_sources, guarded_outputs
from speechlm.formats.datadir.tables import REJECTED_FILE, commonest_reason
from speechlm.formats.disk_table import DiskSet
from speechlm.formats.readers.detect import read_corpus
from speechlm.formats.remote import fetch_audio
from speechlm.formats.spool import Spool, spilling_near

logger = logging.getLogger(__name__)


def prepare(source: Path, output: Path, fetch_to: Path | None = None) -> None:
    """Write `source` as the Kaldi directory `output`. Audio at URLs is copied to `fetch_to`."""
    with preparing(source, output, [output]):
        corpus = read_corpus(source, [output])
        require_utterances(corpus, source)
        if fetch_to:
            fetch_audio(corpus, fetch_to)
        write_corpus(corpus, output)


@contextmanager
def preparing(source: Path, output: Path, folders: list[Path]) -> Iterator[None]:
    """For reading `source` and writing the data directories `folders`, in `output`."""
    for folder in (output, *folders):
        if folder.is_dir() and source.is_dir() and folder.samefile(source):
            raise UserError(
                f"the output overlaps the source: {source} is read, and so is not overwritten. "
                "Name another output folder."
            )
    with spilling_near(output), apart_from_sources(folders):
        yield


def require_utterances(corpus: Corpus, source: Path) -> None:
    empty = [n for n in ("wav.scp", "segments") if n in corpus.tables and not corpus.tables[n]]
    ids = corpus.ids()
    if ids and not empty:
        return
    if corpus.rejected:
        raise UserError(f"{source} has no usable utterance. {commonest_reason(corpus.rejected)}")
    if ids:
        raise UserError(f"{source}: {empty[0]} is empty, so no utterance has audio. Write it anew.")
    raise UserError(f"{source} is empty: it lists no utterance.")


def write_corpus(corpus: Corpus, output: Path) -> None:
    write_corpora([(corpus, output, str(output))])


def write_corpora(sets: list[tuple[Corpus, Path, str]]) -> None:
    """Write each to its folder, leaving a user's own files, and say under its label what it is."""
    with guarded_outputs([output for _, output, _ in sets]) as folders:
        for (corpus, _, _), folder in zip(sets, folders, strict=True):
            corpus.write(folder)
    for corpus, _, label in sets:
        _describe(corpus, label)


def _describe(corpus: Corpus, label: str) -> None:
    ids = corpus.speakers()
    speakers = DiskSet.of(name for key, name in ids.items() if name != key).difference(ids)
    by = f" of {len(speakers)} speaker(s)" if speakers else ""
    logger.info(f"{label}: {len(ids)} utterance(s){by}")
    if "wav.scp" in corpus.tables and "text" not in map(known_modality, corpus.tables):
        logger.warning(f"{label}: no transcripts were found, so only the audio is listed.")
    if corpus.rejected:
        logger.warning(
            f"{len(corpus.rejected)} entries cannot be used; see {label}/{REJECTED_FILE}. "
            f"{commonest_reason(corpus.rejected)}"
        )
    locations = corpus.tables.get("wav.scp", {}).values()
    if not commands_allowed() and (command := next(filter(is_command, locations), None)):
        logger.info(
            f"{label}: wav.scp holds commands, such as {command[:200]!r}. None was run; reading "
            "the audio needs --allow-commands, or `--allow_commands true` for run.sh."
        )
    if absent := Spool((location,) for location in locations if is_absent(location)):
        (example,) = min(absent)
        advice = " URLs are fetched only with --fetch-urls." if is_url(example) else ""
        if not advice and len(absent) == len(locations):
            advice = " If they have moved, or lie in tars, name a folder that holds them too."
        logger.warning(
            f"{label}: {len(absent)} audio file(s) do not exist, such as {example}.{advice}"
        )
