"""Show how a run is doing."""

import argparse
import datetime
import json
from dataclasses import asdict
from typing import Any

from psenet.commands import options
from psenet.commands.output import show
from psenet.errors import CheckpointError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", type=options.location, help="a run folder, or s3://BUCKET/PATH")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    facts = _facts(arguments.folder)
    if arguments.json:
        print(json.dumps(facts))
        return
    for name, text in _lines(facts).items():
        if text:
            show(f"{name + ':':<14}{text}")


def _facts(folder: str) -> dict[str, Any]:
    from psenet.launcher.runs.status import current_status
    from psenet.launcher.runs.stores import store_at

    store = store_at(folder)
    status = current_status(store)
    if status is None:
        raise CheckpointError(f"{folder} holds no run. Give a folder that psenet train or psenet run saves to.")
    best = store.best()
    score = best and {"metric": best.metric.lstrip("-"), "value": best.value, "step": best.step}
    return asdict(status) | {"goodput": status.goodput, "best": score}


def _lines(facts: dict[str, Any]) -> dict[str, str]:
    best = facts["best"]
    is_timed = facts["seconds_left"] is not None and facts["state"] != "finished"
    return {
        "State": facts["state"],
        "Step": f"{facts['step']:,} of {facts['steps']:,}" if facts["steps"] else f"{facts['step']:,}",
        "Time left": str(datetime.timedelta(seconds=round(facts["seconds_left"]))) if is_timed else "",
        "Nodes": ", ".join(facts["nodes"]),
        "Ranks": str(facts["ranks"]) if facts["nodes"] else "",
        "Best": f"{best['metric']} {best['value']:.4g}, at step {best['step']:,}" if best else "",
        "Restarts": f"{facts['restarts']}, with {facts['repeated_steps']:,} steps repeated",
        "Goodput": f"{facts['goodput']:.1%}",
        "Last failure": "; ".join(dict.fromkeys(_ends(facts["last_failure"] or ""))),
    }


def _ends(text: str) -> list[str]:
    """A failure's first line says where, and its last says what."""
    lines = text.splitlines()
    return lines[:1] + lines[-1:]
