"""The utterances of a corpus for which a decoding has no result."""

from collections.abc import Container

from speechlm.formats.datadir.tables import LISTED_FILE, REJECTED_FILE, Rejection, read_rejections
from speechlm.stages.s7_decode import Decoding


def unanswered(decoding: Decoding, answered: Container[str]) -> list[Rejection]:
    """Sorted, each with its first fault: that of the data, or else that of the decoding."""
    lists = decoding.directory / LISTED_FILE, decoding.checked / REJECTED_FILE
    faults = {row.id: row for path in lists for row in read_rejections(path)}
    return [row for row in sorted(faults.values()) if row.id not in answered]
