"""The defaults that follow from other settings. Those that stand alone are in the sections."""

from dataclasses import replace
from typing import Any

from speechlm.config.schema import BadSetting
from speechlm.config.sections import Config
from speechlm.config.sources import family_of, source_settings
from speechlm.config.tokenizers import AudioConfig

DEFAULT_TOKENIZERS = {
    "text": {"type": "sentencepiece"},
    "label": {"type": "label"},
    "audio": {"type": "dmel"},
}
PRETRAINED_LR = 1e-5
TRIMMED_WHISPER_LR = 1e-4  # Its encoder has to learn to do without the padding.
LORA_LR = 2e-4
ADAPTING_LR = 3e-4
NEW_LR = 1e-3
FINE_TUNING_EPOCHS = 3


def implied_defaults(written: dict[str, Any]) -> dict[str, Any]:
    """What lies under the user's settings, `written`, whose types have not been checked yet."""
    own, train = _section(written, "model"), _section(written, "train")
    implied: dict[str, Any] = {"model": {}, "tokenizers": DEFAULT_TOKENIZERS}
    if isinstance(source := train.get("init_from"), str):
        workdir = _section(written, "data").get("workdir")
        implied = _inherited(source_settings(source, workdir), written) or implied
    if not implied["model"] and isinstance(name := own.get("pretrained"), str):
        family = own.get("family") or family_of(name)
        tokenizers = DEFAULT_TOKENIZERS | _tokenizers_of(name, family)
        implied = {"model": {"family": family}, "tokenizers": tokenizers}
    return implied | {"train": _training(implied, written)}


def with_listening_defaults(config: Config) -> Config:
    """An audio tokenizer that a model listens through hides pauses and loudness from it.

    Not if an aligned task needs its timing, nor for Whisper, which has heard all kinds.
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
    for name, keys in config.tokenizers.items():
        if isinstance(keys, AudioConfig):
            if keys.trim_silence and name in timed:
                raise BadSetting(
                    ("tokenizers", name, "trim_silence"),
                    "would put an aligned task out of step. Give that task another tokenizer.",
                )
            usual = name in listening - timed and config.model.family != "whisper"
            unset = (k for k in ("trim_silence", "normalize_loudness") if getattr(keys, k) is None)
            values: dict[str, Any] = dict.fromkeys(unset, usual)
            tokenizers[name] = replace(keys, **values)
    return replace(config, tokenizers=tokenizers)


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    return settings[name] if isinstance(settings.get(name), dict) else {}


def _tokenizers_of(name: str, family: str) -> dict[str, Any]:
    """Those that a pretrained model brings along."""
    own: dict[str, Any] = {"text": {"type": "pretrained"}}
    if family == "whisper":
        own = {
            # It has hardly seen text in capitals, and spells such text letter by letter.
            "text": {"type": "pretrained", "lower_capitals": True},
            "audio": {"type": "encoder", "trainable": True},
            "label": {"type": "whisper_language"},
        }
    return {key: keys | {"model": name} for key, keys in own.items()}


def _inherited(source: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """The model and tokenizers of `train.init_from`. Its adapters are merged, and so are gone."""
    if not source:
        return {}
    was = source["model"].get("pretrained")
    moved = {"model": _section(written, "model").get("pretrained") or was}
    tokenizers = {
        name: keys | moved if was and keys.get("model") == was else keys
        for name, keys in source["tokenizers"].items()
    }
    shared = source["tasks"].keys() & _section(written, "tasks").keys()
    tasks = {name: {"paced": source["tasks"][name]["paced"]} for name in shared}
    return {"model": source["model"] | {"lora": None}, "tokenizers": tokenizers, "tasks": tasks}


def _training(implied: dict[str, Any], written: dict[str, Any]) -> dict[str, Any]:
    """Weights that know something already take smaller steps, and must be improved upon."""
    model, train = implied["model"] | _section(written, "model"), _section(written, "train")
    starts_trained = model.get("pretrained") or train.get("init_from")
    tokenizers = implied["tokenizers"] | _section(written, "tokenizers")
    trains_encoder = any(_section(tokenizers, name).get("trainable") for name in tokenizers)
    defaults: dict[str, Any] = {}
    if starts_trained:
        defaults = {"warmup_steps": None, "valid_every": None}
        defaults["keep_start"] = "if_better" if "lr" in train else "unless_beaten"
    has_new_parts = model.get("family", "causal_lm") == "causal_lm"
    if not has_new_parts and train.get("max_steps") is None:
        defaults["max_epochs"] = FINE_TUNING_EPOCHS
    if "lr" in train or not (starts_trained or trains_encoder):
        return defaults

    if starts_trained and model.get("lora") is not None:
        lr = LORA_LR
    elif _section(model, "whisper").get("trim"):
        lr = TRIMMED_WHISPER_LR
    elif model.get("pretrained") or trains_encoder:
        lr = PRETRAINED_LR
    else:
        return defaults | {"lr": ADAPTING_LR}
    new_lr = ADAPTING_LR if train.get("init_from") else NEW_LR
    return defaults | {"lr": lr, "new_lr": new_lr if has_new_parts else None}
