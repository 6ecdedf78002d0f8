"""Making room in a Whisper for the tokens of `model.whisper.new_languages`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from speechlm.languages import whisper_code
from speechlm.tokenizers.base import TokenSpace
from speechlm.tokenizers.common.whisper_marks import marked_languages

_TOKEN_IDS = "no_timestamps_token_id", "prev_sot_token_id"


def source_rows(
    space: TokenSpace, before: Mapping[str, int], neighbours: Mapping[str, str]
) -> np.ndarray:
    """For each token, its row in a model that had only the languages `before`."""
    rows, languages = np.arange(space.codebook_size), marked_languages(space.specials)
    rows[max(languages.values()) + 1 :] -= len(languages) - len(before)
    for code, token in languages.items():
        rows[token] = before[code if code in before else str(whisper_code(neighbours[code]))]
    return rows


def with_moved_ids(settings: dict[str, Any], added: Mapping[str, int]) -> dict[str, Any]:
    """The keys of a model's config, or of its generation config, that the `added` tokens change."""
    first = min(added.values())

    def moved(token: Any) -> int:
        """A forced language may be None."""
        return token and token + len(added) * (token >= first)

    changes = {
        **dict.fromkeys(_TOKEN_IDS, moved),
        "vocab_size": moved,
        "suppress_tokens": lambda tokens: sorted([*map(moved, tokens), *added.values()]),
        "forced_decoder_ids": lambda pairs: [[place, moved(token)] for place, token in pairs],
        "task_to_id": lambda ids: {task: moved(token) for task, token in ids.items()},
        "lang_to_id": lambda ids: ids | {f"<|{code}|>": token for code, token in added.items()},
    }
    return {key: change(settings[key]) for key, change in changes.items() if settings.get(key)}
