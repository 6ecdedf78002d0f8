"""Imports point one way, and heavy libraries stay where they belong."""

import ast
import graphlib
import subprocess
import sys

import pytest
from support import REPO

from speechlm.registry import FAMILIES

LAYERS = """
errors storage progress text_files signals extras devices threads allocator languages normalizers
uploading registry formats config tokenizers sequence data nn generate models train scoring stages
api doctor serve espnet bin
""".split()  # noqa: SIM905
PACKAGE = REPO / "speechlm"
SOURCES = sorted(PACKAGE.rglob("*.py"))
# The package's own __init__.py only hands out the public names.
TREES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(
        path.read_text()
    )
    for path in SOURCES
    if path != PACKAGE / "__init__.py"
}


def imported_names(tree):
    """Also those inside functions and under TYPE_CHECKING, which would hide a circle."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(tree):
    for name in imported_names(tree):
        if name == "speechlm.SpeechLM":
            yield "api"
        elif name.startswith("speechlm."):
            name = name.removeprefix("speechlm.")
            if (module := name if name in TREES else name.rpartition(".")[0]) in TREES:
                yield module


IMPORTS = {module: set(own_imports(tree)) - {module} for module, tree in TREES.items()}


def importers(library):
    return {
        module
        for module, tree in TREES.items()
        if any(name.split(".")[0] == library for name in imported_names(tree))
    }


def test_no_package_imports_a_later_one():
    def height(module):
        return LAYERS.index(module.split(".")[0])

    pairs = [(module, other) for module, others in IMPORTS.items() for other in sorted(others)]
    assert len(pairs) > len(TREES)
    assert [pair for pair in pairs if height(pair[0]) < height(pair[1])] == []


def test_no_imports_form_a_circle():
    graphlib.TopologicalSorter(IMPORTS).prepare()


@pytest.mark.parametrize("family", ["causal_lm", "masked_lm", "whisper"])
def test_only_families_import_a_family(family):
    assert family in FAMILIES
    users = {
        module
        for module, others in IMPORTS.items()
        if any(f"{other}.".startswith(f"models.{family}.") for other in others)
    }
    assert {user for user in users if [*user.split("."), ""][1] not in FAMILIES} == set()


def test_nothing_compares_a_name_with_a_familys():
    def is_family(node):
        return isinstance(node, ast.Attribute | ast.Name) and ast.unparse(node).endswith("family")

    def is_name(node):
        return any(isinstance(n, ast.Constant) and n.value in FAMILIES for n in ast.walk(node))

    found = [
        f"{module}:{node.lineno}"
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Compare) and any(map(is_family, ast.walk(node))) and is_name(node)
    ]
    assert found == []


def test_no_code_changes_the_working_directory():
    assert [path for path in SOURCES if "chdir" in path.read_text()] == []


def test_deepspeed_and_kaldiio_stay_in_their_places():
    assert {tuple(name.split(".")[:2]) for name in importers("deepspeed")} == {
        ("train", "deepspeed")
    }
    assert importers("kaldiio") == {"tokenizers.token_store.kaldi"}


def test_only_the_recorder_of_graphs_names_one_vendors_devices():
    # cuda_cmd is ESPnet's name for a runner.
    texts = {path: path.read_text().lower().replace("cuda_cmd", "") for path in SOURCES}
    assert [path.name for path, text in texts.items() if "cuda" in text] == ["replay.py"]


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
