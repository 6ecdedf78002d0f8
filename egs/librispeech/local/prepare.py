"""Make a Kaldi directory of each LibriSpeech subset that is there, and `train` of them all."""

import logging
from pathlib import Path

from speechlm.bin.cli import run
from speechlm.bin.data_script import data_script_parser, list_dropped
from speechlm.errors import UserError, suggest
from speechlm.formats.datadir import write_data_dir
from speechlm.formats.download import Archive, fetch
from speechlm.text_files import read_lines

logger = logging.getLogger("speechlm.librispeech")

URL = "https://www.openslr.org/resources/12/{}.tar.gz"
SHA256 = {
    "dev-clean": "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
    "dev-other": "12661c48e8c3fe1de2c1caa4c3e135193bfb1811584f11f569dd12645aa84365",
    "test-clean": "39fde525e59672dc6d1551919b1478f724438a95aa55f874b576be21967e6c23",
    "test-other": "d09c181bba5cf717b3dee7d4d592af11a3ee3a09e08ae025c5506f6ebe961c29",
    "train-clean-100": "d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2",
    "train-clean-360": "146a56496217e96c14334a160df97fffedd6e0a04e66b9c5af0d40be3c792ecf",
    "train-other-500": "ddb22f27f96ec163645d53215559df6aa36515f26e01dd70798188350adcb6d2",
}
# Without a dev subset, this share of the training speakers is held out.
VALID_SPEAKERS = 0.1

Transcripts = dict[str, tuple[Path, str]]


def find_subsets(corpus: Path) -> list[Path]:
    """`corpus` is a subset, the folder of subsets, or the folder above that."""
    candidates = [corpus, *corpus.glob("*"), *corpus.glob("LibriSpeech/*")]
    return sorted(path for path in candidates if any(path.glob("[0-9]*/[0-9]*/*.trans.txt")))


def read_subset(folder: Path) -> Transcripts:
    transcripts = {}
    for path in sorted(folder.glob("[0-9]*/[0-9]*/[0-9]*.trans.txt")):
        chapter = path.name.removesuffix(".trans.txt")
        for number, line in read_lines(path):
            key, *words = line.split()
            if not key.startswith(f"{chapter}-") or "/" in key or key in transcripts:
                raise UserError(
                    f"{path}:{number}: the line does not start with a new id such as "
                    f"{chapter}-0000 ({line[:60]!r}). Correct or delete it."
                )
            transcripts[key] = path.with_name(f"{key}.flac"), " ".join(words)
    return transcripts


def speaker(key: str) -> str:
    return key.partition("-")[0]


def with_train_and_valid(subsets: dict[str, Transcripts]) -> dict[str, Transcripts]:
    train, valid = (
        {
            key: one
            for name in subsets
            if name.startswith(kind)
            for key, one in subsets[name].items()
        }
        for kind in ("train", "dev")
    )
    speakers = sorted(set(map(speaker, train)))
    if not valid and len(speakers) > 1:
        held_out = set(speakers[: max(1, int(VALID_SPEAKERS * len(speakers)))])
        valid = {key: train.pop(key) for key in list(train) if speaker(key) in held_out}
        logger.info(f"no dev subset: {len(held_out)} speaker(s) move from train to valid")
    return {name: one for name, one in (subsets | {"train": train, "valid": valid}).items() if one}


def main() -> None:
    parser = data_script_parser(__doc__)
    parser.add_argument(
        "--subsets", nargs="+", default=["test-clean"], help="to download without --corpus"
    )
    args = parser.parse()
    if unknown := [name for name in args.subsets if name not in SHA256]:
        raise UserError(f"LibriSpeech has no subset {unknown[0]!r}. {suggest(unknown[0], SHA256)}")
    archives = (Archive(URL.format(name), f"sha256:{SHA256[name]}") for name in args.subsets)
    roots = [args.corpus] if args.corpus else [fetch(one, args.store) for one in archives]
    folders = [folder for root in roots for folder in find_subsets(root)]
    if not folders:
        raise UserError(
            f"{roots[0]} holds no subset of LibriSpeech, such as test-clean/. Check --corpus."
        )
    subsets: dict[str, Transcripts] = {}
    for folder in folders:
        subsets.setdefault(folder.name.replace("-", "_"), {}).update(read_subset(folder))
    clips = (path for folder in folders for path in sorted(folder.glob("[0-9]*/[0-9]*/[!.]*.flac")))
    unread = (path for path in clips if not any(path.stem in own for own in subsets.values()))
    list_dropped(args.store, [[str(path), "no transcript"] for path in unread])
    for name, transcripts in with_train_and_valid(subsets).items():
        tables = {
            "wav.scp": {key: str(path) for key, (path, _) in transcripts.items()},
            "text": {key: text for key, (_, text) in transcripts.items()},
            "utt2spk": {key: speaker(key) for key in transcripts},
        }
        write_data_dir(args.out / name, tables)
        logger.info(f"{name}: {len(transcripts)} utterances")


if __name__ == "__main__":
    run(main)
