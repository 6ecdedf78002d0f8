"""Servers for the tests, and a model whose every answer can be checked by ear."""

import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import uvicorn

from speechlm import UserError
from speechlm.serve.app import create_app

RATE = 22050


def tone(hertz, seconds=0.5, rate=RATE):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("f4")


def pitch(samples, rate):
    return int(round(np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples), -1))


class Tuner:
    """Has `SpeechLM`'s interface. It names the pitch that it hears, and hums the one it reads."""

    def __init__(self, speakers=("ann", "bob"), languages=(), tasks=("asr", "tts")):
        self.speakers, self.languages, self.tasks = list(speakers), list(languages), list(tasks)
        self.calls = []

    def transcribe(self, audio, **options):
        self.calls.append(options)
        # Like a model's cache, this is spoilt by a second caller.
        self._heard = pitch(*audio)
        time.sleep(0.01)
        return f"<b>{self._heard}</b> Hz"

    def speak(self, text, **options):
        self.calls.append(options)
        if text == "crash":
            raise RuntimeError("a secret")
        if not text.isdigit():
            raise UserError(f"the training text had nothing like {text}.")
        return SimpleNamespace(samples=tone(int(text)), sample_rate=RATE)


@contextmanager
def serving(model, name="tuner", max_upload_mb=1):
    """Yields the address of a server in this process."""
    config = uvicorn.Config(create_app(model, name, max_upload_mb), log_level="critical")
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join(30)
