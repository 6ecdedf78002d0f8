import json
import subprocess
import sys

import pytest
from support import REPO

from speechlm.errors import UserError
from speechlm.tokenizers.base import TokenSpace
from speechlm.tokenizers.folder import load_tokenizer, read_space
from speechlm.tokenizers.types.dmel import DMelConfig
from speechlm.tokenizers.types.label import LabelConfig
from speechlm.tokenizers.types.sentencepiece import SentencePieceConfig


def test_the_token_space_is_read_from_the_header_alone(build, clips, tmp_path):
    build(DMelConfig(type="dmel", channels=10, levels=4, stack=2), clips, into=tmp_path / "kept")
    (tmp_path / "kept/tables.safetensors").unlink()
    expected = TokenSpace(modality="audio", streams=20, codebook_size=4, channels=10)
    assert read_space(tmp_path / "kept") == expected


def test_a_folder_from_a_later_release_is_refused(build, tmp_path):
    build(LabelConfig(type="label"), ["ann"], into=tmp_path / "kept")
    header = tmp_path / "kept/tokenizer.json"
    header.write_text(json.dumps({**json.loads(header.read_text()), "format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        load_tokenizer(tmp_path / "kept")


def test_text_and_mel_tokenizers_open_without_torch(build, clips, tmp_path):
    build(SentencePieceConfig(type="sentencepiece"), ["go left"], into=tmp_path / "text")
    build(DMelConfig(type="dmel"), clips, into=tmp_path / "audio")
    script = (
        "import pathlib, sys; from speechlm.tokenizers.folder import load_tokenizer; "
        "print([load_tokenizer(pathlib.Path(path)).space.modality for path in sys.argv[1:]], "
        "'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, tmp_path / "text", tmp_path / "audio"]
    assert subprocess.check_output(command, cwd=REPO, text=True) == "['text', 'audio'] False\n"
