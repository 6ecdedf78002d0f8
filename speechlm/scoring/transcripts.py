"""Files of references or hypotheses: Kaldi's `id words`, sclite's `words (id)`, or bare lines."""

import re
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from speechlm.errors import UserError
from speechlm.formats.datadir.plain_text import fault_of, may_be_word, most
from speechlm.formats.datadir.tables import conflict_reason, warn_of_repeats
from speechlm.formats.listing import AUDIO_SUFFIXES
from speechlm.formats.readers.model_tags import is_tagged
from speechlm.scoring.markup import has_markup, has_matching_braces
from speechlm.text_files import read_lines, read_raw_lines

FORMATS = ("kaldi", "trn", "lines")

_LINES_TO_TELL_BY = 1000
_TRN_COMMENTS = (";;", "**")
# Sphinx decoders put a score after the id.
_TRN_ID = re.compile(r"\(\s*([^\s()]+)(?:\s+-?\d+)?\s*\)")
_NUMBERED = re.compile(r"\S*\d")  # The first word holds a digit, as most ids do.
_JSON = re.compile(r'[\[{]\s*($|["{])')
_TIMED = re.compile(r"(\S+\s+){2,3}\d+\.\d+\s+\d+\.\d+\s")
_CSV = re.compile(r'"[^\s"]+"(\s|$)|[^\s,;|]*[,;|]')
_QUOTED_CELL = re.compile(r'\S+\t"[^"]*(""[^"]*)+"')
_SIGN = re.compile(r"\S+\s+[-|:=\u2013\u2014](\s|$)")
_CUE = re.compile(r"\[?\d[\d:.,]+ --> \d")
_END_TOKENS = "<sos/eos>", "<eos>", "</s>", "<pad>", "<|endoftext|>", "<|im_end|>"
_TABS = re.compile(r"\t+")
_HEADER = re.compile(
    r"(?i)(id|key|path|file(name)?|utt(erance)?(_?id)?)\s+"
    r"(text|sentence|words|transcript(ion)?|ref(erence)?|hyp(othesis)?|prediction)"
)


class Transcripts(NamedTuple):
    texts: dict[str, str]
    format: str
    may_lack_ids: bool = False
    """Its ids may be the first words of sentences."""

    def speakers(self) -> dict[str, str]:
        """sclite's convention: the speaker is the id up to its first `-` or `_`."""
        if self.format != "trn":
            return {}
        spellings: dict[str, str] = {}  # S1 and s1 are one speaker.
        names = ((key, key.partition("-")[0].partition("_")[0]) for key in self.texts)
        return {key: spellings.setdefault(name.lower(), name) for key, name in names}

    def is_marked(self) -> bool:
        return self.format == "trn" and any(map(has_markup, self.texts.values()))


def _split_trn(line: str) -> tuple[str, str] | None:
    match = _TRN_ID.fullmatch(line, max(line.rfind("("), 0))
    return (match[1], line[: match.start()].rstrip()) if match else None


def _split_kaldi(line: str, has_paths: bool = False) -> tuple[str, str]:
    """A clip's path, as `speechlm transcribe` prints it before a tab, may hold spaces."""
    key, _, text = line.partition("\t")
    if has_paths and key.lower().endswith(AUDIO_SUFFIXES):
        return key, text.lstrip()
    key, *rest = line.split(None, 1)
    return key, "".join(rest)


def _has_paths(lines: Sequence[str]) -> bool:
    keys = (line.partition("\t")[0] for line in lines if "\t" in line)
    return most(key.lower().endswith(AUDIO_SUFFIXES) for key in keys)


def _may_lack_ids(lines: Sequence[str]) -> bool:
    return most("\t" not in line and may_be_word(_split_kaldi(line)[0]) for line in lines)


def _foreign_format(lines: Sequence[str]) -> str | None:
    """What the file is, if reading it as Kaldi text would give a score that means nothing."""
    if any(map(_CUE.match, lines)):
        return "subtitles, with times"
    if _JSON.match(lines[0]):
        return "JSON"
    if all(map(_TIMED.match, lines)):
        return "a CTM or STM file, with times"
    if all(map(_CSV.match, lines)):
        return "a spreadsheet's CSV"
    if all(map(_SIGN.match, lines)):
        return "a table, with a sign after each id that would count as a word"
    if any(map(_QUOTED_CELL.fullmatch, lines)):
        return "a spreadsheet's TSV, with doubled quotation marks"
    # Tabs between all the words are harmless, and show in lines of unequal numbers of them.
    wide = [line for line in lines if len(_TABS.findall(line)) > 1]
    is_regular = len(lines) > 1 and len({line.count("\t") for line in lines}) == 1
    if 2 * len(wide) > len(lines) and (is_regular or any(" " in line for line in wide)):
        return "a table of more than two columns"
    has_paths = _has_paths(lines)
    texts = [_split_kaldi(line, has_paths)[1] for line in lines]
    if fault := fault_of(texts):
        return f"a table with {fault[0]}"
    if most(is_tagged(text) or text.endswith(_END_TOKENS) for text in texts):
        return "a model's targets, with tags that would count as words"
    return None


def _format_of(path: Path, lines: Sequence[str]) -> str:
    """trn if most lines end in `(id)`, unless that may be a word of Kaldi text, as `(laughs)`."""
    lines = [line for line in lines if not line.startswith(_TRN_COMMENTS)]
    if not lines:
        return "trn"  # It is empty, or holds only comments.
    ids = [entry[0] for entry in map(_split_trn, lines) if entry]
    may_be_words = all(map(_NUMBERED.match, lines)) and not all(map(_NUMBERED.match, ids))
    if 2 * len(ids) > len(lines) and not may_be_words:
        return "trn"
    if may_be_words and len(set(ids)) == len(set(lines)):
        raise UserError(
            f"{path} could be Kaldi text or trn: either end of {lines[0]!r:.80} could be its id. "
            "Say which with --format kaldi or --format trn."
        )
    if name := _foreign_format(lines):
        raise UserError(
            f"{path} looks like {name}. Give one utterance on each line, as `id words` (Kaldi), "
            "`words (id)` (trn) or its words alone (lines); if it is one of these, say so with "
            "--format."
        )
    return "kaldi"


def _parse_trn(path: Path, number: int, line: str) -> tuple[str, str]:
    if (entry := _split_trn(line)) is None:
        raise UserError(
            f"{path}:{number}: the line does not end in `(id)`, as every line of a trn file "
            "must. Add the id or, if the file is Kaldi text, pass --format kaldi."
        )
    if ("{" in entry[1] or "}" in entry[1]) and not has_matching_braces(entry[1]):
        raise UserError(
            f"{path}:{number}: its braces do not match. Write an alternation as `{{ a / b }}`, "
            "or use Kaldi text (`id words`), where a brace is ordinary text."
        )
    return entry


def read_transcripts(path: Path, file_format: str | None = None) -> Transcripts:
    """Read either format; without `file_format`, the content tells which it is."""
    # One pass only, so that the path may be a pipe.
    lines = read_lines(path)
    head = list(islice(lines, _LINES_TO_TELL_BY))
    if head and _HEADER.fullmatch(head[0][1]):
        del head[0]
    first = [line for _, line in head]
    found = file_format or _format_of(path, first)
    may_lack_ids = not file_format and found == "kaldi" and _may_lack_ids(first)
    has_paths = _has_paths(first)
    texts: dict[str, str] = {}
    numbers, repeats = [], []
    for number, line in chain(head, lines):
        if found == "kaldi":
            utt_id, text = _split_kaldi(line, has_paths)
        elif line.startswith(_TRN_COMMENTS):
            continue
        else:
            utt_id, text = _parse_trn(path, number, line)
        if utt_id not in texts:
            texts[utt_id] = text
            numbers.append(number)
        elif texts[utt_id].split() == text.split():
            repeats.append((utt_id, f"{path}:{number}"))
        elif may_lack_ids:
            raise _no_ids(path, utt_id)
        else:
            earlier = f"{path}:{numbers[list(texts).index(utt_id)]}"
            raise UserError(
                f"{conflict_reason(utt_id, earlier, number)}. Every line needs an id of its own, "
                "as in `id words` or `words (id)`; rename or delete one of the two. "
                f"The file was read as {found}; --format chooses."
            )
    if repeats:
        warn_of_repeats(*repeats[0], len(repeats))
    if not texts:
        raise UserError(f"{path} holds no utterance. Each line must be `id words` or `words (id)`.")
    return Transcripts(texts, found, may_lack_ids)


def _no_ids(path: Path, word: str) -> UserError:
    return UserError(
        f"{path} seems to have no ids: a line's first word, such as {word[:60]!r}, would be taken "
        "for one. To score each line against the same line of the other file, pass --format "
        "lines; if they are ids, pass --format kaldi."
    )


def _read_in_step(paths: Sequence[Path]) -> list[Transcripts]:
    """A line's number is its id, so a blank line counts, unless only blank ones follow in both."""
    sides = [[line.strip() for _, line in read_raw_lines(path)] for path in paths]
    count = max((n for side in sides for n, line in enumerate(side, 1) if line), default=0)
    if not count or any(len(side) < count for side in sides):
        raise UserError(
            f"{paths[0]} has {len(sides[0])} line(s) and {paths[1]} has {len(sides[1])}. With "
            "--format lines, each needs one line for each utterance, in the same order; an empty "
            "hypothesis is a blank line, and a whole recording's text is one line."
        )
    return [
        Transcripts({str(n): line for n, line in enumerate(side[:count], 1)}, "lines")
        for side in sides
    ]


def read_both(references: Path, hypotheses: Path, file_format: str | None) -> list[Transcripts]:
    if file_format == "lines":
        return _read_in_step((references, hypotheses))
    sides = [read_transcripts(path, file_format) for path in (references, hypotheses)]
    # Ids that are plain words are ids all the same if the other file surely has them.
    if all(side.may_lack_ids for side in sides):
        raise _no_ids(references, next(iter(sides[0].texts)))
    return sides
