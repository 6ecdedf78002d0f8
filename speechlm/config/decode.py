"""The `decode:` section."""

from dataclasses import dataclass, field
from typing import Literal

from speechlm.config.schema import BadSetting, KeyPath, setting

Precision = Literal["auto", "fp32", "bf16", "int8"]


@dataclass(frozen=True, kw_only=True)
class SearchConfig:
    """How tokens are chosen. The defaults are greedy search."""

    temperature: float = setting(0.0, low=0)
    """Above 0, tokens are sampled."""
    top_k: int | None = setting(None, low=1)
    """Sample among this many of the likeliest tokens."""
    top_p: float = setting(1.0, low=1e-6, high=1)
    """Sample among the fewest tokens that hold this much probability."""
    guidance: float = setting(1.0, low=0)
    """Classifier-free guidance for speech; 1 is none. Needs `augment.condition_dropout`."""
    beam_size: int = setting(1, low=1, high=4096)
    """Above 1, beam search; for tokenizers of one stream."""
    length_penalty: float = 1.0
    """A score, by which beam search ranks, is the log-probability over length to this power."""
    ctc_weight: float = setting(0.0, low=0, high=1)
    """Share of each score that comes from CTC's prefix probability. Needs `model.ctc_weight`."""
    nbest: int = setting(1, low=1)
    """How many of the beam's hypotheses are returned."""
    tries: int = setting(1, low=1, high=64)
    """Speak up to this often, until the model's own `asr` hears the text in it."""
    max_frames: int | None = setting(None, low=1)
    """Longest output. Unset: bounded by the input's length, as the training data suggests."""

    def __post_init__(self) -> None:
        if self.nbest > self.beam_size:
            raise BadSetting(("nbest",), f"is {self.nbest}; raise beam_size to at least that.")
        if self.beam_size > 1 and self.temperature > 0:
            raise BadSetting(("beam_size",), "above 1 does not sample; set temperature to 0.")
        if self.temperature == 0 and (self.top_k is not None or self.top_p < 1):
            key = "top_k" if self.top_k is not None else "top_p"
            raise BadSetting((key,), "applies to sampling; set temperature above 0, or unset it.")


@dataclass(frozen=True, kw_only=True)
class DecodeConfig:
    """Stage 7, and the defaults of the exported model."""

    text: SearchConfig = SearchConfig()
    """For text and labels."""
    audio: SearchConfig = SearchConfig()
    """For speech."""
    tasks: dict[str, SearchConfig] = field(default_factory=dict)
    """By task, what replaces `text` or `audio` for its last target."""
    seed: int = setting(0, low=0)
    """Seeds sampling, together with each utterance's id."""
    batch_size: int = setting(64, low=1, free=True)
    """Sequences decoded at once."""
    precision: Precision = "auto"
    """`auto` is bf16 if both a GPU and the backbone take it, else fp32. `int8` is for a CPU."""
    max_utterances: int | None = setting(None, low=1)
    """Generate speech for only a seeded sample of each set. Text is always decoded in full."""

    def search(self, task: str, modality: str, is_last: bool) -> SearchConfig:
        usual = self.audio if modality == "audio" else self.text
        return self.tasks.get(task, usual) if is_last else usual

    def searches(self) -> dict[KeyPath, SearchConfig]:
        """Each one, by its keys within this section."""
        found: dict[KeyPath, SearchConfig] = {("text",): self.text, ("audio",): self.audio}
        return found | {("tasks", name): search for name, search in self.tasks.items()}
