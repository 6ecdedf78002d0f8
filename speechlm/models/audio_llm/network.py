"""A published audio LLM: its language model as any pretrained backbone, and its audio tower."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from speechlm.config.tokenizers import TokenizerConfig
from speechlm.data.packing import Inputs
from speechlm.models.audio_llm.parts import AudioTower, language_model, merge_adapters
from speechlm.models.causal_lm.pretrained import PretrainedLM
from speechlm.nn import probe
from speechlm.nn.network import Weights
from speechlm.sequence.vocabulary import Vocabulary
from speechlm.tokenizers.types.processor_audio import samples_of
from speechlm.uploading import on_device

# How the weights' names begin here, and in transformers.
PREFIXES = {"backbone.model.": "model.language_model.", "backbone.": "", "audio.": ""}


class AudioLLMNetwork(PretrainedLM):
    """It has the published model's weights, and no others."""

    def build(self) -> None:
        super().build()
        del self.embedding
        config = self.config
        if "audio" not in self.vocabulary.spaces:
            self.audio.requires_grad_(False)
        if config.lora is not None if config.freeze_encoder is None else config.freeze_encoder:
            for encoder in self.audio.encoders():
                encoder.requires_grad_(False)

    def published_parts(self) -> list[nn.Module]:
        return [self.backbone, self.audio]

    def checkpoint_activations(self) -> None:
        super().checkpoint_activations()
        self.audio.recomputes = True

    def exported_name(self, name: str) -> str:
        prefix = next(filter(name.startswith, PREFIXES))
        return PREFIXES[prefix] + name.removeprefix(prefix)

    def copy_vocabulary(self, was: Vocabulary, kept: set[str], old: Weights, new: Weights) -> None:
        """It never grows."""

    def embed(self, inputs: Inputs) -> Tensor:
        # A row has one id, but for the spare ones at the end. A clip's rows have PAD.
        ids = inputs.ids - self._own.start
        text = self.backbone.get_input_embeddings()(on_device(ids.clamp(min=0), self.device))
        embeddings = pad(text, (0, 0, 0, len(inputs.offsets) - len(ids)))
        clips = inputs.clips.get("audio")
        # Under ZeRO every rank must use every parameter, so a batch of text has a silent clip.
        if clips is None or not (len(clips.rows) or torch.is_grad_enabled() or self.even_chunks):
            return embeddings
        samples = [samples_of(rows.numpy()) for rows in clips.values.split(clips.lengths)]
        blank = embeddings.new_zeros(len(clips.rows), self.width)
        heard = self.audio(blank, samples, self.vocabulary.prompts.text.processor.inputs)
        return embeddings.index_copy(0, on_device(clips.rows, self.device), heard)

    def _load_backbone(self) -> nn.Module:
        whole = self.sources.backbone(self.config)
        if not hasattr(whole.base_model, "language_model"):
            raise probe.refusal(whole, "has no language model of its own in this transformers.")
        merge_adapters(whole)
        backbone = language_model(whole).requires_grad_()
        if self.sources.fetches:
            self.architectures["generation"] = whole.generation_config.to_diff_dict()
            ids = torch.arange(4)[None]
            with torch.no_grad():
                logits = [one.eval()(input_ids=ids).logits for one in (backbone, whole)]
            if not probe.are_alike(*logits):
                cause = "changes its language model's logits"
                raise probe.refusal(whole, f"{cause}. Upgrade transformers, or choose another.")
        self.audio = AudioTower(whole)
        return backbone

    def _audio_input(self, name: str, tokenizer: TokenizerConfig) -> nn.Module:
        return nn.Identity()

    def _head_size(self, tokenizer: str) -> int:
        return 0

    def _initialise(self) -> None:
        """Nothing is new."""
