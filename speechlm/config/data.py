"""The `data:` and `tasks:` sections."""

import re
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from speechlm.config.schema import BadSetting, KeyPath, setting

# Not Whisper's: a second pass changes its English ("o five", "05", "5"), so scoring would fault
# a model for writing just what it was taught.
Normalizer = Literal["none", "lower", "basic"]
"""Each hides more differences than the one before it."""
# Three shares of 0.33 are meant to be all.
SHARE_TOLERANCE = 0.011
# In an instruction, the place of the conditions.
INPUT_MARK = "<input>"


def set_prefix(corpus: str) -> str:
    """What the folders of a corpus in `data.corpora` begin with."""
    return f"{corpus}_"


def _check_name(name: str, path: KeyPath) -> None:
    if not re.fullmatch(r"\w[\w.+@-]*", name):
        raise BadSetting(path, f"is {name!r}; it names a folder, so use letters, digits, _ and -.")


def _check_set_names(section: "MixEntry | CorpusConfig | DataConfig") -> None:
    names = [("train_set", section.train_set), ("valid_set", section.valid_set)]
    for key, name in names + [("test_sets", name) for name in section.test_sets or ()]:
        if name is not None:
            _check_name(name, (key,))


@dataclass(frozen=True, kw_only=True)
class SegmentConfig:
    """One condition or target of a task. A plain file name stands for `{file: NAME}`."""

    SHORTHAND: ClassVar[str] = "file"
    file: str
    """A table of the data directory. Its name tells whether it holds audio, text or labels."""
    tokenizer: str | None = None
    """A key of `tokenizers`. Unset: `text`, `label`, or `audio` (`audio_output` for targets)."""


@dataclass(frozen=True, kw_only=True)
class StreamingConfig:
    """The text is written while the audio comes, [a fixed time behind it](streaming.md)."""

    delay_seconds: float = setting(0.32, low=0, high=10)
    """From a word's end to its first token."""
    timing_model: str | None = None
    """Finds the words' times in a set that has no `utt2times`: a Whisper, or an export with CTC."""

    def delay_frames(self, frame_rate: float) -> int:
        return round(self.delay_seconds * frame_rate)


@dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What the model is given and what it must produce."""

    conditions: tuple[SegmentConfig, ...] = ()
    """What the model reads, in order."""
    targets: tuple[SegmentConfig, ...]
    """What it learns to produce, in order. The last one is scored."""
    instruction: tuple[str, ...] = setting((), sparse=True)
    """Text after the conditions, or around `<input>`. Of several, training draws one at random."""
    metrics: tuple[str, ...] = setting((), free=True)
    """What stage 8 reports; the first is the headline."""
    aligned: bool = False
    """The target audio is in step with the input audio: as long, and each frame sees its twin."""
    paced: bool = False
    """The target audio says the text condition, and each frame is told how far into it it is."""
    forced_alignment: bool = setting(False, was=False)
    """If `paced`: in training, find where each token is said, in place of estimating it."""
    autoregressive: bool = setting(True, sparse=True)
    """False, if `paced` or `aligned`: a frame of speech is not shown the frames before it."""
    copy_voice: bool = setting(False, sparse=True)
    """If not `autoregressive`: each dMel frame [copies from the prompt](tasks.md#a-new-voice)."""
    verbatim: bool | None = setting(None, sparse=True)
    """The audio says the text, so stage 2 checks that it could. Unset: as `metrics` suggests."""
    streaming: StreamingConfig | None = setting(None, sparse=True)  # noqa: RUF009
    prompt_share: float = setting(0.0, low=0, high=1, free=True)
    """In stage 7, the share of the reference that is given for the model to continue."""

    def __post_init__(self) -> None:
        if not self.targets:
            raise BadSetting(("targets",), "is empty; name at least one file, such as `text`.")
        for number, text in enumerate(self.instruction):
            if not text.strip() or text.count(INPUT_MARK) > 1:
                raise BadSetting(
                    ("instruction", number), f"must be text with at most one {INPUT_MARK}."
                )


@dataclass(frozen=True, kw_only=True)
class MixEntry:
    """One task on one corpus. A plain task name stands for `{task: NAME}`."""

    SHORTHAND: ClassVar[str] = "task"
    task: str
    """A built-in task, or a key of `tasks`."""
    weight: float = setting(1.0, low=0, high=10000)
    """Passes over the set in an epoch; a fraction is drawn anew each epoch. 0: only evaluate."""
    loss_weight: float = setting(1.0, low=1e-6)
    """Weight of each of its target tokens in the loss."""
    augment: bool = True
    """Apply the `augment` section to its input audio, and `span_mask` to its targets."""
    train_set: str | None = None
    """Unset: `data.train_set`."""
    valid_set: str | None = None
    """Unset: `data.valid_set`."""
    test_sets: tuple[str, ...] | None = setting(None, free=True)
    """Unset: `data.test_sets`."""

    def __post_init__(self) -> None:
        _check_name(self.task, ("task",))
        _check_set_names(self)


@dataclass(frozen=True, kw_only=True)
class CorpusConfig:
    """One of [several corpora](corpora.md). Its sets become data/NAME_train and so on."""

    path: str | None = setting(None, free=True)
    """What --corpus takes. Unset: --corpus; for another recipe, its db.sh variable or download."""
    recipe: str | None = setting(None, free=True)
    """Whose local/data.sh reads it: a name such as `an4`, or a folder. Unset: this recipe's."""
    options: str | None = setting(None, free=True)
    """For that script, as with --local_data_opts."""
    language: str | None = None
    """Written to its utt2lang."""
    share: float | None = setting(None, low=0, high=1)
    """Of what is trained on; 0: only evaluate. Unset: a part of the rest, by `temperature`."""
    train_set: str = "train"
    """As that script names it."""
    valid_set: str | None = "valid"
    """As that script names it. Unset: the corpus is not validated on."""
    test_sets: tuple[str, ...] = setting(("test",), free=True)
    """As that script names them."""

    def __post_init__(self) -> None:
        _check_set_names(self)


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """Which tasks are trained on which sets."""

    mix: tuple[MixEntry, ...] = (MixEntry(task="asr"),)
    """The tasks, each with its weight and, if they differ from those below, its sets."""
    corpora: dict[str, CorpusConfig] = field(default_factory=dict, metadata={"sparse": True})
    """By name. The sets `train`, `valid` and `test` then stand for those of each corpus."""
    temperature: float = setting(1.0, low=0.1, sparse=True)
    """A corpus's share follows its size to the power of 1 / this. Higher is more even."""
    share_of: Literal["examples", "positions"] = setting("examples", sparse=True)
    """What the shares and sizes of corpora count. Positions follow the audio's length."""
    normalizer: Normalizer | None = setting(None, sparse=True)  # noqa: RUF009
    """Applied to all text before any tokenizer. Unset: `none`, or that of `train.init_from`."""
    train_set: str = "train"
    """A folder under data/."""
    valid_set: str | None = "valid"
    """A folder under data/. Unset: only the entries of `mix` that name one are validated."""
    test_sets: tuple[str, ...] = setting(("test",), free=True)
    """Folders under data/."""
    more_test_sets: tuple[str, ...] = setting((), free=True)
    """Also scored by entries of `mix` that name their own, if they hold the task's tables."""
    workdir: str | None = setting(None, free=True)
    """Where `speechlm train` looks for dump/. run.sh sets it."""
    allow_commands: bool = setting(False, free=True)
    """Run the commands in a wav.scp, as `--allow_commands true` does. It is never recorded."""

    def __post_init__(self) -> None:
        if not any(entry.weight > 0 for entry in self.mix):
            raise BadSetting(("mix",), "needs at least one task with a weight above 0.")
        _check_set_names(self)
        for name in self.corpora:
            # In a dotted key, a number stands for an item of a list.
            if name.isdecimal() or not re.fullmatch(r"\w+", name):
                raise BadSetting(
                    ("corpora", name), "must be named by letters, digits and _, and by no number."
                )
            if shorter := [one for one in self.corpora if name.startswith(set_prefix(one))]:
                raise BadSetting(
                    ("corpora", name), f"could be taken for a set of {shorter[0]}. Rename it."
                )
        shares = [one.share for one in self.corpora.values() if one.share is not None]
        if len(shares) < len(self.corpora) and round(sum(shares), 9) >= 1:
            raise BadSetting(("corpora",), "leaves nothing for those with no `share`. Lower one.")
        if 0 < len(shares) == len(self.corpora) and abs(sum(shares) - 1) > SHARE_TOLERANCE:
            raise BadSetting(("corpora",), f"has shares that add up to {sum(shares):g}; make it 1.")

    def folders(self, *names: str | None) -> dict[str, str | None]:
        """Each with its corpus, where `train`, `valid` or `test` stands for those of all."""
        corpora, folders = sorted(self.corpora.items()), dict[str, str | None]()
        for name in filter(None, names):
            if not corpora or name not in ("train", "valid", "test"):
                folders[name] = None
            for corpus, own in corpora:
                train = [] if own.share == 0 else [own.train_set]
                roles: dict = {"train": train, "valid": [own.valid_set], "test": own.test_sets}
                folders |= {set_prefix(corpus) + one: corpus for one in roles.get(name, ()) if one}
        return folders
