"""Conversations about the clips, in the wordings of wordings.yaml, for conf/questions.yaml."""

import itertools
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from speechlm.storage import write_text

WORDINGS = yaml.safe_load(Path(__file__).with_name("wordings.yaml").read_text("utf-8"))
KINDS = "digit", "speaker", "parity"
# The template's own system turn takes 21 positions, as many as all the rest of an example. So
# most training conversations have a short one. Those for validation and test have none.
SYSTEM_TURNS = None, None, "", "", "", "", "", "", "Be brief.", "You are helpful."
TEXT_REPEATS = 5

Facts = dict[str, str]
"""Of one clip: its `id`, its `path`, and the answer to each kind of question."""


def choices(pattern: str) -> list[str]:
    """`a {b|c}` gives `a b` and `a c`."""
    parts = (part.split("|") for part in re.split("[{}]", pattern))
    return ["".join(words).strip() for words in itertools.product(*parts)]


def as_typed(question: str, rng: random.Random) -> str:
    """People greet, shout, and leave out capitals and punctuation."""
    if rng.random() < 0.12:
        question = f"{rng.choice(['Listen.', 'Hi!', 'Here is a clip.', 'OK.', 'Q:'])} {question}"
    if rng.random() < 0.2:
        question = question.rstrip("?.")
    return rng.choices([question, question.lower(), question.upper()], [78, 20, 2])[0]


def with_clip(question: str, rng: random.Random) -> str:
    forms = "<audio>{}", "<audio>\n{}", "<audio> {}", "{}<audio>", "{} <audio>", "{}\n<audio>"
    return rng.choices(forms, [9, 1, 1, 6, 1, 1])[0].format(question)


def training_turns(facts: Facts, kind: str, rng: random.Random) -> list[str]:
    def question(kind: str) -> str:
        return as_typed(rng.choice(choices(rng.choice(WORDINGS[kind]["train"]))), rng)

    if (draw := rng.random()) < 0.18:  # More to learn from, in hardly more positions.
        kinds, words = rng.sample(KINDS, rng.choice([2, 3, 3])), WORDINGS["several"]
        *first, last = (rng.choice(words[one]) for one in kinds)
        asked = f"{rng.choice(words['openings'])} the {', '.join(first)} and {last}."
        return [with_clip(asked, rng), ", ".join(facts[one] for one in kinds)]
    turns = [with_clip(question(kind), rng), facts[kind]]
    if draw > 0.92:
        other = rng.choice([one for one in KINDS if one != kind])
        turns += [question(other), facts[other]]
    return turns


def conversations(set_name: str, clips: list[Facts]) -> Iterator[dict[str, Any]]:
    is_training = set_name == "train"

    def row(key: str, turns: list[str], rng: random.Random) -> dict[str, Any]:
        pairs = list(zip(itertools.cycle(["user", "assistant"]), turns))
        if is_training and (system := rng.choice(SYSTEM_TURNS)) is not None:
            pairs.insert(0, ("system", system))
        return {"id": key, "messages": [{"role": r, "content": text} for r, text in pairs]}

    for number, facts in enumerate(clips):
        for kind in [KINDS[number % len(KINDS)]] if set_name == "valid" else KINDS:
            rng = random.Random(key := f"{facts['id']}-{kind}")
            if is_training:
                turns = training_turns(facts, kind, rng)
            else:
                turns = [with_clip(rng.choice(WORDINGS[kind][set_name]), rng), facts[kind]]
            yield row(key, turns, rng) | {"audios": [facts["path"]], "kind": kind}
    pairs = list(WORDINGS["text"][set_name].items()) * (TEXT_REPEATS if is_training else 1)
    for number, (question, answer) in enumerate(pairs):
        rng = random.Random(key := f"text-{set_name}-{number:03}")
        turns = [as_typed(question, rng) if is_training else question, answer]
        yield row(key, turns, rng) | {"kind": "text"}


def write_questions(directory: Path, set_name: str, clips: list[Facts]) -> None:
    rows = list(conversations(set_name, clips))
    directory.mkdir(parents=True, exist_ok=True)
    kinds = sorted(f"{row['id']} {row.pop('kind')}\n" for row in rows)
    write_text(directory / "utt2kind", "".join(kinds))
    write_text(directory / "dialogue.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
