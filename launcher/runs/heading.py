"""What each checkpoint of a run says about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from psenet.launcher.runs.checkpoint import Manifest
from psenet.launcher.runs.messages import Commit
from psenet.launcher.runs.position import Position


@dataclass(frozen=True, kw_only=True)
class Heading:
    lineage: list[str]
    config: dict[str, Any]
    dashboards: Sequence[str]
    #: Digests of the training and the validation data, where the parent has read it. Else the ranks tell.
    fingerprints: dict[str, str | None] = field(default_factory=dict)

    def manifest(self, commit: Commit, metrics_size: int | None, seconds: float) -> Manifest:
        return Manifest.at(
            Position(*commit.position),
            steps=commit.steps,
            epochs=commit.epochs,
            lineage=self.lineage,
            data_fingerprint=self.fingerprints.get("train") or commit.fingerprint,
            config=self.config,
            metrics_size=metrics_size,
            seconds=round(seconds, 3),
        )
