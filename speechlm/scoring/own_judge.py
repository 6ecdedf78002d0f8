"""The model's own recognition, as the judge of its speech where there is no other."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from speechlm.models.folder import HEADER, ModelFolder

OWN = "the model's own recognition"


def can_listen(model: Path) -> bool:
    return (model / HEADER).is_file() and "asr" in ModelFolder.open(model).vocabulary.tasks


class OwnJudge:
    def __init__(self, model: Path) -> None:
        from speechlm.api import SpeechLM

        self._model = SpeechLM.from_pretrained(model)

    def hear(self, clips: Iterable[np.ndarray], rate: int) -> list[str]:
        """An empty clip says nothing, and so does one that the model cannot take."""
        clips = list(clips)
        answers = self._model.transcribe_each((clip, rate) for clip in clips if clip.any())
        heard = (next(answers) if clip.any() else "" for clip in clips)
        return [one if isinstance(one, str) else getattr(one, "output", "") for one in heard]
