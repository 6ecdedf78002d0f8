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
from speechlm.formats.listing import files_below, may_be_read, paths_in
from speechlm.formats.spool import spilling_near
from speechlm.stages.common.record import has_begun
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import REVISIONS, is_of_earlier_revision, read_stamp
from speechlm.stages.s1_prepare import data_files
from speechlm.storage import digest, file_digest, remove, status_digest, write_json
from speechlm.text_files import READ_LOG_VARIABLE

logger = logging.getLogger(__name__)

STAMP = ".prepared.json"
_NOT_CORPUS = "data", "dump", "exp", "downloads"


def _stamp(run: Run) -> dict[str, Any]:
    return read_stamp(run.workdir / "data", STAMP)


def corpus_of(run: Run) -> Path | None:
    """Later runs need not repeat --corpus."""
    recorded = _stamp(run).get("corpus")
    return run.corpus or (Path(recorded) if recorded else None)


def options_of(run: Run) -> str:
    return run.local_data_opts or _stamp(run).get("options", "")


def mended(run: Run, set_name: str) -> list[str] | None:
    """A set's fingerprints before and after a new revision made it from the same corpus."""
    return _stamp(run).get("mended", {}).get(set_name)


def is_outdated(run: Run) -> bool:
    """Whether an earlier revision made data/, from a corpus that is still there."""
    stamp, corpus = _stamp(run), corpus_of(run)
    return is_of_earlier_revision(stamp, "prepare") and (corpus is None or corpus.exists())


def problem(run: Run) -> str | None:
    stamp, corpus = _stamp(run), corpus_of(run)
    if absent := _absent_sets(run):
        return f"{run.workdir / 'data' / absent[0]} is missing"
    if not stamp:
        return None  # The user made data/ some other way.
    if run.corpus is None and corpus is not None and not corpus.exists():
        return None  # The tables may have been pointed elsewhere; stage 2 checks them.
    if is_outdated(run):
        is_kept = has_begun(run.experiment) and _has_same_corpus(run)
        return None if is_kept else "stage 1 has been mended since data/ was made"
    if stamp["inputs"] != _inputs(run, stamp.get("read", [])):
        return "the corpus or the recipe's local/ has changed since data/ was made"
    return None


def _is_current(run: Run) -> bool:
    stamp = _stamp(run)
    if not stamp or stamp["inputs"] != _inputs(run, stamp.get("read", [])):
        return False
    return all((run.workdir / "data" / name).exists() for name in stamp["files"])


def _absent_sets(run: Run) -> list[str]:
    return [name for name in run.workspace().sets if not (run.workdir / "data" / name).is_dir()]


def is_up_to_date(run: Run) -> bool:
    return not _absent_sets(run) and _is_current(run)


def execute(run: Run) -> None:
    data = run.workdir / "data"
    if not _is_current(run):
        _prepare(run, _stamp(run))
    if absent := _absent_sets(run):
        made = sorted(path.name for path in data.glob("[!.]*") if path.is_dir())
        raise UserError(
            f"the config uses the set {absent[0]!r}, but {data} has {', '.join(made) or 'none'}. "
            "Check --train_set, --valid_set, --test_sets and the config's `data` section."
        )


def existing_corpus(run: Run) -> Path | None:
    if (corpus := corpus_of(run)) is not None and not corpus.exists():
        raise UserError(f"the corpus {corpus} does not exist. Check --corpus, or db.sh.")
    return corpus


def _prepare(run: Run, stamp: dict[str, Any]) -> None:
    data, corpus, options = run.workdir / "data", existing_corpus(run), options_of(run)
    before, fresh = stamp.get("files", {}), data / ".partial"
    sets = {name.partition("/")[0] for name in before}
    was = _fingerprints(run, sets) if is_outdated(run) and _has_same_corpus(run) else {}
    listing = _listing(run)  # Before the script, so that a change while it runs is not missed.
    remove(fresh)
    fresh.mkdir(parents=True)
    try:
        with tempfile.NamedTemporaryFile(dir=data, prefix=".read-") as log:
            _run_script(run, corpus, fresh, log.name)
            paths = map(os.fsdecode, log.read().split(b"\0"))
        read = sorted({p for p in paths if p and not p.startswith(f"{fresh}/")})
        made = data_files.digests_below(fresh)
        outputs = [run.workdir / top / name for top in ("data", "dump") for name in made | before]
        data_files.check_apart(outputs, corpus, run.workdir, read)
        data_files.install(fresh, data, made, before)
    finally:
        remove(fresh)
    # Those below the corpus are in its listing.
    read = [path for path in read if not path.startswith(f"{corpus}/")]
    record = {
        "revision": REVISIONS["prepare"],
        "corpus": corpus and str(corpus),
        "options": options,
        "read": read,
        "inputs": _inputs(run, read, listing),
        "files": made,
        "mended": {name: [was[name], now] for name, now in _fingerprints(run, was).items()},
    }
    write_json(data / STAMP, record)


def _has_same_corpus(run: Run) -> bool:
    """By the files' times, since a stamp of another revision hashed other things."""
    stamp, corpus = _stamp(run), corpus_of(run)
    if (stamp["corpus"], stamp["options"]) != (corpus and str(corpus), options_of(run)):
        return False
    made_at = (run.workdir / "data" / STAMP).stat().st_mtime_ns
    with spilling_near(run.workdir / "data"):
        files = filter(os.path.isfile, _corpus_files(run))
        return all(os.stat(path).st_mtime_ns <= made_at for path in files)


def _fingerprints(run: Run, sets: Iterable[str]) -> dict[str, str]:
    found = {}
    for name in sets:
        with suppress(UserError), spilling_near(run.workdir / "data"):
            found[name] = fingerprint(run.workdir / "data" / name, run.workdir)
    return found


def _inputs(run: Run, read: list[str], listing: str | None = None) -> str:
    """`read` are the files outside the corpus that its readers opened, and the folders searched."""
    assert run.recipe is not None
    local = (path for path in sorted((run.recipe / "local").rglob("*")) if path.is_file())
    scripts = [file_digest(path) for path in local if "__pycache__" not in path.parts]
    options = options_of(run)
    named = [word.rpartition("=")[2] for word in shlex.split(options)]
    searched = (sorted(filter(may_be_read, os.listdir(p))) for p in read if os.path.isdir(p))
    outside = status_digest([*filter(os.path.isabs, named), *read])
    files = outside, list(searched), listing or _listing(run)
    return digest([REVISIONS["prepare"], scripts, options, str(run.workdir), files])


def _listing(run: Run) -> str:
    with spilling_near(run.workdir / "data"):
        return status_digest(_corpus_files(run))


def _corpus_files(run: Run) -> Iterator[str]:
    """A manifest counts with those files beside it that a reader would look for."""
    if (corpus := corpus_of(run)) is None:
        return iter(())

    def goes_with_it(name: str) -> object:
        is_alike = corpus.suffix and name.endswith(corpus.suffix)
        return is_alike or name == "segments" or known_modality(name)

    beside = paths_in(corpus.parent, goes_with_it) if corpus.is_file() else []
    ours = {str(run.workdir), *(str(run.workdir / name) for name in _NOT_CORPUS)}
    return chain(map(str, [corpus, *beside]), files_below(str(corpus), ours.__contains__))


def _run_script(run: Run, corpus: Path | None, output: Path, read_log: str) -> None:
    assert run.recipe is not None
    script = run.recipe / "local" / "data.sh"
    command = ["bash", str(script), str(corpus or ""), str(output), str(run.workdir / "downloads")]
    with subprocess.Popen(
        command + shlex.split(options_of(run)),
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
