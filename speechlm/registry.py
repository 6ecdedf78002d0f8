"""Families, tokenizers and metrics by name: speechlm's own, and those of plug-ins.

A config is read against these, also by processes that never compute. So a module that registers
something imports torch inside its functions.
"""

import importlib
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from speechlm.errors import UserError
from speechlm.storage import digest, file_digest

_PACKAGE = Path(__file__).parent


class Registry(Mapping[str, Any]):
    """Classes by name. speechlm's own are in the files that `pattern` matches."""

    def __init__(self, kind: str, pattern: str) -> None:
        self.kind, self._pattern = kind, pattern
        self.registered: dict[str, type[Registered]] = {}

    @cached_property
    def _classes(self) -> dict[str, Any]:
        for path in sorted(_PACKAGE.glob(self._pattern)):
            parts = path.relative_to(_PACKAGE.parent).with_suffix("").parts
            importlib.import_module(".".join(parts).removesuffix(".__init__"))
        return self.registered

    def __getitem__(self, name: str) -> Any:
        return self._classes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._classes))

    def __len__(self) -> int:
        return len(self._classes)


FAMILIES = Registry("family", "models/*/__init__.py")
TOKENIZERS = Registry("tokenizer", "tokenizers/types/*.py")
METRICS = Registry("metric", "scoring/metrics/*.py")


class Registered:
    """The base of `Family`, `Tokenizer` and `Metric`, each of which names its `registry`."""

    registry: ClassVar[Registry]
    Config: ClassVar[Any]
    """The frozen dataclass of its settings."""
    name: ClassVar[str]
    """What a config calls it."""
    plugin: ClassVar[Path | None] = None
    """The file or package that it came from, unless it is speechlm's own."""

    @classmethod
    def code_digest(cls) -> str | None:
        """Of its plug-in, for the inputs of a stage. speechlm's own code has revisions instead."""
        if cls.plugin is None:
            return None
        files = sorted(cls.plugin.rglob("*.py")) if cls.plugin.is_dir() else [cls.plugin]
        return digest([file_digest(path) for path in [*files, Path(inspect.getfile(cls))]])


Class = TypeVar("Class", bound=type[Registered])
_loading: list[Path] = []


def register(name: str) -> Callable[[Class], Class]:
    """Decorates a subclass of `Family`, `Tokenizer` or `Metric`, so that configs can name it."""
    if not isinstance(name, str):
        raise TypeError('register needs a name: @speechlm.register("my_name")')

    def add(cls: Class) -> Class:
        if not issubclass(cls, Registered):
            raise TypeError(f"{cls.__name__} is no subclass of Family, Tokenizer or Metric")
        cls.name = name
        if not cls.__module__.startswith("speechlm."):
            source = getattr(sys.modules.get(cls.__module__), "__file__", cls.__module__)
            cls.plugin = _loading[-1] if _loading else Path(source).resolve()
            # The same file may be both imported by a program and named in its config.
            if (taken := cls.registry.get(name)) and taken.plugin != cls.plugin:
                raise UserError(
                    f"{taken.plugin or 'speechlm'} has a {cls.registry.kind} called {name!r} "
                    "already. Choose another name."
                )
        cls.registry.registered[name] = cls
        return cls

    return add


def load_plugin(name: str) -> None:
    """Runs a Python file, or imports a module, once."""
    if name.endswith(".py"):
        path = Path(name).expanduser().resolve()
        module_name = f"_speechlm_plugin_{digest(str(path))}"  # Its own name may be taken.
        spec = importlib.util.spec_from_file_location(module_name, path) if path.is_file() else None
    else:
        try:
            spec = importlib.util.find_spec(name)
        except (ImportError, ValueError):
            spec = None
    if spec is None or spec.origin is None or spec.loader is None:
        raise UserError(
            f"there is no plug-in {name!r}. Name a .py file, or a module that Python can import."
        )
    if spec.name in sys.modules:
        return
    origin = Path(spec.origin).resolve()
    _loading.append(origin.parent if spec.submodule_search_locations else origin)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[spec.name]
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == spec.origin]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise UserError(
            f"{spec.origin}:{line}: the plug-in failed: {type(error).__name__}: {error}"
        ) from error
    finally:
        _loading.pop()
