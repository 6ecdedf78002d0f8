"""Streaming recognition by delayed streams: the text runs beside the audio, a fixed time behind."""
