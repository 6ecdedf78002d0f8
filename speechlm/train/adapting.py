"""`train.init_from`: another model's weights, in a vocabulary that may have grown."""

import logging
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from speechlm.errors import UserError
from speechlm.models.folder import WEIGHTS, ModelFolder
from speechlm.nn.network import Network
from speechlm.sequence.vocabulary import PACE_TEXT_BLOCKS, Vocabulary

logger = logging.getLogger(__name__)

Weights = Mapping[str, Tensor]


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
        old, new = load_file(folder.directory / WEIGHTS), model.exported_weights()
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
        if old[name].shape == new[name].shape and not _follows_vocabulary(model, name):
            new[name].copy_(old[name])
    if "embedding.weight" in new:
        _copy_embeddings(was, now, kept, old["embedding.weight"], new["embedding.weight"])
    for name in kept:
        if (head := f"heads.{name}_head.weight") in old and head in new:
            _copy_head(old[head], new[head], now.spaces[name].streams)
    if "text" in kept:
        for name in {"ctc_head.weight", "ctc_head.bias"} & old.keys() & new.keys():
            _copy_by_class(was, now, old[name], new[name])
    for name in sorted(kept) if not resuming else ():
        if digests.get(name) != folder.tokenizer_digests[name] and now.end(name) > was.end(name):
            logger.info(f"{name}: {now.end(name) - was.end(name)} token(s) are new to {source}")


def _extends(now: Vocabulary, was: Vocabulary, name: str) -> bool:
    same_kind = (name == now.native) == (name == was.native)
    streams = now.spaces[name].streams == was.spaces[name].streams
    return same_kind and streams and now.end(name) >= was.end(name)


def _follows_vocabulary(model: Network, name: str) -> bool:
    return f"{model.EXPORTED_PREFIX}{name}".startswith(("embedding.", "heads.", "ctc_head."))


def _check_fit(
    model: Network, folder: ModelFolder, kept: set[str], old: Weights, new: Weights
) -> None:
    def refuse(difference: str) -> UserError:
        return UserError(
            f"train.init_from: {difference}. Give both experiments the same `model` section and "
            "tokenizers; left out, they are the source's."
        )

    source = folder.directory
    for name in sorted(old.keys() | new.keys()):
        shapes = [tuple(state[name].shape) if name in state else "absent" for state in (old, new)]
        listener = name.split(".")[1] if name.startswith("listeners.") else None
        is_shared = listener is None or listener.removesuffix("_input") in kept
        if shapes[0] != shapes[1] and is_shared and not _follows_vocabulary(model, name):
            raise refuse(f"{name} is {shapes[0]} in {source} and {shapes[1]} here")
    # The same tensors, cut into other heads, are another model.
    heads = folder.config.model.heads, getattr(model.backbone.config, "num_attention_heads", None)
    if folder.config.model.pretrained is None and heads[0] != heads[1]:
        raise refuse(f"model.heads is {heads[0]} in {source} and {heads[1]} here")
    for name in sorted(kept):
        if not _extends(model.vocabulary, folder.vocabulary, name):
            raise refuse(f"tokenizers.{name} is not that of {source}")


def _copy_embeddings(
    was: Vocabulary, now: Vocabulary, kept: set[str], old: Tensor, new: Tensor
) -> None:
    for block in was.blocks.keys() & now.blocks.keys():
        kind, _, name = block.partition(":")
        if was.blocks[block] and (kind != "tokens" or name in kept):
            # A pretrained backbone embeds its own text. Only the end has a row here, the last.
            rows = old[was.blocks[block].start : was.blocks[block].stop]
            own = new[now.blocks[block].start : now.blocks[block].stop]
            if block in PACE_TEXT_BLOCKS:
                _copy_by_class(was, now, rows, own)
            else:
                _copy_tokens(rows, own, now.spaces[name].streams if kind == "tokens" else 1)


def _copy_head(old: Tensor, new: Tensor, streams: int) -> None:
    """A new token starts with the mean of the scores, and so is never the likeliest."""
    new.unflatten(0, (streams, -1))[:] = old.unflatten(0, (streams, -1)).mean(dim=1, keepdim=True)
    _copy_tokens(old, new, streams)


def _copy_tokens(old: Tensor, new: Tensor, streams: int) -> None:
    """In each stream, new tokens come after the old ones, and the end comes last."""
    old, new = (rows.unflatten(0, (streams, -1)) for rows in (old, new))
    new[:, : old.shape[1] - 1], new[:, -1] = old[:, :-1], old[:, -1]


def _copy_by_class(was: Vocabulary, now: Vocabulary, old: Tensor, new: Tensor) -> None:
    before = torch.from_numpy(was.ctc_classes)
    after = torch.from_numpy(now.ctc_classes)
    after = torch.cat([after[: len(before) - 1], after[-1:]])  # The blank is last.
    new[:] = old.mean(dim=0)
    for old_class, new_class in torch.stack([before, after], dim=1).unique(dim=0).tolist():
        new[new_class] = old[old_class]
