"""Who may use the server. It listens on loopback, whatever address its rules were made for."""

import http.client
import json
import socket
from pathlib import Path

import openai
import pytest
from serving import Tuner, serving

from speechlm import UserError
from speechlm.bin import serve

KEY = "s3cret key"
ROUTES = [
    ("GET", "/"),
    ("GET", "/v1/models"),
    ("GET", "/v1/models/"),
    ("POST", "/v1/audio/speech"),
    ("POST", "/v1/audio/transcriptions"),
    ("OPTIONS", "/v1/audio/speech"),
    ("POST", "/"),
    ("GET", "/elsewhere"),
]


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    monkeypatch.delenv("SPEECHLM_API_KEY", raising=False)
    monkeypatch.setattr(socket, "gethostname", lambda: "Node7.cluster.test")


def rules(*flags, address="127.0.0.1"):
    return serve.access_for(serve.parse(["model", "--host", address, *flags]), address)


def ask(address, headers, method="GET", path="/v1/models"):
    """A POST's body never comes, so only a refusal that does not wait for it is answered."""
    connection = http.client.HTTPConnection(address.removeprefix("http://"), timeout=30)
    headers = {name: text.replace("PORT", str(connection.port)) for name, text in headers.items()}
    if method == "POST":
        headers |= {"Content-Length": "99", "Content-Type": "multipart/form-data; boundary=b"}
    connection.request(method, path, headers=headers)
    response = connection.getresponse()
    answer = response.status, response.read().decode()
    connection.close()
    return answer


def statuses(access, name, values, **headers):
    with serving(Tuner(), access=access) as address:
        return {value: ask(address, headers | {name: value})[0] for value in values}


def test_other_sites_are_refused_on_every_route_before_the_body():
    hosts = "other.example", "other.example:PORT", "localhost.other.example", "127.0.0.1.other.test"
    hosts += "localhost@other.example", "0.0.0.0:PORT", "192.0.2.1", "node7", "", "[", "localhost:x"
    origins = "http://other.example", "http://other.example:PORT", "null", "", "file://"
    origins += "http://127.0.0.1:1", "http://127.0.0.1", "http://127.0.0.1:PORT.other.example"
    foreign = [{"Host": host} for host in hosts] + [{"Origin": origin} for origin in origins]
    foreign += [
        {"Host": "other.example:PORT", "Origin": "http://other.example:PORT"},
        {"Host": "other.example", "X-Forwarded-Host": "127.0.0.1:PORT"},
    ]
    with serving(Tuner(), access=rules()) as address:
        for headers in foreign:
            for route in ROUTES:
                status, body = ask(address, headers, *route)
                assert status == 403, (headers, route)
                assert "--allow-host" in json.loads(body)["error"]["message"]
        linked = {"Sec-Fetch-Site": "cross-site"}
        assert [ask(address, linked, *route)[0] for route in ROUTES] == [200] + [403] * 7


def test_the_machines_own_names_work_on_any_forwarded_port():
    with serving(Tuner(), access=rules()) as address:
        for host in ("127.0.0.1:PORT", "localhost:9000", "LOCALHOST", "localhost.:1", "[::1]:80"):
            assert ask(address, {"Host": host})[0] == 200
            assert ask(address, {"Host": host, "Origin": f"http://{host}"})[0] == 200


def test_allow_host_admits_those_names_and_no_others():
    access = rules("--allow-host", "Speech.example", "--allow_host=localhost:3000")
    hosts = {"speech.example": 200, "speech.example:8443": 200, "a.speech.example": 403}
    assert statuses(access, "Host", hosts) == hosts
    # A proxy may put the server's own address in Host.
    origins = {"https://speech.example": 200, "http://localhost:3000": 200}
    origins |= {"http://localhost:3001": 403, "https://speech.example.test": 403, "null": 403}
    assert statuses(access, "Origin", origins) == origins


@pytest.mark.parametrize("name", ["*", "*.example", "https://a.example", "a.example,b.example", ""])
def test_allow_host_takes_one_name(name):
    with pytest.raises(UserError, match="Give one name"):
        rules("--allow-host", name)


@pytest.mark.parametrize("flags", [["--no-api-key"], ["--api-key", KEY]])
def test_beyond_loopback_addresses_and_the_machines_name_work(flags):
    access, key = rules(*flags, address="0.0.0.0"), {"Authorization": f"Bearer {KEY}"}
    hosts = dict.fromkeys(["192.0.2.1:80", "[2001:db8::1]", "node7", "node7.cluster.test"], 200)
    hosts |= {"other.example": 403}
    assert statuses(access, "Host", hosts, **key) == hosts
    origins = {"http://192.0.2.1": 200, "http://192.0.2.2": 403, "http://192.0.2.1:81": 403}
    assert statuses(access, "Origin", origins, Host="192.0.2.1", **key) == origins


@pytest.mark.parametrize("host", ["0.0.0.0", "", "0", "::", "192.0.2.1"])
def test_beyond_loopback_a_key_is_asked_for_before_listening_or_loading(monkeypatch, host):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listens"))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr("sys.argv", ["serve", "no-such-model", "--host", host])
    monkeypatch.setenv("SPEECHLM_API_KEY", "")
    with pytest.raises(UserError, match=r"SPEECHLM_API_KEY or give --api-key.*--no-api-key"):
        serve.main()


def test_a_flag_comes_before_the_environment(monkeypatch):
    monkeypatch.setenv("SPEECHLM_API_KEY", f"{KEY}\n")
    assert rules(address="0.0.0.0").key == rules().key == KEY
    assert rules("--api-key", "other").key == "other" and rules("--no-api-key").key is None
    with pytest.raises(SystemExit):
        rules("--api-key", "other", "--no-api-key")


def test_a_port_out_of_range_is_refused(capsys):
    with pytest.raises(SystemExit):
        rules("--port", "65536")
    assert "ports run from 0 to 65535" in capsys.readouterr().err


@pytest.mark.parametrize("key", ["", " ", "s3crét", "s3c\nret"])
def test_a_key_that_no_client_could_send_is_refused_and_not_shown(key):
    with pytest.raises(UserError, match="--api-key must be") as caught:
        rules("--api-key", key)
    assert "s3c" not in str(caught.value)


def test_without_the_key_nothing_is_done_or_told():
    wrong = "", "Bearer", "Bearer ", KEY, f"Basic {KEY}", f"Bearer {KEY}x", "Bearer s3c", "Bearer é"
    with serving(Tuner(["annabel"]), access=rules("--api-key", KEY)) as address:
        for headers in [{}, *({"Authorization": value} for value in wrong)]:
            answers = [ask(address, headers, *route) for route in ROUTES]
            assert [status for status, _ in answers] == [200] + [401] * 7
            assert not any(word in str(answers) for word in ("tuner", "annabel", "s3c"))
        assert "annabel" in ask(address, {"Authorization": f"bearer {KEY}"}, path="/")[1]

        with openai.OpenAI(base_url=f"{address}/v1", api_key=KEY, max_retries=0) as client:
            assert client.audio.speech.create(model="-", input="440", voice="annabel").content
            with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
                stranger = client.with_options(api_key="other")
                stranger.audio.transcriptions.create(model="-", file=("a.wav", bytes(9 << 20)))


def test_a_models_name_tells_no_path(monkeypatch, tmp_path):
    (tmp_path / "tag" / "model").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "tag" / "model")
    for given in (".", "..", "../model/", "/data/exp/tag/model", "/data/tag.tar.gz", "hub/tag"):
        assert serve.public_name(given) == "tag"
    assert serve.public_name(str(Path.home() / "model")) == serve.public_name("/model") == "model"
