"""Make Kaldi directories of Asterisk's telephone prompts in five languages.

train, valid and test hold every language, for recognition. train_to_en, valid_to_en and test_to_en
hold the other four with English as the text and their own words as src_text, for translation.
A prompt lies in the same set in every language. What is left out is listed in dropped.tsv in STORE.
"""

import logging
import re
import unicodedata
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from release import Language, find_languages

from speechlm.bin.cli import run
from speechlm.bin.data_script import data_script_parser, list_dropped, positive
from speechlm.errors import UserError
from speechlm.formats.datadir import write_data_dir
from speechlm.storage import digest
from speechlm.text_files import read_lines

logger = logging.getLogger("speechlm.asterisk")

SPEAKERS = {"en": "allison", "es": "allison", "fr": "june", "it": "carlo", "ru": "ivrvoice"}
HELD_OUT_SHARE = {"test": 0.1, "valid": 0.05}
NOTE = re.compile(r"\[[^]]*\]|\([^)]*\)|<[^>]*>")
"""Brackets hold what is not spoken: "[ascending tones]", "dash [-]", "H.323 (in inglese)"."""

Transcripts = dict[str, set[str]]
"""What a language's list gives for each prompt name. A few names are listed twice."""


class Utterance(NamedTuple):
    language: str
    prompt: str
    written: str
    path: Path

    @property
    def id(self) -> str:
        return f"{SPEAKERS[self.language]}-{self.language}-{self.prompt.replace('/', '_')}"

    @property
    def text(self) -> str:
        return normalize(self.written)


def normalize(written: str) -> str:
    """Lower case without punctuation, but for apostrophes in words and the keys * and #."""
    text = unicodedata.normalize("NFC", NOTE.sub(" ", written)).lower().replace("’", "'")
    return " ".join(re.findall(r"[^\W_]+(?:'[^\W_]+)*|[*#]", text))


def read_transcripts(path: Path) -> Transcripts:
    transcripts = defaultdict(set)
    for number, line in read_lines(path):
        if line.startswith(";"):
            continue
        if (entry := re.fullmatch(r"([^\s:]+)\s*:\s*(.*)", line)) is None:
            raise UserError(
                f"{path}:{number}: the line is not `name: text` ({line[:60]!r}). "
                "Correct it, or make it a comment by starting it with a semicolon."
            )
        transcripts[entry[1]].add(entry[2])
    return transcripts


def read_utterances(languages: dict[str, Language]) -> tuple[list[Utterance], list[list[str]]]:
    """The usable utterances, and the language, prompt and reason of every other."""
    lists = {code: read_transcripts(language.transcripts) for code, language in languages.items()}
    # Other lists may describe a tone without brackets ("un suono beep"), so English decides.
    sounds = {name for name, texts in lists["en"].items() if not any(map(normalize, texts))}
    utterances, dropped = [], []
    for code, language in languages.items():
        wavs = {
            path.relative_to(language.audio).as_posix().removesuffix(".wav"): path
            for path in language.audio.rglob("[!.]*.wav")
        }
        for name in sorted(wavs.keys() | lists[code].keys()):
            texts = lists[code].get(name, set())
            if name in sounds:
                dropped.append([code, name, "not speech"])
            elif not any(map(normalize, texts)):
                dropped.append([code, name, "no transcript"])
            elif len(set(map(normalize, texts))) > 1:
                dropped.append([code, name, "two transcripts"])
            elif name not in wavs:
                dropped.append([code, name, "no audio"])
            else:
                utterances.append(Utterance(code, name, min(texts), wavs[name]))
    return utterances, dropped


def group_prompts(utterances: list[Utterance]) -> list[frozenset[str]]:
    """Join prompts that share their whole text or one sentence, in any language."""
    prompts_with = defaultdict(set)
    for utterance in utterances:
        sentences = re.split(r"[.!?]\s", NOTE.sub(" ", utterance.written))
        for sentence in filter(None, [utterance.text, *map(normalize, sentences)]):
            prompts_with[sentence].add(utterance.prompt)
    group_of = {utterance.prompt: frozenset([utterance.prompt]) for utterance in utterances}
    for prompts in prompts_with.values():
        joined = frozenset[str]().union(*(group_of[prompt] for prompt in prompts))
        group_of |= dict.fromkeys(joined, joined)
    return list(set(group_of.values()))


def split(groups: list[frozenset[str]], seed: int) -> dict[str, set[str]]:
    """The prompts of each set. A group too large for a held-out set's quota goes to train."""
    total = sum(map(len, groups))
    room = {name: max(round(share * total), 1) for name, share in HELD_OUT_SHARE.items()}
    sets: dict[str, set[str]] = {"train": set(), "valid": set(), "test": set()}
    for group in sorted(groups, key=lambda group: digest([seed, min(group)])):
        name = next((name for name in room if len(sets[name] | group) <= room[name]), "train")
        sets[name] |= group
    return sets


def write_set(directory: Path, utterances: list[Utterance], english: dict[str, str] | None) -> None:
    """With `english`, the text of each prompt, the set is for translation into it."""
    if not utterances:
        raise UserError(
            f"too few usable prompts remain to fill {directory.name}. "
            "Give --corpus the whole release."
        )
    tables = {
        "wav.scp": {item.id: str(item.path) for item in utterances},
        "text": {item.id: item.text for item in utterances},
        "utt2spk": {item.id: SPEAKERS[item.language] for item in utterances},
        "utt2lang": {item.id: item.language for item in utterances},
    }
    if english is not None:
        tables["src_text"] = tables["text"]
        tables["text"] = {item.id: english[item.prompt] for item in utterances}
    write_data_dir(directory, tables)
    num_prompts = len({item.prompt for item in utterances})
    logger.info(f"{directory.name}: {len(utterances)} clips of {num_prompts} prompts")


def main() -> None:
    parser = data_script_parser(__doc__)
    parser.add_argument("--seed", type=positive, default=1, help="chooses the split [1]")
    args = parser.parse()
    utterances, dropped = read_utterances(find_languages(args.corpus, args.store))
    list_dropped(args.store, dropped)

    english = {item.prompt: item.text for item in utterances if item.language == "en"}
    for name, prompts in split(group_prompts(utterances), args.seed).items():
        members = [item for item in utterances if item.prompt in prompts]
        write_set(args.out / name, members, None)
        foreign = [item for item in members if item.language != "en" and item.prompt in english]
        write_set(args.out / f"{name}_to_en", foreign, english)


if __name__ == "__main__":
    run(main)
