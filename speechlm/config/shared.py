"""Settings that are written once, and hold in several sections."""

from collections.abc import Collection
from dataclasses import replace

from speechlm.config.model import family_of
from speechlm.config.sections import Config


def with_shared_settings(config: Config, written: Collection[str]) -> Config:
    """`written` are the dotted keys that the user gave."""
    of_family = family_of(config.model).tokenizer_settings()
    tokenizers = {
        name: replace(one, **{key: of_family[key] for key in of_family.keys() & vars(one).keys()})
        for name, one in config.tokenizers.items()
    }
    return replace(config, tokenizers=tokenizers)
