"""Copy a recipe out of the installed package, ready to run with this Python."""

import shlex
import shutil
import sys
from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.errors import UserError, suggest
from speechlm.stages import RECIPES

RUN_SH = """\
#!/usr/bin/env bash
set -euo pipefail

# The installation that made this recipe; its stages, cmd.sh and db.sh are used,
# unless this folder has its own.
export SPEECHLM_BIN={bin}
# Its corpus's variable in db.sh has this name, whatever the folder is called.
export SPEECHLM_RECIPE={recipe}
exec {script} --recipe "$(dirname "$0")" "$@"
"""
# What running a recipe leaves behind, and the shared files that need not be copied.
NOT_COPIED = "data", "dump", "exp", "downloads", "__pycache__", "speechlm.sh", "path.sh"


def main() -> None:
    recipes = {path.parent.name: path.parent for path in RECIPES.glob("*/run.sh")}
    parser = Parser("init", __doc__)
    parser.add_argument("recipe", help=", ".join(sorted(recipes)))
    parser.add_argument("directory", type=Path)
    parser.add_argument("--stages", action="store_true", help="copy speechlm.sh too, to change it")
    parser.add_argument("--where", action="store_true", help="only print the shared files' folder")
    if "--where" in sys.argv:  # It needs neither of the other arguments.
        print(recipes["TEMPLATE"])
        return
    arguments = parser.parse()
    name, directory = arguments.recipe, arguments.directory
    if name not in recipes:
        raise UserError(f"there is no recipe {name!r}. {suggest(name, recipes)}")
    if directory.exists() and any(directory.iterdir()):
        raise UserError(f"{directory} is not empty. Name a new folder.")
    ignore = shutil.ignore_patterns(*NOT_COPIED)
    shutil.copytree(recipes[name], directory, ignore=ignore, dirs_exist_ok=True)
    if arguments.stages:
        shutil.copy(recipes["TEMPLATE"] / "speechlm.sh", directory)
    script = directory / "run.sh"
    paths = {"bin": Path(sys.executable).parent, "script": recipes["TEMPLATE"] / "speechlm.sh"}
    quoted = {key: shlex.quote(str(path)) for key, path in paths.items()}
    recipe = "" if name == "TEMPLATE" else name
    script.write_text(RUN_SH.format(recipe=recipe, **quoted), encoding="utf-8")
    script.chmod(0o755)
    print(script)


if __name__ == "__main__":
    run(main)
