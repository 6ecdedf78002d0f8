"""Write tokens.ark and tokens.scp into stage 4's token stores, for Kaldi, kaldiio and ESPnet."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from speechlm.bin.cli import Parser, run
from speechlm.errors import UserError
from speechlm.progress import Progress
from speechlm.tokenizers.token_store import HEADER, TokenStore
from speechlm.tokenizers.token_store.kaldi import INDEX, write_archive


def _entries(store: TokenStore) -> Iterator[tuple[bytes, np.ndarray]]:
    with Progress(store.directory.name, len(store.ids), "utterances") as progress:
        for row, key in enumerate(store.ids):
            yield key, store.read(row)
            progress.advance()


def main() -> None:
    parser = Parser("tokens", __doc__)
    parser.add_argument(
        "folder", type=Path, nargs="+", metavar="DIR", help="a store, or a folder above stores"
    )
    for folder in parser.parse().folder:
        if not (headers := sorted(folder.rglob(HEADER))):
            raise UserError(f"{folder} holds no token store. Stage 4 makes them in dump/tokens.")
        for header in headers:
            write_archive(header.parent, _entries(TokenStore(header.parent)))
            print(header.with_name(INDEX))


if __name__ == "__main__":
    run(main)
