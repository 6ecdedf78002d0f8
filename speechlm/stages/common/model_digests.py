"""Hashes of the local models that a config names, so that replaced weights are noticed."""

from pathlib import Path

from speechlm.config import Config
from speechlm.stages.common.stamps import remembered
from speechlm.storage import digest, file_digest, status_digest

# Not a README or a log, which change nothing.
_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth", ".json", ".yaml", ".model", ".txt", ".tiktoken"


def init_source(config: Config, workdir: Path) -> Path | None:
    """`train.init_from`, which starts at the working directory or else at the work folder."""
    if not (source := config.train.init_from):
        return None
    return Path(source).absolute() if Path(source).exists() else workdir / source


def model_digests(config: Config, workdir: Path) -> dict[str, str]:
    """By setting. A model on the hub is known by its name alone, and one that is gone has none."""
    named = {f"tokenizers.{n}.model": getattr(t, "model", "") for n, t in config.tokenizers.items()}
    named["model.pretrained"] = config.model.pretrained or ""
    files = {
        key: model_files(Path(name)) for key, name in named.items() if Path(name).is_absolute()
    }
    if source := init_source(config, workdir):
        files["train.init_from"] = _weights(source)
    for name, task in config.tasks.items():
        if task.streaming and (timer := Path(task.streaming.timing_model or "")).is_absolute():
            files[f"tasks.{name}.streaming.timing_model"] = _weights(timer) or model_files(timer)
    return {key: _content(paths, workdir / "dump") for key, paths in files.items() if paths}


def _weights(export: Path) -> list[Path]:
    """Not the header, which follows the decoding settings."""
    places = export / "model" / "model.safetensors", export / "model.safetensors", export
    return [path for path in places if path.is_file()][:1]


def model_files(model: Path) -> list[Path]:
    paths = sorted(model.glob("[!.]*")) if model.is_dir() else [model]
    return [p for p in paths if p.is_file() and (p == model or p.suffix in _SUFFIXES)]


def _content(files: list[Path], dump: Path) -> str:
    """Weights are large, so they are read again only when a size or time changes."""
    name = f"{status_digest(map(str, files))}.json"
    kept = remembered(dump / ".models", name, lambda: {"files": list(map(file_digest, files))})
    return digest(kept["files"])
