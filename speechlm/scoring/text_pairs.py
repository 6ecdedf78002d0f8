"""References beside their hypotheses, as text metrics get them.

Reading a config imports this, so aligning and normalising are imported only when they are needed.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING

from speechlm.scoring.score import basis_digest

if TYPE_CHECKING:
    from speechlm.scoring.alignment import Alignment


@dataclass(frozen=True)
class TextPairs:
    """References and hypotheses after normalisation, in the order of `ids`."""

    ids: Sequence[str]
    references: Sequence[str]
    hypotheses: Sequence[str]
    normalizer: str
    kinds: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    """By id, the kind of question."""
    written: "TextPairs | None" = field(default=None, kw_only=True)
    """The same before normalisation, for a metric that asks for them."""

    @classmethod
    def normalized(
        cls,
        ids: Sequence[str],
        references: Iterable[str],
        hypotheses: Iterable[str],
        normalizer: str,
    ) -> "TextPairs":
        from speechlm.normalizers import load_normalizer, restore_small_letters

        normalize = load_normalizer(normalizer)
        upper, lower = [], []
        for reference, hypothesis in zip(references, hypotheses, strict=True):
            if not (reference.isascii() and hypothesis.isascii()):
                reference, hypothesis = restore_small_letters(reference, hypothesis, normalizer)
            upper.append(normalize(reference))
            lower.append(normalize(hypothesis))
        return cls(ids, upper, lower, normalizer)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(self.references, self.hypotheses, strict=True)

    def alignments(self, units: str) -> Iterator["Alignment"]:
        from speechlm.scoring.alignment import align, splitter

        split = splitter(units, self.normalizer)
        return map(align, map(split, self.references), map(split, self.hypotheses))

    def basis(self) -> dict[str, str]:
        references: Iterable[str] = self.references
        if self.normalizer != "none":  # These two letters follow the hypotheses.
            references = (text.replace("ı", "i").replace("ß", "ss") for text in references)
        return {
            "utterances": basis_digest(self.ids),
            "normalizer": self.normalizer,
            "references": basis_digest(references),
        }


PairsFor = Callable[[str], TextPairs]
"""The same texts after the normaliser of that name."""


def of_kinds(pairs_for: PairsFor, kinds: Mapping[str, str]) -> PairsFor:
    return cache(lambda normalizer: replace(pairs_for(normalizer), kinds=kinds))
