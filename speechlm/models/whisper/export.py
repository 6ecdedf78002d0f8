"""Makes an export one that plain transformers opens as a Whisper."""

import shutil

from speechlm.languages import whisper_code
from speechlm.models.folder import HEADER, ModelFolder, without_places
from speechlm.models.whisper.config import WhisperConfig
from speechlm.storage import read_json, write_json


def add_transformers_files(folder: ModelFolder, whisper: WhisperConfig) -> None:
    header = read_json(folder.directory / HEADER)
    write_json(folder.directory / HEADER, header["architectures"]["backbone"] | header)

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
            generation["language"] = whisper.language and whisper_code(whisper.language)
    write_json(folder.directory / "generation_config.json", without_places(generation))
