"""transformers' Whisper, run on packed rows so that each utterance has only its own length."""

from typing import Any

import numpy as np
from torch import Tensor, nn
from transformers import GenerationConfig

from speechlm.data.packing import Packed
from speechlm.nn.attention import IMPLEMENTATION, Attend, packed_attention
from speechlm.nn.dropout import layer_dropout
from speechlm.nn.network import ByHead, Network, State
from speechlm.nn.transfer import on_device
from speechlm.tokenizers.whisper_encoder import PackedWhisperEncoder


def both(own: Attend, audio: Attend) -> Attend:
    """A decoder layer has two attentions, of which the one over its own tokens is causal."""
    return lambda module, *tensors: (own if module.is_causal else audio)(module, *tensors)


class WhisperNetwork(Network):
    EXPORTED_PREFIX = "backbone."  # So that plain transformers reads the export.

    def build(self) -> None:
        config = self.config
        self.backbone = self.sources.backbone(config)
        if self.sources.fetches:
            self.architectures["generation"] = self.backbone.generation_config.to_diff_dict()
        self.generation = GenerationConfig.from_dict(dict(self.architectures["generation"]))
        self.backbone.set_attn_implementation(IMPLEMENTATION)
        self.backbone.model.encoder.embed_positions.requires_grad_(False)
        halves, width = self.backbone.model, self.backbone.config.d_model
        self.audio_dropout = layer_dropout(config.dropout, halves.encoder.layers, width, "encoder")
        self.text_dropout = layer_dropout(config.dropout, halves.decoder.layers, width, "decoder")

    def layers(self) -> list[nn.Module]:
        return [*self.backbone.model.encoder.layers, *self.backbone.model.decoder.layers]

    def encoder(self, lengths: list[int]) -> PackedWhisperEncoder:
        encoder, trim = self.backbone.model.encoder, self.config.whisper.trim
        return PackedWhisperEncoder(encoder, lengths, trim, self.device, packed_attention)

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
        return decoder.embed_tokens(ids) + decoder.embed_positions(ids, position_ids=positions)

    def decode(self, text: Tensor, audio: Tensor, attend: Attend, layers: Any = None) -> Tensor:
        for layer in self.backbone.model.decoder.layers if layers is None else layers:
            text = layer(text, None, audio, attend=attend)
        return text

    def head(self, name: str, hidden: Tensor) -> list[Tensor]:
        return [self.backbone.proj_out(self.backbone.model.decoder.layer_norm(hidden))[:, None]]
