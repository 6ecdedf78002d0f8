"""Rank 0 builds the starting model once, on the disk, and every rank maps it from there."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from speechlm.config import Config
from speechlm.errors import UserError
from speechlm.nn.network import Network
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.storage import remove
from speechlm.train import on_disk
from speechlm.train.ranks import Ranks
from speechlm.train.start import empty_model


class _Built(NamedTuple):
    architectures: dict[str, Any]
    files: dict[str, str]
    """By the name of each tensor."""
    trainable: set[str]
    frozen_digest: str


@contextmanager
def shared_start(
    build: Callable[[], tuple[Network, str]],
    config: Config,
    vocabulary: Vocabulary,
    directory: Path,
    ranks: Ranks,
) -> Iterator[tuple[Network, str]]:
    """What `build` gives: the model and its frozen digest. An engine must take it in the context.

    A rank has in memory only the parts that its engine then copies.
    """
    folder = directory / ".start.scratch"
    if ranks.count == 1:
        remove(folder)  # A killed run may have left it.
        yield build()
        return
    with ExitStack() as stack:

        def build_on_disk() -> _Built:
            stack.enter_context(on_disk.scratch_folder(folder))
            with on_disk.parameters_in(folder):
                return _stored(*build(), folder)

        built = ranks.on_leader(build_on_disk)
        if not all(ranks.gather(folder.is_dir())):
            raise UserError(f"not every node sees {directory}. Train on a shared file system.")
        mapped = _mapped(built, empty_model(config, vocabulary, built.architectures), folder)
        ranks.gather(None)  # From here on, an error on rank 0 takes the files away.
        yield mapped
        ranks.gather(None)  # Every rank has read its share.


def _stored(model: Network, frozen_digest: str, folder: Path) -> _Built:
    files = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        with on_disk.move_to_file(tensor, folder).open("r+b") as file:
            os.fsync(file.fileno())  # For the other nodes.
        files[name] = Path(file.name).name
    trainable = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    return _Built(model.architectures, files, trainable, frozen_digest)


def _mapped(built: _Built, model: Network, folder: Path) -> tuple[Network, str]:
    for name, tensor in model.state_dict(keep_vars=True).items():
        on_disk.map_file(tensor, folder / built.files[name])
    for name, parameter in model.named_parameters():
        parameter.requires_grad = name in built.trainable
    for buffer in model.buffers():  # Each rank's may change.
        buffer.data = buffer.clone()
    return model, built.frozen_digest
