"""The causal LM with a bounded past, and a second head for each row's mark."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from speechlm.config.tokenizers import TokenizerConfig
from speechlm.data.packing import Packed, pack_rows
from speechlm.models.causal_lm.loss import CTC
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.models.causal_lm.streaming.layout import Mark
from speechlm.nn.convolutions import ConvolutionalEncoder
from speechlm.nn.loss import StreamWeights, Sums, sum_losses
from speechlm.nn.network import ByHead, Weights
from speechlm.nn.window import WindowCache, windowed_attention
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.uploading import on_device

# The marks are read where CTC would be: by a small head, on all rows that are heard.
MARKS = CTC
# A fed token is added to a frame's encoding, and must not be lost beside it.
EMBEDDING_STD = 0.5


class StreamingLM(MultiStreamLM):
    takes_wanted_rows = False

    def transform(
        self, embeddings: Tensor, positions: Tensor, attend: Any, **extras: Tensor
    ) -> Tensor:
        if not isinstance(attend, WindowCache):
            places = on_device(positions, self.device)
            attend = windowed_attention(places, self.config.attention_window)
        return super().transform(embeddings, torch.zeros_like(positions), attend)

    def step(
        self, ids: np.ndarray, audio: str, frames: np.ndarray, past: dict[Any, Any]
    ) -> tuple[Tensor, Tensor]:
        """The logits of the mark and of the token, for one more row of each stream.

        Args:
            ids: (streams, width), from `StreamingLayout.rows`.
            frames: (streams, features) of the tokenizer `audio`.
            past: Empty at first. It keeps all that later rows can reach.
        """
        inputs = pack_rows([ids], np.zeros(len(ids), np.int64))
        encoder: Any = self.listeners[f"{audio}_input"]
        heard = encoder.step(on_device(frames, self.device).to(self.dtype), past)
        cache = past.setdefault(self, WindowCache(self.config.attention_window))
        hidden = self.transform(self.embed(inputs) + heard, inputs.positions, cache)
        return self.logits(MARKS, hidden), self.logits("text", hidden)[:, 0]

    def loss(self, scores: ByHead, packed: Packed, stream_weights: StreamWeights) -> Sums:
        sums, marks = sum_losses(scores, packed, stream_weights), packed.transcripts
        logits = scores[MARKS].float()
        owners = on_device(marks.owners.repeat_interleave(marks.row_counts), logits.device)
        wanted = on_device(marks.classes, logits.device)
        nll = cross_entropy(logits, wanted, reduction="none")
        correct = (logits.argmax(dim=-1) == wanted).float()
        return sums._replace(
            loss=sums.loss.index_add(0, owners, nll),
            auxiliary_nll=sums.auxiliary_nll.index_add(0, owners, nll.detach()),
            auxiliary_correct=sums.auxiliary_correct.index_add(0, owners, correct),
            auxiliary_tokens=sums.auxiliary_tokens.index_add(0, owners, torch.ones_like(correct)),
        )

    def copy_vocabulary(self, was: Vocabulary, kept: set[str], old: Weights, new: Weights) -> None:
        """The marks do not depend on the vocabulary, and a source's CTC head is of no use."""
        others = {name: one for name, one in new.items() if not name.startswith("ctc_head.")}
        super().copy_vocabulary(was, kept, old, others)
        for name in (new.keys() - others.keys()) & old.keys():
            if len(old[name]) == len(Mark):
                new[name].copy_(old[name])

    def _audio_input(self, name: str, tokenizer: TokenizerConfig) -> nn.Module:
        config, space = self.config, self.vocabulary.spaces[name]
        assert space.channels
        sizes = space.channels, space.streams // space.channels, self.width
        return ConvolutionalEncoder(*sizes, config.convolution_blocks, config.dropout, causal=True)

    def _new_ctc_head(self) -> nn.Linear:
        return nn.Linear(self.width, len(Mark))

    @torch.no_grad()
    def _initialise(self) -> None:
        super()._initialise()
        self.embedding.weight.normal_(std=EMBEDDING_STD)
