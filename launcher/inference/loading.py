"""Turns a MODEL argument into a model with its settings. No framework is imported until it has to run."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psenet.configs.loader import ConfigLike, DataOptions, Overrides, load_with_data
from psenet.configs.schema import Config
from psenet.errors import ConfigError
from psenet.launcher.checkpoints.thresholds import read_thresholds
from psenet.launcher.inference.predictor import Predictor
from psenet.launcher.inference.runtimes import Eager, Runtime
from psenet.launcher.inference.saved_model import open_model
from psenet.launcher.inference.scaling import ShortSize
from psenet.launcher.processes.placement import Placement, count_gpus, place, use_device

_OWN_DATA = DataOptions()


@dataclass(frozen=True)
class Model:
    """It can be pickled, and so sent to ranks."""

    config: Config
    #: The file that holds the weights, and their checksum.
    source: Path
    checksum: str
    #: The run that they belong to, if any.
    run_folder: Path | None
    runtime: Runtime

    @property
    def short_size(self) -> int:
        """The size that it is evaluated at."""
        data = self.config.data
        return (data.test or data.val or data.train).short_size

    def place(self, device: str, nprocs: int | None = 1) -> Placement:
        """Imports Paddle only if `runtime.needs_paddle`."""
        return place(device, nprocs, count_gpus())

    def predictor(self, placement: Placement, short_size: ShortSize | None = None) -> Predictor:
        """For a process of our own: it sets the device and the threads of the whole process."""
        if self.runtime.needs_paddle:
            use_device(placement)
        return Predictor(self.runtime.open(placement), short_size or self.short_size, self.config.test_cfg)


def load_model(
    model: Path,
    *,
    config: ConfigLike | None = None,
    overrides: Overrides = (),
    data: DataOptions = _OWN_DATA,
    notify: Callable[[str], None],
) -> Model:
    """`overrides` win over the thresholds stored with a run, and those over the config."""
    saved = open_model(model, notify)
    if not (config or saved.config):
        raise ConfigError(f"{model}: no config is saved with these weights. Give theirs with --config.")
    stored = read_thresholds(saved.run_folder, saved.checksum) if saved.run_folder else {}
    settings = {f"test_cfg.{name}": value for name, value in stored.items()}
    loaded = load_with_data(config or saved.config, _beneath(overrides, settings), data)
    runtime = Eager(loaded.model, saved.weights, saved.source)
    return Model(loaded, saved.source, saved.checksum, saved.run_folder, runtime)


def _beneath(overrides: Overrides, settings: Mapping[str, Any]) -> Overrides:
    if isinstance(overrides, Mapping):
        return {**settings, **overrides}
    given = [overrides] if isinstance(overrides, str) else overrides
    return [*(f"{key}={value!r}" for key, value in settings.items()), *given]
