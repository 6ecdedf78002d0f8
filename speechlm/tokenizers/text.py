"""Tokenizers for text and for labels."""

import io
import random
import re
from pathlib import Path

import numpy as np
import sentencepiece

from speechlm.config.schema import BadSetting
from speechlm.config.tokenizers import LabelConfig, SentencePieceConfig
from speechlm.storage import read_json, write_json
from speechlm.tokenizers.base import Texts, Tokenizer, TokenSpace

MAX_SAMPLE_SENTENCES = 500_000
DEFAULT_SUBWORDS = 500
UNKNOWN = 0
MODEL = "sentencepiece.model"
LABELS = "labels.json"
# SentencePiece keeps these for itself, and leaves out of training any sentence that holds "▅".
RESERVED = re.compile("[\0▁▅]")


def _tidy(text: str) -> str:
    return " ".join(RESERVED.sub(" ", text).split())


def _column(ids: list[int]) -> np.ndarray:
    return np.array(ids, np.int32).reshape(-1, 1)


class SentencePieceTokenizer(Tokenizer):
    def __init__(self, config: SentencePieceConfig, directory: Path) -> None:
        proto = (directory / MODEL).read_bytes()
        self._model = sentencepiece.SentencePieceProcessor(model_proto=proto)
        self.space = TokenSpace(
            modality="text", streams=1, codebook_size=len(self._model), unknown=UNKNOWN
        )

    @classmethod
    def train(cls, config: SentencePieceConfig, data: Texts, directory: Path) -> None:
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
        for words in (_tidy(text).split() for text in data):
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
        return _column(self._model.encode(_tidy(value)))

    def decode(self, tokens: np.ndarray) -> str:
        known = [token for token in tokens[:, 0].tolist() if token != UNKNOWN]
        return " ".join(self._model.decode(known).split()) if known else ""


def _too_large(size: int | None, largest: int) -> BadSetting:
    return BadSetting(
        ("vocab_size",),
        f"is {size}, more than the training text can fill. "
        f"The largest size that works is {largest}.",
    )


def sample_texts(texts: Texts) -> tuple[list[str], set[str]]:
    """A seeded sample of bounded size that still holds every letter, and the alphabet."""
    generator = random.Random(0)
    with_new_letters: list[str] = []
    reservoir: list[str] = []
    alphabet = {" "}
    for seen, text in enumerate(map(_tidy, texts)):
        if not alphabet.issuperset(text):
            alphabet.update(text)
            with_new_letters.append(text)
        elif len(reservoir) < MAX_SAMPLE_SENTENCES:
            reservoir.append(text)
        elif (slot := generator.randrange(seen)) < MAX_SAMPLE_SENTENCES:
            reservoir[slot] = text
    return with_new_letters + reservoir, alphabet - {" "}


class LabelTokenizer(Tokenizer):
    def __init__(self, config: LabelConfig, directory: Path) -> None:
        self.labels: list[str] = read_json(directory / LABELS)
        self._ids = {label: number for number, label in enumerate(self.labels, UNKNOWN + 1)}
        self.space = TokenSpace(
            modality="label", streams=1, codebook_size=len(self.labels) + 1, unknown=UNKNOWN
        )

    @classmethod
    def train(cls, config: LabelConfig, data: Texts, directory: Path) -> None:
        write_json(directory / LABELS, sorted(set(data)))

    @classmethod
    def extend(cls, config: LabelConfig, data: Texts, source: Path, directory: Path) -> None:
        labels = read_json(source / LABELS)
        write_json(directory / LABELS, labels + sorted(set(data).difference(labels)))

    def encode(self, value: str) -> np.ndarray:
        return _column([self._ids.get(value, UNKNOWN)])

    def decode(self, tokens: np.ndarray) -> str:
        return " ".join(self.labels[token - 1] for token in tokens[:, 0] if token != UNKNOWN)
