"""YAML and JSON settings, read with the line of every key."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from speechlm.errors import UserError
from speechlm.text_files import MAX_NESTING, read_text

MAX_BYTES = 1_000_000
MAX_VALUES = 200_000
"""Both also hold with every alias expanded."""

KeyPath = tuple[str | int, ...]
_TAG = "tag:yaml.org,2002:"


class _Loader(yaml.SafeLoader):
    """Reads numbers as YAML 1.2 does: `2e-5` is a float, `010` is ten, `1:30` is text."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise _refusal(f"nested deeper than the limit of {MAX_NESTING} levels", self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def fetch_flow_collection_start(self, TokenClass: Any) -> None:
        # The scanner looks far ahead of the composer, at a cost that grows with the depth.
        if self.flow_level >= MAX_NESTING:
            raise _refusal(f"nested deeper than the limit of {MAX_NESTING} levels", self.get_mark())
        super().fetch_flow_collection_start(TokenClass)


_Loader.yaml_implicit_resolvers = {
    first: [pair for pair in pairs if pair[0].removeprefix(_TAG) in ("bool", "null", "merge")]
    for first, pairs in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_Loader.add_implicit_resolver(_TAG + "int", re.compile(rf"[-+]?{_DIGITS}$"), list("-+0123456789"))
_Loader.add_implicit_resolver(
    _TAG + "float",
    re.compile(
        rf"(?:[-+]?(?:{_DIGITS}(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
        r"|[-+]?\.(?:inf|Inf|INF)|\.(?:nan|NaN|NAN))$"
    ),
    list("-+0123456789."),
)
_Loader.add_constructor(_TAG + "int", lambda _, node: int(str(node.value)))


def read_yaml(path: Path) -> tuple[Any, dict[KeyPath, int]]:
    """Return the file's value, and the line of each key path, such as `("tasks", 0, "name")`."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UserError(
            f"{path} is larger than the limit of 1 MB for a config. Check that it is the right "
            "file; lists of utterances belong in a data directory."
        )
    text = read_text(path, MAX_BYTES)  # A pipe or a gzip file does not show its size.
    if "\t" in text and _is_json(text):
        text = text.replace("\t", " ")  # JSON may be indented with tabs, YAML may not.
    try:
        return _load(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"{path}:{line}: {_explain(error)}"
        if "\xa0" in text:
            line = text.count("\n", 0, text.index("\xa0")) + 1
            message += f" Line {line} holds a no-break space; type a plain one."
        raise UserError(message) from error


def parse_yaml_value(text: str) -> Any:
    """The value of one `KEY=VALUE` override."""
    try:
        return _load(text)[0]
    except yaml.MarkedYAMLError as error:
        raise UserError(f"cannot read the value {text[:200]!r}: {_explain(error)}") from error


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _explain(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in str(error.problem):
        return "YAML does not allow a tab here. Use spaces."
    if error.context and error.context_mark:
        return (
            f"{error.problem} ({error.context} that starts on line {error.context_mark.line + 1})."
        )
    return f"{error.problem}."


def _load(text: str) -> tuple[Any, dict[KeyPath, int]]:
    try:
        loader = _Loader(text)
    except yaml.reader.ReaderError as error:
        mark = yaml.Mark("", 0, text.count("\n", 0, error.position), 0, None, 0)
        raise _refusal(
            f"the control character {error.character:#x} is not allowed", mark
        ) from error
    try:
        root = loader.get_single_node()
    except (ValueError, OverflowError) as error:  # An escape beyond the last code point.
        raise _refusal(f"not valid YAML: {error}", loader.get_mark()) from error
    if root is None:
        return None, {}
    lines = _check_and_locate(loader, root)
    return loader.construct_document(root), lines


def _scalar(loader: _Loader, node: yaml.Node) -> Any:
    try:
        return loader.construct_object(node)
    except (ValueError, LookupError, AttributeError) as error:
        kind = node.tag.removeprefix(_TAG)
        raise _refusal(f"{node.value[:50]!r} is not a valid {kind}", node.start_mark) from error


def _check_and_locate(loader: _Loader, root: yaml.Node) -> dict[KeyPath, int]:
    """Walk the document as its aliases expand, before anything of that size is built."""
    lines: dict[KeyPath, int] = {}
    visited = characters = 0

    def visit(node: yaml.Node, path: KeyPath, depth: int) -> None:
        nonlocal visited, characters
        visited += 1
        if visited > MAX_VALUES:
            problem = f"more than the limit of {MAX_VALUES:,} values once aliases are expanded"
            raise _refusal(problem, node.start_mark)
        characters += len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        if characters > MAX_BYTES:
            problem = "more than the limit of 1 MB of text once aliases are expanded"
            raise _refusal(problem, node.start_mark)
        if depth > MAX_NESTING:
            problem = f"aliases nest deeper than the limit of {MAX_NESTING} levels"
            raise _refusal(problem, node.start_mark)
        if isinstance(node, yaml.ScalarNode):
            _scalar(loader, node)
        elif isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                lines.setdefault((*path, index), item.start_mark.line + 1)
                visit(item, (*path, index), depth + 1)
        else:
            visit_mapping(node, path, depth)

    def visit_mapping(node: yaml.Node, path: KeyPath, depth: int) -> None:
        nonlocal characters
        seen: dict[Any, int] = {}
        merged: list[yaml.Node] = []
        for key_node, value in node.value:
            if key_node.tag == _TAG + "merge":
                merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
                continue
            if not isinstance(key_node, yaml.ScalarNode):
                raise _refusal("a key must be a plain name", key_node.start_mark)
            if key_node.tag == _TAG + "bool":
                key_node.tag = _TAG + "str"  # The key `no` is Norwegian, not false.
            key = _scalar(loader, key_node)
            characters += len(key_node.value)
            if not isinstance(key, str | int | float | None):
                raise _refusal("a key must be a plain name", key_node.start_mark)
            if key in seen:
                problem = f"the key {key!r} is already set on line {seen[key]}. Keep one of the two"
                raise _refusal(problem, key_node.start_mark)
            seen[key] = key_node.start_mark.line + 1
            child: Any = (*path, key)
            lines.setdefault(child, seen[key])
            visit(value, child, depth + 1)
        for value in merged:  # Last, because a mapping's own keys win over merged ones.
            visit(value, path, depth + 1)

    visit(root, (), 1)
    return lines
