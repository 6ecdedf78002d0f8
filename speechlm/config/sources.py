"""What a config learns from the models that it names, without loading them.

A model that cannot be read tells nothing here. The stage that loads it says what is wrong.
"""

import json
import os
import tarfile
from pathlib import Path, PurePosixPath
from typing import Any

from speechlm.config.model import ModelConfig
from speechlm.config.schema import from_plain, to_plain
from speechlm.config.sections import Config
from speechlm.config.yaml_files import read_yaml
from speechlm.errors import UserError
from speechlm.formats.download import BAD_ARCHIVE
from speechlm.registry import FAMILIES

HEADER = "config.json"


def default_family(name: str) -> str:
    """Of a transformers model, by hub name or folder."""
    # A plug-in that extends a family must not take its models.
    own_first = sorted(FAMILIES.values(), key=lambda family: family.plugin is not None)
    try:
        folder = Path(os.path.expanduser(name))
        hf_config = json.loads((folder / HEADER if folder.is_dir() else _fetch(name)).read_bytes())
        names = [family.name for family in own_first if family.is_default_for(hf_config)]
    except Exception:  # The hub client's errors share no narrower class.
        names = []
    return names[0] if names else ModelConfig.family


def _fetch(name: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, HEADER)
    return Path(cached if isinstance(cached, str) else hf_hub_download(name, HEADER))


def source_settings(source: str, workdir: Any) -> dict[str, Any]:
    """The `model`, `tokenizers` and `tasks` of an experiment, its model/ folder or its archive."""
    path = Path(source) if Path(source).exists() else Path(str(workdir or ""), source)
    path = path / "model" if (path / "model" / HEADER).is_file() else path
    try:
        header = _archived_header(path) if path.is_file() else (path / HEADER).read_bytes()
        config = to_plain(from_plain(Config, json.loads(header)["config"], stored=True))
        settings = {key: config[key] for key in ("model", "tokenizers", "tasks")}
    except (UserError, OSError, KeyError, TypeError, *BAD_ARCHIVE):
        return {}
    # An export knows a local model by its folder's name alone; its experiment knows the place.
    if path.is_dir() and (beside := path.resolve().with_name("config.yaml")).is_file():
        _restore_places(settings, read_yaml(beside)[0])
    return settings


def _archived_header(archive: Path) -> bytes:
    with tarfile.open(archive) as tar:
        for member in tar:
            is_header = PurePosixPath(member.name).parts[-2:] == ("model", HEADER)
            if is_header and member.isfile() and (file := tar.extractfile(member)):
                return file.read()
    raise KeyError(HEADER)


def _restore_places(exported: dict[str, Any], trained: Any) -> None:
    for key, value in trained.items() if isinstance(trained, dict) else ():
        if isinstance(exported.get(key), dict):
            _restore_places(exported[key], value)
        elif isinstance(value, str) and Path(value).name == exported.get(key):
            exported[key] = value
