"""From the tokens in dump/ to what the trainer is given."""

import logging
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from speechlm.config import Config
from speechlm.config.model import family_of
from speechlm.data.dataset import Dataset, TrainingData
from speechlm.data.examples import ExampleSet, write_examples
from speechlm.data.mixing import passes
from speechlm.errors import UserError
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.formats.datadir.tables import REJECTED_FILE, commonest_reason, write_rejections
from speechlm.sequence.builder import Segment
from speechlm.sequence.pace import fit_aligner, fit_pace
from speechlm.sequence.prompts import Prompts
from speechlm.sequence.task import ASSISTANT, TURNS_TABLE, Part, resolve_task
from speechlm.sequence.vocabulary import Pace, Vocabulary
from speechlm.stages.common.uses import Use
from speechlm.stages.common.workspace import Workspace
from speechlm.storage import digest, locked, staged_dir
from speechlm.tokenizers.base import TURN_END, TokenSpace
from speechlm.tokenizers.folder import load_tokenizer, read_code_vectors, read_space
from speechlm.tokenizers.token_store import TokenStore
from speechlm.tokenizers.token_store.checksums import matches_checksums, write_checksums

logger = logging.getLogger(__name__)

PACE_EXAMPLES = 5000


def open_examples(workspace: Workspace, use: Use) -> ExampleSet:
    left_out = workspace.left_out(use) if use in workspace.train else set()
    if not use.task.is_dialogue:
        use = use._replace(task=replace(use.task, parts=tuple(workspace.parts(use))))
    all_stores = (workspace.stores(use, speed=speed) for speed in use.speeds)
    examples = ExampleSet(use.task, {_index(workspace, use, s, left_out): s for s in all_stores})
    if len(examples) == 0:
        rejected = examples.left_out()
        reason = commonest_reason(rejected) if rejected else "See what stage 2 listed."
        raise UserError(f"{use.name} has no usable example. {reason}")
    return examples


@lru_cache(1)
def _spaces(workspace: Workspace) -> dict[str, TokenSpace]:
    return {name: read_space(workspace.tokenizer_dir(name)) for name in workspace.tokenizer_sources}


@lru_cache(1)
def _templated(workspace: Workspace) -> list[str]:
    """The tasks in which the model is given something, and only writes its own text."""
    config = workspace.config
    native = _spaces(workspace).get(config.native_tokenizer or "")
    if native is None or TURN_END not in native.specials:
        return []
    names = []
    for task in (resolve_task(name, config) for name in config.tasks):
        if task.is_dialogue:
            uses = (use for use in workspace.train if use.task.name == task.name)
            parts = (part for use in uses for part in workspace.parts(use))
            fits = all(part.tokenizer == "text" for part in parts if part.role == ASSISTANT)
        else:
            is_asked = bool(task.conditions or task.instructions)
            fits = is_asked and [part.tokenizer for part in task.targets] == ["text"]
        names += [task.name] * fits
    return names


@lru_cache(1)
def _prompts(workspace: Workspace) -> Prompts | None:
    tasks = [resolve_task(name, workspace.config) for name in workspace.config.tasks]
    if not ((templated := _templated(workspace)) or any(task.instructions for task in tasks)):
        return None
    return Prompts(tasks, load_tokenizer(workspace.tokenizer_dir("text")), templated)


def _index(
    workspace: Workspace, use: Use, stores: dict[Part, TokenStore], left_out: set[str]
) -> Path:
    """It is quick to make, so whichever rank first needs it does."""
    model, tokens = workspace.config.model, [store.directory.name for store in stores.values()]
    inputs = use.task.parts, tokens, workspace.input_digests(use)
    spaces = _spaces(workspace)
    limits = {part: spaces[part.tokenizer].max_frames for part in stores}
    native = spaces.get(workspace.config.native_tokenizer or "")
    model = replace(model, max_length=family_of(model).context_length(native))
    # A store that is made again may hold utterances that a passing fault once kept out of it.
    sizes = [len(store.ids) for store in stores.values()]
    facts: list = [*inputs, sizes, sorted(left_out), model.stream_pattern, model.max_length]
    is_templated = use.task.name in _templated(workspace)
    if is_prompted := is_templated or use.task.instructions:
        facts += [is_templated, use.task.instructions, workspace.tokenizer_digests()["text"]]
    key = digest(facts)
    directory = workspace.dump / "examples" / use.set_name / f"{use.task.name}-{key}"
    if not matches_checksums(directory):
        with locked(directory.with_name(".lock")):
            if not matches_checksums(directory, update=True):
                table = workspace.set_dir(use.set_name, testing=False) / TURNS_TABLE
                turns = SortedTable(table) if use.task.is_dialogue else None
                prompts = _prompts(workspace) if is_prompted else None
                measure = partial(prompts.length, use.task.name) if prompts else None
                with staged_dir(directory) as new:
                    write_examples(new, use.task, stores, turns, model, limits, left_out, measure)
                write_checksums(directory, [path.name for path in directory.iterdir()])
    return directory


def training_data(workspace: Workspace) -> TrainingData:
    config = workspace.config
    sets = {use: open_examples(workspace, use) for use in workspace.train}
    train = [
        Dataset(u.name, examples, _weight(u, sets, config), u.entry.loss_weight, u.entry.augment)
        for u, examples in sets.items()
    ]
    valid = [
        Dataset(use.name, open_examples(workspace, use), loss_weight=use.entry.loss_weight)
        for use in workspace.valid
    ]
    spaces = _spaces(workspace)
    predicted = {name for dataset in train + valid for name in dataset.examples.length_ratios}
    targets = [part for name in config.tasks for part in resolve_task(name, config).targets]
    if not train:
        predicted = {part.tokenizer for part in targets}
    # What a model finds out by itself, as Whisper does the language, has no head of its own.
    predicted -= {part.tokenizer for part in targets if workspace.family.can_omit(part)}
    for name, weights in config.train.stream_weights.items():
        if name in predicted and len(weights) != spaces[name].streams:
            streams = ", ".join(f"{spaces[name].streams} for {name}" for name in sorted(predicted))
            raise UserError(
                f"train.stream_weights.{name} has {len(weights)} weight(s). "
                f"Give one for each stream of a tokenizer that is predicted: {streams}."
            )
    unpaced = build_vocabulary(config, spaces, predicted, {})
    vectors = {name: read_code_vectors(workspace.tokenizer_dir(name)) for name in spaces}
    paces, aligners = {}, {}
    for name in sorted({use.task.name for use in workspace.train if use.task.paced}):
        paces[name] = fit_pace(unpaced, sample := _sample(name, train))
        if config.tasks[name].forced_alignment:
            codes = vectors[sample[0][-1].tokenizer]
            aligners[name], paces[name] = fit_aligner(unpaced, paces[name], sample, codes)
    vocabulary = build_vocabulary(config, spaces, predicted, paces)
    vocabulary.templated, vocabulary.prompts = sorted(_templated(workspace)), _prompts(workspace)
    vocabulary.aligners = aligners
    return TrainingData(
        vocabulary, train, valid, {n: v for n, v in vectors.items() if v is not None}
    )


def _weight(use: Use, sets: dict[Use, ExampleSet], config: Config) -> float:
    """The corpora share each entry of the mix among them."""
    if use.corpus is None:
        return use.entry.weight
    data, by_examples = config.data, config.data.share_of == "examples"
    sizes = {
        other.corpus: len(examples) if by_examples else int(examples.lengths.sum(dtype=np.int64))
        for other, examples in sets.items()
        if other.corpus and other.entry is use.entry
    }
    shares = {name: corpus.share for name, corpus in data.corpora.items()}
    return use.entry.weight * passes(sizes, shares, data.temperature)[use.corpus]


def build_vocabulary(
    config: Config, spaces: dict[str, TokenSpace], predicted: set[str], paces: dict[str, Pace]
) -> Vocabulary:
    aligned = [name for name, task in config.tasks.items() if task.aligned]
    native = config.native_tokenizer if config.native_tokenizer in spaces else None
    pattern = config.model.stream_pattern
    tasks = [resolve_task(name, config) for name, t in config.tasks.items() if not t.autoregressive]
    direct = {task.name: task.targets[-1].tokenizer for task in tasks}
    voices = {t.name: t.clips[0].tokenizer for t in tasks if config.tasks[t.name].copy_voice}
    return Vocabulary(
        config.tasks, spaces, predicted, pattern, aligned, native, paces, (), direct, voices
    )


def _sample(task: str, train: list[Dataset]) -> list[list[Segment]]:
    sets = [one.examples for one in train if one.examples.task.name == task]
    strides = ((one, -(-len(one) // PACE_EXAMPLES)) for one in sets)
    return [one.segments(n) for one, stride in strides for n in range(0, len(one), stride)]


def tell_of_mix(data: TrainingData) -> None:
    if len(data.train) < 2:
        return
    examples = np.array([one.weight * len(one.examples) for one in data.train])
    positions = examples * [one.examples.lengths.mean() for one in data.train]
    shares = examples / examples.sum(), positions / positions.sum()
    for one, of_examples, of_positions in zip(data.train, *shares, strict=True):
        logger.info(
            f"{one.name}: {one.weight:.3g} pass(es) an epoch, {of_examples:.1%} of the examples "
            f"and {of_positions:.1%} of the positions"
        )


def tell_of_unused_weights(config: Config, data: TrainingData) -> None:
    """No error, since a recipe's config may be run with fewer of its tasks."""
    for name in sorted(config.train.stream_weights.keys() - data.vocabulary.predicted):
        logger.warning(
            f"train.stream_weights.{name} has no effect, since no task predicts its tokens. "
            f"Those of {', '.join(sorted(data.vocabulary.predicted))} are predicted."
        )


def list_left_out(data: TrainingData, experiment: Path) -> None:
    """In place of what an earlier start listed, whose data and settings may have been others."""
    rejected = {
        item._replace(file=f"{dataset.name} {item.file}")
        for dataset in data.train + data.valid
        for item in dataset.examples.left_out()
    }
    (path := experiment / REJECTED_FILE).unlink(missing_ok=True)
    if rejected:
        write_rejections(path, sorted(rejected))
        logger.warning(f"{len(rejected)} example(s) are left out; see {path}")
