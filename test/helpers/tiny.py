"""Tiny pretrained models of real architectures, with random weights, saved as users have them."""

import torch
import toy
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = [*toy.WORDS, *toy.WORDS.values()]
MARKS = {"unk": "<unk>", "bos": "<s>", "eos": "</s>", "mask": "[MASK]"}
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "max_position_embeddings": 96,
    "initializer_range": 0.2,  # Large, so that attention across examples would show.
}
GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
LANGUAGE_MODELS = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt2": {},
    "openai-gpt": {},
    "mistral": GROUPED | {"sliding_window": 9},
    "gemma2": GROUPED | {"final_logit_softcapping": 2.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.2},
    "bert": {"intermediate_size": 48},
}
WHISPER_MARKS = ["startoftranscript", "en", "de", "translate", "transcribe"]
WHISPER_MARKS += ["startofprev", "nocaptions", "notimestamps"]
WHISPER_SECONDS = 1


def save_language_model(kind, folder, config=None):
    vocabulary = {token: number for number, token in enumerate([*MARKS.values(), *WORDS])}
    inner = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    inner.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    marks = {f"{name}_token": token for name, token in MARKS.items()}
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **marks).save_pretrained(folder)
    ids = {"vocab_size": len(vocabulary), "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = config or transformers.AutoConfig.for_model(
        kind, **SIZES, **ids, **LANGUAGE_MODELS[kind]
    )
    auto = (
        transformers.AutoModelForMaskedLM if kind == "bert" else transformers.AutoModelForCausalLM
    )
    auto.from_config(config).save_pretrained(folder)


def save_whisper(folder):
    letters = [*"Ġabcdefghijklmnopqrstuvwxyz", "<|endoftext|>"]
    tokenizer = transformers.WhisperTokenizer({c: n for n, c in enumerate(letters)}, merges=[])
    tokenizer.add_special_tokens({"extra_special_tokens": [f"<|{m}|>" for m in WHISPER_MARKS]})
    tokenizer.save_pretrained(folder)
    ids = {mark: tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for mark in WHISPER_MARKS}
    end, extractor = len(letters) - 1, transformers.WhisperFeatureExtractor
    extractor(feature_size=12, chunk_length=WHISPER_SECONDS).save_pretrained(folder)
    sizes = {"layers": 2, "attention_heads": 2, "ffn_dim": 48}
    tokens = {"decoder_start_token_id": ids["startoftranscript"], "begin_suppress_tokens": [end]}
    tokens |= {f"{name}_token_id": end for name in ("bos", "eos", "pad")}
    config = transformers.WhisperConfig(
        vocab_size=len(tokenizer),
        num_mel_bins=12,
        d_model=32,
        max_source_positions=50 * WHISPER_SECONDS,
        max_target_positions=48,
        init_std=0.15,
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
        **tokens,
    )
    model = transformers.WhisperForConditionalGeneration(config)
    model.generation_config = transformers.GenerationConfig(
        **tokens,
        max_length=47,
        suppress_tokens=list(ids.values()),
        is_multilingual=True,
        lang_to_id={f"<|{code}|>": ids[code] for code in ("en", "de")},
        task_to_id={task: ids[task] for task in ("translate", "transcribe")},
        no_timestamps_token_id=ids["notimestamps"],
    )
    model.save_pretrained(folder)


def save_wav2vec2(folder):
    config = transformers.Wav2Vec2Config(
        hidden_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        intermediate_size=24,
        conv_dim=(8, 8),
        conv_kernel=(40, 20),
        conv_stride=(20, 16),
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
    )
    transformers.Wav2Vec2Model(config).save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(folder)


def save_all(folder):
    """Each in a folder named for its architecture."""
    torch.manual_seed(0)
    for kind in LANGUAGE_MODELS:
        save_language_model(kind, folder / kind)
    torch.manual_seed(1)  # With some, it writes the same for every clip.
    save_whisper(folder / "whisper")
    save_wav2vec2(folder / "wav2vec2")
    return folder


def settings(folder):
    """By name, the overrides that turn the `plain_workdir` into an experiment of each kind."""
    whisper = ["model.family=whisper", f"model.pretrained={folder}/whisper"]
    whisper += ["train.tokens_per_step=200", "model.whisper.language_weight=2"]
    dmel = "tokenizers.audio={sample_rate: 8000, channels: 12, frame_rate: 25}"
    named = {kind: [f"model.pretrained={folder}/{kind}", dmel] for kind in LANGUAGE_MODELS}
    named["bert"] += ["model.family=masked_lm", "data.mix=[mlm]"]
    named |= {"whisper": whisper, "whisper_trimmed": [*whisper, "model.whisper.trim=true"]}
    named["lora"] = [*named["llama"], "model.lora={rank: 2}"]
    named["ctc"] = [dmel, "tokenizers.text.model_type=word", "model.bidirectional_conditions=true"]
    named["ctc"] += ["model={hidden_size: 32, layers: 3, heads: 2, ctc_weight: 0.4}"]
    named["log_mel"] = [*named["ctc"], "tokenizers.audio={type: log_mel, channels: 10, stack: 2}"]
    for encoder in ("whisper", "wav2vec2"):
        for name, trainable in (("frozen", False), ("trainable", True)):
            keys = f"type: encoder, model: '{folder}/{encoder}', stack: 2, trainable: {trainable}"
            named[f"{name}_{encoder}"] = [named["llama"][0], f"tokenizers.audio={{{keys}}}"]
    return named
