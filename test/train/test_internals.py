"""A new release of DeepSpeed can break only one file unawares."""

import ast
import re

from support import REPO

PACKAGE = REPO / "speechlm"
INTERNALS = PACKAGE / "train/deepspeed/internals.py"
# What DeepSpeed's manual tells users to call on an engine.
DOCUMENTED = """
backward step train device train_batch eval_batch set_train_batch_size
set_gradient_accumulation_boundary get_global_grad_norm was_step_applied
""".split()  # noqa: SIM905


def private_uses(path):
    """Of attributes: those with an underscore or `ds_`, and an engine's undocumented ones."""
    found = []
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute):
            owner, name = ast.unparse(node.value), node.attr
        elif isinstance(node, ast.Call) and re.fullmatch("...attr", ast.unparse(node.func)):
            owner, name = ast.unparse(node.args[0]), ast.unparse(node.args[1]).strip("'")
        else:
            continue
        is_private = name.startswith("ds_") or (name.startswith("_") and name != "__init__")
        is_undocumented = owner in ("engine", "self._engine") and name not in DOCUMENTED
        if owner not in ("self", "torch") and (
            is_private or is_undocumented or owner.endswith("groups")
        ):
            found.append(name)
    return found


def test_only_one_file_uses_deepspeeds_private_attributes():
    known = {"_send_tensor_meta", "ds_pipe_replicated", "optimizer", "mpu"}
    assert known <= set(private_uses(INTERNALS))
    for path in set(INTERNALS.parent.glob("*.py")) - {INTERNALS}:
        # The smoke test's engine is ours.
        assert set(private_uses(path)) <= {"gradient_norm"}, path
    # Elsewhere DeepSpeed is not imported, but its marks on parameters could still be read.
    marks = re.compile(r"[.\"]ds_\w+")
    assert [path for path in PACKAGE.rglob("*.py") if marks.search(path.read_text())] == [INTERNALS]


def test_each_use_has_its_reason():
    definitions = ast.FunctionDef, ast.ClassDef
    parts = [n for n in ast.parse(INTERNALS.read_text()).body if isinstance(n, definitions)]
    assert parts and [part.name for part in parts if not ast.get_docstring(part)] == []
