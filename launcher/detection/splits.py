"""Keeps tuning away from test and training data, on which it would flatter every figure that is reported afterwards."""

from dataclasses import replace

from psenet.configs.schema import DataConfig, Section
from psenet.configs.schema.data import HOLDOUT
from psenet.datasets.checking.overlap import shared_files
from psenet.datasets.records import Records
from psenet.datasets.sources import Split, open_source, open_split
from psenet.launcher.inference.loading import Model
from psenet.launcher.runs.checkpoint import Checkpoint
from psenet.launcher.runs.folder import RunFolder


def is_test_data(data: DataConfig, split: Split, test: Section | None) -> bool:
    """Whether a split is a copy of `test`, or shares image files with it, under whatever `limit`."""
    section = getattr(data, split)
    source = data.train if section.type == HOLDOUT else section
    if test is None:
        return False
    ours, theirs = _open_whole(source, f"data.{split}"), _open_whole(test, "data.test")
    # The fingerprint of a user's class knows only its length.
    same = ours.fingerprint() == theirs.fingerprint() and source.arguments == test.arguments
    return same or any(shared_files(theirs, ours))


def holdout_has_moved(model: Model, split: Split) -> bool:
    """Whether a split is held out of other data than the run's, so that it may have images that were trained on."""
    data = model.config.data
    if getattr(data, split).type != HOLDOUT or model.run_folder is None:
        return False
    newest = RunFolder(model.run_folder).newest()
    train = open_split(data, "train", model.config.train_cfg.seed)
    return isinstance(newest, Checkpoint) and newest.manifest.data_fingerprint != train.fingerprint()


def _open_whole(section: Section, key: str) -> Records:
    return open_source(replace(section, limit=None, exif=None), key)
