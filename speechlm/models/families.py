"""From a config to the network of its family."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from speechlm.config import Config
from speechlm.models.causal_lm.network import MultiStreamLM
from speechlm.models.causal_lm.pretrained import PretrainedLM
from speechlm.models.whisper.network import Whisper
from speechlm.nn.network import Network
from speechlm.nn.sources import Sources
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
