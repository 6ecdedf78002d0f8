"""Finding what a test set shares with the training set."""

from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from speechlm.formats.disk_table import DiskSet
from speechlm.formats.spool import Row, key_of, merged, ordered
from speechlm.formats.tables import REJECTED_FILE, read_rejections
from speechlm.text_files import read_lines

CLIPS_SUFFIX = ".clips"
"""Beside each cleaned audio table. A line is "id content-hash first-frame end-frame rate"."""


def overlap_warnings(train_output: Path, test_output: Path) -> list[str]:
    """Compare two folders that `validate_dir` wrote."""
    warnings = []
    if shared := ordered(_shared_audio(train_output, test_output)):
        count = sum(1 for _ in groupby(shared, key_of))
        example, _, train_key = min(shared)
        warnings.append(
            f"the audio of {count} test utterance(s) also occurs in training, such as "
            f"{example} (as {train_key}). Scores will be too good."
        )
    if speakers := _speakers(train_output) & _speakers(test_output):
        shown = ", ".join(name[:24] for name in islice(speakers, 5)) + ", ..." * (len(speakers) > 5)
        warnings.append(
            f"{len(speakers)} test speaker(s) also occur in training ({shown}). "
            "Scores will not show how the model does on new voices."
        )
    return warnings


def _clips(output: Path, is_test: bool) -> Iterator[Row]:
    paths = sorted(output.glob("*.scp" + CLIPS_SUFFIX))
    for place, line in enumerate(line for path in paths for _, line in read_lines(path)):
        key, content, first, last, _rate = line.split()
        yield content, is_test, place, key, int(first), int(last)


def _shared_audio(train_output: Path, test_output: Path) -> Iterator[tuple[str, int, str]]:
    """Each shared test clip's id, with the place and id of the first training clip like it."""
    clips = merged([ordered(_clips(test_output, True)), ordered(_clips(train_output, False))])
    for _, of_one_recording in groupby(clips, key_of):
        unmatched: list[tuple[str, int, int]] = []
        for _, is_test, place, key, first, last in of_one_recording:
            if is_test:
                unmatched.append((key, first, last))
            elif found := {clip for clip in unmatched if _overlap(*clip[1:], first, last)}:
                yield from ((clip[0], place, key) for clip in found)
                unmatched = [clip for clip in unmatched if clip not in found]


def _overlap(first: int, last: int, other_first: int, other_last: int) -> bool:
    # Neighbouring segments of one recording often share a little padding.
    common = min(last, other_last) - max(first, other_first)
    return 2 * common >= min(last - first, other_last - other_first)


def _speakers(output: Path) -> DiskSet:
    if not (output / "utt2spk").exists():
        return DiskSet.of(())
    unused = {rejection.id for rejection in read_rejections(output / REJECTED_FILE)}
    pairs = (line.split(None, 1) for _, line in read_lines(output / "utt2spk"))
    # Kaldi writes the utterance's own id where the speaker is unknown.
    return DiskSet.of(speaker for key, speaker in pairs if speaker != key and key not in unused)
