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


def test_the_command_installs_the_packages_of_the_extra(tmp_path, monkeypatch):
    (record := tmp_path / "speechlm-0.1.0.dist-info").mkdir()
    (record / "METADATA").write_text(METADATA)
    monkeypatch.syspath_prepend(tmp_path)
    expected = [sys.executable, "-m", "pip", "install", "fastapi>=0.115", "uvicorn"]
    assert shlex.split(install_command("serve")) == expected


@pytest.mark.parametrize("missing", ["uvicorn", "python_multipart"])
def test_serve_names_its_extra(monkeypatch, missing):
    monkeypatch.setitem(sys.modules, missing, None)
    monkeypatch.setattr(sys, "argv", ["serve", "model"])
    with pytest.raises(UserError, match=f"the `serve` extra .*{missing}.* -m pip install "):
        serve.main()
