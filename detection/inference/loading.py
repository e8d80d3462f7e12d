"""Turns a MODEL argument into a model with its settings. No framework is imported until it has to run."""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from psenet.configs.loader import ConfigLike, DataOptions, Overrides, load_detector_config
from psenet.configs.loader.auto import (
    BACKBONE,
    LAST_STAGE,
    LAYOUT,
    UNIT,
    auto_keys,
    fill_auto,
    fill_auto_from,
    scale_of,
    value_at,
    with_value,
)
from psenet.configs.schema import Config
from psenet.configs.schema.training import AUTO
from psenet.detection.inference.builtin import is_builtin
from psenet.detection.inference.export_manifest import is_export, read_export
from psenet.detection.inference.paths import relocate_config
from psenet.detection.inference.predictor import Predictor, ShortSize
from psenet.detection.inference.runtimes import Eager, Onnx, PaddleInference, Runtime, is_installed
from psenet.detection.inference.saved_detector import open_detector
from psenet.detection.inference.thresholds import read_thresholds
from psenet.errors import ConfigError
from psenet.launcher.runs.checkpoint import Arrays, Damaged
from psenet.launcher.runs.inputs import read_inputs
from psenet.launcher.runs.stores import Need, naming_addresses, store_at
from psenet.launcher.runtime.placement import Placement, place
from psenet.models.weights.fitting import has_layout, last_stage_of, small_resnet_of
from psenet.system.copies import as_addressed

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
    def name(self) -> str:
        """What the user calls `source`."""
        return as_addressed(self.source)

    @property
    def short_size(self) -> ShortSize:
        """The size that it is evaluated at."""
        return self.short_size_of("test")

    def short_size_of(self, split: str) -> ShortSize:
        return scale_of(self.config, split)

    def place(self, device: str, nprocs: int | None = 1) -> Placement:
        """Imports Paddle only if `runtime.needs_paddle`."""
        if self.runtime.needs_paddle:
            return place(device, nprocs)
        if not Onnx.has_gpu() and device == "gpu":
            raise ConfigError("--device is gpu, which for ONNX needs onnxruntime-gpu in place of any onnxruntime.")
        return place(device, nprocs, visible={"gpu": int(Onnx.has_gpu())})

    def predictor(self, placement: Placement, short_size: ShortSize | None = None, local_rank: int = 0) -> Predictor:
        """For a process of our own: it sets the device and the threads of the whole process."""
        if self.runtime.needs_paddle:
            placement.activate(local_rank)
        return Predictor.of(self.runtime.open(placement), short_size or self.short_size, self.config)


@naming_addresses()
def load_model(
    location: str | Path,
    *,
    config: ConfigLike | None = None,
    overrides: Overrides = (),
    data: DataOptions = _OWN_DATA,
) -> Model:
    """`overrides` win over the thresholds stored with a run, and those over the config."""
    model = store_at(location).fetch(Need.MODEL)
    if is_export(model):
        export = read_export(model)
        loaded = _without_auto(_configure(config, export.config, {}, overrides, data), export.config, {})
        runtime = Onnx(*export.files) if export.format == "onnx" else PaddleInference(*export.files)
        return Model(loaded, export.files[-1], export.checksum, None, runtime)
    saved = open_detector(model)
    if not (config or saved.config):
        raise ConfigError(f"{model}: no config is saved with these weights. Give theirs with --config.")
    thresholds = read_thresholds(saved.run_folder, saved.checksum) if saved.run_folder else {}
    if saved.config and saved.run_folder:
        _follow_project(saved.config, saved.run_folder)
    loaded = _without_auto(_configure(config, saved.config, thresholds, overrides, data), saved.config, saved.weights)
    if is_builtin(model) and not is_installed("paddle"):
        return Model(loaded, saved.source, saved.checksum, None, Onnx(saved.source))
    eager = Eager(loaded.model, saved.weights, saved.source, loaded.test_cfg.float32)
    return Model(loaded, saved.source, saved.checksum, saved.run_folder, eager)


def _configure(
    config: ConfigLike | None, own: Any, thresholds: Mapping[str, float], overrides: Overrides, data: DataOptions
) -> Config:
    """`own` is the config that is stored with the model, if any."""
    settings: dict[str, Any] = {f"test_cfg.{name}": value for name, value in thresholds.items()}
    config = config or own
    if data.test:  # a new test section would otherwise take training's size, and not the one that predict uses
        given = load_detector_config(config)
        short_size = value_at(given, "data.test.short_size")
        if short_size != AUTO or given.data.train.short_size != short_size:
            settings["data.test.short_size"] = short_size
    return load_detector_config(config, _beneath(overrides, settings), data)


def _follow_project(config: dict[str, Any], run: Path) -> None:
    """A run may have moved together with its data."""
    with contextlib.suppress(Damaged):
        inputs = read_inputs(run)
        if inputs:
            relocate_config(config, Path(inputs.home), inputs.find_home(run))


def _without_auto(config: Config, trained: dict[str, Any] | None, weights: Arrays) -> Config:
    """Give the `auto` keys the values that training chose. Bare weights tell their backbone, but not their scale.

    With a `short_size` that stays `auto`, the model picks a scale for each image.
    """
    own = load_detector_config(trained) if trained and (auto_keys(config) or config.model.unit == AUTO) else None
    only_lines = has_layout(weights) and "det_head.conv2.weight" not in weights
    if only_lines and config.model.unit == "words":
        raise ConfigError(
            "model.unit is 'words', but this model has only the maps of lines. Drop the key, or train with it."
        )
    if config.model.unit == AUTO:
        config = with_value(config, UNIT, own.model.unit if own else "lines" if only_lines else AUTO)
    if own:
        return fill_auto_from(config, own)
    return fill_auto(
        config, {BACKBONE: small_resnet_of(weights), LAST_STAGE: last_stage_of(weights), LAYOUT: has_layout(weights)}
    )


def _beneath(overrides: Overrides, settings: Mapping[str, Any]) -> Overrides:
    if isinstance(overrides, Mapping):
        return {**settings, **overrides}
    given = [overrides] if isinstance(overrides, str) else overrides
    return [*(f"{key}={value!r}" for key, value in settings.items()), *given]
