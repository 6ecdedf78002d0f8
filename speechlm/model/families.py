"""From a config to the network of its family."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from speechlm.config import Config
from speechlm.model.lm import MultiStreamLM
from speechlm.model.network import Network
from speechlm.model.pretrained_lm import PretrainedLM
from speechlm.model.sources import Sources
from speechlm.model.whisper import Whisper
from speechlm.sequence.vocabulary import Vocabulary


def build_network(
    config: Config,
    vocabulary: Vocabulary,
    code_vectors: Mapping[str, np.ndarray] | None = None,
    architectures: dict[str, Any] | None = None,
) -> Network:
    """With an export's `architectures`, nothing is fetched, and its weights must be loaded."""
    sources = Sources(architectures)
    if config.model.family == "whisper":
        return Whisper(config.model, vocabulary, sources)
    kind = MultiStreamLM if config.model.pretrained is None else PretrainedLM
    return kind(config.model, vocabulary, code_vectors, config.tokenizers, sources)
