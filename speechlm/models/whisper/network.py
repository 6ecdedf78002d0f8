"""transformers' Whisper, run on packed rows so that each utterance has only its own length."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from speechlm.config.model import LoraConfig
from speechlm.data.packing import Packed
from speechlm.models.whisper.new_languages import source_rows, with_moved_ids
from speechlm.nn.attention import IMPLEMENTATION, Attend, packed_attention
from speechlm.nn.cpu import linear
from speechlm.nn.cpu.whisper import feed_forward
from speechlm.nn.dropout import layer_dropout
from speechlm.nn.network import ByHead, Network, State, Weights
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.common.whisper_marks import marked_languages
from speechlm.tokenizers.whisper_encoder import PackedWhisperEncoder
from speechlm.uploading import on_device


def both(own: Attend, audio: Attend) -> Attend:
    """A decoder layer has two attentions, of which the one over its own tokens is causal."""
    return lambda module, *tensors: (own if module.is_causal else audio)(module, *tensors)


def _attended(module: Any, rows: Tensor, attend: Attend, is_own: bool = True) -> Tensor:
    """Without transformers' copies. Keys and values that are not the rows' own are stored."""
    query = module.q_proj(rows).unflatten(1, (module.num_heads, -1))
    key = value = query
    if is_own:
        key, value = module.k_proj(rows).view_as(query), module.v_proj(rows).view_as(query)
    return module.out_proj(attend(module, query, key, value, module.scaling).flatten(1))


class WhisperNetwork(Network):
    EXPORTED_PREFIX = "backbone."  # So that plain transformers reads the export.
    VOCABULARY_WEIGHTS = "model.decoder.embed_tokens.weight", "proj_out.weight"

    def build(self) -> None:
        config = self.config
        self.backbone = self.sources.backbone(config)
        if self.sources.fetches:
            self.architectures["generation"] = self.backbone.generation_config.to_diff_dict()
        if config.whisper.new_languages:
            self._grow()
        self.language_offsets: nn.Embedding | None = None
        """Under LoRA, what the new languages' frozen embeddings have learnt."""
        self.generation = GenerationConfig.from_dict(dict(self.architectures["generation"]))
        self.backbone.set_attn_implementation(IMPLEMENTATION)
        self.backbone.model.encoder.embed_positions.requires_grad_(False)
        halves, width = self.backbone.model, self.backbone.config.d_model
        self.audio_dropout = layer_dropout(config.dropout, halves.encoder.layers, width, "encoder")
        self.text_dropout = layer_dropout(config.dropout, halves.decoder.layers, width, "decoder")

    def _grow(self) -> None:
        """Gives each new language a copy of its neighbour's embedding, unless it has one."""
        backbone, space = self.backbone, self.vocabulary.spaces["text"]
        if not (count := space.codebook_size - backbone.config.vocab_size):
            return
        languages = sorted(marked_languages(space.specials).items(), key=lambda pair: pair[1])
        before, added = dict(languages[:-count]), dict(languages[-count:])
        rows = source_rows(space, before, self.config.whisper.new_languages).tolist()
        embedding, head = backbone.get_input_embeddings(), backbone.proj_out
        is_tied = head.weight is embedding.weight
        embedding.weight = nn.Parameter(embedding.weight.detach()[rows])
        head.weight = embedding.weight if is_tied else nn.Parameter(head.weight.detach()[rows])
        embedding.num_embeddings = head.out_features = backbone.config.vocab_size = len(rows)
        for part in "backbone", "generation":
            settings = self.architectures[part]
            self.architectures[part] = settings | with_moved_ids(settings, added)

    def copy_vocabulary(self, was: Vocabulary, kept: set[str], old: Weights, new: Weights) -> None:
        rows: Any = slice(None)
        if neighbours := self.config.whisper.new_languages:
            before = marked_languages(was.spaces["text"].specials)
            rows = source_rows(self.vocabulary.spaces["text"], before, neighbours)
        for name in new.keys() & self.VOCABULARY_WEIGHTS:
            new[name].copy_(old[name][rows])

    def add_lora(self, config: LoraConfig) -> None:
        """The new languages' tokens train too, or each would stay equal to its neighbour's."""
        super().add_lora(config)
        if count := len(self.config.whisper.new_languages):
            zeros = torch.zeros(count, self.backbone.config.d_model)
            self.language_offsets = nn.Embedding.from_pretrained(zeros, freeze=False)

    def _offsets(self) -> tuple[Tensor, Tensor]:
        """The new languages' tokens, and what is added to their embeddings."""
        assert self.language_offsets is not None
        marks, codes = self.vocabulary.spaces["text"].specials, self.config.whisper.new_languages
        tokens = on_device(np.array([marks[f"@{code}"] for code in sorted(codes)]), self.device)
        return tokens, self.language_offsets(torch.arange(len(tokens), device=self.device))

    @torch.no_grad()
    def exported_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in super().exported_tensors():
            if self.language_offsets is not None and name in self.VOCABULARY_WEIGHTS:
                yield name, tensor.index_add(0, *self._offsets())
            elif not name.startswith("language_offsets"):
                yield name, tensor

    def layers(self) -> list[nn.Module]:
        return [*self.backbone.model.encoder.layers, *self.backbone.model.decoder.layers]

    def encoder(self, lengths: list[int]) -> PackedWhisperEncoder:
        encoder, trim = self.backbone.model.encoder, self.config.whisper.trim
        return PackedWhisperEncoder(encoder, lengths, trim, self.device, packed_attention)

    @property
    def uses_onednn(self) -> bool:
        return linear.ONEDNN_IS_FASTER and self.device.type == "cpu" and self.dtype == torch.float32

    def encode(self, windows: Sequence[np.ndarray]) -> tuple[Tensor, list[int]]:
        """For decoding: their (1, frames, width) encoding, and the frames of each."""
        encoder, own = self.encoder(list(map(len, windows))), self.backbone.model.encoder
        mel = on_device(np.concatenate(windows), self.device, self.dtype)
        if not (self.uses_onednn and torch.is_inference_mode_enabled()):
            return encoder.encode(mel), encoder.lengths
        rows = encoder.embed(mel)[0]
        for layer in own.layers:
            rows += _attended(layer.self_attn, layer.self_attn_layer_norm(rows), encoder.attend)
            feed_forward(layer, rows)
        return own.layer_norm(rows)[None], encoder.lengths

    def run_layers(self, packed: Packed, span: range, state: State) -> State | ByHead:
        """The state is the audio's rows and, once the decoder has begun, the text's."""
        clips, layers = packed.inputs.clips["audio"], self.layers()
        encoder, depth = self.encoder(clips.lengths), len(self.backbone.model.encoder.layers)
        self.audio_dropout.draw(clips.seeds, encoder.lengths)
        self.text_dropout.draw(packed.seeds, packed.lengths)
        if state:
            audio = state[0]
        else:
            mel = on_device(clips.values, self.device, self.dtype)
            audio = self.audio_dropout(encoder.embed(mel))
        for layer in layers[span.start : min(span.stop, depth)]:
            audio = layer(audio, None, attend=encoder.attend)
        if span.start < depth <= span.stop:
            audio = self.backbone.model.encoder.layer_norm(audio)
        if span.stop <= depth:
            return (audio,)

        text = (
            state[1]
            if span.start > depth
            else self.text_dropout(self.embed(packed.inputs.ids, packed.inputs.positions))
        )
        attend = both(
            packed_attention(packed.lengths, self.device),
            packed_attention(packed.lengths, self.device, encoder.lengths, encoder.lengths),
        )
        text = self.decode(text, audio, attend, layers[max(span.start, depth) : span.stop])
        if span.stop < len(layers):
            return audio, text
        rows = on_device(packed.labels["text"].rows, self.device)
        return {"text": text[0].index_select(0, rows)}

    def embed(self, ids: Tensor | np.ndarray, positions: Tensor | np.ndarray) -> Tensor:
        decoder = self.backbone.model.decoder
        ids, positions = (on_device(tensor, self.device)[None] for tensor in (ids, positions))
        text = decoder.embed_tokens(ids) + decoder.embed_positions(ids, position_ids=positions)
        if self.language_offsets is not None:
            tokens, offsets = self._offsets()
            text = text + (ids[..., None] == tokens).to(offsets.dtype) @ offsets
        return text

    def decode(self, text: Tensor, audio: Tensor, attend: Attend, layers: Any = None) -> Tensor:
        for layer in self.backbone.model.decoder.layers if layers is None else layers:
            text = layer(text, None, audio, attend=attend)
        return text

    def decode_stored(self, text: Tensor, own: Attend, audio: Attend) -> Tensor:
        """Like `decode`, where `audio` reads a cache. It gives (tokens, width)."""
        rows = text[0]
        for layer in self.backbone.model.decoder.layers:
            rows = rows + _attended(layer.self_attn, layer.self_attn_layer_norm(rows), own)
            rows += _attended(layer.encoder_attn, layer.encoder_attn_layer_norm(rows), audio, False)
            rows += layer.fc2(layer.activation_fn(layer.fc1(layer.final_layer_norm(rows))))
        return rows

    def head(self, name: str, hidden: Tensor) -> list[Tensor]:
        hidden = self.backbone.model.decoder.layer_norm(hidden)
        logits = self.backbone.proj_out(hidden)
        if self.language_offsets is not None:
            tokens, offsets = self._offsets()
            logits = logits.index_add(1, tokens, hidden @ offsets.T)
        return [logits[:, None]]
