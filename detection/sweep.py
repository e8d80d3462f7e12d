"""Tries many thresholds on logits that were computed once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from psenet.configs.schema import Config, TestConfig
from psenet.datasets.records import Instance
from psenet.datasets.scoring import Counts, score_image
from psenet.detection.inference.logits import Logits
from psenet.detection.inference.reading_order import in_reading_order
from psenet.models.families import family_of

_SCORES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.88, 0.9, 0.92, 0.94, 0.96, 0.98, 0.99)
#: For each key that a family tunes together with the score.
_VALUES: dict[str, tuple[float, ...]] = {
    "min_area": (4, 8, 16, 32, 64, 128, 256),
    "unclip_ratio": (1, 1.25, 1.5, 1.75, 2, 2.25, 2.5, 3, 3.5),
}


class Thresholds(NamedTuple):
    """`min_score`, and the `value` of the family's other `key` of `test_cfg`."""

    min_score: float
    value: float
    key: str = "min_area"

    @staticmethod
    def of(config: Config) -> "Thresholds":
        key = family_of(config.model).tuned_key
        return Thresholds(config.test_cfg.min_score, getattr(config.test_cfg, key), key)

    @property
    def by_key(self) -> dict[str, Any]:
        return {"min_score": self.min_score, self.key: self.value}

    def __str__(self) -> str:
        return ", ".join(f"{key}={value:g}" for key, value in self.by_key.items())


def grid_around(present: Thresholds) -> list[Thresholds]:
    """It includes the present setting, so the best is never worse than that."""
    scores, values = sorted({*_SCORES, present.min_score}), sorted({*_VALUES[present.key], present.value})
    return [Thresholds(score, value, present.key) for score in scores for value in values]


def score_at(
    settings: Sequence[Thresholds], logits: Logits, instances: Sequence[Instance], config: TestConfig
) -> list[Counts]:
    """One image's counts at each setting, as if these logits had been decoded with that."""
    known: dict[tuple[bytes, ...], Counts] = {}  # most settings keep the same polygons as some other
    counts = []
    for setting in settings:
        kept = logits.merged(replace(config, **setting.by_key))
        key = tuple(found.polygon.tobytes() for found in kept)
        if key not in known:
            # Matching is greedy, so the order counts.
            known[key] = score_image([found.polygon for found in in_reading_order(kept)], instances, config.protocol)
        counts.append(known[key])
    return counts


def best_setting(table: Mapping[Thresholds, Counts], present: Thresholds) -> Thresholds:
    """On few images many settings tie. The nearest to the present one wins, as nothing speaks for going further."""

    def merit(setting: Thresholds) -> tuple[float, ...]:
        return table[setting].hmean, -abs(setting.min_score - present.min_score), -abs(setting.value - present.value)

    return max(table, key=merit)


def edge_notice(table: Mapping[Thresholds, Counts], best: Thresholds) -> str | None:
    """None unless `best` lies on an edge of the grid beyond which there are values to try."""
    edges, further = [], []
    for name, value in best.by_key.items():
        tried = [setting.by_key[name] for setting in table]
        highest = value == max(tried)
        if highest:
            beyond = (value + 1) / 2 if name == "min_score" else 2 * value
        else:
            beyond = value / 2 if value == min(tried) else value
        if beyond != value:
            edges.append(f"{name}={value:g} is the {'highest' if highest else 'lowest'} tried")
            further.append(f"test_cfg.{name}={beyond:g}")
    if not edges:
        return None
    return (
        f"The best setting lies on the grid's edge: {' and '.join(edges)}. "
        f"To look beyond it, run `psenet evaluate --sweep` with -o {' '.join(further)}."
    )


def format_table(table: Mapping[Thresholds, Counts], best: Thresholds) -> str:
    scores, values = sorted({cell.min_score for cell in table}), sorted({cell.value for cell in table})
    lines = [
        f"hmean by min_score (down) and {best.key} (across)",
        " " * 6 + "".join(f"{value:8g} " for value in values),
    ]
    for score in scores:
        row = (Thresholds(score, value, best.key) for value in values)
        lines.append(f"{score:<6g}" + "".join(f"{table[cell].hmean:8.4f}{' *'[cell == best]}" for cell in row))
    return "\n".join(line.rstrip() for line in lines)
