"""The option `--column`. In `cli`, its imports would slow the start of every command and job."""

import argparse
from typing import Any

from speechlm.formats.readers.field_names import CHOOSABLE, CHOSEN_COLUMNS, ChosenColumns


class _Column(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
        namespace.column = [*namespace.column, values]
        CHOSEN_COLUMNS.set(ChosenColumns(namespace.column))


def add_column_option(parser: argparse.ArgumentParser) -> None:
    """Each column is chosen as the option is parsed."""
    parser.add_argument(
        "--column",
        action=_Column,
        default=[],
        metavar="FIELD=NAME",
        help=f"read the column NAME as one of: {', '.join(CHOOSABLE)}; may be repeated",
    )
