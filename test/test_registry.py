"""Loading plug-ins, and the mistakes that one can make in them."""

import importlib
import sys

import pytest

from speechlm import UserError
from speechlm.config import load_config
from speechlm.registry import METRICS

METRIC = """\
import speechlm
from speechlm.scoring.metrics import TextMetric

@speechlm.register("{name}")
class Mine(TextMetric):
    pass
"""


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Writes `files` beside a config that names `plugins`, and reads it."""
    monkeypatch.syspath_prepend(tmp_path)
    known = set(METRICS)

    def load(plugins, files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()
        (tmp_path / "a.yaml").write_text(f"seed: 1\nplugins: {plugins}\n")
        return load_config(tmp_path / "a.yaml")

    yield load
    for name in set(METRICS) - known:
        del METRICS.registered[name]
    for name in [name for name in sys.modules if name.split(".")[0] == "lab"]:
        del sys.modules[name]


def test_a_file_is_found_beside_the_config_and_runs_once(load, tmp_path, capsys):
    files = {"json.py": METRIC.format(name="mine") + "print('ran')\n"}
    assert load("json.py", files).plugins == (str(tmp_path / "json.py"),)
    load("[json.py, ./json.py]", files)
    assert METRICS["mine"].plugin == tmp_path / "json.py"
    assert capsys.readouterr().out == "ran\n"


def test_every_file_of_a_package_counts_as_its_code(load, tmp_path):
    files = {"lab/__init__.py": "import lab.metric", "lab/metric.py": METRIC.format(name="mine")}
    load("[lab]", files | {"lab/tools.py": "SIZE = 1"})
    before = METRICS["mine"].code_digest()
    (tmp_path / "lab" / "tools.py").write_text("SIZE = 2")
    assert METRICS["mine"].code_digest() != before
    assert METRICS["wer"].code_digest() is None


def test_a_program_may_have_imported_the_file_already(load):
    load("[]", {"lab.py": METRIC.format(name="mine")})
    importlib.import_module("lab")
    load("[lab.py, lab]", {})
    assert METRICS["mine"].plugin.name == "lab.py"


@pytest.mark.parametrize(
    ("plugins", "text", "told"),
    [
        ("[absent.py]", "", "there is no plug-in 'absent.py'"),
        ("[absent.module]", "", "there is no plug-in 'absent.module'"),
        ("[lab.py]", "x = 1\nx = (", "lab.py:2: the plug-in failed: SyntaxError"),
        ("[lab]", "x = 1\n\nimport absent", "lab.py:3: the plug-in failed: ModuleNotFoundError"),
        ("[lab.py]", METRIC.format(name="wer"), "lab.py:4: .* has a metric called 'wer' already"),
        ("[lab.py]", METRIC.replace('("{name}")', ""), "lab.py:4: .* needs a name"),
        ("[lab.py]", METRIC.replace("(TextMetric)", ""), "lab.py:4: .* is no subclass"),
    ],
)
def test_a_mistake_names_the_configs_line_and_the_plugins(load, plugins, text, told):
    with pytest.raises(UserError, match=f"a.yaml:2: .*{told}"):
        load(plugins, {"lab.py": text})
    assert METRICS["wer"].plugin is None
