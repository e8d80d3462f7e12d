"""Every config key with its type, range and default. The defaults give the original PSENet's behaviour."""

from dataclasses import dataclass

from psenet.configs.schema.data import DataConfig, EvalData, Section, Source, TrainData
from psenet.configs.schema.model import STAGE_CHANNELS, BackboneConfig, HeadConfig, ModelConfig, TestConfig
from psenet.configs.schema.training import TaskConfig, TrainConfig

__all__ = [
    "STAGE_CHANNELS",
    "BackboneConfig",
    "Config",
    "DataConfig",
    "EvalData",
    "HeadConfig",
    "ModelConfig",
    "Section",
    "Source",
    "TaskConfig",
    "TestConfig",
    "TrainConfig",
    "TrainData",
]


@dataclass(frozen=True, kw_only=True)
class Config:
    """A detector's validated config. Make one with `psenet.load_config`."""

    model: ModelConfig
    data: DataConfig
    train_cfg: TrainConfig
    test_cfg: TestConfig = TestConfig()
    #: The keys that were given as `auto`. They hold placeholders, which training replaces.
    auto: tuple[str, ...] = ()
