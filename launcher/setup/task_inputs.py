"""What a kind of task adds to a run's setup: its paths, its `auto` values, and the data that it stores."""

import pkgutil
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from psenet.configs.loader.draft import Draft
from psenet.launcher.engine.task import Task, build_task
from psenet.launcher.runtime.placement import Placement

#: Whose a config with no `task` section is.
_DEFAULT = "psenet.detection.setup:DetectorInputs"
_OPTIONS = ("pretrain", "log_every", "save_every", "eval_every", "eval_steps", "dashboards", "callbacks", "best")

Fetch = Callable[[str], bytes | None]


class TaskInputs:
    """Those of a user's own task, which names its data by arguments that only it understands."""

    #: The keys and sections that have no bearing on the weights from here on.
    incidental: tuple[str, ...] = ("data.num_workers", "train_cfg.patience", *(f"train_cfg.{n}" for n in _OPTIONS))
    #: Whether it tells for itself if its data is still the run's.
    guards_its_data = False

    def relocate(self, values: dict[str, Any], before: Path, now: Path) -> None:
        """Make the paths in a config absolute. They were given in the folder `before`, which is `now` now."""

    def continue_from(self, records: Path, before: Path, now: Path, reload: bool) -> None:
        """On node 0, go on with what `store` put into `records`. The run's home has moved from `before` to `now`."""

    def follow(self, records: Iterable[Path], home: Path, digests: Mapping[str, str], fetch: Fetch) -> None:
        """On another node, go on with the data that has node 0's `digests`: from a folder, or else from node 0."""

    def complete(self, draft: Draft) -> None:
        """Add to a config what its new data says of itself."""

    def resolve(self, config: Any, saved: Any, placement: Placement | None) -> Any:
        """Give the `auto` keys their values: from the checkpoint's config, or else for node 0's `placement`."""
        return config

    def followers_settings(self, leaders: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
        """The dotted keys in which a node differs from node 0, given those that its command says."""
        return own

    def task_maker(self, config: Any) -> Callable[[], Task]:
        return partial(build_task, config.task)

    def store(self, records: Path, home: Path) -> "TaskInputs":
        """Keep the data that the task has read. The tasks that the result makes read that."""
        return self

    def has_other_data(self) -> bool:
        """Whether the task has taken up a change that no fingerprint shows."""
        return False

    def facts(self) -> dict[str, str]:
        """Digests by name, which must be equal on all nodes."""
        return {}

    def digests(self) -> dict[str, str]:
        """Of the stored data that the run goes on with, by name."""
        return {}

    def offered(self) -> Mapping[str, Path]:
        """The files that hold that data, by the same names."""
        return {}


def inputs_for(draft: Draft) -> TaskInputs:
    return TaskInputs() if draft.has_task else pkgutil.resolve_name(_DEFAULT)()
