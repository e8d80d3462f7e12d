"""Tries many thresholds on logits that were computed once."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from psenet.configs.schema import TestConfig
from psenet.datasets.records import Instance
from psenet.datasets.scoring import Counts, score_image
from psenet.launcher.inference.predictor import Logits
from psenet.launcher.inference.reading_order import in_reading_order

_SCORES = (0.5, 0.6, 0.7, 0.75, 0.8, 0.85, 0.88, 0.9, 0.92, 0.94, 0.96, 0.98)
_AREAS = (4, 8, 16, 32, 64, 128, 256)


class Thresholds(NamedTuple):
    min_score: float
    min_area: float

    @staticmethod
    def of(config: TestConfig) -> "Thresholds":
        return Thresholds(config.min_score, config.min_area)

    def __str__(self) -> str:
        return f"min_score={self.min_score:g}, min_area={self.min_area:g}"


def grid_around(present: Thresholds) -> list[Thresholds]:
    """It includes the present setting, so the best is never worse than that."""
    scores, areas = sorted({*_SCORES, present.min_score}), sorted({*_AREAS, present.min_area})
    return [Thresholds(score, area) for score in scores for area in areas]


def score_at(
    settings: Sequence[Thresholds], logits: Logits, instances: Sequence[Instance], config: TestConfig
) -> list[Counts]:
    """One image's counts at each setting, exactly as if it had been decoded with that.

    `min_score` only filters detections. `min_area` changes how the other seeds grow, so each needs a decoding.
    """
    areas = {setting.min_area for setting in settings}
    decoded = {area: logits.decode(replace(config, min_score=0, min_area=area)) for area in areas}
    known: dict[tuple[bytes, ...], Counts] = {}  # most settings keep the same polygons as some other
    counts = []
    for setting in settings:
        kept = [found for found in decoded[setting.min_area] if found.score >= setting.min_score]
        key = tuple(found.polygon.tobytes() for found in kept)
        if key not in known:
            # Matching is greedy, so the order counts, and the dropped detections had a say in it.
            known[key] = score_image([found.polygon for found in in_reading_order(kept)], instances, config.protocol)
        counts.append(known[key])
    return counts


def best_setting(table: Mapping[Thresholds, Counts], present: Thresholds) -> Thresholds:
    """On few images many settings tie. The nearest to the present one wins, as nothing speaks for going further."""

    def merit(setting: Thresholds) -> tuple[float, ...]:
        return table[setting].hmean, *(-abs(new - old) for new, old in zip(setting, present, strict=True))

    return max(table, key=merit)


def edge_notice(table: Mapping[Thresholds, Counts], best: Thresholds) -> str | None:
    """None unless `best` lies on an edge of the grid beyond which there are values to try."""
    edges, further = [], []
    for name, value, tried in zip(best._fields, best, zip(*table, strict=True), strict=True):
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
    scores, areas = (sorted(set(values)) for values in zip(*table, strict=True))
    lines = ["hmean by min_score (down) and min_area (across)", " " * 6 + "".join(f"{area:8g} " for area in areas)]
    for score in scores:
        row = (Thresholds(score, area) for area in areas)
        lines.append(f"{score:<6g}" + "".join(f"{table[cell].hmean:8.4f}{' *'[cell == best]}" for cell in row))
    return "\n".join(line.rstrip() for line in lines)
