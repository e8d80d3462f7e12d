"""What text detection adds to a run's setup: it fits the `auto` keys, and stores the labels that the run began with."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from psenet.configs.loader.auto import UNIT, auto_keys, fill_auto_from, with_value
from psenet.configs.loader.draft import Draft
from psenet.configs.schema import Config
from psenet.configs.schema.data import PATH_KEYS
from psenet.configs.schema.training import AUTO
from psenet.datasets.sources import Reader
from psenet.datasets.sources.snapshot import Snapshot, StoredSources
from psenet.datasets.transforms import prepare
from psenet.detection.auto import fit_config, fit_unit
from psenet.detection.inference.paths import relocate_config
from psenet.detection.own_splits import adopt_own_splits
from psenet.detection.records import stored_sources
from psenet.detection.task import TextDetection
from psenet.errors import DataChangedError
from psenet.launcher.engine.task import Task
from psenet.launcher.runs.checkpoint import Damaged
from psenet.launcher.runs.inputs import write_sources
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.setup.task_inputs import Fetch, TaskInputs
from psenet.system import files


class DetectorInputs(TaskInputs):
    incidental = (
        *TaskInputs.incidental,
        *("model.backbone.pretrained", "data.val", "data.test", "test_cfg"),
        *("train_cfg.tune_thresholds", "train_cfg.forget_start"),
        *(f"data.train.{name}" for name in PATH_KEYS),  # the data's fingerprint tells whether it has only moved
    )
    guards_its_data = True

    def __init__(self) -> None:
        self._snapshot = Snapshot()
        #: The labels that the run goes on with, and whether `store` has written them.
        self._sources = StoredSources(Path())
        self._is_stored = False

    @property
    def _read(self) -> Reader:
        return self._sources.read if self._is_stored else self._snapshot.read

    def relocate(self, values: dict[str, Any], before: Path, now: Path) -> None:
        relocate_config(values, before, now)

    def continue_from(self, records: Path, before: Path, now: Path, reload: bool) -> None:
        try:
            sources = stored_sources(records, before, now)
        except Damaged as fault:
            if reload:
                return
            raise DataChangedError(
                f"{fault}, so the labels that the run stored cannot be used. Restore that file, or to go on with "
                "the data as it is now, resume with --reload-data."
            ) from fault
        self._snapshot = Snapshot(sources, reload)
        if not reload:
            self._sources = sources

    def follow(self, records: Iterable[Path], home: Path, digests: Mapping[str, str], fetch: Fetch) -> None:
        def elsewhere(key: str, digest: str) -> bytes | None:
            return None if digests.get(key, digest) == digest else fetch(key)

        self._snapshot = Snapshot(_matching_sources(records, home, digests), elsewhere=elsewhere)

    def complete(self, draft: Draft) -> None:
        adopt_own_splits(draft, self._read)

    def resolve(self, config: Config, saved: Any, placement: Placement | None) -> Config:
        config = with_value(config, "data.train", prepare(config.data.train))
        if isinstance(saved, Config):
            config = fill_auto_from(config, saved)
        if config.model.unit == AUTO and isinstance(saved, Config):
            config = with_value(config, UNIT, saved.model.unit)
        elif config.model.unit == AUTO and placement:
            config = fit_unit(config, self._read)
        if placement and auto_keys(config):
            config = fit_config(config, placement, self._read)
        return config

    def followers_settings(self, leaders: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """A data set's own splits move with it."""
        own = dict(own)
        for split, name in product(("data.val", "data.test"), ("path", "images")):
            is_own = leaders.get(f"{split}.split") and leaders.get(f"{split}.path") == leaders.get("data.train.path")
            if is_own and f"data.train.{name}" in own:
                own[f"{split}.{name}"] = own[f"data.train.{name}"]
        return own

    def task_maker(self, config: Config) -> Callable[[], Task]:
        return partial(TextDetection, config, self._read)

    def store(self, records: Path, home: Path) -> "DetectorInputs":
        with files.writing_to(records):
            sources = self._snapshot.store(records)
        if sources.pins:
            write_sources(records, {key: asdict(pin) for key, pin in sources.pins.items()})
        stored = copy.copy(self)
        stored._sources = replace(sources, home=home)
        stored._is_stored = True
        return stored

    def has_other_data(self) -> bool:
        return self._snapshot.has_new_images

    def facts(self) -> dict[str, str]:
        return self._snapshot.facts()

    def digests(self) -> dict[str, str]:
        return {key: pin.digest for key, pin in self._sources.pins.items()}

    def offered(self) -> Mapping[str, Path]:
        return self._sources.index_files() if self._is_stored else self._snapshot.continued_indexes()


def _matching_sources(folders: Iterable[Path], home: Path, digests: Mapping[str, str]) -> StoredSources | None:
    """Of what a further node finds stored, what node 0 goes on with. Nodes may have swapped their numbers."""
    for folder in folders:
        with contextlib.suppress(Damaged):  # node 0 has the labels too
            stored = stored_sources(folder, home, home)
            pins = {key: pin for key, pin in stored.pins.items() if pin.digest == digests.get(key)}
            if pins:
                return replace(stored, pins=pins)
    return None
