"""What Kaldi's fix, subset and copy scripts do to a data directory."""

import itertools
import logging
import shutil
import tempfile
from collections import defaultdict
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.corpus import Corpus
from speechlm.formats.datadir import DIALOGUE_FILE
from speechlm.formats.datadir.tables import REJECTED_FILE, Rejection, read_table, write_rejections
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.prepare import require_utterances
from speechlm.formats.readers.kaldi import read_kaldi_dir
from speechlm.formats.splitting import shuffled
from speechlm.text_files import read_lines

logger = logging.getLogger(__name__)


def fix(directory: Path) -> None:
    """Sort the tables and keep the utterances that all of them have, after a backup."""
    corpus = read_kaldi_dir(directory, derived=True, resolve=False)
    ids = corpus.ids()
    reasons = dict.fromkeys(ids - corpus.complete_ids(), "its audio or text is missing or empty")
    for name, table in corpus.tables.items():
        if corpus.keyed_by(name) == "utterance":
            reasons |= dict.fromkeys(ids - table.keys(), f"the id is missing from {name}")
    fixed = corpus.select(ids - reasons.keys())
    dropped = {key: Rejection(key, directory.name, reason) for key, reason in reasons.items()}
    dropped |= {row.id: row for row in corpus.rejected if row.id in reasons or row.id not in ids}
    fixed.rejected = list(dropped.values())
    require_utterances(fixed, directory)

    names = itertools.chain([".backup"], (f".backup{number}" for number in itertools.count(2)))
    backup = next(directory / name for name in names if not (directory / name).exists())
    backup.mkdir()
    for name in {*corpus.tables, "spk2utt", DIALOGUE_FILE, REJECTED_FILE}:
        if (directory / name).is_file():
            shutil.copy2(directory / name, backup)
    write_rejections(backup / "dropped.tsv", sorted(dropped.values()))
    (directory / REJECTED_FILE).unlink(missing_ok=True)
    fixed.rejected = []
    fixed.write(directory)
    logger.info(
        f"Kept {len(fixed.ids())} utterance(s) and dropped {len(dropped)}. "
        f"{backup} holds the old files, and the reasons in dropped.tsv."
    )


def choose_listed(corpus: Corpus, directory: Path, listing: Path, of_speakers: bool) -> list[str]:
    lines = {line.split()[0]: number for number, line in read_lines(listing)}
    name_of = corpus.speaker if of_speakers else str
    if not (ids := [key for key in corpus.ids() if name_of(key) in lines]):
        raise UserError(f"nothing in {listing} occurs in {directory}.")
    if absent := lines.keys() - map(name_of, ids):
        name = min(absent, key=lines.__getitem__)
        logger.warning(
            f"{listing}:{lines[name]}: {name!r} is not in {directory}, so the subset lacks it "
            f"({len(absent)} of the list's {len(lines)} in all)."
        )
    return ids


def choose_subset(corpus: Corpus, directory: Path, count: int, how: str, seed: int) -> list[str]:
    """`how` is random, first, last, shortest, speakers or per-spk."""
    ids = sorted(corpus.ids())
    if count < 1 or (count > len(ids) and how != "per-spk"):
        raise UserError(f"cannot take {count} of the {len(ids)} utterances in {directory}.")
    if how in ("first", "last"):
        return ids[:count] if how == "first" else ids[-count:]
    if how == "shortest":
        with tempfile.TemporaryDirectory() as scratch:
            validate_dir(directory, Path(scratch))
            seconds = read_table(Path(scratch, "utt2dur"))
        if len(seconds) < count:
            raise UserError(f"{directory} has only {len(seconds)} utterances with readable audio.")
        return sorted(seconds, key=lambda key: float(seconds[key]))[:count]
    ids = shuffled(ids, seed)
    if how == "random":
        return ids[:count]
    groups = defaultdict(list)
    speakers = dict(corpus.speakers().items())
    for key in ids:
        groups[speakers[key]].append(key)
    if how == "per-spk":
        return [key for group in groups.values() for key in group[:count]]
    chosen: list[str] = []
    for speaker in shuffled(groups, seed):
        if len(chosen) < count:
            chosen += groups[speaker]
    return chosen
