"""The searches, and the decoder that every family extends."""
