"""Summed stream embeddings, a transformers backbone, and a head for each predicted tokenizer."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaModel

from speechlm.config.tokenizers import TokenizerConfig
from speechlm.data.packing import Inputs, Packed
from speechlm.errors import UserError
from speechlm.models.causal_lm.adapting import copy_vocabulary
from speechlm.models.causal_lm.depth import DepthTransformer, StreamHeads
from speechlm.models.causal_lm.levels import LevelHead
from speechlm.models.causal_lm.loss import CTC, with_ctc
from speechlm.models.causal_lm.voice import VoiceCopy
from speechlm.nn import backbones
from speechlm.nn.attention import IMPLEMENTATION, packed_attention
from speechlm.nn.audio_encoders import projected_encoder
from speechlm.nn.convolutions import ConvolutionalEncoder
from speechlm.nn.cpu.linear import ROW_MULTIPLE
from speechlm.nn.cpu.llama import use_cpu_llama
from speechlm.nn.dropout import layer_dropout
from speechlm.nn.loss import StreamWeights, Sums
from speechlm.nn.network import ByHead, Network, State, Weights
from speechlm.nn.padding import padded, real_cells
from speechlm.nn.spans import SpanRunner
from speechlm.sequence.delay import EMPTY
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.uploading import on_device

INIT_STD = 0.02
CODE_AMPLITUDE = 0.15


class MultiStreamLM(Network):
    """Over a new Llama. `PretrainedLM` changes what a pretrained backbone needs."""

    VOCABULARY_WEIGHTS = "embedding.", "heads.", "ctc_head."
    TASK_WEIGHTS = ("voices.",)
    packs = True
    """Whether the backbone keeps packed sequences apart. Otherwise they are padded."""
    takes_wanted_rows = True
    """Whether the backbone's last layer can leave out the other rows."""

    def build(self) -> None:
        config, vocabulary = self.config, self.vocabulary
        self._build_backbone()
        self.width = self.embedding.embedding_dim
        self._head_names = {name: f"{name}_head" for name in vocabulary.predicted}
        self.heads, self.depths, self.voices = nn.ModuleDict(), nn.ModuleDict(), nn.ModuleDict()
        for name, head in self._head_names.items():
            if vocabulary.has_depth(name):
                streams = vocabulary.spaces[name].streams
                self.depths[head] = depth = DepthTransformer(
                    streams, self.width, len(self.layers())
                )
                self.heads[head] = StreamHeads(depth.width, streams, vocabulary.classes(name))
            elif vocabulary.has_level_head(name):
                space = vocabulary.spaces[name]
                self.heads[head] = LevelHead(self.width, space.streams, space.codebook_size)
                if space.channels and vocabulary.copies_voice(name):
                    stack = space.streams // space.channels
                    self.voices[head] = VoiceCopy(self.width, space.channels, stack)
            elif outputs := self._head_size(name):
                self.heads[head] = nn.Linear(self.width, outputs, bias=False)
        if self.sources.fetches:  # Otherwise every weight is loaded afterwards.
            self._initialise()

        # The audio encoders. Stored weights have this name.
        self.listeners = nn.ModuleDict()
        for name, tokenizer in sorted(self.tokenizers.items()):
            if tokenizer.CONTINUOUS and name in vocabulary.spaces:
                self.listeners[f"{name}_input"] = self._audio_input(name, tokenizer)
        self.ctc_head = self._new_ctc_head()
        inner = self.backbone.config.get_text_config().hidden_size
        self.dropout = layer_dropout(config.dropout, self.layers(), inner, "backbone")
        self._spans = SpanRunner(self.layers())

    def layers(self) -> list[nn.Module]:
        return backbones.layers(self.backbone)

    def run_layers(self, packed: Packed, span: range, state: State) -> State | ByHead:
        # A few empty rows, as a sequence of their own, spare oneDNN a copy in every linear layer.
        # Every CPU adds them: a pipeline's shapes follow the row count.
        spare = -sum(packed.lengths) % ROW_MULTIPLE if self.device.type == "cpu" else 0
        lengths, prefixes, seeds = (
            x + [spare] * bool(spare) for x in (packed.lengths, packed.prefixes, packed.seeds)
        )
        inputs = packed.inputs.with_empty_rows(spare)
        embeddings = state[0].new_zeros(sum(lengths), self.width) if state else self.embed(inputs)
        self.dropout.draw(seeds, lengths)
        embeddings = self.dropout(embeddings)
        attend: Any
        if self.packs:
            attend = packed_attention(lengths, self.device, self.two_way(lengths, prefixes))
        else:
            self.dropout.draw(seeds, lengths, real_cells(lengths))
            attend = padded(lengths)
        extras = self._extra_inputs(inputs.positions, lengths, prefixes)
        rows = {name: labels.rows for name, labels in packed.labels.items()}
        if self.ctc_head is not None:
            rows[CTC] = packed.transcripts.rows
        if self._skips_rows() and 0 < sum(map(len, rows.values())) < len(embeddings) / 2:
            extras["wanted_rows"], places = torch.cat([*rows.values()]).unique(return_inverse=True)
            rows = dict(zip(rows, places.split([*map(len, rows.values())]), strict=True))
        whole = partial(self.transform, embeddings, inputs.positions, attend, **extras)
        hidden = self._spans.run(span, state, whole)
        if span.stop < len(self.layers()):
            return (hidden,)
        by_head = {n: hidden.index_select(0, on_device(x, self.device)) for n, x in rows.items()}
        for name in filter(self.vocabulary.has_depth, packed.labels):
            cells = on_device(packed.labels[name].cells, self.device)
            by_head[name] = self._depth_states(name, by_head[name], cells[:, :-1])
        for name, labels in packed.labels.items():
            if voice := self.voice_copy(name):
                counts = labels.owners.bincount(minlength=len(packed.lengths)).tolist()
                by_head[name] = voice(by_head[name], counts, packed.voices)
        return by_head

    def voice_copy(self, tokenizer: str) -> VoiceCopy | None:
        return getattr(self.voices, f"{tokenizer}_head", None)

    def loss(self, scores: ByHead, packed: Packed, stream_weights: StreamWeights) -> Sums:
        sums = super().loss(scores, packed, stream_weights)
        return with_ctc(sums, scores[CTC], packed.transcripts) if CTC in scores else sums

    def published_parts(self) -> list[nn.Module]:
        encoders = (getattr(one, "encoder", None) for one in self.listeners.values())
        return super().published_parts() + [one for one in encoders if one is not None]

    def copy_vocabulary(self, was: Vocabulary, kept: set[str], old: Weights, new: Weights) -> None:
        copy_vocabulary(was, self.vocabulary, kept, old, new)

    def tokenizer_of(self, weight: str) -> str | None:
        module, name, *_ = weight.split(".")
        suffix = {"listeners": "_input", "depths": "_head", "voices": "_head"}.get(module)
        return suffix and name.removesuffix(suffix)

    def embed(self, inputs: Inputs) -> Tensor:
        summed = self._embed_tokens(inputs)
        for name, clips in inputs.clips.items():
            values = on_device(clips.values, self.device, summed.dtype)
            encoded = self.listeners[f"{name}_input"](values, clips.lengths, clips.seeds)
            rows = on_device(clips.rows, self.device)
            summed = summed.index_add(0, rows, encoded[: len(rows)])
        return summed

    def head(self, name: str, hidden: Tensor) -> list[Tensor]:
        if name == CTC:
            assert self.ctc_head is not None
            return [self.ctc_head(hidden)]
        logits = self.heads[self._head_names[name]](hidden)
        shape = self.vocabulary.spaces[name].streams, self.vocabulary.classes(name)
        return [logits.reshape(len(hidden), *shape)]

    def next_logits(self, name: str, hidden: Tensor, chosen: Tensor | None) -> Tensor:
        """Of all streams; or with a depth transformer, of the one after the (rows, n) `chosen`."""
        if not self.vocabulary.has_depth(name):
            return self.logits(name, hidden)
        if chosen is None:
            chosen = hidden.new_zeros(len(hidden), 0, dtype=torch.int64)
        last = self._depth_states(name, hidden, chosen)[:, -1:]
        return self.heads[self._head_names[name]](last, chosen.shape[1])

    def _depth_states(self, name: str, hidden: Tensor, earlier: Tensor) -> Tensor:
        """An empty cell follows only the end, after which no stream has a loss."""
        block, classes = self.vocabulary.blocks[f"tokens:{name}"], self.vocabulary.classes(name)
        starts = block.start + classes * torch.arange(earlier.shape[1], device=self.device)
        tokens = self.embedding((earlier.masked_fill(earlier == EMPTY, 0) + starts).view(-1, 1))
        return self.depths[self._head_names[name]](hidden, tokens.view(*earlier.shape, self.width))

    def _build_backbone(self) -> None:
        config = self.config
        self.embedding = nn.EmbeddingBag(self.vocabulary.size, config.hidden_size, mode="sum")
        self.backbone = LlamaModel(
            LlamaConfig(
                vocab_size=1,
                bos_token_id=None,
                eos_token_id=None,
                hidden_size=config.hidden_size,
                intermediate_size=config.feed_forward_size or 3 * config.hidden_size,
                num_hidden_layers=config.layers,
                num_attention_heads=config.heads,
                max_position_embeddings=config.max_length,
                initializer_range=INIT_STD,
                use_cache=False,
                attn_implementation=IMPLEMENTATION,
            )
        )
        self.backbone.embed_tokens = None  # ZeRO cannot hold a parameter that is never used.
        use_cpu_llama(self.backbone)

    def _skips_rows(self) -> bool:
        """Whether the last layer may leave out the rows that no head reads."""
        # It would be compiled apart from the other layers, and dropout's masks are for all rows.
        is_plain = not (self.is_compiled or self.dropout.is_on)
        return self.takes_wanted_rows and is_plain and self.device.type == "cpu"

    def _head_size(self, tokenizer: str) -> int:
        return self.vocabulary.spaces[tokenizer].streams * self.vocabulary.classes(tokenizer)

    def _audio_input(self, name: str, tokenizer: TokenizerConfig) -> nn.Module:
        config, space = self.config, self.vocabulary.spaces[name]
        if space.channels and not tokenizer.trains_encoder:
            stack = space.streams // space.channels
            return ConvolutionalEncoder(
                space.channels, stack, self.width, config.convolution_blocks, config.dropout
            )
        return projected_encoder(name, tokenizer, space.streams, self.width, config, self.sources)

    def _new_ctc_head(self) -> nn.Linear | None:
        if not self.config.ctc_weight:
            return None
        if "text" not in self.vocabulary.predicted:
            raise UserError("model.ctc_weight needs a task that writes text, such as asr.")
        return nn.Linear(self.width, int(self.vocabulary.ctc_classes[-1]) + 1)

    def _embed_tokens(self, inputs: Inputs) -> Tensor:
        ids, offsets = (on_device(x, self.device) for x in (inputs.ids, inputs.offsets))
        return self.embedding(ids, offsets, on_device(inputs.scales, self.device, self.dtype))

    def two_way(self, lengths: Sequence[int], prefixes: Sequence[int]) -> Sequence[int] | None:
        return prefixes if self.config.bidirectional_conditions else None

    def _extra_inputs(
        self, positions: Tensor, lengths: list[int], prefixes: list[int]
    ) -> dict[str, Tensor]:
        """What else the backbone takes, for each row."""
        return {}

    def transform(
        self, embeddings: Tensor, positions: Tensor, attend: Any, **extras: Tensor
    ) -> Tensor:
        body = backbones.body(self.backbone)
        if self.packs:
            positions = on_device(positions, self.device)
            hidden = backbones.run_packed(body, embeddings, positions, attend, **extras)
        else:
            hidden = attend(body, inputs_embeds=embeddings, **extras)
        return hidden.to(embeddings.dtype)  # Mamba, for one, ends in fp32.

    def transform_rows(
        self, embeddings: Tensor, positions: Tensor, attend: Any, rows: Tensor
    ) -> Tensor:
        """Those rows of what `transform` gives, for less work where the backbone allows."""
        if self.takes_wanted_rows:
            return self.transform(embeddings, positions, attend, wanted_rows=rows)
        return self.transform(embeddings, positions, attend).index_select(0, rows)

    @torch.no_grad()
    def _initialise(self) -> None:
        """Tokens that sound alike start alike, which a small corpus would be slow to teach."""
        for weight in (self.embedding.weight, *self.heads.parameters()):
            weight.normal_(std=INIT_STD)
        for name, space in self.vocabulary.spaces.items():
            if space.continuous or name == self.vocabulary.native:
                continue
            block = self.vocabulary.blocks[f"tokens:{name}"]
            tables = [self.embedding.weight[block.start : block.stop]]
            if name in self._head_names:
                tables.append(self.heads[self._head_names[name]].get_parameter("weight"))
            codes = [t.unflatten(0, (space.streams, -1))[:, : space.codebook_size] for t in tables]
            if space.channels:
                codes[0].copy_(
                    torch.linspace(-8, 8, space.codebook_size)[:, None] * codes[0][:, :1]
                )
            elif name in self.code_vectors:
                vectors = torch.tensor(self.code_vectors[name])
                for table in codes:
                    table.copy_(_similarity_embeddings(vectors, table.shape[-1]))


def _similarity_embeddings(vectors: Tensor, size: int) -> Tensor:
    """Random Fourier features: their dot product falls with the distance between two vectors."""
    centred = vectors - vectors.mean(dim=1, keepdim=True)
    spread = centred.square().sum(dim=-1).mean(dim=1).sqrt().clamp(min=1e-6)[:, None, None]
    # Several widths, from the whole codebook's down to that of neighbours.
    frequencies = torch.randn(len(vectors), vectors.shape[-1], size) * torch.logspace(0, 0.6, size)
    waves = torch.cos(centred / spread @ frequencies + 2 * torch.pi * torch.rand(size))
    return CODE_AMPLITUDE * (waves - waves.mean(dim=1, keepdim=True))
