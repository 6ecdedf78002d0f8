"""Servers for the tests, and a model whose every answer can be checked by ear."""

import socket
import threading
from concurrent.futures import Future
from contextlib import contextmanager
from types import SimpleNamespace

import av
import numpy as np
import openai
import uvicorn

from speechlm import UserError
from speechlm.api.answer import Details, Speech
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

    example_text, alphabet, takes_prompt, batched = "440", "0123456789", False, 0

    def __init__(self, speakers=("ann", "bob"), languages=(), tasks=("asr", "tts")):
        self.speakers, self.languages, self.tasks = list(speakers), list(languages), list(tasks)
        self.max_seconds, self.calls = {"tts": 6.08}, []

    def begin_text(self, task, audio, on_progress, **options):
        self.calls.append(options)
        text = f"<b>{pitch(load_audio_file(audio, RATE), RATE)}</b> Hz"
        return answered(text, Details([1], -0.5, 0.0, options.get("language"), 0.0))

    def begin_speech(self, text, speaker, prompt, seed):
        self.calls.append({"speaker": speaker, "seed": seed})
        if text == "crash":
            raise RuntimeError("a secret")
        if not text.isdigit():
            raise UserError(f"the training text had nothing like {text}.")
        return answered(Speech(tone(int(text)), RATE))

    def work(self):
        pass


def answered(output, details=None):
    (future := Future()).set_result(None)
    return SimpleNamespace(future=future, whole=lambda: output, details=lambda: details)


def serving(model, name="tuner", max_upload_mb=1, access=None, **options):
    return running(create_app(model, name, max_upload_mb, access or Access(), **options))


def connect(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0, timeout=60)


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
