"""The page as a whole, with its first and last parts: how each run stands, and the configs."""

import itertools
import json
import time
from collections.abc import Sequence
from importlib import resources
from typing import Any

import numpy as np

from psenet import __version__
from psenet.launcher.reports.curves import curves
from psenet.launcher.reports.history import Run
from psenet.launcher.reports.markup import Html, join, note, swatch, table, tag, void
from psenet.launcher.reports.mistakes import recall_by_size, worst_images
from psenet.launcher.runs.metrics import Row

#: Whatever a name or a transcription holds, the browser then runs nothing and fetches nothing.
_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_RECENT_STEPS = 50
_UNKNOWN = "\N{EN DASH}"


def render_page(runs: Sequence[Run]) -> str:
    title = runs[0].name if len(runs) == 1 else f"{len(runs)} runs compared"
    head = tag(
        "head",
        void("meta", charset="utf-8"),
        void("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        void("meta", name="viewport", content="width=device-width, initial-scale=1"),
        void("link", rel="icon", href="data:,"),
        tag("title", f"{title} - psenet report"),
        tag("style", Html((resources.files(__package__) / "style.css").read_text(encoding="utf-8"))),
    )
    configs, mistakes = tag("section", tag("h2", "Config"), _configs(runs)), [recall_by_size(runs), worst_images(runs)]
    body = tag(
        "body",
        tag("header", tag("h1", title), note(f"Written by psenet {__version__} on {time.strftime('%Y-%m-%d %H:%M')}")),
        (tag("p", fault, class_="card fault") for run in runs for fault in run.faults),
        _standings(runs),
        curves(runs),
        (mistakes, configs) if len(runs) == 1 else (configs, mistakes),  # how runs differ explains their curves
    )
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _standings(runs: Sequence[Run]) -> Html:
    head = ("Run", "Step", "Best validation hmean", "Test hmean", "Loss", "Training time")
    rows = (
        (
            swatch(run.colour, run.name),
            _progress(run),
            _score([row for row in run.scores("val") if row.get("best")]),
            _score(run.scores("test")),
            _recent_loss(run),
            _time(run),
        )
        for run in runs
    )
    return table(head, rows, "standings")


def _figure(value: str, detail: str) -> Html:
    return join(tag("b", value), tag("small", detail))


def _progress(run: Run) -> Html:
    if not run.last_step:
        return _figure(f"{run.step:,}", "")
    return _figure(f"{run.step:,}", "finished" if run.step >= run.last_step else f"of {run.last_step:,}")


def _score(rows: Sequence[Row]) -> Html:
    if not rows:
        return _figure(_UNKNOWN, "")
    row = rows[-1]
    step = row.get("weights_step", row["step"])
    return _figure(f"{row['hmean']:.3f}", f"P {row['precision']:.3f}, R {row['recall']:.3f}, step {step:,}")


def _recent_loss(run: Run) -> Html:
    losses = run.columns["loss"]
    recent = losses[np.isfinite(losses)][-_RECENT_STEPS:]
    return _figure(f"{recent.mean():.3f}", f"mean of the last {len(recent)}") if len(recent) else _figure(_UNKNOWN, "")


def _time(run: Run) -> Html:
    minutes, seconds = divmod(round(np.nansum(run.columns["seconds"])), 60)
    spent = f"{minutes // 60} h {minutes % 60} min" if minutes >= 60 else f"{minutes} min {seconds} s"
    return _figure(spent, f"{len(run.restarts) or 'no'} restart{'' if len(run.restarts) == 1 else 's'}")


def _configs(runs: Sequence[Run]) -> Html:
    absent = [note(f"{run.name} has no checkpoint that holds its config yet.") for run in runs if not run.config]
    known = [run for run in runs if run.config]
    values = _side_by_side([run.config for run in runs if run.config])
    differing = [(key, *map(_spell, row)) for key, row in values.items() if row.count(row[0]) < len(row)]
    shared = _by_section({key: _spell(row[0]) for key, row in values.items() if row.count(row[0]) == len(row)})
    if len(known) < 2:
        return join(absent, shared)
    head = ("Differs in", *(swatch(run.colour, run.name) for run in known))
    differences = table(head, differing, "config differences") if differing else note("The configs are the same.")
    return join(absent, differences, tag("details", tag("summary", "What they share"), shared))


def _side_by_side(configs: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Each key that some config sets, with its value in each. One that only some have still lies in its section."""
    keys = dict.fromkeys(key for config in configs for key, value in config.items() if value is not None)
    sections = list(dict.fromkeys(key.partition(".")[0] for key in keys))
    ordered = sorted(keys, key=lambda key: sections.index(key.partition(".")[0]))
    return {key: [config.get(key) for config in configs] for key in ordered}


def _by_section(values: dict[str, str]) -> Html:
    sections = itertools.groupby(values, lambda key: key.partition(".")[0])
    tables = (
        table((section, ""), ((key.partition(".")[2], values[key]) for key in keys), "config")
        for section, keys in sections
    )
    return tag("div", tables, class_="sections")


def _spell(value: object) -> str:
    if value is None:
        return _UNKNOWN
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else str(value)
