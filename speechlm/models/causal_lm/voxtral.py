"""Whisper's encoder, a projector and a Llama chat model, as transformers' Voxtral."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor

from speechlm.config.data import INPUT_MARK
from speechlm.errors import UserError
from speechlm.models.folder import WEIGHTS, ModelFolder
from speechlm.tokenizers.base import TURN_END
from speechlm.tokenizers.common.chat_template import CLIP, CLIP_ID
from speechlm.tokenizers.folder import load_tokenizer
from speechlm.tokenizers.pretrained import quiet
from speechlm.tokenizers.types.encoder import ENCODER

AUDIO_TOKEN = "<|audio|>"
# Voxtral joins as many frames as make up the width of the encoder's feed-forward layers.
STACK = 4
PREFIXES = {
    "backbone.model.": "model.language_model.",
    "backbone.lm_head.": "lm_head.",
    "listeners.audio_input.encoder.network.": "model.audio_tower.",
    "listeners.audio_input.projector.0.": "model.multi_modal_projector.linear_1.",
    "listeners.audio_input.projector.2.": "model.multi_modal_projector.linear_2.",
}
EMBEDDINGS, HEAD = "model.language_model.embed_tokens.weight", "lm_head.weight"
# Put before the language model's own template, which knows no list of parts.
JOIN_PARTS = (
    "{%- set joined = namespace(messages=[], text='') -%}"
    "{%- if default_system and not messages | selectattr('role', 'eq', 'system') | list -%}"
    "{%- set joined.messages = [{'role': 'system', 'content': default_system}] -%}{%- endif -%}"
    "{%- for message in messages -%}{%- set joined.text = message.content -%}"
    "{%- if message.content is not string -%}{%- set joined.text = '' -%}"
    "{%- for part in message.content -%}"
    "{%- set joined.text = joined.text + (part.text if part.type == 'text' else audio_mark) -%}"
    "{%- endfor -%}{%- endif -%}"
    "{%- set joined.messages = joined.messages + [dict(message, content=joined.text)] -%}"
    "{%- endfor -%}{%- set messages = joined.messages -%}"
    "{%- set enable_thinking = false -%}"
)


def write_voxtral(folder: ModelFolder, directory: Path) -> None:
    encoder = _encoder_config(folder)
    if differences := list(_differences(folder, encoder)):
        raise UserError(
            "this model cannot become a Voxtral, which is Whisper's encoder, a projector and a "
            "Llama chat model. Train one with these changes:\n  " + "\n  ".join(differences)
        )
    with quiet():
        processor = _processor(folder)
        processor.save_pretrained(directory)
        config = _config(folder, encoder, processor)
        config.save_pretrained(directory)
    weights = _weights(folder, config)
    save_file(weights, directory / WEIGHTS, {"format": "pt"})
    marks = folder.vocabulary.spaces["text"].specials
    transformers.GenerationConfig(
        eos_token_id=sorted({marks[TURN_END], marks.get("end", marks[TURN_END])}),
        pad_token_id=processor.tokenizer.pad_token_id,
        suppress_tokens=[config.audio_token_id],
    ).save_pretrained(directory)


def _encoder_config(folder: ModelFolder) -> Any:
    if not (path := folder.tokenizer_dir("audio") / ENCODER).is_dir():
        return None
    return transformers.AutoConfig.from_pretrained(path, local_files_only=True)


def _differences(folder: ModelFolder, encoder: Any) -> Iterator[str]:
    """Each setting that stands in the way, with why."""
    config, vocabulary = folder.config, folder.vocabulary
    model, language_model = config.model, folder.architectures.get("backbone", {})
    if (kind := language_model.get("model_type")) != "llama":
        yield f"model.pretrained: a Llama chat model (this one is {kind or 'new'})"
    elif not vocabulary.templated:
        yield "model.pretrained, or tokenizers.text.chat_template: one with a chat template"
    elif others := sorted(set(vocabulary.tasks) - set(vocabulary.templated)):
        yield f"data.mix: without {others[0]} (it needs tokens that the Llama lacks)"
    elif others := sorted(vocabulary.spaces.keys() - {"audio", "text"}):
        yield f"data.mix: no task that reads tokenizers.{others[0]} (the Llama lacks its tokens)"
    if model.projector != "voxtral":
        yield "model.projector: voxtral (Voxtral's has no norm and no biases)"
    if model.projector_size not in (None, language_model.get("hidden_size")):
        yield "model.projector_size: unset (Voxtral's is as wide as the Llama)"
    if getattr(model, "bidirectional_conditions", False):
        yield "model.bidirectional_conditions: false (Voxtral's attention is causal)"
    if any(search.ctc_weight for search in config.decode.searches().values()):
        yield "decode: no ctc_weight (Voxtral has no CTC)"

    audio: Any = config.tokenizers["audio"]
    if encoder is None or not audio.CONTINUOUS or encoder.model_type != "whisper":
        yield "tokenizers.audio: {type: encoder, model: a Whisper}, and a task that listens"
        return
    if encoder.encoder_ffn_dim != STACK * encoder.d_model:
        yield f"tokenizers.audio.model: a Whisper whose feed-forward layers are {STACK}x as wide"
    if audio.stack != STACK:
        yield f"tokenizers.audio.stack: {STACK} (Voxtral joins that many frames)"
    if not audio.chunk_seconds:
        yield "tokenizers.audio.chunk_seconds: 30, or an even number below (Voxtral keeps padding)"
    for key in "trim_silence", "normalize_loudness":
        if getattr(audio, key):
            yield f"tokenizers.audio.{key}: false (transformers takes a clip as it is)"


def _processor(folder: ModelFolder) -> Any:
    """Voxtral's own works only with Mistral's tokenizers.

    GLM-ASR's cuts a clip into chunks, and counts a position for every four of the encoder's frames.
    Qwen3-ASR's features are Whisper's, and can count the padding as part of the clip.
    """
    text: Any = load_tokenizer(folder.tokenizer_dir("text"))
    audio: Any = folder.config.tokenizers["audio"]
    trial = [{"role": "user", "content": f"Hello {CLIP}Hello"}]
    tokenizer, expected = text.inner, text.chat.encode(trial).ids
    tokenizer.add_tokens([AUDIO_TOKEN], special_tokens=True)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    template = tokenizer.get_chat_template()
    whisper = transformers.AutoFeatureExtractor.from_pretrained(
        folder.tokenizer_dir("audio") / ENCODER
    )
    extractor = transformers.Qwen3ASRFeatureExtractor(
        feature_size=whisper.feature_size,
        chunk_length=audio.chunk_seconds,
        min_length=audio.chunk_seconds * whisper.sampling_rate,
    )
    seconds = folder.config.model.max_length * audio.chunk_seconds  # Never cut a clip short.
    processor = transformers.GlmAsrProcessor(
        extractor, tokenizer, _template(template), AUDIO_TOKEN, max_audio_len=seconds
    )
    _check_ids(processor, expected, audio.chunk_frames // STACK)
    tasks = (
        task for task in folder.config.tasks.values() if task.targets[0].file.endswith(".jsonl")
    )
    system = next((task.instruction[0] for task in tasks if task.instruction), "")
    system = system.replace(INPUT_MARK, "")
    processor.chat_template = tokenizer.chat_template = _template(template, system)
    return processor


def _template(own: str, system: str = "") -> str:
    """`system` is the turn for a conversation that has none."""
    values = json.dumps([AUDIO_TOKEN, system], ensure_ascii=False)
    return f"{{%- set audio_mark, default_system = {values} -%}}{JOIN_PARTS}{{{{- '' }}}}{own}"


def _check_ids(processor: Any, expected: list[int], positions: int) -> None:
    """Some tokenizers write a word otherwise after a special token than at the start of a text."""
    clip = {"type": "audio", "audio": np.zeros(1600, np.float32)}
    parts = [{"type": "text", "text": "Hello "}, clip, {"type": "text", "text": "Hello"}]
    ids = processor.apply_chat_template(
        [{"role": "user", "content": parts}], add_generation_prompt=True, tokenize=True
    )
    place = expected.index(CLIP_ID)
    expected[place : place + 1] = [processor.audio_token_id] * positions
    if ids[0].tolist() != expected:
        raise UserError(
            "transformers would give this model other tokens around a clip than it was trained "
            "on. Choose a `model.pretrained` with a byte-level tokenizer, such as Llama 3's."
        )


def _config(folder: ModelFolder, encoder: Any, processor: Any) -> Any:
    audio: Any = folder.config.tokenizers["audio"]
    llama = folder.architectures["backbone"]
    tokens = max(llama["vocab_size"], len(processor.tokenizer))
    return transformers.VoxtralConfig(
        audio_config=transformers.VoxtralEncoderConfig(
            hidden_size=encoder.d_model,
            intermediate_size=encoder.encoder_ffn_dim,
            num_hidden_layers=encoder.encoder_layers,
            num_attention_heads=encoder.encoder_attention_heads,
            activation_function=encoder.activation_function,
            num_mel_bins=encoder.num_mel_bins,
            max_source_positions=audio.chunk_frames,
        ),
        text_config=transformers.LlamaConfig(
            **llama | {"vocab_size": tokens, "tie_word_embeddings": False}
        ),
        audio_token_id=processor.audio_token_id,
        architectures=["VoxtralForConditionalGeneration"],
        dtype="float32",
    )


def _weights(folder: ModelFolder, config: Any) -> dict[str, Tensor]:
    weights = {
        theirs + name.removeprefix(ours): tensor
        for name, tensor in load_file(folder.directory / WEIGHTS).items()
        for ours, theirs in PREFIXES.items()
        if name.startswith(ours)
    }
    if (frozen := folder.tokenizer_dir("audio") / ENCODER / WEIGHTS).is_file():
        weights |= {f"model.audio_tower.{name}": x for name, x in load_file(frozen).items()}
    positions = "model.audio_tower.embed_positions.weight"
    weights[positions] = weights[positions][: config.audio_config.max_source_positions]
    weights.setdefault(HEAD, weights[EMBEDDINGS])
    for name in (
        EMBEDDINGS,
        HEAD,
    ):  # As the mean of the rows, a new token is never the likeliest.
        table = weights[name]
        new = table.mean(dim=0).expand(config.text_config.vocab_size - len(table), -1)
        weights[name] = torch.cat([table, new])
    return weights
