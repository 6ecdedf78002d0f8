"""Stage 3: train each tokenizer on the training sets."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from speechlm.config import to_plain
from speechlm.config.tokenizers import TokenizerConfig
from speechlm.formats.audio import write_wav
from speechlm.formats.datadir.sorted_table import SortedTable
from speechlm.registry import TOKENIZERS
from speechlm.sequence.task import TURN_TABLES
from speechlm.stages.common.run import Run
from speechlm.stages.common.stamps import STAMP, read_stamp
from speechlm.stages.common.workspace import Workspace, old_settings
from speechlm.storage import damage, digest, file_digest, seal, staged_dir, write_json
from speechlm.tokenizers.base import AudioTokenizer
from speechlm.tokenizers.folder import HEADER, train_tokenizer
from speechlm.tokenizers.shuffled_clips import shuffled_clips

logger = logging.getLogger(__name__)

SAMPLES = "samples"
SAMPLE_CLIPS = 3


def _files(folder: Path) -> list[str]:
    """Those that decide what a tokenizer does, beside its settings."""
    paths = (path.relative_to(folder) for path in sorted(folder.rglob("*")) if path.is_file())
    return [str(path) for path in paths if path.parts[0] not in (HEADER, STAMP, SAMPLES)]


def _old_digest(config: TokenizerConfig, folder: Path) -> str:
    """That of format version 1, which passed over transformers' own tokenizer.json too."""
    names = (name for name in _files(folder) if Path(name).name != HEADER)
    return digest([old_settings(config), *(file_digest(folder / name) for name in names)])


def _is_whole(workspace: Workspace, name: str) -> bool:
    folder = workspace.tokenizer_dir(name)
    stamp = read_stamp(folder)
    if "files" in stamp:
        return damage(folder, stamp["files"]) is None
    content = _old_digest(workspace.config.tokenizers[name], folder)
    return stamp.get("digest") == content and bool(read_stamp(folder, HEADER))


def _missing(workspace: Workspace) -> list[str]:
    return [name for name in workspace.tokenizer_sources if not _is_whole(workspace, name)]


def problem(run: Run) -> str | None:
    for name in _missing(run.workspace()):
        return f"there is no whole {name} tokenizer for this training data and these settings"
    return None


def execute(run: Run) -> None:
    workspace = run.workspace()
    for name in _missing(workspace):
        _train(workspace, name)


def _left_out(workspace: Workspace, set_name: str, table: str) -> set[str]:
    """As that table's keys."""
    ids = workspace.left_out_of(set_name, table)
    if ids and table in TURN_TABLES.values():
        turns = SortedTable(workspace.set_dir(set_name, testing=False) / table)
        return {key for key, _ in turns.rows() if key.rpartition("#")[0] in ids}
    return ids


def _train(workspace: Workspace, name: str) -> None:
    config, directory = workspace.config.tokenizers[name], workspace.tokenizer_dir(name)
    tables = [
        (workspace.set_dir(one, testing=False), table, _left_out(workspace, one, table))
        for one, table in workspace.tokenizer_sources[name]
    ]

    first: list[np.ndarray] = []  # For the samples, so that no recording is decoded again.

    def clips(sample_rate: int) -> Iterator[np.ndarray]:
        label = f"reading audio for {name}, at most"
        for clip in shuffled_clips([*tables], sample_rate, label, workspace.root):
            if len(first) < SAMPLE_CLIPS:
                first.append(clip)
            yield clip

    texts = (
        workspace.as_learnt(table, key, text)
        for folder, table, left_out in tables
        for key, text in SortedTable(folder / table).rows()
        if text and key not in left_out
    )
    instructions = workspace.instructions_for(name)
    with staged_dir(directory) as partial:
        data = clips if config.MODALITY == "audio" else itertools.chain(texts, instructions)
        tokenizer = train_tokenizer(
            name, config, data, partial, source=workspace.inherited_tokenizer(name)
        )
        stamp = {
            "digest": _digest(workspace, name, partial),
            "files": seal(partial, [HEADER, *_files(partial)]),
        }
        write_json(partial / STAMP, stamp)
        note = ""
        if tables and isinstance(tokenizer, AudioTokenizer) and config.CAN_DECODE:
            _write_samples(tokenizer, first or clips(tokenizer.sample_rate), partial / SAMPLES)
            note = f"; hear what they keep in {directory / SAMPLES}"
    space = tokenizer.space
    frame = "features" if space.continuous else f"x {space.codebook_size} tokens"
    logger.info(f"{name}: {config.type}, {space.streams} {frame}{note}")


def _digest(workspace: Workspace, name: str, folder: Path) -> str:
    """Of what the tokenizer does. One made again for an old experiment keeps its old hash."""
    config, kept = workspace.config.tokenizers[name], workspace.kept
    if kept and kept.tokenizers.get(name) == (old := _old_digest(config, folder)):
        return old
    content = [file_digest(folder / name) for name in _files(folder)]
    if code := TOKENIZERS[config.type].code_digest():
        content.append(code)
    # Its files tell which model it is; the path to that may change.
    return digest([to_plain(config) | {"model": None}, *content])


def _write_samples(tokenizer: AudioTokenizer, clips: Iterable[np.ndarray], folder: Path) -> None:
    for number, clip in enumerate(itertools.islice(clips, SAMPLE_CLIPS), 1):
        rebuilt = tokenizer.decode(tokenizer.encode(clip))
        write_wav(folder / f"{number}_original.wav", clip, tokenizer.sample_rate)
        write_wav(folder / f"{number}_resynthesized.wav", rebuilt, tokenizer.sample_rate)
