"""An experiment's settings: typed, frozen sections, and reading them from YAML."""

from speechlm.config.augment import AugmentConfig
from speechlm.config.data import DataConfig, MixEntry, SegmentConfig, TaskConfig
from speechlm.config.decode import DecodeConfig, SearchConfig
from speechlm.config.loading import load_config, read_stored_config, save_config
from speechlm.config.model import ModelConfig
from speechlm.config.schema import from_plain, to_plain
from speechlm.config.score import ScoreConfig
from speechlm.config.sections import Config
from speechlm.config.train import TrainConfig

__all__ = [
    "AugmentConfig",
    "Config",
    "DataConfig",
    "DecodeConfig",
    "MixEntry",
    "ModelConfig",
    "ScoreConfig",
    "SearchConfig",
    "SegmentConfig",
    "TaskConfig",
    "TrainConfig",
    "from_plain",
    "load_config",
    "read_stored_config",
    "save_config",
    "to_plain",
]
