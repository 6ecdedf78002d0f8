"""`run.sh --dry_run true`: what each stage would do and need. It loads no weights."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import torch

from speechlm.config import TrainConfig
from speechlm.config.schema import BadSetting
from speechlm.errors import UserError
from speechlm.models.folder import HEADER, ModelFolder, is_foreign
from speechlm.nn.network import Network
from speechlm.nn.precision import settled_precision
from speechlm.stages import s1_prepare, s8_score
from speechlm.stages.common import experiment, pipeline
from speechlm.stages.common.pipeline import STAGES, TRAIN
from speechlm.stages.common.run import Run
from speechlm.stages.dry_run import model
from speechlm.stages.dry_run.tokens import Tokens, hour_bytes
from speechlm.stages.s1_prepare.sources import sources_of
from speechlm.storage import read_json
from speechlm.tokenizers import pretrained
from speechlm.train.checkpoints import Checkpoints
from speechlm.train.optimization import last_epoch

Lines = Iterator[str]


def show_bytes(count: float) -> str:
    for unit, size in ("GB", 1e9), ("MB", 1e6):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count / 1e3:.1f} kB"


class DryRun:
    """Each stage has a method of its name, which gives its lines."""

    def __init__(self, run: Run, start: int) -> None:
        self._run, self._start, self._workspace = run, start, run.workspace()
        self._done = pipeline.up_to_date_until(run, start)
        self._tokens = Tokens(self._workspace, self._done)
        self._disk: dict[str, float] = {}

    def report(self) -> list[str]:
        """Raises what would stop the run, as far as that can be told yet."""
        run, lines, needed = self._run, [], 0.0
        changes = self._workspace.changes if run.last_stage >= TRAIN else []
        # Only stage 2 tells whether the data has changed.
        if any(self._tokens.has_data or not one.startswith("data/") for one in changes):
            experiment.check_identity(self._workspace, run.experiment)
        for number in range(self._start, run.last_stage + 1):
            name, status = STAGES[number - 1], self._status(number)
            lines.append(f"Stage {number} ({name}): {status}")
            lines += [f"  {line}" for line in getattr(self, name)()]
            needed += self._disk.get(name, 0) * (status == "would run")
        existing = next(folder for folder in (run.workdir, *run.workdir.parents) if folder.exists())
        free = shutil.disk_usage(existing).free
        total = f"Disk: about {show_bytes(needed)} more, of {show_bytes(free)} free in {existing}."
        if not self._tokens.has_data:
            total += " That is without the data and its tokens, which stage 2 has yet to count."
        return [*lines, total, "This was a dry run: nothing has been written."]

    def _status(self, number: int) -> str:
        if number <= self._done:
            return "up to date"
        if number == self._done + 1:
            pipeline.module(number).problem(self._run)  # It may refuse.
            return "would run"
        with suppress(UserError, OSError, KeyError):  # What it reads is not there yet.
            if pipeline.module(number).problem(self._run) is None:
                return "up to date, unless an earlier stage changes what it reads"
        return "would run"

    def _writes(self, stage: str, count: float) -> str:
        self._disk[stage] = count
        return show_bytes(count)

    @cached_property
    def _network(self) -> Network:
        return model.weightless_network(self._run.config, self._tokens.vocabulary())

    def prepare(self) -> Lines:
        for source in sources_of(self._run) if self._done < 1 else ():
            if not s1_prepare.is_current(source):
                corpus = source.existing_corpus() or "its own corpus, which it may download"
                yield f"{source.name}: local/data.sh reads {corpus}".removeprefix(": ")

    def validate(self) -> Lines:
        for name in self._workspace.sets:
            if not self._tokens.has_data:
                yield f"{name}: not counted yet"
                continue
            hours = self._tokens.seconds(name, "wav.scp") / 3600
            utterances = self._workspace.set_stamp(name)["ids"]
            yield f"{name}: {utterances:,} utterances, {hours:.2f} hours"

    def train_tokenizers(self) -> Lines:
        for name, forecast in self._tokens.forecasts.items():
            line = f"{name}: {self._run.config.tokenizers[name].type}"
            if forecast is None:
                yield f"{line}, of a size that only this stage tells; it is left out below"
                continue
            space = forecast.space
            kind = "features" if space.continuous else f"x {space.codebook_size:,} tokens"
            rate = f", {space.frame_rate:g} frames a second" if space.frame_rate else ""
            yield f"{line}, {space.streams} {kind}{rate}"
        if copies := self._tokens.copied_bytes():
            yield f"disk: {self._writes('train_tokenizers', copies)} for copies of their networks"

    def tokenize(self) -> Lines:
        for name, space in self._tokens.spaces.items():
            if space.frame_rate:
                yield f"{name}: {show_bytes(hour_bytes(space))} for each hour of audio"
        if self._tokens.has_data:
            size = self._writes("tokenize", self._tokens.store_bytes())
            yield f"disk: about {size}, or less where silence is trimmed"

    def _tuned(self) -> TrainConfig:
        """With what the ranks would make of `auto`, on a GPU that has bf16 or on a CPU."""
        run, train = self._run, self._run.config.train
        on_cpu = run.stays_on_cpu or not (run.ngpu or torch.accelerator.is_available())
        precision = settled_precision(self._network, train.precision, has_bf16=not on_cpu)
        if train.precision == "auto":
            checkpoints = Checkpoints(run.experiment / "checkpoints")
            with suppress(IndexError, UserError, OSError):  # It has no whole checkpoint.
                precision = checkpoints.read_state(checkpoints.steps()[-1]).precision
        tokens = train.first_micro_batch_tokens(run.world_size, on_cpu)
        return replace(train, precision=precision, micro_batch_tokens=tokens)

    def train(self) -> Lines:
        run, train, network = self._run, self._tuned(), self._network
        total, trainable = model.count(network.parameters())
        about = "about " * (self._done < 3)  # The data decides how many tokens there are.
        yield f"parameters: {about}{total:,}, of which {trainable:,} train"
        limits = {"steps": train.max_steps, "epochs": last_epoch(train)}
        length = " or ".join(f"{n:,} {unit}" for unit, n in limits.items() if n is not None)
        yield f"length: at most {length}, with {train.tokens_per_step:,} positions a step"
        ranks = run.world_size
        yield (
            f"ranks: {ranks}, with {train.precision}, ZeRO-{train.zero_stage} and "
            f"{train.pipeline_stages} pipeline stage(s)"
        )
        state = show_bytes(model.state_bytes(network, train, ranks))
        yield f"memory a rank: {state} for weights, gradients and Adam's state"
        share = train.tokens_per_step * train.pipeline_stages // ranks
        positions = min(int(train.micro_batch_tokens), share)
        activations = show_bytes(positions * model.activation_bytes(network, train))
        yield f"  and roughly {activations} for a micro-batch of {positions:,} positions"
        one, kept = model.checkpoint_bytes(network), train.keep_best + train.keep_last + 1
        size = self._writes("train", kept * one)
        yield f"disk: up to {size}, for {kept} checkpoints of {show_bytes(one)}"

    def _model_bytes(self) -> int:
        return model.export_bytes(self._network) + self._tokens.copied_bytes()

    def export(self) -> Lines:
        size = self._writes("export", self._model_bytes())
        yield f"disk: {size} in {self._run.experiment / 'model'}"

    def decode(self) -> Lines:
        for use in self._workspace.test:
            yield use.name + ": writes a WAV file for each utterance" * use.task.speaks

    def score(self) -> Lines:
        for use in self._workspace.test:
            yield f"{use.name}: {', '.join(use.task.metrics)}"
        if not any(use.task.speaks for use in self._workspace.test):
            return
        settings = s8_score.score_settings(self._run)
        if voices := settings.speaker_model:
            from transformers.models.auto import modeling_auto

            with pretrained.loading_source(voices, ("score", "speaker_model")):
                kinds = modeling_auto.MODEL_FOR_AUDIO_XVECTOR_MAPPING_NAMES
                pretrained.source_config(voices, kinds)
            yield f"speaker model: {voices}"
        if judge := settings.judge:
            with pretrained.loading_source(judge, ("score", "judge")):
                if is_foreign(judge):
                    pretrained.source_config(judge, ["whisper"])
                else:  # The export of a Whisper has transformers' header too.
                    header = read_json(ModelFolder.open(Path(judge)).directory / HEADER)
                    if header.get("model_type") != "whisper":
                        raise BadSetting(("model",), f"is {judge}, which is no Whisper. Name one.")
            yield f"judge: {judge}"

    def pack(self) -> Lines:
        yield f"disk: up to {self._writes('pack', self._model_bytes())}"
