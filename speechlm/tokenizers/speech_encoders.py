"""TEMPORARY, until test_silence.py has changed."""

from speechlm.tokenizers.whisper_encoder import whisper_mel  # noqa: F401
