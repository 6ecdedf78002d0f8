"""Whisper's special tokens, and adding languages to them.

A new language goes after the last one, and all later tokens move up, as large-v3's did for
Cantonese. Every runtime takes whatever follows `<|notimestamps|>` for a timestamp.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from speechlm.errors import UserError, reworded
from speechlm.languages import known_code, whisper_code
from speechlm.storage import read_json, write_json

# Whisper's models for English alone have language tokens too, but never use them.
ENGLISH_ONLY_VOCABULARY = 51864


def whisper_marks(inner: Any, network: Any) -> dict[str, int]:
    """By purpose; a language's is `@` and its code."""
    ids = inner.get_vocab()
    names = {"start": "startoftranscript", "end": "endoftext"}
    names |= {name: name for name in ("transcribe", "translate", "notimestamps")}
    if network.vocab_size != ENGLISH_ONLY_VOCABULARY:
        names |= {f"@{code}": code for code in language_ids(inner)}
    return {mark: ids[f"<|{name}|>"] for mark, name in names.items() if f"<|{name}|>" in ids}


def marked_languages(marks: Mapping[str, int]) -> dict[str, int]:
    return {mark[1:]: token for mark, token in marks.items() if mark[0] == "@"}


def language_ids(inner: Any) -> dict[str, int]:
    """By code, the published languages that a tokenizer has, and those added to it."""
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    ids = inner.get_vocab()
    between = range(ids.get("<|startoftranscript|>", 0) + 1, ids.get("<|translate|>", 0))
    codes = (token.strip("<|>") for token in inner.convert_ids_to_tokens(between))
    added = [code for code in codes if whisper_code(code) is None]
    return {code: ids[f"<|{code}|>"] for code in [*LANGUAGES, *added] if f"<|{code}|>" in ids}


def added_ids(known: Mapping[str, int], new_languages: Mapping[str, str]) -> dict[str, int]:
    """The tokens of those new languages that are not `known` from an earlier training."""
    for code, neighbour in new_languages.items():
        with reworded(f"model.whisper.new_languages.{code}: "):
            known_code(neighbour, known or ["en"])
            if not known:
                raise UserError("a Whisper for English alone takes no language. Choose another.")
            if code in known and whisper_code(code):
                raise UserError("this Whisper has that language already. Remove it.")
    codes = sorted(new_languages.keys() - known.keys())
    return {code: max(known.values()) + number for number, code in enumerate(codes, 1)}


def insert_languages(folder: Path, added: Mapping[str, int]) -> Any:
    """Into the tokenizer that transformers has saved there. Returns it."""
    from transformers import AutoTokenizer

    first, names = min(added.values()), [f"<|{code}|>" for code in added]

    def moved(token: int) -> int:
        return token + len(added) * (token >= first)

    saved, settings = (read_json(folder / f"tokenizer{end}.json") for end in ("", "_config"))
    last = next(one for one in saved["added_tokens"] if one["id"] == first - 1)
    tokens = [one | {"id": moved(one["id"])} for one in saved["added_tokens"]]
    tokens += [last | {"id": first + n, "content": name} for n, name in enumerate(names)]
    saved["added_tokens"] = sorted(tokens, key=lambda one: one["id"])
    saved["model"]["vocab"] = {name: moved(n) for name, n in saved["model"]["vocab"].items()}
    # Not at the end: transformers counts timestamps from the last of these.
    place = settings["extra_special_tokens"].index(last["content"]) + 1
    settings["extra_special_tokens"][place:place] = names
    write_json(folder / "tokenizer.json", saved)
    write_json(folder / "tokenizer_config.json", settings)
    inner = AutoTokenizer.from_pretrained(folder, local_files_only=True)
    inner.save_pretrained(folder)  # With the prompt that it has built of the new ids.
    return inner
