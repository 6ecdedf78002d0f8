"""What a streaming task asks of the rest of a config."""

from speechlm.config import Config, SearchConfig, to_plain
from speechlm.config.schema import BadSetting
from speechlm.config.score import reference_tables
from speechlm.models.causal_lm.config import CausalConfig
from speechlm.sequence.task import resolve_task
from speechlm.tokenizers.types.log_mel import LogMelConfig

SEARCH_KEYS = tuple(to_plain(SearchConfig()))


def check_streaming(config: Config, model: CausalConfig) -> None:
    used = [entry.task for entry in config.data.mix if entry.task in config.tasks]
    streaming = [name for name in used if config.tasks[name].streaming]
    if not streaming:
        for path, value in {
            ("model", "attention_window"): model.attention_window,
            ("augment", "gain_db"): config.augment.gain_db,
            ("augment", "hiss"): config.augment.hiss,
        }.items():
            if value:
                raise BadSetting(path, "is for a task with `streaming`; remove it.")
        return
    if not model.attention_window:
        raise BadSetting(
            ("tasks", streaming[0], "streaming"),
            "needs model.attention_window, such as 32, to run in constant memory.",
        )
    for key, why in {
        "pretrained": "a streaming model is a new one",
        "bidirectional_conditions": "it would look ahead",
        "ctc_weight": "CTC would copy the text that the model is fed",
    }.items():
        if getattr(model, key):
            raise BadSetting(("model", key), f"does not go with streaming: {why}. Remove it.")
    if config.augment.span_mask:
        raise BadSetting(("augment", "span_mask"), "does not go with streaming. Remove it.")
    for name in used:
        _check_task(name, config)


def _check_task(name: str, config: Config) -> None:
    path = "tasks", name, "streaming"
    if not config.tasks[name].streaming:
        raise BadSetting(path, "is unset. All tasks of a model must stream, or none.")
    task = resolve_task(name, config)
    shape = [part.table for part in task.conditions], [part.tokenizer for part in task.targets]
    if shape != (["wav.scp"], ["text"]):
        raise BadSetting(path, "needs wav.scp as the only condition, and one text as the target.")
    if task.instructions:
        raise BadSetting(("tasks", name, "instruction"), "does not go with streaming. Remove it.")
    audio = task.conditions[0].tokenizer
    if not isinstance(features := config.tokenizers[audio], LogMelConfig) or not features.causal:
        raise BadSetting(
            path, f"needs features that do not look ahead: {audio}: {{type: log_mel, causal: true}}"
        )
    for metric in reference_tables(task.metrics):
        raise BadSetting(("tasks", name, "metrics"), f"of a streaming task cannot hold {metric}.")
