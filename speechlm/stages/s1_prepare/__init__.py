"""Stage 1: the recipe's local/data.sh turns the raw corpus into Kaldi directories in data/."""

import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from speechlm.errors import UserError
from speechlm.formats.datadir import known_modality
from speechlm.formats.datadir.fingerprint import fingerprint
from speechlm.formats.listing import files_below, paths_in
from speechlm.formats.readers.names import may_be_read
from speechlm.formats.spool import spilling_near
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, is_of_earlier_revision
from speechlm.stages.s1_prepare import data_files
from speechlm.stages.s1_prepare.naming import name_sets
from speechlm.stages.s1_prepare.sources import Source, sources_of
from speechlm.storage import digest, file_digest, remove, status_digest, write_json
from speechlm.text_files import READ_LOG_VARIABLE

logger = logging.getLogger(__name__)

_NOT_CORPUS = "data", "dump", "exp", "downloads"
_FRESH = ".partial"


def mended(run: Run, set_name: str) -> list[str] | None:
    """A set's fingerprints before and after a new revision made it from the same corpus."""
    source = next(one for one in sources_of(run) if set_name in one.sets)
    return source.stamp.get("mended", {}).get(set_name)


def is_outdated(run: Run) -> bool:
    return any(map(_is_outdated, sources_of(run)))


def _is_outdated(source: Source) -> bool:
    """Whether an earlier revision made its sets, from a corpus that is still there."""
    is_there = source.corpus is None or source.corpus.exists()
    return is_of_earlier_revision(source.stamp, "prepare") and is_there


def problem(run: Run) -> str | None:
    return next(filter(None, map(_problem, sources_of(run))), None)


def _problem(source: Source) -> str | None:
    stamp, corpus = source.stamp, source.corpus
    if absent := source.absent_sets():
        return f"{source.data / absent[0]} is missing"
    if not stamp:
        return None  # The user made data/ some other way.
    if (source.name or source.given is None) and corpus is not None and not corpus.exists():
        return None  # The tables may have been pointed elsewhere; stage 2 checks them.
    if stamp["inputs"] != _inputs(source, stamp.get("read", [])):
        return "the corpus or the recipe's local/ has changed since data/ was made"
    return None


def is_current(source: Source) -> bool:
    if not (stamp := source.stamp):
        # It was made by hand if every set is there, and not because a run was stopped half-way.
        is_asked_for = source.given or source.given_options or source.language
        has_traces = source.stamp_path.exists() or (source.data / _FRESH).exists()
        return bool(source.sets) and not (is_asked_for or has_traces or source.absent_sets())
    is_whole = all((source.data / name).exists() for name in stamp["files"])
    return is_whole and stamp["inputs"] == _inputs(source, stamp.get("read", []))


def is_up_to_date(run: Run) -> bool:
    return all(not source.absent_sets() and is_current(source) for source in sources_of(run))


def execute(run: Run) -> None:
    for source in sources_of(run):
        if not is_current(source):
            if source.name:
                logger.info(f"Corpus {source.name}:")
            if not source.stamp and 0 < len(absent := source.absent_sets()) < len(source.sets):
                logger.info(f"{source.data / absent[0]} is missing, so local/data.sh must run.")
            _prepare(source, source.stamp)
        if absent := source.absent_sets():
            made = sorted(path.name for path in source.data.glob("[!.]*") if path.is_dir())
            remedy = "Check --train_set, --valid_set, --test_sets and the config's `data` section."
            if source.name:
                remedy = f"Check train_set, valid_set and test_sets in data.corpora.{source.name}."
            raise UserError(
                f"the config uses the set {absent[0]!r}, but {source.data} has "
                f"{', '.join(made) or 'none'}. {remedy}"
            )


def _prepare(source: Source, stamp: dict[str, Any]) -> None:
    data, corpus, options = source.data, source.existing_corpus(), source.options
    before, fresh = stamp.get("files", {}), data / _FRESH
    sets = {name.partition("/")[0] for name in before}
    was = _fingerprints(source, sets) if _is_outdated(source) and _has_same_corpus(source) else {}
    listing = _listing(source)  # Before the script, so that a change while it runs is not missed.
    remove(fresh)
    fresh.mkdir(parents=True)
    try:
        with tempfile.NamedTemporaryFile(dir=data, prefix=".read-") as log:
            _run_script(source, corpus, fresh, log.name)
            paths = map(os.fsdecode, log.read().split(b"\0"))
        read = sorted({p for p in paths if p and not p.startswith(f"{fresh}/")})
        if source.name:
            name_sets(fresh, source.name, source.language)
        made = data_files.digests_below(fresh)
        outputs = [
            source.workdir / top / name for top in ("data", "dump") for name in made | before
        ]
        data_files.check_apart(outputs, corpus, source.workdir, read)
        data_files.check_is_ours(data, made, before)
    except BaseException:
        remove(fresh)
        raise
    data_files.install(fresh, data, made, before)
    # Those below the corpus are in its listing.
    read = [path for path in read if not path.startswith(f"{corpus}/")]
    record = {
        "revision": REVISIONS["prepare"],
        "corpus": corpus and str(corpus),
        "options": options,
        "read": read,
        "inputs": _inputs(source, read, listing),
        "files": made,
        "mended": {name: [was[name], now] for name, now in _fingerprints(source, was).items()},
    }
    write_json(source.stamp_path, record)
    remove(fresh)


def _has_same_corpus(source: Source) -> bool:
    """By the files' times, since a stamp of another revision hashed other things."""
    stamp, corpus = source.stamp, source.corpus
    if (stamp["corpus"], stamp["options"]) != (corpus and str(corpus), source.options):
        return False
    made_at = source.stamp_path.stat().st_mtime_ns
    with spilling_near(source.data):
        files = filter(os.path.isfile, _corpus_files(source))
        return all(os.stat(path).st_mtime_ns <= made_at for path in files)


def _fingerprints(source: Source, sets: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in sets:
        with suppress(UserError), spilling_near(source.data):
            found[name] = fingerprint(source.data / name, source.workdir)
    return found


def _inputs(source: Source, read: list[str], listing: str | None = None) -> str:
    """`read` are the files outside the corpus that its readers opened, and the folders searched."""
    assert source.recipe is not None
    local = (path for path in sorted((source.recipe / "local").rglob("*")) if path.is_file())
    scripts = [file_digest(path) for path in local if "__pycache__" not in path.parts]
    options = source.options
    named = [word.rpartition("=")[2] for word in shlex.split(options)]
    searched = (sorted(filter(may_be_read, os.listdir(p))) for p in read if os.path.isdir(p))
    outside = status_digest([*filter(os.path.isabs, named), *read])
    files = outside, list(searched), listing or _listing(source)
    own = [source.language] if source.language else []
    return digest([REVISIONS["prepare"], scripts, options, str(source.workdir), files, *own])


def _listing(source: Source) -> str:
    with spilling_near(source.data):
        return status_digest(_corpus_files(source))


def _corpus_files(source: Source) -> Iterator[str]:
    """A manifest counts with those files beside it that a reader would look for."""
    if (corpus := source.corpus) is None:
        return iter(())

    def goes_with_it(name: str) -> object:
        is_alike = corpus.suffix and name.endswith(corpus.suffix)
        return is_alike or name == "segments" or known_modality(name)

    beside = paths_in(corpus.parent, goes_with_it) if corpus.is_file() else []
    ours = {str(source.workdir), *(str(source.workdir / name) for name in _NOT_CORPUS)}
    return chain(map(str, [corpus, *beside]), files_below(str(corpus), ours.__contains__))


def _run_script(source: Source, corpus: Path | None, output: Path, read_log: str) -> None:
    assert source.recipe is not None
    script = source.recipe / "local" / "data.sh"
    store = source.workdir / "downloads" / source.name
    command = ["bash", str(script), str(corpus or ""), str(output), str(store)]
    with subprocess.Popen(
        command + shlex.split(source.options),
        env=os.environ | {READ_LOG_VARIABLE: read_log},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
    ) as process:
        assert process.stdout is not None
        for line in process.stdout:
            logger.info(line.rstrip("\n").replace(str(output), str(output.parent)))
    if process.returncode:
        raise UserError(f"{script} failed with status {process.returncode}; its words are above.")
