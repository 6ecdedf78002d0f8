"""The nine stages of a recipe: what each reads and writes, and when it is out of date."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel carries egs/ inside the package; a checkout has it beside.
RECIPES = _PACKAGE / "share" / "egs" if (_PACKAGE / "share").is_dir() else _PACKAGE.parent / "egs"
