"""A pretrained model's own text tokenizer."""

import copy
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from speechlm.config.schema import BadSetting, setting
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.errors import UserError
from speechlm.registry import register
from speechlm.storage import read_json, write_json
from speechlm.tokenizers import pretrained
from speechlm.tokenizers.base import HEADER, TURN_END, Texts, Tokenizer, TokenSpace
from speechlm.tokenizers.common import whisper_marks
from speechlm.tokenizers.common.chat_template import ChatTemplate
from speechlm.tokenizers.common.texts import one_stream, sample_texts

COPY = "transformers"
FACTS = "facts.json"
WHISPER_PROMPT_TOKENS = 4
# A few stray signs are usual. More means that the tokenizer does not know the script.
MOST_UNKNOWN_SHARE = 0.05


@dataclass(frozen=True, kw_only=True)
class PretrainedTextConfig(TokenizerConfig):
    """Text, by a transformers model's tokenizer. The default with `model.pretrained`."""

    NEEDS_TRAINING_SET = False
    model: str
    """A hub name or a folder. It may be left out if it is `model.pretrained`."""
    lowercase: bool = False
    """Lower the text first: capitals take many more tokens."""
    lower_capitals: bool = setting(False, was=False)
    """Lower a text that is all in capitals, as LibriSpeech's are. On by default for Whisper."""
    chat_template: str = setting("none", sparse=True)
    """`auto` is the model's own, if any, and a causal LM's default; `none`; or Jinja text."""
    new_languages: dict[str, str] = field(default_factory=dict, metadata={"sparse": True})
    """Filled in for you, from `model.whisper.new_languages`."""

    def __post_init__(self) -> None:
        if self.chat_template not in ("auto", "none") and "{" not in self.chat_template:
            raise BadSetting(("chat_template",), "must be auto, none, or a template in Jinja.")

    @property
    def vocabulary_of(self) -> str:
        return self.model


@register("pretrained")
class PretrainedTextTokenizer(Tokenizer):
    Config = PretrainedTextConfig
    ADJUSTABLE = "model", "lowercase", "lower_capitals", "new_languages"

    def __init__(self, config: PretrainedTextConfig, directory: Path) -> None:
        from transformers import AutoTokenizer

        with pretrained.quiet():
            self.inner = AutoTokenizer.from_pretrained(directory / COPY, local_files_only=True)
        self.space = TokenSpace(modality="text", streams=1, **read_json(directory / FACTS))
        self._config = config
        self.chat = self._template() if TURN_END in self.space.specials else None

    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.inner)

    @classmethod
    def train(cls, config: PretrainedTextConfig, data: Texts, directory: Path) -> None:
        from transformers import AutoConfig

        with pretrained.loading_source(config.model):
            network = AutoConfig.from_pretrained(config.model).get_text_config()
            inner = pretrained.source_tokenizer(config.model)
            if config.chat_template not in ("auto", "none"):
                inner = copy.deepcopy(inner)  # The source's is shared.
                inner.chat_template = config.chat_template
            inner.save_pretrained(directory / COPY)
        context, added = getattr(network, "max_position_embeddings", None), {}
        if network.model_type == "whisper":
            specials = whisper_marks.whisper_marks(inner, network)
            known = whisper_marks.marked_languages(specials)
            if added := whisper_marks.added_ids(known, config.new_languages):
                inner = whisper_marks.insert_languages(directory / COPY, added)
                specials = whisper_marks.whisper_marks(inner, network)
            context = network.max_target_positions - WHISPER_PROMPT_TOKENS
        else:
            specials = _marks(inner) | _chat_marks(inner, config)
            if context and context % 8 == 2 and "mask" in specials:
                context -= 2  # RoBERTa and its kin count from 2, and so state 514 for 512.
            context = context and min(context, inner.model_max_length)
        seen = _seen_ids(inner, data, config, specials)
        size = max(len(inner), network.vocab_size + len(added))
        facts = {"codebook_size": size, "max_frames": context}
        write_json(directory / FACTS, facts | {"specials": specials, "seen": sorted(seen)})

    @classmethod
    def extend(
        cls, config: PretrainedTextConfig, data: Texts, source: Path, directory: Path
    ) -> None:
        old, was = cls(config, source), read_json(source / HEADER)["config"]
        is_renamed = Path(config.model).name != Path(was["model"]).name
        if is_renamed and not _has_same_tokens(config.model, old.inner, was.get("new_languages")):
            raise BadSetting(
                ("model",),
                f"is {config.model!r}, but the model in train.init_from has the tokens "
                f"of {was['model']!r}. Remove the setting, or train.init_from.",
            )
        if config.new_languages.keys() == was.get("new_languages", {}).keys():
            super().extend(config, data, source, directory)
        else:  # The text's tokens come before the languages, and so keep their ids.
            cls.train(config, (), directory)
        seen = _seen_ids(old.inner, data, config, old.space.specials).union(old.space.seen or ())
        write_json(directory / FACTS, read_json(directory / FACTS) | {"seen": sorted(seen)})

    def encode(self, value: str) -> np.ndarray:
        if self.chat:  # A chat model reads line breaks and indentation.
            return one_stream(self.chat.text_ids(_cased(value, self._config)))
        return one_stream(_ids(self.inner, value, self._config, self.space.specials))

    def decode(self, tokens: np.ndarray) -> str:
        ids = [token for token in tokens[:, 0].tolist() if token < len(self.inner)]
        with pretrained.quiet():  # It warns of a setting in Whisper's own files.
            text = self.inner.decode(ids, skip_special_tokens=True)
        return text.strip() if self.chat else " ".join(text.split())


def _has_same_tokens(model: str, inner: Any, new_languages: dict[str, str] | None) -> bool:
    with pretrained.loading_source(model):
        theirs, ours = pretrained.source_tokenizer(model).get_vocab(), inner.get_vocab()
    added = {f"<|{code}|>" for code in new_languages or ()} - theirs.keys()
    return sorted(theirs, key=theirs.get) == sorted(ours.keys() - added, key=ours.get)


def _ids(inner: Any, text: str, config: PretrainedTextConfig, marks: dict[str, int]) -> list[int]:
    if not (text := " ".join(text.split())):
        return []
    if "transcribe" in marks:
        text = f" {text}"  # As Whisper writes it.
    text = _cased(text, config)
    return inner.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


def _cased(text: str, config: PretrainedTextConfig) -> str:
    if config.lower_capitals and text.isupper():
        text = text.replace("İ", "I").lower()  # Python would leave the dot as a sign of its own.
    return text.lower() if config.lowercase else text


def _seen_ids(
    inner: Any, data: Texts, config: PretrainedTextConfig, marks: dict[str, int]
) -> set[int]:
    counts: Counter[int] = Counter()
    example = ""
    for text in sample_texts(data)[0]:
        counts.update(ids := _ids(inner, text, config, marks))
        example = example or (text if inner.unk_token_id in ids else "")
    if (share := counts[inner.unk_token_id] / max(1, counts.total())) > MOST_UNKNOWN_SHARE:
        raise BadSetting(
            ("model",),
            f"is {config.model!r}, which has no token for {share:.0%} of the training text, as in "
            f"{example!r:.80}. Choose a model that knows this script.",
        )
    return set(counts)


def _chat_marks(inner: Any, config: PretrainedTextConfig) -> dict[str, int]:
    if config.chat_template == "none" or not inner.chat_template:
        return {}
    try:
        return {TURN_END: ChatTemplate(inner).turn_end}
    except UserError as error:
        raise BadSetting(
            ("chat_template",), f"cannot be used: {error}. Give another, or set it to none."
        ) from None


def _marks(inner: Any) -> dict[str, int]:
    """For each mark, the first of its choices that the tokenizer has."""
    choices = {
        "start": [inner.cls_token_id, inner.bos_token_id, inner.eos_token_id],
        "end": [inner.sep_token_id, inner.eos_token_id],
        "mask": [inner.mask_token_id],
    }
    marks: dict[str, int] = {}
    for mark, tokens in choices.items():
        for token in tokens:
            if token is not None:
                marks.setdefault(mark, token)
    return marks
