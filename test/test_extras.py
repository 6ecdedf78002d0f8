import json
import shlex
import sys

import pytest

from speechlm import UserError
from speechlm.bin import serve
from speechlm.extras import install_command

METADATA = """\
Name: speechlm
Version: 0.1.0
Requires-Dist: torch>=2.9
Requires-Dist: fastapi>=0.115; extra == "serve"
Requires-Dist: uvicorn; extra == "serve"
Requires-Dist: wandb; extra == "wandb"
"""
GIT = {"vcs_info": {"vcs": "git", "commit_id": "0123abc"}}


@pytest.mark.parametrize(
    ("origin", "arguments"),
    [
        ({"url": "file://HERE/a%20b", "dir_info": {}}, ["HERE/a b[serve]"]),
        ({"url": "file://HERE", "dir_info": {"editable": True}}, ["--editable", "HERE[serve]"]),
        ({"url": "file://HERE", **GIT}, ["speechlm[serve] @ git+file://HERE@0123abc"]),
        ({"url": "https://a.test/s", **GIT}, ["speechlm[serve] @ git+https://a.test/s@0123abc"]),
        ({"url": "https://a.test/s.whl"}, ["speechlm[serve] @ https://a.test/s.whl"]),
        ({"url": "file://HERE/deleted.whl"}, ["fastapi>=0.115", "uvicorn"]),
        (None, ["fastapi>=0.115", "uvicorn"]),
    ],
)
def test_the_command_installs_from_where_speechlm_came(tmp_path, monkeypatch, origin, arguments):
    (tmp_path / "a b").mkdir()
    (record := tmp_path / "speechlm-0.1.0.dist-info").mkdir()
    (record / "METADATA").write_text(METADATA)
    if origin:
        (record / "direct_url.json").write_text(json.dumps(origin).replace("HERE", str(tmp_path)))
    monkeypatch.syspath_prepend(tmp_path)
    expected = [argument.replace("HERE", str(tmp_path)) for argument in arguments]
    assert shlex.split(install_command("serve")) == [
        sys.executable,
        "-m",
        "pip",
        "install",
        *expected,
    ]


@pytest.mark.parametrize("missing", ["uvicorn", "python_multipart"])
def test_serve_names_its_extra(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.setattr(sys, "argv", ["serve", "model"])
    with pytest.raises(UserError, match=f"the `serve` extra .*{missing}.* -m pip install "):
        serve.main()
