"""Fine-tuning can make a detector worse. So the one that it starts from stays the best until it is clearly beaten."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from psenet.configs.loader import load_detector_config, to_plain
from psenet.configs.loader.auto import UNIT, scale_of, with_value
from psenet.configs.schema import Config
from psenet.detection.comparison import FEWEST_IMAGES, Gain
from psenet.detection.inference.predictor import Predictor
from psenet.detection.inference.runtimes import EagerNetwork
from psenet.detection.inference.saved_detector import settings_of, with_settings
from psenet.detection.inference.thresholds import read_thresholds
from psenet.errors import ConfigError
from psenet.launcher.engine.evaluation import Evaluation
from psenet.launcher.runs import start_model
from psenet.launcher.runs.checkpoint import Arrays
from psenet.launcher.runs.saved_model import SavedModel
from psenet.models.families import family_of
from psenet.models.weights.fitting import Shape
from psenet.system import files
from psenet.system.logs import counted

_log = logging.getLogger(__name__)


def keep_start(folder: Path, pretrained: SavedModel, config: Config, shapes: Mapping[str, Shape], images: int) -> None:
    """Store `pretrained` with a new run that validates on so many `images`, if it can be compared with."""
    name = config.train_cfg.pretrain
    if not images:
        _log.warning(
            f"Warning: this run does not validate, so nothing shows whether it improves on {name}. "
            "Its model will be its latest weights."
        )
        return
    settings = _own_settings(pretrained, config, shapes)
    if settings is None:
        _log.info(f"{name} is no detector that this run can score, so only the run's own weights are compared.")
        return
    start_model.save_start(folder, pretrained.weights, settings)
    _log.info(f"The start, {name}, stays this run's model until validation shows that training has beaten it.")
    if images < FEWEST_IMAGES:
        _log.warning(f"Warning: {_one_is_too_few(config)}")


def _own_settings(pretrained: SavedModel, config: Config, shapes: Mapping[str, Shape]) -> dict[str, Any] | None:
    """Weights that come with no config are taken at the run's settings, if they fill its network."""
    stored = pretrained.config
    if stored is None:
        fits = all(key in pretrained.weights and pretrained.weights[key].shape == shapes[key] for key in shapes)
        return settings_of(config, {}) if fits else None
    try:
        own = load_detector_config(stored)
    except ConfigError:  # it is a task's
        return None
    if own.model.backbone.is_custom and _class_of(own) != _class_of(config):
        return None  # a stored config is data, and only the user names code to call
    thresholds = read_thresholds(pretrained.run_folder, pretrained.checksum) if pretrained.run_folder else {}
    if own.model.detection_head.layout is True and config.model.unit == "lines":  # then its lines are what to beat
        own = with_value(own, UNIT, "lines")
    return settings_of(own, thresholds)


def _class_of(config: Config) -> tuple[object, ...]:
    return config.model.backbone.type, config.model.backbone.arguments


def open_start(evaluation: Evaluation, config: Config) -> Predictor | None:
    """The run's start with its own settings, if it has one. All ranks take part, and only rank 0 reads."""
    folder = evaluation.folder
    leads = evaluation.group.rank == 0
    start = files.retrying(folder, lambda: start_model.read_start(folder)) if leads else None
    if leads and start is None and evaluation.best_step == 0:
        raise start_model.lost_start(folder / start_model.RECORD)
    settings = evaluation.gather(start and start.settings)[0]
    if settings is None:
        return None
    own = load_detector_config(with_settings(to_plain(config), settings))
    weights = files.retrying(folder, lambda: start_model.read_start_weights(folder)) if leads else {}
    network = network_with(family_of(own.model).build(own.model), evaluation.group.share(weights), evaluation, own)
    return Predictor.of(network, scale_of(own, "val"), own)


def network_with(model: Any, weights: Arrays, evaluation: Evaluation, config: Config) -> EagerNetwork:
    from psenet.launcher.engine.trainer import load

    load(model, weights)
    model.eval()
    return EagerNetwork(model, evaluation.group.accelerator.name, config.test_cfg.float32)


def verdict(gain: Gain, config: Config) -> str:
    start = f"The start, {config.train_cfg.pretrain},"
    images = counted(gain.images, "image")
    if gain.is_clear:
        return f"{start} is beaten: a gain of {gain.size:.4f} on {images} is more than chance."
    if gain.images < FEWEST_IMAGES:
        return f"{start} stays the best: {_one_is_too_few(config)}"
    if gain.size <= 0:
        return f"{start} stays the best: training has not improved on it."
    return (
        f"{start} stays the best: a gain of {gain.size:.4f} on {images} may be chance. "
        f"It would take about {gain.images_needed():,} validation images to tell."
    )


def _one_is_too_few(config: Config) -> str:
    remedy = "Add images to data.val."
    if share := config.data.train.holdout:
        labelled = math.ceil((FEWEST_IMAGES - 0.5) / share)
        remedy = f"Label and check {labelled} images in all, or give other images with --val."
    return (
        f"one validation image is not enough evidence to replace the start. A large gain shows on {FEWEST_IMAGES}, "
        f"and a small one needs more. {remedy}"
    )
