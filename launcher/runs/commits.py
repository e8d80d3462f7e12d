"""Joins what the ranks say about each commit, into a step's row and into the states of a checkpoint."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from psenet.launcher.runs.messages import Commit, Own, Saving, Shared
from psenet.launcher.runs.position import Position
from psenet.launcher.runs.snapshot import States

#: A survivor is at the newest commit that all ranks have made, or has not got past the one before.
_KEPT = 2


@dataclass
class Joint:
    """One commit of all ranks."""

    commits: dict[int, Commit] = field(default_factory=dict)
    own: dict[int, States] = field(default_factory=dict)
    shared: States | None = None
    saving: Saving | None = None
    #: The ranks that could send the shared states, after a failure.
    donors: list[int] = field(default_factory=list)
    #: The size of `metrics.jsonl` with all that leads up to it. None until those rows are in it.
    metrics_size: int | None = None
    time: float = field(default_factory=time.time)

    @property
    def position(self) -> Position:
        return Position(*self.commits[0].position)

    @property
    def shared_bytes(self) -> int:
        return sum(np.asarray(array).nbytes for state in (self.shared or {}).values() for array in state.values())

    def own_of(self, ranks: int) -> list[States]:
        """The lowest rank that has sent its own states stands in for those that have not."""
        return [self.own.get(rank, self.own[min(self.own)]) for rank in range(ranks)]

    def row(self) -> dict[str, Any]:
        """Each value is the mean over the ranks that logged it, by their shares of the batch."""
        commits = [self.commits[rank] for rank in sorted(self.commits)]
        means = {}
        for key in dict.fromkeys(key for commit in commits for key in commit.values):
            logged = [(commit.values[key], commit.items or 0) for commit in commits if key in commit.values]
            items = sum(count for _, count in logged)
            is_one_value = not items or len({value for value, _ in logged}) == 1
            means[key] = logged[0][0] if is_one_value else sum(value * count for value, count in logged) / items
        seconds = commits[0].seconds
        speed = sum(commit.items or 0 for commit in commits) / seconds["seconds"]
        times = {key: round(value, 5) for key, value in {**seconds, "images_per_second": speed}.items()}
        position = self.position
        epoch = position.epoch + (position.iter > 0)
        row = {"event": "train", "step": position.step, "epoch": epoch, **means, **times}
        return row | {"digests": [commit.digests for commit in commits]} if commits[0].digests else row


class Commits:
    """Those of one attempt that may still become a checkpoint."""

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._joints: dict[int, Joint] = {}
        self._saved = -math.inf
        self._needs_all = True

    def do_without_the_lost(self) -> None:
        """After a failure: what the ranks have sent by now is all that there will be."""
        self._needs_all = False

    def add(self, message: Commit | Own | Saving | Shared) -> None:
        joint = self._joints.setdefault(message.number, Joint())
        match message:
            case Commit():
                joint.commits[message.rank] = message
                if message.own is not None:
                    joint.own[message.rank] = message.own
            case Own():
                joint.own[message.rank] = message.states
                if message.has_shared:
                    joint.donors.append(message.rank)
            case Saving():
                joint.saving = message
            case Shared():
                joint.shared = message.states

    def joined(self, number: int) -> Joint | None:
        """None until all ranks have made that commit."""
        joint = self._joints[number]
        if self._needs_all and len(joint.commits) < self._ranks:
            return None
        held = [earlier for earlier, one in self._joints.items() if earlier < number and _is_held(one)]
        for earlier, one in list(self._joints.items()):
            if earlier < number and earlier not in held[-_KEPT:] and not one.saving:
                del self._joints[earlier]
        return joint

    def take_whole(self) -> Joint | None:
        """One that has all that a checkpoint needs."""
        for number, joint in self._joints.items():
            if joint.shared is not None and self._lacks_only_shared(joint):
                self._saved = number
                return self._joints.pop(number)
        return None

    def choose_donor(self) -> int | None:
        """The lowest rank is the nearest."""
        for number in sorted(self._joints, reverse=True):
            joint = self._joints[number]
            if number > self._saved and joint.donors and self._lacks_only_shared(joint):
                return min(joint.donors)
        return None

    def _lacks_only_shared(self, joint: Joint) -> bool:
        return joint.metrics_size is not None and len(joint.own) >= (self._ranks if self._needs_all else 1)


def _is_held(joint: Joint) -> bool:
    return any(commit.is_held for commit in joint.commits.values())
