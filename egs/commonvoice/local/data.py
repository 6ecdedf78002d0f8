"""Write train, valid and test from one language of a Common Voice release."""

from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.errors import UserError, suggest
from speechlm.formats.corpus import Corpus
from speechlm.formats.readers.detect import read_corpus
from speechlm.formats.readers.moved_audio import MovedAudio
from speechlm.formats.splitting import write_sets
from speechlm.formats.spool import spilling_near

# The second names are those of the first release, from 2017.
LISTS = {
    "train": ("train.tsv", "cv-valid-train.csv"),
    "valid": ("dev.tsv", "cv-valid-dev.csv"),
    "test": ("test.tsv", "cv-valid-test.csv"),
}
VALIDATED = "validated.tsv"


def find_language(corpus: Path, language: str | None) -> Path:
    """The corpus may be a language's folder, the release above it, or the folder above that."""
    for depth in ("", "*/", "*/*/"):
        names = (*LISTS["train"], VALIDATED)
        folders = sorted({path.parent for name in names for path in corpus.glob(depth + name)})
        if folders:
            break
    else:
        raise UserError(f"{corpus} has no train.tsv or {VALIDATED}. Name an unpacked release.")
    chosen = [folder for folder in folders if language in (None, folder.name)]
    if not chosen:
        languages = {folder.name for folder in folders}
        raise UserError(
            f"{corpus} has no language {language!r}. {suggest(str(language), languages)}"
        )
    if len(chosen) > 1:
        shown = ", ".join(str(folder.relative_to(corpus)) for folder in chosen[:20])
        raise UserError(f"{corpus} holds {shown}. Pass one of these folders as --corpus.")
    return chosen[0]


def read_list(folder: Path, names: tuple[str, ...]) -> Corpus:
    paths = [folder / name for name in names if (folder / name).exists()]
    return read_corpus(paths[0]) if paths else Corpus()


def main() -> None:
    parser = Parser("commonvoice", __doc__)
    parser.prog = "local/data.sh"
    parser.add_argument("corpus", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("--lang", help="the language's code, if the release holds several")
    parser.add_argument("--seed", type=int, default=0, help="for the sets that the release lacks")
    args = parser.parse()
    folder = find_language(args.corpus, args.lang)
    with spilling_near(args.output):
        sets = {role: read_list(folder, names) for role, names in LISTS.items()}
        if not sets["train"].ids():
            held_out = sets["valid"].ids() | sets["test"].ids()
            sets["train"] = read_list(folder, (VALIDATED,)).without(held_out)
        if folder.parent.name == "transcript":  # As on the Hugging Face hub.
            tars = MovedAudio(folder.parents[1] / "audio" / folder.name)
            for role, corpus in sets.items():
                tars.find(corpus, role)
        write_sets(sets, folder, args.output, args.seed)


if __name__ == "__main__":
    run(main)
