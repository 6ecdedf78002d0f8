"""One id space for every task, tokenizer and stream."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from speechlm.config import to_plain
from speechlm.config.schema import setting
from speechlm.formats.datadir.messages import ROLES
from speechlm.sequence.alignment import MOST_STATES, Aligner
from speechlm.sequence.delay import EMPTY, stream_delays
from speechlm.tokenizers.base import TURN_END, TokenSpace

# Adds nothing to the sum of a position's embeddings.
PAD = 0
# The parts into which a paced task divides the time of each text token.
PHASES = MOST_STATES
# For the text token that is due, and for the next.
PACE_TEXT_BLOCKS = "pace:due", "pace:next"
# With forced alignment, for each state of each text token.
PACE_STATES = "pace:state"
# The arguments of a vocabulary, as an export holds them.
STORED = "tasks", "spaces", "predicted", "stream_pattern", "aligned", "native", "paces"
STORED_IF_ANY = "templated", "non_autoregressive", "copied_voices"


@dataclass(frozen=True)
class Pace:
    """How long a task's training speech is for its text, in frames."""

    usual: list[float]
    """By `Vocabulary.ctc_classes`."""
    lead: float
    """What an utterance takes beside its tokens."""
    voices: dict[str, float]
    """By the values of the labels, a factor."""
    pause: float | None = setting(None, sparse=True)
    """With forced alignment, the silence between two tokens. It is part of their durations."""
    states: list[list[float]] | None = setting(None, sparse=True)  # noqa: RUF009
    """With forced alignment, by class, the share of a token's time at which each state ends."""

    def durations(self, classes: np.ndarray) -> np.ndarray:
        return np.array([self.usual[one] for one in classes.tolist()])


class Vocabulary:
    """Blocks of ids, ordered by name, so that the order of a config's keys does not matter."""

    def __init__(
        self,
        tasks: Iterable[str],
        spaces: Mapping[str, TokenSpace],
        predicted: Iterable[str],
        stream_pattern: str,
        aligned: Iterable[str] = (),
        native: str | None = None,
        paces: Mapping[str, Pace] | None = None,
        templated: Iterable[str] = (),
        non_autoregressive: Mapping[str, str] | None = None,
        copied_voices: Mapping[str, str] | None = None,
    ) -> None:
        self.tasks = sorted(tasks)
        self.spaces = dict(sorted(spaces.items()))
        self.predicted = sorted(predicted)
        self.stream_pattern, self.aligned = stream_pattern, sorted(aligned)
        self.paces = dict(paces or {})
        """By paced task."""
        self.aligners: dict[str, Aligner] = {}
        """By task with forced alignment. Only training has them, and they are not stored."""
        self.templated = sorted(templated)
        """The tasks that are written in the backbone's chat template."""
        self.non_autoregressive = dict(non_autoregressive or {})
        """The tasks whose speech is no input to its own later frames, each with its tokenizer."""
        self.copied_voices = dict(copied_voices or {})
        """Those of them that copy a voice, each with its prompt's tokenizer."""
        self.prompts: Any = None
        """A `Prompts`, if any task is templated or has an instruction. It is not stored."""
        self.native = native
        """The tokenizer that a pretrained backbone embeds itself. Its block comes last."""

        sizes = {"pad": 1}
        sizes |= {f"task:{task}": 1 for task in self.tasks}
        for name, space in self.spaces.items():
            sizes |= {f"{role}:{name}": 1 for role in ROLES}
            sizes[f"tokens:{name}"] = 0 if space.continuous else space.streams * self.classes(name)
        if self.paces:
            classes = int(self.ctc_classes[-1]) + 1
            sizes |= dict.fromkeys(PACE_TEXT_BLOCKS, classes) | {"pace:phase": PHASES}
            if any(pace.states is not None for pace in self.paces.values()):
                sizes[PACE_STATES] = classes * PHASES
        if native is not None:
            sizes[f"tokens:{native}"] = sizes.pop(f"tokens:{native}")
        self.blocks: dict[str, range] = {}
        self.size = 0
        for block, size in sizes.items():
            self.blocks[block] = range(self.size, self.size + size)
            self.size += size

        self.delays = {
            name: stream_delays(stream_pattern, space.streams) for name, space in spaces.items()
        }
        self._stream_starts = {
            name: np.array(self.blocks[f"tokens:{name}"][:: self.classes(name)]) for name in spaces
        }

    @property
    def native_space(self) -> TokenSpace | None:
        return self.spaces[self.native] if self.native else None

    def end(self, tokenizer: str) -> int:
        """The token that closes a target: a chat template's, or one after the codebook's own."""
        space = self.spaces[tokenizer]
        own = space.specials.get(TURN_END) if tokenizer == self.native else None
        return space.codebook_size if own is None else own

    def has_depth(self, tokenizer: str) -> bool:
        """Whether the streams of its frames are predicted one after another."""
        is_deep = self.stream_pattern == "depth" and self.spaces[tokenizer].streams > 1
        return is_deep and not self.has_level_head(tokenizer)

    def has_level_head(self, tokenizer: str) -> bool:
        """Whether it is dMel, and a task predicts its frames from the conditions alone."""
        has_levels = self.spaces[tokenizer].channels is not None
        return has_levels and tokenizer in self.non_autoregressive.values()

    def copies_voice(self, tokenizer: str) -> bool:
        """Whether a task predicts its frames from those of a prompt."""
        return any(self.non_autoregressive[task] == tokenizer for task in self.copied_voices)

    def classes(self, tokenizer: str) -> int:
        return self.spaces[tokenizer].codebook_size + 1

    @cached_property
    def ctc_classes(self) -> np.ndarray:
        """CTC's class for each text token, and last the blank's.

        The many tokens of a pretrained tokenizer that training never saw share one.
        """
        seen, size = self.spaces["text"].seen, self.classes("text")
        if seen is None:
            return np.arange(size)
        classes = np.zeros(size, np.int64)
        classes[[*seen, -1]] = np.arange(1, len(seen) + 2)
        return classes

    def task_row(self, task: str) -> np.ndarray:
        return np.array([[self.blocks[f"task:{task}"].start]])

    def marker_row(self, role: str, tokenizer: str) -> np.ndarray:
        return np.array([[self.blocks[f"{role}:{tokenizer}"].start]])

    def rows(self, tokenizer: str, cells: np.ndarray) -> np.ndarray:
        """The ids to embed for (rows, streams) tokens."""
        return np.where(cells == EMPTY, PAD, cells + self._stream_starts[tokenizer])

    def rate_ratio(self, tokenizer: str, other: str) -> float:
        """Frames of one audio tokenizer for each frame of the other."""
        return (self.spaces[tokenizer].frame_rate or 1) / (self.spaces[other].frame_rate or 1)

    def to_plain(self) -> dict[str, Any]:
        names = *STORED, *(name for name in STORED_IF_ANY if getattr(self, name))
        return {name: to_plain(getattr(self, name)) for name in names}

    @classmethod
    def from_plain(cls, plain: dict[str, Any]) -> "Vocabulary":
        spaces = {name: TokenSpace(**space) for name, space in plain["spaces"].items()}
        paces = {task: Pace(**pace) for task, pace in plain.get("paces", {}).items()}
        arguments: dict[str, Any] = plain | {"spaces": spaces, "paces": paces}
        return cls(**arguments)
