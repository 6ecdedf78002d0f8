import hashlib
import io
import json
import tarfile
import threading
from contextlib import nullcontext
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from unittest.mock import Mock

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from sample_data import json_lines, save_wav, snapshot, table, tone

from speechlm.errors import UserError
from speechlm.formats import remote, transfer
from speechlm.formats.datadir.tables import read_rejections
from speechlm.formats.datadir.validation import validate_dir
from speechlm.formats.download import Archive, fetch, unpack
from speechlm.formats.prepare import prepare
from speechlm.formats.splitting import prepare_sets


def tarball(files, compression="gz"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode=f"w:{compression}") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return data.getvalue()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


BODY = tarball({"corpus/wavs/a.wav": b"A", "corpus/wavs/b.wav": b"B"}, "bz2")


@pytest.fixture
def server(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) * server.has_ranges
            start *= self.headers.get("If-Range", server.version) == server.version
            if start >= len(BODY):
                return self.send_error(416)
            self.send_response(206 if start else server.status)
            self.send_header("ETag", server.version)
            self.send_header("Content-Length", len(BODY) - start)
            self.end_headers()
            server.sent += len(body := server.body[start:][: server.most])
            server.then()
            self.wfile.write(body)

    monkeypatch.setattr(transfer, "RETRY_AFTER_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.status, server.body = 0, 200, BODY
        server.sent, server.most, server.has_ranges = 0, None, True
        server.version, server.then = '"1"', lambda: None
        url = f"http://127.0.0.1:{server.server_port}/corpus-1.1.tar.bz2"
        server.archive = Archive(url, f"sha256:{sha256(BODY)}")
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def test_an_archive_is_downloaded_once(server, tmp_path):
    for _ in range(2):
        assert (fetch(server.archive, tmp_path / "a b") / "corpus/wavs/b.wav").read_bytes() == b"B"
    assert server.requests == 1


def test_an_archive_fetched_by_hand_is_used(server, tmp_path):
    (tmp_path / "corpus-1.1.tar.bz2").write_bytes(BODY)
    assert (fetch(server.archive, tmp_path) / "corpus").is_dir() and server.requests == 0


@pytest.mark.parametrize(
    ("status", "body", "message"), [(404, BODY, "404"), (200, BODY[:20], "ended after 20")]
)
def test_a_failed_download_leaves_nothing_and_can_be_retried(
    server, tmp_path, status, body, message
):
    server.status, server.body = status, body
    with pytest.raises(UserError, match=message):
        fetch(server.archive, tmp_path)
    assert not list(tmp_path.glob("[!.]*"))
    server.status, server.body = 200, BODY
    assert (fetch(server.archive, tmp_path) / "corpus").is_dir()


def test_a_download_goes_on_where_its_connection_broke(server, tmp_path):
    server.most = 30
    assert (fetch(server.archive, tmp_path) / "corpus/wavs/b.wav").read_bytes() == b"B"
    assert server.sent == len(BODY) and server.requests > 3


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_later_run_goes_on_with_it_if_the_server_can(server, tmp_path, has_ranges):
    server.body = BODY[:20]
    with pytest.raises(UserError, match="ended after 20"):
        fetch(server.archive, tmp_path)
    server.body, server.sent, server.has_ranges = BODY, 0, has_ranges
    assert (fetch(server.archive, tmp_path) / "corpus/wavs/b.wav").read_bytes() == b"B"
    assert server.sent == len(BODY) - 20 * has_ranges


def test_a_file_that_changes_during_its_download_is_fetched_from_its_start(server, tmp_path):
    server.body = bytes(30)
    server.then = lambda: vars(server).update(body=BODY, version='"2"')
    for _ in range(2):
        assert remote.located(server.archive.url, tmp_path).read_bytes() == BODY
    assert server.requests == 2


def test_a_download_that_was_whole_but_had_no_name_yet_is_finished(server, tmp_path):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(transfer.Progress, "__exit__", Mock(side_effect=KeyboardInterrupt))
        fetch(server.archive, tmp_path)
    assert [path.read_bytes() for path in tmp_path.glob(".*.part")] == [BODY]
    assert (fetch(server.archive, tmp_path) / "corpus/wavs/b.wav").read_bytes() == b"B"


@pytest.mark.parametrize(("status", "requests"), [(503, 3), (403, 1)])
def test_only_a_fault_that_may_pass_is_tried_again(server, tmp_path, status, requests):
    server.status = status
    with pytest.raises(UserError, match=str(status)):
        fetch(server.archive, tmp_path)
    assert server.requests == requests


def test_a_manifests_urls_are_fetched_only_on_request(server, tmp_path):
    url = server.archive.url.replace("corpus-1.1.tar.bz2", "..%2F..%2Fa.wav?key=1")
    (tmp_path / "a.csv").write_text(f"id,path,text\na,{url},yes\nb,memory://absent.wav,no\n")
    prepare(tmp_path / "a.csv", tmp_path / "out")
    assert server.requests == 0 and table(tmp_path / "out/wav.scp")["a"] == url
    for _ in range(2):
        prepare(tmp_path / "a.csv", tmp_path / "out", fetch_to=tmp_path / "store")
    copy = Path(table(tmp_path / "out/wav.scp")["a"])
    assert server.requests == 1 and copy.read_bytes() == BODY
    assert copy.resolve().is_relative_to(tmp_path / "store")
    (row,) = read_rejections(tmp_path / "out/rejected.tsv")
    assert row.id == "b" and "the download failed" in row.reason


def test_so_are_those_of_conversations(server, tmp_path):
    messages = [{"role": "user", "content": "<audio>"}, {"role": "assistant", "content": "Yes"}]
    urls = {"a": server.archive.url, "b": "memory://absent.wav"}
    rows = [{"id": key, "messages": messages, "audios": [url]} for key, url in urls.items()]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    prepare(tmp_path / "a.json", tmp_path / "out", fetch_to=tmp_path / "store")
    first = json.loads((tmp_path / "out/dialogue.jsonl").read_text().splitlines()[0])
    assert Path(first["messages"][0][2]).read_bytes() == BODY
    (row,) = read_rejections(tmp_path / "out/rejected.tsv")
    assert row.id == "b" and "the download failed" in row.reason


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    system = fsspec.filesystem("memory")
    system.pipe({"/b/c/train.csv": b"1", "/b/c/wav/a.wav": b"A", "/b/c2/other.csv": b"2"})
    return system


def test_questions_about_parts_of_recordings_at_urls_get_their_audio(bucket, tmp_path):
    for number, key in enumerate("abc"):
        bucket.pipe(f"/{key}.wav", save_wav(tmp_path / "x.wav", tone(1, 99 + number)).read_bytes())
    asked = {"offset": 0.5, "duration": 0.25, "question": "What?", "answer": "A tone."}
    rows = [{"id": key, "audio": f"memory://{key}.wav", **asked} for key in "abcd"]
    (tmp_path / "a.jsonl").write_text(json_lines(rows))
    prepare_sets(tmp_path / "a.jsonl", tmp_path / "out", fetch_to=tmp_path / "store")
    reports = [validate_dir(tmp_path / "out" / name) for name in ("train", "valid", "test")]
    assert [report.utterances for report in reports] == [1, 1, 1]
    listed = read_rejections(tmp_path / "out/train/rejected.tsv")
    assert {(row.id, row.reason[:19]) for row in listed} == {("d", "the download failed")}


def test_a_copy_holds_what_the_url_names_and_follows_its_changes(bucket, tmp_path):
    copy = remote.located("memory://b/c", tmp_path)
    assert snapshot(copy) == {"train.csv": b"1", "wav/a.wav": b"A"}
    written = (copy / "wav/a.wav").stat().st_mtime_ns
    bucket.pipe({"/b/c/train.csv": b"3", "/b/c/test.csv": b"4"})
    assert remote.located("memory://b/c/", tmp_path) == copy
    assert snapshot(copy) == {"train.csv": b"3", "test.csv": b"4", "wav/a.wav": b"A"}
    assert (copy / "wav/a.wav").stat().st_mtime_ns == written
    bucket.rm("/b/c/train.csv")
    assert set(snapshot(remote.located("memory://b/c", tmp_path))) == {"test.csv", "wav/a.wav"}

    assert remote.located("memory://b/c/test.csv", tmp_path).read_bytes() == b"4"
    chosen = snapshot(remote.located("memory://b/*/*.csv", tmp_path))
    assert chosen == {"c/test.csv": b"4", "c2/other.csv": b"2"}


@pytest.mark.parametrize(
    ("url", "message"),
    [("memory://b/d", "names no file"), ("s4://b", "how it begins"), ("memory://up", "outside")],
)
def test_a_wrong_url_is_explained(bucket, tmp_path, url, message):
    bucket.pipe("/up/../../escaped", b"x")
    with pytest.raises(UserError, match=message):
        remote.located(url, tmp_path)


@pytest.mark.parametrize(
    ("stated", "is_kept"),
    [
        ({"lfs": {"sha256": sha256(b"1")}}, True),
        ({"lfs": {"sha256": sha256(b"2")}}, False),
        ({"md5Hash": "xMpCOKC5I4INzFCab3WEmw=="}, True),
        ({"md5Hash": "AAAAAAAAAAAAAAAAAAAAAA=="}, False),
        ({"ETag": 32 * "0"}, True),  # Two downloads agree, so this tag is no MD5.
        ({"size": 2}, False),
    ],
)
def test_a_stores_checksum_guards_the_copy(bucket, tmp_path, monkeypatch, stated, is_kept):
    url = "memory://b/c/train.csv"
    listing = {"/b/c/train.csv": {"type": "file", "size": 1} | stated}
    monkeypatch.setattr(MemoryFileSystem, "find", lambda *_, **__: listing)
    with nullcontext() if is_kept else pytest.raises(UserError, match=r"checksum|bytes"):
        remote.located(url, tmp_path)
    assert remote.place_of(url, tmp_path).exists() == is_kept


@pytest.mark.parametrize("checked_files", [None, "*/wavs/a.wav", "*/wavs/*.wav"])
def test_only_the_right_checksum_is_accepted(server, tmp_path, checked_files):
    listing = f"{sha256(b'A')}  a.wav\n{sha256(b'B')}  b.wav\n"
    archive = Archive(server.archive.url, f"sha256:{sha256(listing.encode())}", checked_files)
    if checked_files == "*/wavs/*.wav":
        assert fetch(archive, tmp_path) == tmp_path / "corpus-1.1"
    else:
        with pytest.raises(UserError, match="has the checksum"):
            fetch(archive, tmp_path)
        assert not (tmp_path / "corpus-1.1").exists()


def test_a_debian_package_is_unpacked(tmp_path):
    members = {"debian-binary": b"odd", "data.tar.xz": tarball({"./usr/a": b"A"}, "xz")}
    package = b"!<arch>\n" + b"".join(
        f"{name:<48}{len(data):<10}`\n".encode() + data + b"\n" * (len(data) % 2)
        for name, data in members.items()
    )
    (tmp_path / "a.deb").write_bytes(package)
    unpack(tmp_path / "a.deb", tmp_path / "out")
    assert (tmp_path / "out" / "usr" / "a").read_bytes() == b"A"


@pytest.mark.parametrize(
    "data",
    [b"<html>", b"!<arch>\n", BODY[:60], tarball({"../escaped": b"A"})],
    ids=["web page", "empty package", "cut short", "path outside"],
)
def test_a_bad_archive_is_refused(tmp_path, data):
    (tmp_path / "archive").write_bytes(data)
    with pytest.raises(UserError, match="cannot be unpacked"):
        unpack(tmp_path / "archive", tmp_path / "out")
    assert not (tmp_path / "escaped").exists()
