"""A task's YAML, resolved into the tables and tokenizers of its parts."""

from dataclasses import dataclass
from typing import NamedTuple

from speechlm.config import Config, SegmentConfig, TaskConfig, to_plain
from speechlm.config.model import family_of
from speechlm.config.score import reference_tables
from speechlm.errors import UserError, suggest
from speechlm.formats import datadir
from speechlm.formats.datadir import modality_of
from speechlm.formats.datadir.messages import ROLES
from speechlm.registry import FAMILIES

# The loss falls on what the assistant says; a task's conditions are the user's.
SYSTEM, USER, ASSISTANT = ROLES

TURNS_TABLE = datadir.TURNS_TABLE
TURN_TABLES = {"text": datadir.TEXT_TURNS, "audio": datadir.AUDIO_TURNS}
LANGUAGE_TABLE = "utt2lang"
TIMES_TABLE = "utt2times"


class Part(NamedTuple):
    table: str
    modality: str
    tokenizer: str
    role: str

    @property
    def file(self) -> str:
        """The user's, from which its table is made."""
        return datadir.DIALOGUE_FILE if self.table in TURN_TABLES.values() else self.table


@dataclass(frozen=True)
class Task:
    name: str
    parts: tuple[Part, ...]
    """In order. For a dialogue, every kind of turn that one may hold."""
    is_dialogue: bool
    metrics: tuple[str, ...]
    aligned: bool
    prompt_share: float
    paced: bool = False
    verbatim: bool = False
    """Its last audio says its last text."""
    instructions: tuple[str, ...] = ()

    @property
    def conditions(self) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.role != ASSISTANT)

    @property
    def targets(self) -> tuple[Part, ...]:
        return tuple(part for part in self.parts if part.role == ASSISTANT)

    @property
    def speaks(self) -> bool:
        """Whether what is scored is speech."""
        return not self.is_dialogue and self.targets[-1].modality == "audio"

    @property
    def clips(self) -> tuple[Part, ...]:
        """The conditions that are audio."""
        return tuple(part for part in self.conditions if part.modality == "audio")

    def turn(self, role: str, modality: str) -> Part:
        for part in self.parts:
            if (part.role, part.modality) == (role, modality):
                return part
        if (role, modality) == (ASSISTANT, "audio"):
            raise UserError(f"the assistant is to speak, but {_cannot_speak('audio')}")
        raise UserError(
            f"a turn cannot be {role!r} {modality!r}. The roles are {', '.join(ROLES)}; "
            f"the modalities, {' and '.join(TURN_TABLES)}."
        )

    def turns(self, dialogue: str, line: str) -> list[tuple[Part, str]]:
        """Each turn up to the assistant's last, with its id, from a line of the turns table."""
        turns = [
            (self.turn(*word.split(":")), f"{dialogue}#{number}")
            for number, word in enumerate(line.split())
        ]
        while turns and turns[-1][0].role != ASSISTANT:
            turns.pop()
        return turns


def resolve_task(name: str, config: Config) -> Task:
    task = config.tasks[name]
    segments = [(USER, segment) for segment in task.conditions]
    segments += [(ASSISTANT, segment) for segment in task.targets]
    try:
        is_dialogue = any(modality_of(segment.file) == "dialogue" for _, segment in segments)
        if is_dialogue and len(segments) > 1:
            raise UserError("dialogue.jsonl holds all turns, so it must be the task's only file.")
        if is_dialogue:
            tables = TURN_TABLES.values()
            segments = [(role, SegmentConfig(file=file)) for role in ROLES for file in tables]
            audio = config.tokenizers.get("audio")
            if audio and not (audio.CAN_DECODE or "audio_output" in config.tokenizers):
                segments.pop()  # The assistant only writes.
        parts = tuple(_part(segment, role, config) for role, segment in segments)
        _check_metrics(task.metrics, config.model.family)
        parts = family_of(config.model).task_parts(parts, task.metrics)
        has_text = any(part.tokenizer == "text" for part in parts[:-1]) and not is_dialogue
        is_paced = task.paced and has_text and parts[-1].modality == "audio" and not task.aligned
        kind = task.aligned, task.prompt_share, is_paced, not is_dialogue and _verbatim(task, parts)
        resolved = Task(
            name, parts, is_dialogue, task.metrics, *kind, instructions=task.instruction
        )
        if task.instruction:
            _check_instruction(resolved, config)
        ends = [(part.role, part.modality) for part in parts[-2:]]
        if task.aligned and (is_dialogue or ends != [(USER, "audio"), (ASSISTANT, "audio")]):
            raise UserError("aligned needs audio as the last condition and as the only target.")
        if task.aligned and not config.tokenizers[parts[-2].tokenizer].keeps_time:
            raise UserError("aligned needs tokens that keep time; turn `deduplicate` off.")
        if task.aligned and config.tokenizers[parts[-2].tokenizer].CONTINUOUS:
            raise UserError("aligned needs tokens, not continuous features.")
        if task.paced and not is_paced and f"tasks.{name}.paced" in (config.written or ()):
            raise UserError("paced needs the tokenizer `text`, and then audio as the last target.")
        if task.forced_alignment and not is_paced:
            raise UserError("forced_alignment is for a task that is paced. Set it to false.")
        if not (task.autoregressive or is_paced or task.aligned):
            raise UserError("`autoregressive: false` is for a task that is paced or aligned.")
        if not task.autoregressive and config.model.stream_pattern == "delay":
            raise UserError(
                "with `autoregressive: false`, delayed streams would not see the earlier ones. "
                "Set model.stream_pattern to parallel, or to depth."
            )
        if task.copy_voice:
            _check_voice(resolved, config)
    except UserError as error:
        raise UserError(f"tasks.{name}: {error}") from None
    return resolved


def tokenizers_of_tasks(config: Config) -> set[str]:
    tasks = (resolve_task(name, config) for name in config.tasks)
    return {part.tokenizer for task in tasks for part in task.parts}


def _verbatim(task: TaskConfig, parts: tuple[Part, ...]) -> bool:
    """Translation and captioning have the tables of recognition, but not its metrics."""
    if task.verbatim is not None:
        return task.verbatim
    metrics = set(task.metrics)
    if parts[-1].modality == "audio":
        return task.paced or "intelligibility" in metrics
    is_written = parts[-1].modality == "text"
    return is_written and bool(metrics & {"wer", "cer"}) and not metrics & {"bleu", "chrf"}


def _check_voice(task: Task, config: Config) -> None:
    if config.tasks[task.name].autoregressive or len(task.clips) != 1:
        raise UserError("copy_voice needs `autoregressive: false`, and one clip as a condition.")
    names = task.clips[0].tokenizer, task.targets[-1].tokenizer
    given, made = (to_plain(config.tokenizers[name]) for name in names)
    keys = "type", "sample_rate", "channels"
    if made["type"] != "dmel" or any(given.get(key) != made[key] for key in keys):
        raise UserError(
            f"copy_voice copies mel channels from tokenizers.{names[0]} to tokenizers.{names[1]}. "
            "Give both the type dmel, and the same `sample_rate` and `channels`."
        )


def _check_instruction(task: Task, config: Config) -> None:
    if not family_of(config.model).layout_class.takes_instructions:
        raise UserError(f"a {config.model.family} model reads no instruction. Remove it.")
    if task.aligned or task.paced:
        raise UserError("a task that is aligned or paced takes no instruction. Remove it.")


def _check_metrics(metrics: tuple[str, ...], family: str) -> None:
    """Some are measured on the model itself, which not every family can do."""
    for metric, table in reference_tables(metrics).items():
        able = [name for name in FAMILIES if table in FAMILIES[name].measures]
        if family not in able:
            raise UserError(
                f"the metric {metric} needs model.family to be {' or '.join(able)}, and it is "
                f"{family}. Remove the metric, or choose another task or family."
            )


def _part(segment: SegmentConfig, role: str, config: Config) -> Part:
    modality = modality_of(segment.file)
    speaks = modality == "audio" and role == ASSISTANT
    default = "audio_output" if speaks and "audio_output" in config.tokenizers else modality
    name = segment.tokenizer or default
    if name not in config.tokenizers:
        raise UserError(f"there is no tokenizer {name!r}. {suggest(name, config.tokenizers)}")
    tokenizer = config.tokenizers[name]
    if modality != tokenizer.MODALITY:
        raise UserError(
            f"{segment.file} holds {modality}, but tokenizers.{name} is for {tokenizer.MODALITY}."
        )
    if speaks and not tokenizer.CAN_DECODE:
        raise UserError(_cannot_speak(name))
    return Part(segment.file, modality, name, role)


def _cannot_speak(name: str) -> str:
    return (
        f"tokenizers.{name} cannot decode back to sound. Add `tokenizers.audio_output`, "
        "such as {type: residual_mel}."
    )
