"""The defaults that follow from other settings. Those that stand alone are in the sections."""

from typing import Any

DEFAULT_TOKENIZERS = {
    "text": {"type": "sentencepiece"},
    "label": {"type": "label"},
    "audio": {"type": "dmel"},
}


def implied_defaults(written: dict[str, Any]) -> dict[str, Any]:
    """What lies under the user's settings, `written`, whose types have not been checked yet."""
    model = written.get("model")
    if isinstance(model, dict) and isinstance(model.get("pretrained"), str):
        return {"tokenizers": DEFAULT_TOKENIZERS | _tokenizers_of(model)}
    return {"tokenizers": DEFAULT_TOKENIZERS}


def _tokenizers_of(model: dict[str, Any]) -> dict[str, Any]:
    """Those that a pretrained model brings along."""
    own: dict[str, Any] = {"text": {"type": "pretrained"}}
    if model.get("family") == "whisper":
        own |= {
            "audio": {"type": "encoder", "trainable": True},
            "label": {"type": "whisper_language"},
        }
    return {name: keys | {"model": model["pretrained"]} for name, keys in own.items()}
