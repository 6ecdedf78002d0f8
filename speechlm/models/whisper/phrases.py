"""How likely Whisper finds each of many short texts, for one window of audio."""

from collections.abc import Sequence

import numpy as np

from speechlm.models.whisper.network import WhisperNetwork, both
from speechlm.nn.attention import packed_attention
from speechlm.uploading import on_device


def log_likelihoods(
    model: WhisperNetwork, mel: np.ndarray, prompt: list[int], texts: Sequence[list[int]]
) -> np.ndarray:
    """Of each text's tokens after the prompt."""
    (audio, frames), rows = model.encode([mel]), [[*prompt, *text[:-1]] for text in texts]
    lengths = list(map(len, rows))
    positions = np.concatenate([np.arange(length) for length in lengths])
    # Towards the audio, all texts are one sequence, so that its frames are projected only once.
    listening = packed_attention([sum(lengths)], model.device, frames, frames)
    hidden = model.decode(
        model.embed(np.concatenate(rows), positions),
        audio,
        both(packed_attention(lengths, model.device), listening),
    )
    predicting = on_device(np.flatnonzero(positions >= len(prompt) - 1), model.device)
    log_probs = model.logits("text", hidden[0, predicting]).log_softmax(dim=-1)
    chosen = log_probs[np.arange(len(log_probs)), 0, np.concatenate(texts)].cpu().numpy()
    return np.bincount(np.arange(len(texts)).repeat(list(map(len, texts))), weights=chosen)
