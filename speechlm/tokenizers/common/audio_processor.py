"""The transformers processor of an audio LLM, asked about one clip at a time."""

import base64
import inspect
import io
import threading
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from transformers import AutoConfig, AutoProcessor
from transformers.utils import is_mistral_common_available

from speechlm.errors import UserError
from speechlm.extras import pip_install, remedy
from speechlm.tokenizers import pretrained

# Of a shorter clip, some processors make no position at all.
LEAST_SECONDS = 0.1


class AudioProcessor:
    def __init__(self, source: str | Path) -> None:
        self.inner, self._source = _load(source), source
        self._lock = threading.Lock()  # It sets its tokenizer's padding in each call.
        self.extractor = (
            getattr(self.inner, "audio_processor", None) or self.inner.feature_extractor
        )
        self.sample_rate: int = self.extractor.sampling_rate
        self.audio_token: str = self.inner.audio_token
        self.audio_id: int = self.inner.tokenizer.convert_tokens_to_ids(self.audio_token)
        self.takes_text = "audio" in inspect.signature(self.inner.__call__).parameters
        """Whether it takes audio beside a text. Otherwise only within a conversation."""
        if not (self.takes_text or is_mistral_common_available()):
            raise UserError(f"the processor of {source} needs mistral-common. {remedy('voxtral')}")

    def save(self, directory: Path) -> None:
        """With the model's config, by which transformers chooses the kind of tokenizer."""
        self.inner.save_pretrained(directory)
        AutoConfig.from_pretrained(self._source).save_pretrained(directory)

    def inputs(self, samples: np.ndarray) -> dict[str, Any]:
        """What the model takes for a clip alone: its features, and an id for each position."""
        samples = np.pad(samples, (0, max(0, int(LEAST_SECONDS * self.sample_rate) - len(samples))))
        if self.takes_text:
            options = {"sampling_rate": self.sample_rate, "return_tensors": "pt"}
            with self._lock:
                inputs = dict(self.inner(text=[self.audio_token], audio=[samples], **options))
        else:
            inputs = dict(self.conversation([samples]))
        ids = inputs["input_ids"]
        inputs.pop("attention_mask", None)
        return inputs | {"input_ids": ids[ids == self.audio_id][None]}

    def positions(self, samples: np.ndarray) -> int:
        return self.inputs(samples)["input_ids"].numel()

    def silence(self, seconds: float) -> np.ndarray:
        return np.zeros(round(seconds * self.sample_rate), np.float32)

    def conversation(self, parts: list[str | np.ndarray]) -> Any:
        """The model's inputs for one turn of the user's."""
        content = [
            {"type": "text", "text": part} if isinstance(part, str) else self._audio_part(part)
            for part in parts
        ]
        return self.inner.apply_chat_template([{"role": "user", "content": content}])

    def _audio_part(self, samples: np.ndarray) -> dict[str, str]:
        soundfile.write(file := io.BytesIO(), samples, self.sample_rate, "FLOAT", format="WAV")
        return {"type": "audio", "base64": base64.b64encode(file.getvalue()).decode()}


def _load(source: str | Path) -> Any:
    try:
        with pretrained.quiet():
            return AutoProcessor.from_pretrained(source, trust_remote_code=False)
    except (ImportError, OSError) as error:  # OSError: a library built for another torch.
        if "torchaudio" not in str(error):
            raise
        raise UserError(
            f"the processor of {source} needs a torchaudio that is built for the same device as "
            f"torch. Add it with `{pip_install('torchaudio')}`, from torch's own index."
        ) from None
