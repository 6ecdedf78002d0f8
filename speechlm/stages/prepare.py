"""Stage 1: the recipe's local/data.sh turns the raw corpus into Kaldi directories in data/."""

import hashlib
import logging
import shlex
import shutil
import subprocess
import tempfile
from itertools import chain
from pathlib import Path

from speechlm.errors import UserError
from speechlm.formats.listing import files_below, paths_in
from speechlm.formats.spool import spilling_near
from speechlm.stages.run import Run
from speechlm.stages.workspace import read_stamp
from speechlm.storage import digest, file_digest, file_status, remove, write_json

logger = logging.getLogger(__name__)

STAMP = ".prepared.json"
_NOT_CORPUS = "data", "dump", "exp", "downloads"


def problem(run: Run) -> str | None:
    stamp = read_stamp(run.workdir / "data", STAMP)
    for name in run.workspace().sets:
        if not (run.workdir / "data" / name).is_dir():
            return f"{run.workdir / 'data' / name} is missing"
    if not stamp:
        return None  # The user made data/ some other way.
    corpus = _corpus(run)
    if run.corpus is None and corpus is not None and not corpus.exists():
        return None  # The tables may have been pointed elsewhere; stage 2 checks them.
    if stamp["inputs"] != _inputs(run):
        return "the corpus or the recipe's local/ has changed since data/ was made"
    return None


def execute(run: Run) -> None:
    data = run.workdir / "data"
    stamp, inputs = read_stamp(data, STAMP), _inputs(run)
    if stamp.get("inputs") == inputs and all((data / name).exists() for name in stamp["files"]):
        logger.info("up to date")
    else:
        corpus, fresh = _corpus(run), data / ".partial"
        if corpus is not None and not corpus.exists():
            raise UserError(f"the corpus {corpus} does not exist. Check --corpus, or db.sh.")
        remove(fresh)
        fresh.mkdir(parents=True)
        try:
            _run_script(run, corpus, fresh)
            files = _install(fresh, data, stamp.get("files", {}))
        finally:
            remove(fresh)
        record = {"corpus": corpus and str(corpus), "options": _options(run)}
        write_json(data / STAMP, record | {"inputs": inputs, "files": files})
    if absent := [name for name in run.workspace().sets if not (data / name).is_dir()]:
        made = sorted(path.name for path in data.glob("[!.]*") if path.is_dir())
        raise UserError(
            f"the config uses the set {absent[0]!r}, but {data} has {', '.join(made) or 'none'}. "
            "Check --train_set, --valid_set, --test_sets and the config's `data` section."
        )


def _corpus(run: Run) -> Path | None:
    """Later runs need not repeat --corpus."""
    recorded = read_stamp(run.workdir / "data", STAMP).get("corpus")
    return run.corpus or (Path(recorded) if recorded else None)


def _options(run: Run) -> str:
    return run.local_data_opts or read_stamp(run.workdir / "data", STAMP).get("options", "")


def _inputs(run: Run) -> str:
    assert run.recipe is not None
    scripts = sorted(path for path in (run.recipe / "local").glob("*") if path.is_file())
    corpus = _corpus(run)
    listing = _listing(corpus, run.workdir) if corpus else None
    return digest([list(map(file_digest, scripts)), _options(run), str(run.workdir), listing])


def _listing(corpus: Path, workdir: Path) -> str:
    """A hash of every file's name, size and time. A manifest counts with the files beside it."""
    files = [str(corpus)]
    ours = {str(workdir), *(str(workdir / name) for name in _NOT_CORPUS)}
    if corpus.is_file() and corpus.suffix:
        files += map(str, paths_in(corpus.parent, lambda name: name.endswith(corpus.suffix)))
    content = hashlib.sha256()
    with spilling_near(workdir / "data"):
        for file in chain(files, files_below(str(corpus), ours.__contains__)):
            content.update(file_status(file))
    return content.hexdigest()[:16]


def _run_script(run: Run, corpus: Path | None, output: Path) -> None:
    assert run.recipe is not None
    script = run.recipe / "local" / "data.sh"
    command = ["bash", str(script), str(corpus or ""), str(output), str(run.workdir / "downloads")]
    with subprocess.Popen(
        command + shlex.split(_options(run)),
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


def _install(fresh: Path, data: Path, before: dict[str, str]) -> dict[str, str]:
    """Move the new files into data/, losing nothing that the user added or edited there."""
    made = {
        str(path.relative_to(fresh)): file_digest(path)
        for path in sorted(fresh.rglob("*"))
        if path.is_file()
    }
    backup = None
    for name in sorted(made.keys() | before.keys()):
        path = data / name
        present = file_digest(path) if path.is_file() else None
        if present is not None and made.get(name) in (present, before.get(name)):
            continue  # Nothing new for this file, so an edit to it stays in force.
        if present not in (None, before.get(name)):
            backup = backup or Path(tempfile.mkdtemp(prefix=".backup-", dir=data))
            (backup / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, backup / name)
            logger.warning(f"{path} is made anew; your version is kept as {backup / name}")
        if name in made:
            path.parent.mkdir(parents=True, exist_ok=True)
            (fresh / name).replace(path)
        else:
            path.unlink(missing_ok=True)
    return made
