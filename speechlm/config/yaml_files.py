"""YAML and JSON settings, read with the line of every key."""

import re
from collections.abc import Iterator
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
_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"


class _Loader(yaml.CSafeLoader):
    """Reads numbers as YAML 1.2 does: `2e-5` is a float, `010` is ten, `1:30` is text."""

    def construct_decimal(self, node: Any) -> int:
        return int(self.construct_scalar(node))

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError) as error:
            kind = node.tag.removeprefix(_TAG)
            raise _refusal(f"{node.value[:50]!r} is not a valid {kind}", node.start_mark) from error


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
_Loader.add_constructor(_TAG + "int", _Loader.construct_decimal)


def read_yaml(path: Path) -> tuple[Any, dict[KeyPath, int]]:
    """Return the file's value, and the line of each key path, such as `("tasks", 0, "name")`."""
    if path.is_file() and path.stat().st_size > MAX_BYTES:
        raise UserError(
            f"{path} is larger than the limit of 1 MB for a config. Check that it is the right "
            "file; lists of utterances belong in a data directory."
        )
    text = read_text(path, MAX_BYTES)  # A pipe or a gzip file does not show its size.
    try:
        return _load(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise UserError(f"{path}:{line}: {_explain(error, text)}") from error


def parse_yaml_value(text: str) -> Any:
    """The value of one `KEY=VALUE` override."""
    try:
        return _load(text)[0]
    except yaml.MarkedYAMLError as error:
        raise UserError(f"cannot read the value {text[:200]!r}: {_explain(error, text)}") from error


def null_keys(text: str) -> list[KeyPath]:
    """Of YAML that has been read: the keys that say `null`, unlike those that are left blank."""
    loader = _Loader(text)
    root = loader.get_single_node()
    nodes: dict[KeyPath, yaml.Node] = {}
    for path, _, node in _walk(loader, (), root, root, 1) if root else ():
        nodes.setdefault(path, node)  # A mapping's own key wins over a merged one.
    return [path for path, node in nodes.items() if node.tag == _TAG + "null" and node.value]


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    found = text[error.problem_mark.index :][:1] if error.problem_mark else ""
    if found == "\t":
        return "YAML does not allow a tab here. Use spaces."
    if "cannot start any token" in str(error.problem):
        return f"nothing in YAML starts with {found!r}. Remove it, or put the value in quotes."
    message = f"{error.problem}."
    if error.context and error.context_mark:
        start = error.context_mark.line + 1
        message = f"{error.problem} ({error.context} that starts on line {start})."
    if "\xa0" in text:
        line = text.count("\n", 0, text.index("\xa0")) + 1
        message += f" Line {line} holds a no-break space; type a plain one."
    return message


def _load(text: str) -> tuple[Any, dict[KeyPath, int]]:
    content = text.encode("utf-8", "surrogatepass")
    _check_syntax(content)
    loader = _Loader(content)
    if (root := loader.get_single_node()) is None:
        return None, {}
    # The limits are checked before anything of that size is built.
    lines: dict[KeyPath, int] = {}
    characters = 0
    for count, (path, named_at, node) in enumerate(_walk(loader, (), root, root, 1), 1):
        if path:
            lines.setdefault(path, named_at.start_mark.line + 1)
        characters += sum(len(n.value) for n in {named_at, node} if isinstance(n, yaml.ScalarNode))
        if count > MAX_VALUES or characters > MAX_BYTES:
            problem = f"more than the limit of {MAX_VALUES:,} values or 1 MB, with aliases expanded"
            raise _refusal(problem, node.start_mark)
    return loader.construct_document(root), lines


def _check_syntax(content: bytes) -> None:
    """Counts the levels too: the C library would crash on building a document of any depth."""
    depth = 0
    try:
        for event in yaml.parse(content, _Loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if depth > MAX_NESTING:
                raise _refusal(_TOO_DEEP, event.start_mark)
    except yaml.reader.ReaderError as error:
        mark = yaml.Mark("", len(content), content.count(b"\n", 0, error.position), 0, None, 0)
        raise _refusal(f"{error.reason} ({error.character:#x})", mark) from error


def _walk(
    loader: _Loader, path: KeyPath, named_at: yaml.Node, node: yaml.Node, depth: int
) -> Iterator[tuple[KeyPath, yaml.Node, yaml.Node]]:
    """Every value as the aliases expand: its path, its key (or itself, in a list), and itself."""
    if depth > MAX_NESTING:
        raise _refusal(_TOO_DEEP, node.start_mark)
    yield path, named_at, node
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            yield from _walk(loader, (*path, index), item, item, depth + 1)
    elif isinstance(node, yaml.MappingNode):
        seen: dict[Any, int] = {}
        merged: list[yaml.Node] = []
        for key_node, value in node.value:
            if key_node.tag == _TAG + "merge":
                merged += value.value if isinstance(value, yaml.SequenceNode) else [value]
                continue
            if (key := _key(loader, key_node)) in seen:
                problem = f"the key {key!r} is already set on line {seen[key]}. Keep one of the two"
                raise _refusal(problem, key_node.start_mark)
            seen[key] = key_node.start_mark.line + 1
            yield from _walk(loader, (*path, key), key_node, value, depth + 1)
        for value in merged:  # Last, because a mapping's own keys win over merged ones.
            yield from _walk(loader, path, value, value, depth + 1)


def _key(loader: _Loader, node: yaml.Node) -> Any:
    if node.tag == _TAG + "bool":
        node.tag = _TAG + "str"  # The key `no` is Norwegian, not false.
    key = loader.construct_object(node)
    if not isinstance(key, str | int | float | None):
        raise _refusal("a key must be a plain name", node.start_mark)
    return key
