"""From text, labels and audio to tokens, and keeping those on disk.

`base.py` is the interface, and `types/` has one file for each tokenizer.
"""
