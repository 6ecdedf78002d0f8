"""Moving what local/data.sh made into data/, losing nothing of the user's."""

import logging
import os
import shutil
import tempfile
from collections.abc import Collection
from pathlib import Path

from speechlm.errors import UserError
from speechlm.storage import file_digest

logger = logging.getLogger(__name__)


def digests_below(folder: Path) -> dict[str, str]:
    files = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return {str(path.relative_to(folder)): file_digest(path) for path in files}


def check_apart(
    outputs: Collection[Path], corpus: Path | None, workdir: Path, read: Collection[str]
) -> None:
    """Stop if one of the files `outputs` is part of the corpus, or would be in the next run."""
    real = {path.resolve() for path in outputs}
    names = {path.name for path in real}
    alike = (Path(path).resolve() for path in read if os.path.basename(path) in names)
    clash = next((path for path in alike if path in real), None)
    # A corpus may well hold the work folder, whose outputs the readers pass over.
    if corpus is not None and not workdir.is_relative_to(corpus):
        beside = corpus.parent if corpus.is_file() else None
        clash = next(
            (p for p in sorted(real) if p.is_relative_to(corpus) or p.parent == beside), clash
        )
    if clash:
        raise UserError(
            f"the output overlaps the source: {clash} would be written, and is part of the "
            "corpus. Choose another --workdir, or move the corpus out of it."
        )


def check_is_ours(data: Path, made: dict[str, str], before: dict[str, str]) -> None:
    """`made` and `before` hold the hash of each file that this run, and the last, wrote."""
    for name in sorted(made.keys() - before.keys()):
        if (data / name).is_file() and file_digest(data / name) != made[name]:
            raise UserError(
                f"{data / name} was not written by stage 1, and would be replaced. Move it away, "
                "or choose another --workdir. To use data/ as it is, pass --stage 2."
            )


def install(fresh: Path, data: Path, made: dict[str, str], before: dict[str, str]) -> None:
    present = {
        n: file_digest(data / n) for n in made.keys() | before.keys() if (data / n).is_file()
    }
    backup = None
    for name in sorted(made.keys() | before.keys()):
        path = data / name
        if name in present and made.get(name) in (present[name], before.get(name)):
            continue  # Nothing new for this file, so an edit to it stays in force.
        if present.get(name) not in (None, before.get(name)):
            backup = backup or Path(tempfile.mkdtemp(prefix=".backup-", dir=data))
            (backup / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, backup / name)
            logger.warning(f"{path} is made anew; your version is kept as {backup / name}")
        if name in made:
            path.parent.mkdir(parents=True, exist_ok=True)
            (fresh / name).replace(path)
        else:
            path.unlink(missing_ok=True)
