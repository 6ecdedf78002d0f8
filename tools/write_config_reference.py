"""Print docs/config.md, from the registries, the config dataclasses and their fields' texts."""

import ast
import dataclasses
import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from speechlm import config
from speechlm.config import to_plain
from speechlm.config.model import LoraConfig
from speechlm.config.tokenizers import AudioConfig
from speechlm.registry import FAMILIES, METRICS, TOKENIZERS

INTRODUCTION = """\
# Config reference

<!-- Written by tools/write_config_reference.py. Edit the config dataclasses, not this page. -->

A config is YAML. `base: other.yaml` inherits from a file named relative to it, and
`--set KEY=VALUE` overrides both (`--set data.mix.0.weight=2` reaches into a list). Mappings are
merged and lists are replaced. `null` takes an inherited part away, as in `model.lora: null`; a key
that is left blank does not. An unknown key or a wrong type is an error.

Keys marked *free*, and all of `decode` and `score`, may change between runs of one experiment. A
change to any other needs a new `--tag`, but `train.max_steps`, `max_epochs` and `patience` may be
[raised](training.md#training-longer).
"""


def meanings(kind: type, shown: type) -> dict[str, str]:
    """The text under each field, except for those that `kind` inherits from `shown`."""
    found = {}
    for base in reversed(kind.__mro__):
        if base not in shown.__mro__:
            definition: Any = ast.parse(inspect.getsource(base)).body[0]
            for field, text in itertools.pairwise(definition.body):
                if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr):
                    found[ast.unparse(field.target)] = ast.literal_eval(text.value)
    return found


def default_of(field: dataclasses.Field) -> str:
    if field.default is dataclasses.MISSING:
        return "required" if field.default_factory is dataclasses.MISSING else ""
    if field.name == "mix":
        return "`[asr]`"
    if field.default is None or dataclasses.is_dataclass(field.default):
        return ""
    return "`" + json.dumps(to_plain(field.default)).replace('"', "") + "`"


def rows(kind: type, shown: type) -> Iterator[str]:
    texts = meanings(kind, shown)
    for field in dataclasses.fields(kind):
        if text := texts.get(field.name):
            if get_origin(field.type) is Literal:
                text += " One of " + ", ".join(f"`{one}`" for one in get_args(field.type)) + "."
            if field.metadata.get("free"):
                text += " *Free.*"
            yield f"| `{field.name}` | {default_of(field)} | {' '.join(text.split())} |"


def summary(kind: type) -> str:
    """The first paragraph of its docstring."""
    return " ".join(str(kind.__doc__).partition("\n\n")[0].split())


def section(title: str, kind: type, shown: type = object) -> None:
    """`shown` is a base class whose keys have a section of their own."""
    print(f"\n## {title}\n\n{summary(kind)}")
    if table := list(rows(kind, shown)):
        print("\n| key | default | meaning |\n|---|---|---|", *table, sep="\n")


def families() -> None:
    section("`model`", config.ModelConfig)
    section("`model.lora`", LoraConfig)
    for name, family in FAMILIES.items():
        section(f"`model`, with `family: {name}`", family.Config, config.ModelConfig)
        for field in dataclasses.fields(family.Config):
            if dataclasses.is_dataclass(field.default):
                section(f"`model.{field.name}`", type(field.default))


def metrics() -> None:
    print("\n## Metrics\n\nWhat a task's `metrics` can name. [Scoring](scoring.md) explains them.")
    print("\n| name | scores |\n|---|---|")
    for name, metric in METRICS.items():
        print(f"| `{name}` | {', '.join(metric.outputs)} |")
    for name, metric in METRICS.items():
        if not issubclass(config.ScoreConfig, metric.Config):  # Else its keys are under `score`.
            section(f"`score.metrics.{name}`", metric.Config)


if __name__ == "__main__":
    print(INTRODUCTION, end="")
    section("Top level", config.Config)
    section("`data`", config.DataConfig)
    section("An entry of `data.mix`", config.MixEntry)
    section("An entry of `data.corpora`", config.data.CorpusConfig)
    section("An entry of `tasks`", config.TaskConfig)
    section("A condition or target", config.SegmentConfig)
    section("Every tokenizer of audio", AudioConfig)
    for name, tokenizer in TOKENIZERS.items():
        section(f"A tokenizer of `type: {name}`", tokenizer.Config, AudioConfig)
    families()
    section("`augment`", config.AugmentConfig)
    section("`train`", config.TrainConfig)
    section("`decode`", config.DecodeConfig)
    section("`decode.text` and `decode.audio`", config.SearchConfig)
    section("`score`", config.ScoreConfig)
    metrics()
