"""Loading the pretrained networks that tokenizers and models are built on.

Reading a config imports this, so torch and transformers are imported where they are used.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from speechlm.config.schema import BadSetting, KeyPath
from speechlm.devices import current_place
from speechlm.errors import UserError
from speechlm.storage import file_status

if TYPE_CHECKING:
    import torch


def compute_device() -> "torch.device":
    """The one place that picks a device, as `devices.computing_on` asks."""
    import torch

    use_true_fp32()
    if isinstance(place := current_place(), str):
        return torch.device(place)
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        return torch.device("cpu")
    return torch.device(accelerator.type, place % torch.accelerator.device_count())


def use_true_fp32() -> None:
    """On a GPU, torch would round the inputs of fp32 convolutions to 10 bits of mantissa."""
    import torch

    torch.backends.cudnn.allow_tf32 = False


@contextmanager
def loading_source(model: str, key: KeyPath = ("model",)) -> Iterator[None]:
    """Blame a failure on the setting `key`."""
    try:
        with quiet():
            yield
    except BadSetting as error:
        raise BadSetting(key if error.path == ("model",) else error.path, error.problem) from None
    except UserError:
        raise
    except Exception as error:  # The hub client and the loaders share no narrower class.
        raise BadSetting(
            key,
            f"is {model!r}, which cannot be loaded ({cause(error)}). Check the name and the "
            "network, or download the model and give its folder.",
        ) from error


def source_config(model: str, kinds: Collection[str]) -> Any:
    """The transformers config of `model`, which must be one of `kinds`."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(model, trust_remote_code=False)
    check_kind(model, config.model_type, kinds)
    return config


def source_network(model: str, config: Any, kind: Any = None) -> Any:
    """`kind` is its transformers class, if AutoModel would choose another."""
    from transformers import AutoModel

    kind = kind or AutoModel
    network, report = kind.from_pretrained(
        model, config=config, dtype="float32", output_loading_info=True
    )
    # transformers fills what is missing at random. The mask embedding serves only training.
    check_complete(model, [key for key in report["missing_keys"] if "masked_spec" not in key])
    return network


def source_tokenizer(model: str) -> Any:
    """The last one is kept: Whisper's is slow to load, and serves both its text and languages."""
    return _load_tokenizer(model, *(file_status(str(path)) for path in Path(model).glob("*")))


@lru_cache(maxsize=1)
def _load_tokenizer(model: str, *_statuses: bytes) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


def weightless_network(config: Any) -> Any:
    import torch
    from transformers import AutoModel

    with torch.device("meta"):
        return AutoModel.from_config(config)


def check_kind(model: str, kind: str, kinds: Collection[str]) -> None:
    if kind not in kinds:
        raise BadSetting(
            ("model",), f"is {model!r}, of the kind {kind}. Choose one of: {', '.join(kinds)}."
        )


def check_complete(model: str, missing_weights: Collection[str]) -> None:
    if missing_weights:
        raise BadSetting(
            ("model",),
            f"is {model!r}, whose checkpoint lacks {len(missing_weights)} of the network's "
            f"weights, such as {min(missing_weights)}. Choose a complete checkpoint.",
        )


def copied_network(directory: Path, kind: Any = None) -> Any:
    from transformers import AutoModel

    kind = kind or AutoModel
    with quiet():
        network = kind.from_pretrained(directory, local_files_only=True, use_safetensors=True)
    return network.to(compute_device()).eval()


@contextmanager
def quiet() -> Iterator[None]:
    """Without transformers' warnings, such as of the heads and upper layers that go on purpose."""
    from transformers.utils import logging as transformers_logging

    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)


def cause(error: Exception) -> str:
    """The first line of a library's message, to quote in one of ours."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
