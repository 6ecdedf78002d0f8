"""Text units that SentencePiece learns from the training text."""

import io
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from speechlm.config.schema import BadSetting, setting
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.registry import register
from speechlm.tokenizers.base import (
    Forecast,
    Texts,
    Tokenizer,
    TokenSpace,
)
from speechlm.tokenizers.common.texts import one_stream, sample_texts, tidy

DEFAULT_SUBWORDS = 500
UNKNOWN = 0
MODEL = "sentencepiece.model"


@dataclass(frozen=True, kw_only=True)
class SentencePieceConfig(TokenizerConfig):
    """Text, as SentencePiece units."""

    model_type: Literal["bpe", "unigram", "char", "word"] = "bpe"
    """The kind of unit."""
    vocab_size: int | None = setting(None, low=1)
    """Number of units. Unset: every word or letter, or as many as the text allows up to 500."""


@register("sentencepiece")
class SentencePieceTokenizer(Tokenizer):
    Config = SentencePieceConfig

    def __init__(self, config: SentencePieceConfig, directory: Path) -> None:
        import sentencepiece

        proto = (directory / MODEL).read_bytes()
        self._model = sentencepiece.SentencePieceProcessor(model_proto=proto)
        self.space = TokenSpace(
            modality="text", streams=1, codebook_size=len(self._model), unknown=UNKNOWN
        )

    @classmethod
    def forecast(cls, config: SentencePieceConfig) -> Forecast | None:
        if config.vocab_size is None and config.model_type in ("char", "word"):
            return None
        size = config.vocab_size or DEFAULT_SUBWORDS
        return Forecast(TokenSpace(modality="text", streams=1, codebook_size=size))

    @classmethod
    def train(cls, config: SentencePieceConfig, data: Texts, directory: Path) -> None:
        import sentencepiece

        sentences, alphabet = sample_texts(data)
        if not alphabet:
            raise BadSetting((), "has no text to learn from. Check the training set's transcripts.")
        # The alphabet, the word boundary and the unknown unit.
        smallest = 2 if config.model_type == "word" else len(alphabet) + 2
        size = config.vocab_size
        if size is not None and size < smallest:
            raise BadSetting(
                ("vocab_size",),
                f"is {size}, too few for the training text's alphabet and the special units. "
                f"The smallest size that works is {smallest}.",
            )
        if size is not None and size > smallest and config.model_type == "char":
            raise _too_large(size, smallest)
        subwords = config.model_type in ("bpe", "unigram")
        proto = io.BytesIO()
        try:
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(sentences),
                model_writer=proto,
                model_type=config.model_type,
                vocab_size=size or max(DEFAULT_SUBWORDS, smallest),
                hard_vocab_limit=size is not None,
                use_all_vocab=size is None and not subwords,
                character_coverage=1.0,
                # Coverage is a 32-bit float: on much text it reaches 1 before the rare letters.
                required_chars="".join(sorted(alphabet)),
                normalization_rule_name="identity",
                max_sentence_length=1 << 30,
                unk_id=UNKNOWN,
                # Transcripts hold "<unk>" as a word of their own.
                unk_piece="<speechlm-unknown>",
                bos_id=-1,
                eos_id=-1,
                num_threads=1,  # The model would otherwise depend on the machine.
                minloglevel=2,
            )
        except (RuntimeError, ValueError) as error:
            if not (largest := re.search(r"value <= (\d+)", str(error))):
                raise BadSetting((), f"cannot be trained on this text: {error}") from None
            raise _too_large(size, int(largest[1])) from None
        (directory / MODEL).write_bytes(proto.getvalue())

    @classmethod
    def extend(
        cls, config: SentencePieceConfig, data: Texts, source: Path, directory: Path
    ) -> None:
        from sentencepiece import sentencepiece_model_pb2 as schema

        units: set[str] = set()
        for words in (tidy(text).split() for text in data):
            units.update(
                (f"▁{w}" for w in words) if config.model_type == "word" else "".join(words)
            )
        model = schema.ModelProto()  # type: ignore[attr-defined]
        model.ParseFromString(cls(config, source)._model.serialized_model_proto())
        rarest = min(piece.score for piece in model.pieces)
        for unit in sorted(units - {piece.piece for piece in model.pieces}):
            model.pieces.add(piece=unit, score=rarest)
        (directory / MODEL).write_bytes(model.SerializeToString())

    def encode(self, value: str) -> np.ndarray:
        return one_stream(self._model.encode(tidy(value)))

    def decode(self, tokens: np.ndarray) -> str:
        known = [token for token in tokens[:, 0].tolist() if token != UNKNOWN]
        return " ".join(self._model.decode(known).split()) if known else ""


def _too_large(size: int | None, largest: int) -> BadSetting:
    return BadSetting(
        ("vocab_size",),
        f"is {size}, more than the training text can fill. "
        f"The largest size that works is {largest}.",
    )
