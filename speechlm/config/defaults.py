"""The defaults that follow from other settings. Those that stand alone are in the sections."""

from dataclasses import replace
from typing import Any

from speechlm.config.model import ModelConfig
from speechlm.config.schema import BadSetting, section
from speechlm.config.sections import Config
from speechlm.config.sources import default_family, source_settings
from speechlm.config.tokenizers import AudioConfig
from speechlm.config.train import LIMITS
from speechlm.registry import FAMILIES

DEFAULT_TOKENIZERS = {
    "text": {"type": "sentencepiece"},
    "label": {"type": "label"},
    "audio": {"type": "dmel"},
}
PRETRAINED_LR = 1e-5
LORA_LR = 2e-4
ADAPTING_LR = 3e-4
NEW_LR = 1e-3
# Of a fine-tuning that holds its rate, which is to be the same however long the run gets.
HELD_WARMUP_STEPS = 20


def implied_defaults(written: dict[str, Any]) -> dict[str, Any]:
    """What lies under the user's settings, `written`, whose types have not been checked yet."""
    own, train = section(written, "model"), section(written, "train")
    implied: dict[str, Any] = {"model": {}, "tokenizers": DEFAULT_TOKENIZERS}
    if isinstance(source := train.get("init_from"), str):
        workdir = section(written, "data").get("workdir")
        implied = _inherited(source_settings(source, workdir), written) or implied
    if not implied["model"] and isinstance(name := own.get("pretrained"), str):
        kind = own.get("family") or default_family(name)
        tokenizers = DEFAULT_TOKENIZERS | _family(kind).default_tokenizers(name)
        implied = {"model": {"family": kind}, "tokenizers": tokenizers}
    model = implied["model"] | own
    family, tasks = _family(model.get("family")), implied.get("tasks", {})
    tasks |= {name: keys | tasks.get(name, {}) for name, keys in family.default_tasks.items()}
    training = _training(implied, written) | family.default_training(model, train)
    return implied | {"tasks": tasks, "train": training}


def kept_defaults(begun: Config, written: dict[str, Any]) -> dict[str, Any]:
    """Those of an experiment that has begun. If the user has changed a limit, the others follow."""
    kept, train = begun.identity(), section(written, "train")
    if any(train[name] != kept["train"][name] for name in LIMITS if name in train) or any(
        f"train.{name}" in (begun.written or ()) for name in LIMITS if name not in train
    ):
        usual = _family(begun.model.family).default_training(kept["model"], train)
        kept["train"] |= {name: usual.get(name) for name in LIMITS}
    return kept


def with_listening_defaults(config: Config) -> Config:
    """An audio tokenizer that a model listens through hides pauses and loudness from it.

    Not if an aligned task needs its timing, or the family's own tokenizer says otherwise.
    """
    output = "audio_output" if "audio_output" in config.tokenizers else "audio"
    listening, timed = set(), set()
    for task in config.tasks.values():
        turns = [one for one in task.targets if one.file.endswith(".jsonl")]
        heard = [one for one in task.conditions if one.file.endswith(".scp")] + turns
        listening |= {one.tokenizer or "audio" for one in heard}
        if task.aligned:
            timed |= {one.tokenizer or "audio" for one in heard[-1:]}
            timed.add(task.targets[-1].tokenizer or output)
    tokenizers = dict(config.tokenizers)
    of_family = _family(config.model.family).default_tokenizers(config.model.pretrained)
    for name, keys in config.tokenizers.items():
        if isinstance(keys, AudioConfig):
            if keys.trim_silence and name in timed:
                raise BadSetting(
                    ("tokenizers", name, "trim_silence"),
                    "would put an aligned task out of step. Give that task another tokenizer.",
                )
            usual = name in listening - timed
            values = {
                key: of_family.get(name, {}).get(key, usual)
                for key in ("trim_silence", "normalize_loudness")
                if getattr(keys, key) is None
            }
            tokenizers[name] = replace(keys, **values)
    return replace(config, tokenizers=tokenizers)


def _family(name: Any) -> Any:
    """A wrong name is refused later, with its line."""
    return FAMILIES[name if name in list(FAMILIES) else ModelConfig.family]


def _inherited(source: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """The model and tokenizers of `train.init_from`. Its adapters are merged, and so are gone."""
    if not source:
        return {}
    was = source["model"].get("pretrained")
    moved = {"model": section(written, "model").get("pretrained") or was}
    tokenizers = {
        name: keys | moved if was and keys.get("model") == was else keys
        for name, keys in source["tokenizers"].items()
    }
    shared = source["tasks"].keys() & section(written, "tasks").keys()
    tasks = {name: {"paced": source["tasks"][name]["paced"]} for name in shared}
    # Another family, such as a plug-in's, takes the keys that the two have in common.
    family = _family(section(written, "model").get("family", source["model"]["family"]))
    model = {k: v for k, v in source["model"].items() if k in family.Config.key_names()}
    return {"model": model | {"lora": None}, "tokenizers": tokenizers, "tasks": tasks}


def _training(implied: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """Weights that know something already take smaller steps, and must be improved upon."""
    model, train = implied["model"] | section(written, "model"), section(written, "train")
    starts_trained = model.get("pretrained") or train.get("init_from")
    tokenizers = implied["tokenizers"] | section(written, "tokenizers")
    trains_encoder = any(section(tokenizers, name).get("trainable") for name in tokenizers)
    defaults: dict[str, Any] = {}
    if starts_trained:
        holds = train.get("schedule") in ("constant", "wsd")
        defaults = {"warmup_steps": HELD_WARMUP_STEPS if holds else None, "valid_every": None}
        defaults["keep_start"] = "if_better" if "lr" in train else "unless_beaten"
    if "lr" in train or not (starts_trained or trains_encoder):
        return defaults

    if starts_trained and model.get("lora") is not None:
        lr = LORA_LR
    elif model.get("pretrained") or trains_encoder:
        lr = PRETRAINED_LR
    else:
        return defaults | {"lr": ADAPTING_LR}
    new_lr = ADAPTING_LR if train.get("init_from") else NEW_LR
    return defaults | {"lr": lr, "new_lr": new_lr}
