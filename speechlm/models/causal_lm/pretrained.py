"""The multi-stream LM over a pretrained backbone, which embeds and predicts its own text."""

import logging
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from speechlm.config.schema import BadSetting
from speechlm.data.packing import Inputs
from speechlm.errors import UserError
from speechlm.models.causal_lm.network import INIT_STD, MultiStreamLM
from speechlm.nn import backbones, probe
from speechlm.nn.attention import IMPLEMENTATION
from speechlm.nn.sources import PRETRAINED
from speechlm.tokenizers.base import TURN_END
from speechlm.uploading import on_device

logger = logging.getLogger(__name__)


class PretrainedLM(MultiStreamLM):
    """`embedding` and `heads` hold only the tokens that are new to the backbone."""

    takes_wanted_rows = False

    def head(self, name: str, hidden: Tensor) -> list[Tensor]:
        if name != self.vocabulary.native:
            return super().head(name, hidden)
        parts = [backbones.head_logits(self.backbone, hidden)]
        if (head := self._head_names[name]) in self.heads:
            parts.append(self.heads[head](hidden))
        return [part[:, None] for part in parts]

    def _build_backbone(self) -> None:
        vocabulary = self.vocabulary
        self.backbone = self._load_backbone()
        if backbones.text_settings(self.backbone.config).get("attn_logit_softcapping"):
            backbones.set_attention(self.backbone, "eager")  # The default leaves the cap out.
        table = self.backbone.get_input_embeddings()
        if self.sources.fetches:
            self._check(len(table.weight))
        self.packs = self.architectures["packs"]
        if self.packs:
            backbones.set_attention(self.backbone, IMPLEMENTATION)

        # The native block is last. Of it, only the end token has a row here.
        self._own = range(vocabulary.size, vocabulary.size)
        if vocabulary.native is not None:
            self._own = vocabulary.blocks[f"tokens:{vocabulary.native}"][:-1]
        self.embedding = nn.EmbeddingBag(self._own.start + 1, table.embedding_dim, mode="sum")
        # ZeRO cannot train a parameter that is never used.
        if vocabulary.native not in vocabulary.predicted:
            in_body = set(backbones.body(self.backbone).parameters())
            for parameter in set(self.backbone.parameters()) - in_body:
                parameter.requires_grad = False
        if vocabulary.native is None:
            table.requires_grad_(False)

    def _load_backbone(self) -> Any:
        return self.sources.backbone(self.config)

    def _check(self, tokens: int) -> None:
        config, vocabulary = self.config, self.vocabulary
        if vocabulary.native and (size := vocabulary.classes(vocabulary.native) - 1) != tokens:
            raise BadSetting(
                PRETRAINED,
                f"embeds {tokens} tokens, but its tokenizer has {size}. Choose another model.",
            )
        context = self.family.context_length(vocabulary.native_space)
        probe.check_context(self.backbone, context)
        self.architectures["packs"] = self._can_pack(context)
        if vocabulary.native:
            probe.check_head(self.backbone, tokens)
        if not self.architectures["packs"]:
            logger.info(f"{config.pretrained} cannot keep packed examples apart; they are padded.")

    def _can_pack(self, context: int) -> bool:
        packs = probe.can_pack(self.backbone, False, context)
        if self.config.bidirectional_conditions and not packs:
            raise UserError(
                f"the attention of {self.config.pretrained} cannot be replaced, which "
                "model.bidirectional_conditions needs. Remove that setting."
            )
        return packs

    def _head_size(self, tokenizer: str) -> int:
        """The backbone predicts all of its own text, but the end only under a chat template."""
        if tokenizer != self.vocabulary.native:
            return super()._head_size(tokenizer)
        return int(TURN_END not in self.vocabulary.spaces[tokenizer].specials)

    def _end_rows(self) -> list[int]:
        """The rows of `embedding` that start as the backbone's own end token."""
        return [self._own.start]

    def _embed_tokens(self, inputs: Inputs) -> Tensor:
        own, ids = self._own, inputs.ids
        is_own = (ids >= own.start) & (ids < own.stop)
        new = replace(inputs, ids=ids.clamp(max=own.start), scales=inputs.scales * ~is_own)
        summed = super()._embed_tokens(new)
        if not own:
            return summed
        table = self.backbone.get_input_embeddings()
        if not ids.is_cpu:  # A decoding step's, in rows of one width. Searching them would wait.
            vectors = table((ids - own.start) * is_own) * is_own[:, None]
            return summed + vectors.unflatten(0, (len(summed), -1)).sum(1)
        places = is_own.nonzero()[:, 0]
        rows = torch.searchsorted(inputs.offsets, places, right=True) - 1
        vectors = table(on_device(ids[places] - own.start, self.device))
        return summed.index_add(0, on_device(rows, self.device), vectors)

    @torch.no_grad()
    def _initialise(self) -> None:
        """New tokens start at the size of the backbone's own; marks, as their counterparts."""
        super()._initialise()
        embed, vocabulary = self.backbone.get_input_embeddings(), self.vocabulary
        sample = embed(torch.linspace(0, len(embed.weight) - 1, 2000).long())
        table = self.embedding.weight
        table.mul_(sample.std(dim=0).mean() / INIT_STD).add_(sample.mean(dim=0))
        if (native := vocabulary.native) is None:
            return
        marks = vocabulary.spaces[native].specials
        rows = {"start": [vocabulary.task_row(task).item() for task in vocabulary.tasks]}
        rows["end"] = self._end_rows()
        for mark in rows.keys() & marks.keys():
            table[rows[mark]] = embed(torch.tensor(marks[mark]))
        if (head := self._head_names.get(native, "")) in self.heads:
            outputs = self.backbone.get_output_embeddings().weight
            row = outputs[marks["end"]] if "end" in marks else outputs.mean(dim=0)
            self.heads[head].get_parameter("weight").copy_(row)
