"""TEMPORARY, until api.py has changed."""

from speechlm.tokenizers.types.label import LabelTokenizer  # noqa: F401
