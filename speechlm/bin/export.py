"""Convert a model for another runtime."""

from pathlib import Path

from speechlm.bin.cli import Parser, run
from speechlm.config.model import family_of
from speechlm.errors import UserError
from speechlm.models.folder import ModelFolder
from speechlm.storage import staged_dir


def main() -> None:
    parser = Parser("export", __doc__)
    parser.add_argument("model", type=Path, help="exp/<tag>/model, or stage 9's archive")
    parser.add_argument("directory", type=Path, help="a new or empty folder")
    parser.add_argument(
        "--format",
        required=True,
        choices=["transformers", "ctranslate2"],
        help="a folder that transformers alone loads, or one for faster-whisper",
    )
    parser.add_plugin_option()
    arguments = parser.parse()
    folder, target = ModelFolder.open(arguments.model), arguments.directory.resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise UserError(f"{arguments.directory} is there already. Name a new or empty folder.")
    with staged_dir(target) as partial:
        if arguments.format == "transformers" and folder.is_for_transformers:
            folder.copy_for_transformers(partial)
        else:
            family_of(folder.config.model).convert(folder, arguments.format, partial)
    print(arguments.directory)


if __name__ == "__main__":
    run(main)
