"""Decoder-only language models over any number of streams."""
