"""Tiny audio LLMs of the published architectures, with random weights and real processors.

The chat templates are written for the tests, in the manner of the published ones.
"""

import base64
import json
import re
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from types import SimpleNamespace

import soundfile
import torch
import toy
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import audio_utils

from speechlm.formats.datadir import write_data_dir
from speechlm.formats.datadir.tables import read_table

KINDS = "qwen2_audio", "voxtral", "granite_speech", "qwen3_asr"
ROLES = "user", "assistant"
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,  # Large, so that attention across examples would show.
}
ENCODER = {"num_mel_bins": 12, "d_model": 8, "encoder_layers": 1, "encoder_attention_heads": 2}
QWEN2_SECONDS = 2
CHATML = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role + '\n' + m.content }}<|im_end|>{{ '\n' }}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\n' }}{% endif %}"
)
# It takes no list of parts. The user writes the audio token into the text.
GRANITE_TEMPLATE = (
    "{% for m in messages %}<|start_of_role|>{{ m.role + '<|end_of_role|>' + m.content }}"
    "<|end_of_text|>{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|start_of_role|>assistant<|end_of_role|>{% endif %}"
)
# It has one turn, drops the user's text, and leaves the answer open.
QWEN3_TEMPLATE = (
    "{% macro text(role) %}{% for m in messages if m.role == role %}"
    "{{ m.content if m.content is string else m.content | map(attribute='text') | join }}"
    "{% endfor %}{% endmacro %}<|im_start|>system{{ '\n' + text('system') }}<|im_end|>{{ '\n' }}"
    "<|im_start|>user{{ '\n' }}{% for m in messages if m.content is not string %}"
    "{% for part in m.content if part.type == 'audio' %}<|audio_start|><|audio_pad|><|audio_end|>"
    "{% endfor %}{% endfor %}<|im_end|>{{ '\n' }}"
    "{% if add_generation_prompt or messages[-1].role == 'assistant' %}"
    "<|im_start|>assistant{{ '\n' + text('assistant') }}{% endif %}"
)


def byte_tokenizer(marks, end, **options):
    """With a few merges, so that a text cut in the wrong place gives other ids."""
    merges = [("Ġ", "t"), ("h", "e"), ("o", "n"), ("Ċ", "Ċ")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    inner = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, merges))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(list(marks))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=end, pad_token=marks[0], **options
    )


def _qwen2_audio(folder):
    marks = *CHATML, "<|AUDIO|>", "<|audio_bos|>", "<|audio_eos|>"
    extractor = transformers.WhisperFeatureExtractor(feature_size=12, chunk_length=QWEN2_SECONDS)
    processor = transformers.Qwen2AudioProcessor(extractor, byte_tokenizer(marks, "<|endoftext|>"))
    audio = ENCODER | {"encoder_ffn_dim": 16, "max_source_positions": 50 * QWEN2_SECONDS}
    return processor, "qwen2", {"audio_config": audio}, "<|im_end|>"


def _voxtral(folder):
    names = {0: "<unk>", 1: "<s>", 2: "</s>", 3: "[INST]", 4: "[/INST]", 11: "<pad>"}
    names |= {5: "[AVAILABLE_TOOLS]", 6: "[/AVAILABLE_TOOLS]", 7: "[TOOL_RESULTS]"}
    names |= {8: "[/TOOL_RESULTS]", 9: "[TOOL_CALLS]", 14: "[PREFIX]", 15: "[MIDDLE]"}
    names |= {16: "[SUFFIX]", 17: "[SYSTEM_PROMPT]", 18: "[/SYSTEM_PROMPT]", 19: "[TOOL_CONTENT]"}
    names |= {24: "[AUDIO]", 25: "[BEGIN_AUDIO]", 34: "[TRANSCRIBE]"}
    pieces = [*(bytes([n]) for n in range(256)), b" t", b"he", b"on"]
    sizes = {"default_vocab_size": len(pieces) + 40, "default_num_special_tokens": 40}
    mel = {"num_mel_bins": 12, "hop_length": 160, "window_size": 400}
    tekken = {
        "config": {"pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+", "version": "v7", **sizes},
        "vocab": [
            {"rank": n, "token_bytes": base64.b64encode(piece).decode(), "token_str": None}
            for n, piece in enumerate(pieces)
        ],
        "special_tokens": [
            {"rank": n, "token_str": names.get(n, f"<SPECIAL_{n}>"), "is_control": True}
            for n in range(40)
        ],
        "audio": {"sampling_rate": 16000, "frame_rate": 12.5, "chunk_length_s": 30.0},
    }
    tekken["audio"]["audio_encoding_config"] = mel
    (folder / "tekken.json").write_text(json.dumps(tekken))
    tokenizer = transformers.MistralCommonBackend.from_pretrained(folder)
    extractor = transformers.WhisperFeatureExtractor(feature_size=12)
    audio = {"num_mel_bins": 12, "hidden_size": 8, "intermediate_size": 32}
    audio |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    return (
        transformers.VoxtralProcessor(extractor, tokenizer),
        "llama",
        {"audio_config": audio},
        "</s>",
    )


def _granite_speech(folder):
    marks = "<|end_of_text|>", "<|start_of_role|>", "<|end_of_role|>", "<|audio|>"
    tokenizer = byte_tokenizer(marks, marks[0], chat_template=GRANITE_TEMPLATE)
    extractor = transformers.GraniteSpeechFeatureExtractor()
    encoder = {"input_dim": 160, "num_layers": 2, "hidden_dim": 8, "num_heads": 2, "dim_head": 4}
    encoder |= {"output_dim": 6, "context_size": 20, "max_pos_emb": 32, "conv_kernel_size": 5}
    projector = {"hidden_size": 8, "encoder_hidden_size": 8, "intermediate_size": 16}
    projector |= {"num_hidden_layers": 1, "num_attention_heads": 2, "cross_attention_frequency": 1}
    parts = {"encoder_config": encoder, "projector_config": projector, "has_lora_adapter": False}
    return transformers.GraniteSpeechProcessor(extractor, tokenizer), "granite", parts, marks[0]


def _qwen3_asr(folder):
    marks = {"audio_token": "<|audio_pad|>"}
    marks |= {"audio_bos_token": "<|audio_start|>", "audio_eos_token": "<|audio_end|>"}
    tokenizer = byte_tokenizer([*CHATML, *marks.values()], "<|im_end|>", extra_special_tokens=marks)
    tokenizer.add_tokens(["<asr_text>"])
    extractor = transformers.Qwen3ASRFeatureExtractor(feature_size=12)
    processor = transformers.Qwen3ASRProcessor(extractor, tokenizer, QWEN3_TEMPLATE)
    audio = ENCODER | {"encoder_ffn_dim": 16, "downsample_hidden_size": 4, "output_dim": 32}
    return processor, "qwen3", {"audio_config": audio}, "<|im_end|>"


def save(kind, folder):
    folder.mkdir(parents=True)
    processor, language_model, parts, end = globals()[f"_{kind}"](folder)
    processor.save_pretrained(folder)
    ids = processor.tokenizer.convert_tokens_to_ids
    text = TEXT | {"model_type": language_model, "vocab_size": len(processor.tokenizer) + 3}
    if language_model == "granite":
        text |= {"embedding_multiplier": 3.0, "logits_scaling": 0.5, "residual_multiplier": 0.8}
    config = transformers.AutoConfig.for_model(kind, text_config=text, **parts)
    config.audio_token_id = ids(processor.audio_token)
    torch.manual_seed(0)
    model = transformers.AutoModelForSeq2SeqLM.from_config(config)
    for name, tensor in model.state_dict().items():  # So that the audio has a say.
        if "language_model" not in name and tensor.ndim > 1:
            tensor.normal_(std=0.3)
    # With tied embeddings, it would otherwise only repeat its last token.
    model.model.language_model.norm.weight.data.normal_()
    model.generation_config = transformers.GenerationConfig(eos_token_id=ids(end), pad_token_id=0)
    model.save_pretrained(folder)
    return folder


class _MelSpectrogram(torch.nn.Module):
    def __init__(self, sample_rate, n_fft, win_length, hop_length, n_mels):
        super().__init__()
        self._sizes = n_fft, hop_length, win_length, torch.hann_window(win_length)
        bank = audio_utils.mel_filter_bank(n_fft // 2 + 1, n_mels, 0, sample_rate / 2, sample_rate)
        self._bank = torch.from_numpy(bank).float().T

    def forward(self, samples):
        return self._bank @ torch.stft(samples, *self._sizes, return_complex=True).abs() ** 2


def stand_in_for_torchaudio(monkeypatch):
    """PyPI's build needs CUDA, and Granite's processor wants only its mel spectrogram."""
    if find_spec("torchaudio") is None:
        from transformers.models.granite_speech import feature_extraction_granite_speech as module

        stand_in = SimpleNamespace(transforms=SimpleNamespace(MelSpectrogram=_MelSpectrogram))
        monkeypatch.setattr(module, "torchaudio", stand_in, raising=False)
        monkeypatch.setattr(module, "requires_backends", lambda *_: None)


def write_corpus(workdir):
    """Three utterances a set, and conversations: of several turns, of one, and of text alone."""
    for name in "train", "valid", "test":
        (folder := workdir / "data" / name).mkdir(parents=True)
        texts = {"u0": "red green the", "u1": "blue", "u2": "white"}
        for key, words in zip(texts, [["red", "green"] * 3, ["blue"], ["white"] * 2], strict=True):
            samples = toy.say(words, "ann", take=len(name) + ord(name[1])).repeat(2)
            soundfile.write(folder / f"{key}.wav", samples, 16000)
        audio = {key: str(folder / f"{key}.wav") for key in texts}
        write_data_dir(folder, {"text": texts, "wav.scp": audio})
        rows = [
            (["<audio> or <audio>", "one", "And\n\nthe rest?<audio>", "the other"], "u0 u0 u0"),
            (["Which tone?<audio>", "a blue one"], "u1"),
            ([f"What is on the {name} table?", "the tea"], ""),
        ]
        lines = [
            {
                "id": f"u{number}",
                "messages": [{"role": r, "content": c} for r, c in zip(cycle(ROLES), contents)],
                "audios": [audio[key] for key in keys.split()],
            }
            for number, (contents, keys) in enumerate(rows)
        ]
        (folder / "dialogue.jsonl").write_text("".join(f"{json.dumps(one)}\n" for one in lines))
    (workdir / "config.yaml").write_text(json.dumps({"train": toy.CONFIG["train"]}))
    return workdir


def turns(folder, task, key, instruction):
    """Of an example of `write_corpus`, each role with its parts: texts, and the paths of clips."""
    if task != "dialogue":
        question = [folder / f"{key}.wav", *[instruction] * (task != "asr")]
        return [("user", question), ("assistant", [read_table(folder / "text")[key]])]
    rows = map(json.loads, (folder / "dialogue.jsonl").read_text().splitlines())
    row = next(one for one in rows if one["id"] == key)
    clips = map(Path, row["audios"])
    split = [(one["role"], re.split("(<audio>)", one["content"])) for one in row["messages"]]
    return [(role, [next(clips) if x == "<audio>" else x for x in own if x]) for role, own in split]


def flat(conversation):
    """What `turns` gave, as speechlm takes it."""
    return [
        (role, "text" if isinstance(part, str) else "audio", part)
        for role, parts in conversation
        for part in parts
    ]
