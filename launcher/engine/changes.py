"""Compares a config with the one that a checkpoint was trained with."""

from psenet.configs.loader import load_detector_config
from psenet.configs.schema import Config
from psenet.errors import CheckpointError
from psenet.launcher.runs.checkpoint import MANIFEST, Checkpoint
from psenet.launcher.runs.flat_config import flat_config

#: These decide which tensors there are.
_ARCHITECTURE = (
    "model.backbone.type",
    "model.backbone.stem",
    "model.backbone.last_stage",
    "model.detection_head.in_channels",
    "model.detection_head.hidden_dim",
    "model.detection_head.num_classes",
)
#: These have no bearing on the weights from here on.
_INCIDENTAL = (
    "model.backbone.pretrained",
    "model.neck",
    "data.num_workers",
    "data.val",
    "data.test",
    "train_cfg.pretrain",
    "train_cfg.log_every",
    "train_cfg.save_every",
    "train_cfg.eval_every",
    "train_cfg.dashboards",
    "train_cfg.tune_thresholds",
    "test_cfg",
)


def allowed_changes(checkpoint: Checkpoint, config: Config, data_fingerprint: str) -> list[str]:
    """What differs, in words. A changed model is an error."""
    saved, current = dict(flat_config(load_detector_config(checkpoint.manifest.config))), dict(flat_config(config))
    keys = [key for key in saved | current if saved.get(key) != current.get(key)]
    if refused := [key for key in keys if key in _ARCHITECTURE]:
        details = "; ".join(f"{key} was saved as {saved[key]!r} and is now {current[key]!r}" for key in refused)
        raise CheckpointError(
            f"{checkpoint.folder / MANIFEST}: the model has changed: {details}. Put the saved values back, or "
            "start a new run from these weights with train_cfg.pretrain and another --checkpoint."
        )
    changes = [
        f"{key} from {saved.get(key)!r} to {current.get(key)!r}" for key in keys if not key.startswith(_INCIDENTAL)
    ]
    if data_fingerprint != checkpoint.manifest.data_fingerprint:
        changes.append("the training data")
    return changes
