"""`train.init_from`: another model's weights, in a vocabulary that may have grown."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError

from speechlm.errors import UserError
from speechlm.models.folder import WEIGHTS, ModelFolder
from speechlm.nn.network import Network, Weights
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.train.tensor_file import TensorFile

logger = logging.getLogger(__name__)


@torch.no_grad()
def initialise_from(
    model: Network, source: Path, digests: Mapping[str, str], *, resuming: bool = False
) -> None:
    """Copy all but what belongs to a task or a tokenizer that only one of the two models has.

    Stage 3 has kept the source's tokenizers. A run of an earlier release may have its own, and
    takes what belongs to those from its checkpoint.
    """
    folder = ModelFolder.open(source)
    try:
        old, new = TensorFile(folder.directory / WEIGHTS), model.exported_weights()
    except SafetensorError as error:
        raise UserError(
            f"{folder.directory / WEIGHTS} is damaged ({error}). Copy or export it again."
        ) from None
    was, now = folder.vocabulary, model.vocabulary
    kept = was.spaces.keys() & now.spaces.keys()
    if resuming:
        kept = {name for name in kept if _extends(now, was, name)}
    else:
        _check_fit(model, folder, kept, old, new)
    for name in old.keys() & new.keys():
        fits = old.specs[name].shape == new[name].shape
        if fits and not name.startswith(model.VOCABULARY_WEIGHTS):
            new[name].copy_(old[name])
    model.copy_vocabulary(was, kept, old, new)
    for name in sorted(kept) if not resuming else ():
        if digests.get(name) != folder.tokenizer_digests[name] and now.end(name) > was.end(name):
            logger.info(f"{name}: {now.end(name) - was.end(name)} token(s) are new to {source}")


def _extends(now: Vocabulary, was: Vocabulary, name: str) -> bool:
    same_kind = (name == now.native) == (name == was.native)
    streams = now.spaces[name].streams == was.spaces[name].streams
    return same_kind and streams and now.end(name) >= was.end(name)


def _check_fit(
    model: Network, folder: ModelFolder, kept: set[str], old: TensorFile, new: Weights
) -> None:
    def refuse(difference: str) -> UserError:
        return UserError(
            f"train.init_from: {difference}. Give both experiments the same `model` section and "
            "tokenizers; left out, they are the source's."
        )

    source = folder.directory
    unshared = {name for name in old.keys() ^ new.keys() if name.startswith(model.TASK_WEIGHTS)}
    for name in sorted((old.keys() | new.keys()) - unshared):
        shapes = [tuple(one[name].shape) if name in one else "absent" for one in (old.specs, new)]
        is_shared = model.tokenizer_of(name) in (None, *kept)
        if shapes[0] != shapes[1] and is_shared and not name.startswith(model.VOCABULARY_WEIGHTS):
            raise refuse(f"{name} is {shapes[0]} in {source} and {shapes[1]} here")
    # The same tensors, cut into other heads, are another model.
    heads = folder.config.model.heads, getattr(model.backbone.config, "num_attention_heads", None)
    if folder.config.model.pretrained is None and heads[0] != heads[1]:
        raise refuse(f"model.heads is {heads[0]} in {source} and {heads[1]} here")
    for name in sorted(kept):
        if not _extends(model.vocabulary, folder.vocabulary, name):
            raise refuse(f"tokenizers.{name} is not that of {source}")
