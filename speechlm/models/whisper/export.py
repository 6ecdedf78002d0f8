"""A Whisper for other runtimes: plain transformers, and CTranslate2."""

import shutil
from pathlib import Path

from speechlm.errors import UserError
from speechlm.extras import needs_extra
from speechlm.languages import whisper_code
from speechlm.models.folder import HEADER, ModelFolder, without_places
from speechlm.models.whisper.config import WhisperConfig, WhisperModelConfig
from speechlm.models.whisper.layout import WhisperLayout
from speechlm.storage import read_json, write_json
from speechlm.tokenizers.common.whisper_marks import marked_languages
from speechlm.tokenizers.pretrained import quiet


def add_transformers_files(folder: ModelFolder, whisper: WhisperConfig) -> None:
    folder.add_transformers_config()

    text_files = folder.tokenizer_dir("text").glob("*/*")
    preprocessor_files = folder.tokenizer_dir("audio").glob("*/pre*")
    for path in (*text_files, *preprocessor_files):
        shutil.copy(path, folder.directory)

    generation = dict(folder.architectures["generation"])
    if "@en" in folder.vocabulary.spaces["text"].specials:  # One for English alone refuses both.
        translates = set(folder.config.tasks) <= set(whisper.translate_tasks)
        generation["task"] = "translate" if translates else "transcribe"
        generation["forced_decoder_ids"] = None
        if whisper.language or any(folder.steps):  # Untrained, it keeps its source's.
            code = whisper.language and whisper_code(whisper.language, _added_languages(folder))
            # transformers takes a language that is not on its own list only as a token.
            generation["language"] = f"<|{code}|>" if code in _added_languages(folder) else code
    write_json(folder.directory / "generation_config.json", without_places(generation))


def _added_languages(folder: ModelFolder) -> list[str]:
    codes = marked_languages(folder.vocabulary.spaces["text"].specials)
    return [code for code in codes if whisper_code(code) is None]


def write_ctranslate2(folder: ModelFolder, config: WhisperModelConfig, directory: Path) -> None:
    if config.whisper.trim:
        raise UserError(
            "this model was tuned on trimmed audio, and faster-whisper pads every clip to 30 s, "
            "which would change its transcripts. Train it with model.whisper.trim: false."
        )
    if added := [*config.whisper.new_languages, *_added_languages(folder)]:
        raise UserError(
            f"this model has the new language {added[0]}, and faster-whisper takes only those of "
            "the published models. Use it with transformers; or train it under a neighbour's "
            "token, with model.whisper.language in place of new_languages."
        )
    with needs_extra("ctranslate2"):
        from ctranslate2.converters import TransformersConverter

    copied = ["tokenizer.json", "preprocessor_config.json"]
    with quiet():
        converter = TransformersConverter(str(folder.directory), copy_files=copied)
        converter.convert(str(directory), force=True)
    if (language := WhisperLayout(folder.vocabulary, config).fixed_language) is not None:
        # So that no other can be identified.
        write_json(directory / HEADER, read_json(directory / HEADER) | {"lang_ids": [language]})
