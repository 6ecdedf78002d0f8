"""`speechlm serve` as a process, on the archive of a real model."""

import io
import json
import shutil
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import soundfile
import toy
from serving import serving
from support import REPO, speechlm

from speechlm import SpeechLM

STORED = REPO / "test" / "fixtures" / "formats_1"
KEY = "s3cret"
SENTENCES = {"red green": "ann", "blue": "bob", "white red blue": "ann"}


def test_an_archive_is_served_to_twenty_clients_at_once(tmp_path):
    archive = shutil.make_archive(tmp_path / "colours", "gztar", STORED.parent, "formats_1/model")
    (tmp_path / "tmp").mkdir()
    command = sys.executable, "-m", "speechlm.bin.main", "serve", archive, "--port", "0"
    environment = {"TMPDIR": str(tmp_path / "tmp"), "SPEECHLM_API_KEY": KEY}
    with toy.Background(tmp_path / "log", *command, **environment) as server:
        model = SpeechLM.from_pretrained(STORED / "model")
        server.wait_until(lambda: "Ctrl-C" in server.output)
        (address,) = (line for line in server.output.splitlines() if "http://127.0.0.1:" in line)
        client = openai.OpenAI(base_url=f"{address}/v1", api_key=KEY, max_retries=0, timeout=120)
        assert [(m.id, m.voices) for m in client.models.list()] == [("colours", ["ann", "bob"])]

        def converse(number):
            sentence, speaker = list(SENTENCES.items())[number % 3]
            clip = io.BytesIO()
            soundfile.write(clip, toy.say(sentence.split(), speaker), toy.RATE, format="WAV")
            heard = client.audio.transcriptions.create(model="-", file=clip, language="en")
            said = client.audio.speech.create(
                model="-", input=sentence, voice=speaker, response_format="wav"
            )
            return sentence, heard.text, soundfile.read(io.BytesIO(said.content))[0]

        with ThreadPoolExecutor(20) as pool:
            answers = list(pool.map(converse, range(20)))
        spoken = {text: model.speak(text, speaker=name) for text, name in SENTENCES.items()}
        for sentence, heard, samples in answers:
            assert heard == sentence
            assert samples == pytest.approx(spoken[sentence].samples.clip(-1, 1), abs=1e-3)
        with pytest.raises(openai.BadRequestError, match="Did you mean 'ann'"):
            client.audio.speech.create(model="-", input="blue", voice="anne")
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key=f"{KEY}?").models.list()

        assert list(tmp_path.glob("tmp/speechlm-model-*"))
        server.process.terminate()
        assert server.wait(60) == 0 and "Traceback" not in server.output
        assert KEY not in server.output
        assert not list(tmp_path.glob("tmp/speechlm-*"))


def test_what_the_model_cannot_answer_whole_is_refused_in_seconds(tmp_path):
    folder = shutil.copytree(STORED / "model", tmp_path / "model")
    header = json.loads((folder / "config.json").read_text())
    header["config"]["model"]["max_length"] = 14
    (folder / "config.json").write_text(json.dumps(header))
    words = ["white", "red", "blue"]
    with (
        serving(SpeechLM.from_pretrained(folder)) as address,
        openai.OpenAI(base_url=f"{address}/v1", api_key="-", max_retries=0, timeout=120) as client,
    ):
        for count, cause in [(1, "cut off|too long"), (20, "cut off in the piece from 0 s")]:
            soundfile.write(tmp_path / "a.wav", toy.say(words * count, "ann"), toy.RATE)
            with pytest.raises(openai.BadRequestError, match=cause):
                client.audio.transcriptions.create(model="-", file=tmp_path / "a.wav")
        with pytest.raises(openai.BadRequestError, match=r"like .?'2"):
            client.audio.speech.create(model="-", input="red. blue 2", voice="ann")


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = speechlm("serve", STORED / "model", "--port", taken.getsockname()[1])
    assert result.returncode == 2 and "Choose another --host or --port" in result.stderr
