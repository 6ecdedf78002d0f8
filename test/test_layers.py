"""Imports point one way, and heavy libraries stay where they belong."""

import ast
import subprocess
import sys

from support import REPO

LAYERS = """
config formats tokenizers sequence data nn generate models train scoring stages api espnet serve bin
"""
SOURCES = sorted((REPO / "speechlm").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def importers(library):
    users = (path for path in SOURCES if any(name[0] == library for name in imports(path)))
    return {str(path.relative_to(REPO / "speechlm")) for path in users}


def test_no_package_imports_a_later_one():
    height = {name: number for number, name in enumerate(LAYERS.split())}
    for path in SOURCES:
        package, *rest = path.relative_to(REPO / "speechlm").parts
        if package != "__init__.py":
            for name in imports(path):
                if name[0] == "speechlm" and name[1:]:
                    assert height.get(name[1], -1) <= (height[package] if rest else -1), path


def test_deepspeed_and_kaldiio_stay_in_their_places():
    assert {path.split("/")[0] for path in importers("deepspeed")} == {"train"}
    assert importers("kaldiio") == {"tokenizers/token_store.py"}


def test_no_source_names_one_vendors_devices():
    # cuda_cmd is ESPnet's name for a runner.
    texts = {path: path.read_text().lower().replace("cuda_cmd", "") for path in SOURCES}
    assert [path for path, text in texts.items() if "cuda" in text] == []


def test_commands_that_need_no_model_start_without_torch():
    names = "main", "validate", "score", "stage", "serve", "doctor"
    commands = ", ".join(f"speechlm.bin.{name}" for name in names)
    script = f"""
import sys, {commands}
for number in range(1, 10):
    speechlm.stages.common.pipeline.module(number)
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=60, check=False).returncode == 0
