"""Print docs/config.md, from the config dataclasses and the text under each of their fields."""

import ast
import dataclasses
import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from speechlm import config
from speechlm.config import model, to_plain
from speechlm.registry import TOKENIZERS

INTRODUCTION = """\
# Config reference

<!-- Written by tools/write_config_reference.py. Edit the dataclasses in speechlm/config/. -->

A config is YAML. `base: other.yaml` inherits from a file named relative to it, and
`--set KEY=VALUE` overrides both (`--set data.mix.0.weight=2` reaches into a list). Mappings are
merged and lists are replaced. An unknown key or a wrong type is an error.

Keys marked *free*, and all of `decode` and `score`, may change between runs of one experiment. A
change to any other needs a new `--tag`.
"""

SECTIONS = {
    "Top level": config.Config,
    "`data`": config.DataConfig,
    "An entry of `data.mix`": config.MixEntry,
    "An entry of `tasks`": config.TaskConfig,
    "A condition or target": config.SegmentConfig,
    **{f"A tokenizer of `type: {name}`": kind.Config for name, kind in TOKENIZERS.items()},
    "`model`": model.ModelConfig,
    "`model.lora`": model.LoraConfig,
    "`model.whisper`": model.WhisperConfig,
    "`augment`": config.AugmentConfig,
    "`train`": config.TrainConfig,
    "`decode`": config.DecodeConfig,
    "`decode.text` and `decode.audio`": config.SearchConfig,
    "`score`": config.ScoreConfig,
}


def meanings(kind: type) -> dict[str, str]:
    found = {}
    for base in kind.__mro__[:-1]:
        definition: Any = ast.parse(inspect.getsource(base)).body[0]
        for field, text in itertools.pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                found[ast.unparse(field.target)] = ast.literal_eval(text.value)
    return found


def rows(kind: type) -> Iterator[str]:
    texts = meanings(kind)
    for field in dataclasses.fields(kind):
        if field.name not in texts:
            continue
        text = texts[field.name]
        if get_origin(field.type) is Literal:
            text += " One of " + ", ".join(f"`{value}`" for value in get_args(field.type)) + "."
        if field.default is dataclasses.MISSING:
            default = "required" if field.default_factory is dataclasses.MISSING else ""
        elif field.name == "mix":
            default = "`[asr]`"
        elif field.default is None or dataclasses.is_dataclass(field.default):
            default = ""
        else:
            default = "`" + json.dumps(to_plain(field.default)).replace('"', "") + "`"
        yield f"| `{field.name}` | {default} | {text}{' *Free.*' * field.metadata.get('free', 0)} |"


if __name__ == "__main__":
    print(INTRODUCTION, end="")
    for title, kind in SECTIONS.items():
        print(f"\n## {title}\n\n{kind.__doc__}")
        if table := list(rows(kind)):
            print("\n| key | default | meaning |\n|---|---|---|", *table, sep="\n")
