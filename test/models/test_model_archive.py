import io
import os
import subprocess
import sys
import tarfile
import tempfile

import numpy as np
import pytest

from speechlm.errors import UserError
from speechlm.models.archive import unpacked

WEIGHTS = np.random.default_rng(0).bytes(200_000)


def packed(*others, weights=WEIGHTS, top="run/"):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, content in {"config.json": b"{}", "model.safetensors": weights}.items():
            member = tarfile.TarInfo(f"{top}model/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        for name, kind, target in others:
            member = tarfile.TarInfo(name)
            member.type, member.linkname = kind, target
            tar.addfile(member)
    return data.getvalue()


@pytest.fixture
def archive(tmp_path, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    return tmp_path / "my model.tar.gz"


@pytest.mark.parametrize("top", ["run/", "", "./"])
def test_an_archive_is_unpacked_once_until_it_changes(archive, top):
    archive.write_bytes(packed(top=top))
    first = unpacked(archive)
    assert unpacked(archive) == first == unpacked(first)
    archive.write_bytes(packed(weights=b"newer", top=top))
    assert (unpacked(archive) / "model/model.safetensors").read_bytes() == b"newer"
    assert (first / "model/model.safetensors").read_bytes() == WEIGHTS


def test_the_copy_goes_with_the_process(archive, tmp_path):
    archive.write_bytes(packed())
    script = "import sys, pathlib, speechlm.models.archive as m\n"
    script += "print(m.unpacked(pathlib.Path(sys.argv[1])))"
    environment = os.environ | {"TMPDIR": str(tmp_path / "tmp")}
    command = [sys.executable, "-c", script, archive]
    said = subprocess.check_output(command, env=environment, text=True, timeout=60)
    assert said.startswith(str(tmp_path / "tmp")) and not list((tmp_path / "tmp").iterdir())


def with_one_bit_changed(data):
    return data[:100_000] + bytes([data[100_000] ^ 1]) + data[100_001:]


BAD = {
    "empty": (b"", "is no model archive"),
    "audio": (b"RIFF" + bytes(range(256)) * 9, "is no model archive"),
    "cut at the start": (packed()[:30], "cut off|damaged"),
    "cut in the middle": (packed()[:100_000], "damaged"),
    "cut at the end": (packed()[:-4], "damaged"),
    "one bit": (with_one_bit_changed(packed()), "CRC check failed"),
    "no model": (packed(top="a/b/"), "holds 0 model/ folders"),
    "two models": (packed(("b/model/config.json", tarfile.REGTYPE, "")), "holds 2 model/"),
    "parent": (packed(("../../escaped", tarfile.REGTYPE, "")), "outside"),
    "symbolic link": (packed(("run/up", tarfile.SYMTYPE, "../..")), "run/up is a link"),
    "hard link": (packed(("run/up", tarfile.LNKTYPE, "../../x")), "run/up is a link"),
    "pipe": (packed(("run/pipe", tarfile.FIFOTYPE, "")), "or a device"),
    "file over folder": (packed(("run/model", tarfile.REGTYPE, "")), "damaged"),
}


@pytest.mark.parametrize("case", [*BAD, "absolute"])
def test_a_bad_archive_is_refused_and_leaves_nothing(archive, tmp_path, case):
    absolute = packed((str(tmp_path / "escaped"), tarfile.REGTYPE, "")), "outside"
    data, message = BAD.get(case, absolute)
    archive.write_bytes(data)
    with pytest.raises(UserError, match=message):
        unpacked(archive)
    assert set(tmp_path.rglob("*")) == {archive, tmp_path / "tmp"}
