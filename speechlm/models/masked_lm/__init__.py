"""Masked language models, such as BERT."""
