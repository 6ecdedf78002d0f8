"""Servers for the tests, and a model whose every answer can be checked by ear."""

import socket
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import av
import numpy as np
import uvicorn

from speechlm import UserError
from speechlm.formats.audio import load_audio_file
from speechlm.serve.access import Access
from speechlm.serve.app import create_app

RATE = 22050


def tone(hertz, seconds=0.5, rate=RATE):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(seconds * rate)) / rate)).astype("f4")


def pitch(samples, rate):
    return int(round(np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples), -1))


def write_compressed(path, codec, samples, rate):
    """In the container that the name's ending stands for."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, layout="mono", bit_rate=24000)
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])


class Tuner:
    """Has `SpeechLM`'s interface. It names the pitch that it hears, and hums the one it reads."""

    example_text, alphabet = "440", "0123456789"

    def __init__(self, speakers=("ann", "bob"), languages=(), tasks=("asr", "tts")):
        self.speakers, self.languages, self.tasks = list(speakers), list(languages), list(tasks)
        self.max_seconds, self.calls = {"tts": 6.08}, []

    def transcribe(self, audio, **options):
        self.calls.append(options)
        # Like a model's cache, this is spoilt by a second caller.
        self._heard = pitch(load_audio_file(audio, RATE), RATE)
        time.sleep(0.01)
        return f"<b>{self._heard}</b> Hz"

    def speak(self, text, **options):
        self.calls.append(options)
        if text == "crash":
            raise RuntimeError("a secret")
        if not text.isdigit():
            raise UserError(f"the training text had nothing like {text}.")
        return SimpleNamespace(samples=tone(int(text)), sample_rate=RATE)


def serving(model, name="tuner", max_upload_mb=1, access=None):
    return running(create_app(model, name, max_upload_mb, access or Access()))


@contextmanager
def running(app):
    """Yields the address of a server in this process."""
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join(30)
