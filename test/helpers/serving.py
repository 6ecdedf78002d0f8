"""Servers for the tests, and a model whose every answer can be checked by ear."""

import http.client
import socket
import threading
import time
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace

import av
import numpy as np
import openai
import soundfile
import toy
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from support import REPO

from speechlm import UserError
from speechlm.api.answer import Speech
from speechlm.api.sentence import Sentence
from speechlm.api.transcription import Details
from speechlm.formats.audio import load_audio_file
from speechlm.formats.transcript import Transcript, Word
from speechlm.serve.access import Access
from speechlm.serve.app import create_app
from speechlm.serve.live import SERVER_OPTIONS

RATE = 22050
CLIPS = REPO / "egs" / "demo" / "clips"
TALK = {2: "four seven", 9: "two nine", 65: "six one"}
SENTENCES = ["white red blue", "green", "blue green", "red white"]


def said(number):
    """The clip of one of the `talker`'s dialogues."""
    return toy.say(SENTENCES[number].split(), toy.SPEAKERS[number % 2]), toy.RATE


def digits(text):
    """In one of the demo's voices. The first rendition of each word is not trained on."""
    recording, rate = soundfile.read(CLIPS / "john.ogg")
    rows = [line.split() for line in (CLIPS / "index.tsv").read_text().splitlines()]
    spans = {word: slice(int(a), int(b)) for voice, word, a, b in rows[:0:-1] if voice == "john"}
    parts = [
        part for word in text.split() for part in (np.zeros(rate // 12), recording[spans[word]])
    ]
    return np.concatenate(parts[1:]), rate


@cache
def talk():
    """`TALK`, with silence between its phrases."""
    rate = soundfile.info(CLIPS / "john.ogg").samplerate
    samples = np.zeros((max(TALK) + 3) * rate)
    for second, text in TALK.items():
        phrase, _ = digits(text)
        samples[second * rate :][: len(phrase)] = phrase
    return samples, rate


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
    chat_tasks = ()

    def __init__(
        self, speakers=("ann", "bob"), languages=(), tasks=("asr", "tts"), can_listen=False
    ):
        self.speakers, self.languages, self.tasks = list(speakers), list(languages), list(tasks)
        self.calls = []
        self.can_listen, self.listen = can_listen, LiveTuner

    def begin_text(self, task, audio, on_progress, timed=False, **options):
        samples = audio(RATE, None)[0][:]
        self.calls.append(options)
        text = f"<b>{pitch(samples, RATE)}</b> Hz"
        seconds, language = len(samples) / RATE, options.get("language")
        answer = answered(text, Details([1], -0.5, 0.0, language, 0.0))
        answer.transcript = lambda: Transcript(text, [Word(text, 0, seconds)], seconds, language)
        return answer

    def sentences(self, text, speaker, prompt, seed):
        self.calls.append({"speaker": speaker, "seed": seed})
        if prompt:
            self.calls[-1]["prompt"] = pitch(load_audio_file(prompt, RATE), RATE)
        texts = enumerate(text.split(". "))
        return [Sentence(lambda _, one=one: self.hum(one), not n) for n, one in texts]

    def hum(self, text):
        if text == "crash":
            raise RuntimeError("a secret")
        if not text.isdigit():
            raise UserError(f"the training text had nothing like {text}.")
        return answered(Speech(tone(int(text)), RATE))

    def work(self):
        pass


class LiveTuner:
    """A word for each half second: its pitch."""

    def __init__(self):
        self._samples, self._rate, self._seconds = np.zeros(0, np.int16), 1, 0

    def feed(self, samples, rate):
        self._samples, self._rate = np.r_[self._samples, samples], rate
        return [self._word() for _ in range(len(self._samples) // (rate // 2))]

    def finish(self):
        return [self._word()] if len(self._samples) else []

    def _word(self):
        heard, self._samples = np.split(self._samples, [self._rate // 2])
        self._seconds += 0.5
        return Word(f"<b>{pitch(heard, self._rate)}", self._seconds - 0.5, self._seconds)


def answered(output, details=None):
    (future := Future()).set_result(None)
    return SimpleNamespace(future=future, whole=lambda: output, details=lambda _: details)


def serving(model, name="tuner", max_upload_mb=1, access=None, **options):
    return running(create_app(model, name, max_upload_mb, access or Access(), **options))


def connect(address):
    return openai.OpenAI(base_url=f"{address}/v1", api_key="unused", max_retries=0, timeout=60)


def until(is_true):
    deadline = time.monotonic() + 60
    while not is_true():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def get(address, path):
    connection = http.client.HTTPConnection(address.removeprefix("http://"), timeout=30)
    connection.request("GET", path)
    response = connection.getresponse()
    answer = response.status, response.read().decode()
    connection.close()
    return answer


def metric(address, name, **labels):
    families = text_string_to_metric_families(get(address, "/metrics")[1])
    samples = (one for family in families for one in family.samples)
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


@contextmanager
def running(app):
    """Yields the address of a server in this process."""
    config = uvicorn.Config(app, log_level="critical", lifespan="off", **SERVER_OPTIONS)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = server.force_exit = True
            thread.join(30)
