"""What stage 1 reads: the corpus of --corpus, and those of `data.corpora`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from speechlm.config.data import CorpusConfig, set_prefix
from speechlm.errors import UserError, suggest
from speechlm.formats.audio.locations import is_url
from speechlm.stages import RECIPES
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import read_stamp

STAMP = ".prepared.json"


@dataclass(frozen=True)
class Source:
    """One run of a recipe's local/data.sh. Each has its own stamp, and is made again alone."""

    workdir: Path
    recipe: Path | None
    given: Path | None
    given_options: str
    sets: Sequence[str]
    """Those of its folders under data/ that the config uses."""
    name: str = ""
    """Its key in `data.corpora`, if it has one."""
    language: str | None = None
    takes_corpus_option: bool = True
    path: str | None = None
    """As the config or db.sh has it."""

    @property
    def data(self) -> Path:
        return self.workdir / "data"

    @property
    def stamp_path(self) -> Path:
        return self.data / (f".prepared.{self.name}.json" if self.name else STAMP)

    @property
    def stamp(self) -> dict[str, Any]:
        return read_stamp(self.data, self.stamp_path.name)

    @property
    def corpus(self) -> Path | None:
        """Later runs need not repeat --corpus."""
        recorded = self.stamp.get("corpus")
        return self.given or (Path(recorded) if recorded else None)

    @property
    def options(self) -> str:
        return self.given_options or ("" if self.name else self.stamp.get("options", ""))

    def absent_sets(self) -> list[str]:
        return [name for name in self.sets if not (self.data / name).is_dir()]

    def existing_corpus(self) -> Path | None:
        corpus, is_remote = self.corpus, is_url(self.path or "")
        if corpus is not None and not (is_remote or corpus.exists()):
            where = f"data.corpora.{self.name}.path" if self.name else "--corpus"
            raise UserError(f"the corpus {corpus} does not exist. Check {where}, or db.sh.")
        return corpus


def own_source(run: Run, sets: Sequence[str] = ()) -> Source:
    """That of --corpus."""
    return Source(run.workdir, run.recipe, run.corpus, run.local_data_opts, sets)


def sources_of(run: Run) -> list[Source]:
    sets, corpora = run.workspace().sets, run.config.data.corpora
    sources = [_named(run, name, corpora[name], sets) for name in sorted(corpora)]
    others = [name for name in sets if not any(name in one.sets for one in sources)]
    if others or not sources:
        return [own_source(run, others), *sources]
    if run.corpus and not any(one.takes_corpus_option for one in sources):
        raise UserError(
            f"{run.corpus}, from --corpus or db.sh, would not be read: each of data.corpora has "
            "its own. Leave it out, or add a corpus with no `path`, which takes it."
        )
    if run.local_data_opts:
        raise UserError("--local_data_opts is not for data.corpora. Give each its own `options`.")
    return sources


def fetch_remote(run: Run) -> None:
    """Brings the copies of those of `data.corpora` that URLs name up to date."""
    for source in sources_of(run):
        if source.path and is_url(source.path):
            from speechlm.formats.remote import located

            located(source.path, run.workdir / "downloads")


def _named(run: Run, name: str, settings: CorpusConfig, sets: list[str]) -> Source:
    recipe = _recipe(run, name, settings.recipe) if settings.recipe else run.recipe
    takes_option = not settings.path and recipe == run.recipe
    path = None if takes_option else settings.path or _from_db(recipe)
    if path and is_url(path):
        from speechlm.formats.remote import place_of

        corpus: Path | None = place_of(path, run.workdir / "downloads")
    else:
        corpus = run.find(path) if path else run.corpus if takes_option else None
    own = [one for one in sets if one.startswith(set_prefix(name))]
    facts = own, name, settings.language, takes_option, path
    return Source(run.workdir, recipe, corpus, settings.options or "", *facts)


def _from_db(recipe: Path | None) -> str | None:
    """Only a variable of db.sh counts: $DEMO may mean anything."""
    if recipe is None or recipe.parent != RECIPES:
        return None
    variable, db = recipe.name.upper(), RECIPES / "TEMPLATE" / "db.sh"
    return os.environ.get(variable) if f" {variable}=" in db.read_text("utf-8") else None


def _recipe(run: Run, corpus: str, name: str) -> Path:
    ours = {path.parents[1].name: path.parents[1] for path in RECIPES.glob("*/local/data.sh")}
    folder = ours.get(name) or run.find(name)
    if not (folder / "local" / "data.sh").is_file():
        raise UserError(
            f"data.corpora.{corpus}.recipe is {name!r}, which is neither a recipe's name nor a "
            f"folder with local/data.sh. {suggest(name, ours)}"
        )
    return folder
