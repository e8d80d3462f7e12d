"""`status.json`: how a run is doing, for whoever asks from outside."""

import contextlib
import json
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path

from psenet.launcher.runs.checkpoint import FORMAT_VERSION, Damaged, read_versioned_json
from psenet.launcher.runs.stores import Need, Store
from psenet.system import files

STATUS = "status.json"


@dataclass
class Status:
    #: One of running, stopped, failed and finished.
    state: str = "running"
    step: int = 0
    #: The run's length, as far as it is known.
    steps: int | None = None
    seconds_left: float | None = None
    nodes: list[str] = field(default_factory=list)
    ranks: int = 1
    #: The next four count over all of the run's commands.
    restarts: int = 0
    repeated_steps: int = 0
    #: The time from the first step on, and the part of it that failures have cost.
    seconds: float = 0
    lost_seconds: float = 0
    last_failure: str | None = None

    @property
    def goodput(self) -> float:
        """The share of the time that went into work which was kept."""
        return max(0.0, 1 - self.lost_seconds / self.seconds) if self.seconds else 1.0


def read_status(folder: Path) -> Status | None:
    with contextlib.suppress(Damaged):
        content = read_versioned_json(folder / STATUS)
        return Status(**{each.name: content[each.name] for each in fields(Status) if each.name in content})
    return None


def current_status(store: Store) -> Status | None:
    """A run that was killed had no time to say so, and one that is starting or of version 1 has said nothing."""
    is_in_use = store.is_in_use()  # first, since a run writes its last status before it lets go
    status = read_status(store.fetch(Need.SUMMARY))
    if is_in_use:
        return replace(status or Status(), state="running")
    if status and status.state != "running":
        return status
    newest = store.newest_manifest()
    step = newest.step if newest else 0
    if status:
        return replace(
            status, state="failed", step=step, last_failure="Its process was killed, or its machine went down."
        )
    if newest is None:
        return None
    steps = newest.steps
    return Status(state="finished" if step == steps else "stopped", step=step, steps=steps)


def write_status(folder: Path, status: Status) -> None:
    """It only informs, so it is worth neither a wait for the disk nor an error."""
    content = json.dumps({"format_version": FORMAT_VERSION, **asdict(status)}, indent=1) + "\n"
    with contextlib.suppress(OSError):
        files.ask_guards(folder)
        partial = folder / (STATUS + files.PARTIAL)
        partial.write_text(content, encoding="utf-8")
        files.rename(partial, folder / STATUS)
