"""From any supported source to a clean Kaldi directory."""

import logging
import os
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import known_modality
from speechlm.formats.disk_table import DiskSet
from speechlm.formats.locations import files_named, is_command, is_url
from speechlm.formats.output_dir import guarded_output
from speechlm.formats.readers.detect import read_corpus
from speechlm.formats.spool import Spool, spilling_near
from speechlm.formats.tables import REJECTED_FILE, commonest_reason

logger = logging.getLogger(__name__)


def prepare(source: Path, output: Path) -> None:
    """Write `source` as the Kaldi directory `output`. No audio is decoded or copied."""
    with spilling_near(output):
        corpus = read_corpus(source)
        require_utterances(corpus, source)
        write_corpus(corpus, output)


def require_utterances(corpus: Corpus, source: Path) -> None:
    if corpus.ids() and ("wav.scp" not in corpus.tables or corpus.tables["wav.scp"]):
        return
    if corpus.rejected:
        raise UserError(f"{source} has no usable utterance. {commonest_reason(corpus.rejected)}")
    raise UserError(f"{source} is empty: it lists no utterance.")


def is_absent(location: str) -> bool:
    """Whether a location names a file that is not on this machine."""
    return not is_command(location) and not all(map(os.path.exists, files_named(location)))


def write_corpus(corpus: Corpus, output: Path, label: str | None = None) -> None:
    """Write without touching a user's own files, and say what was written."""
    with guarded_output(output) as folder:
        corpus.write(folder)
    label = label or str(output)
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
    if absent := Spool((location,) for location in locations if is_absent(location)):
        (example,) = min(absent)
        advice = " URLs are not fetched: download the files first." if is_url(example) else ""
        logger.warning(
            f"{label}: {len(absent)} audio file(s) do not exist, such as {example}.{advice}"
        )
