"""Write tokens.ark and tokens.scp into stage 4's token stores, for Kaldi, kaldiio and ESPnet."""

from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.errors import UserError
from speechlm.progress import counted
from speechlm.tokenizers.token_store import HEADER, TokenStore
from speechlm.tokenizers.token_store.kaldi import INDEX, write_archive


def main() -> None:
    parser = Parser("tokens", __doc__)
    parser.add_argument(
        "folder", type=Path, nargs="+", metavar="DIR", help="a store, or a folder above stores"
    )
    for folder in parser.parse().folder:
        if not (headers := sorted(folder.rglob(HEADER))):
            raise UserError(f"{folder} holds no token store. Stage 4 makes them in dump/tokens.")
        for header in headers:
            store = TokenStore(header.parent)
            entries = ((key, store.read(row)) for row, key in enumerate(store.ids))
            label = store.directory.name
            write_archive(store.directory, counted(entries, label, len(store.ids), "utterances"))
            print(header.with_name(INDEX))


if __name__ == "__main__":
    run(main)
