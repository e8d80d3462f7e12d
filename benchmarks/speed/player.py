"""A contender's process. For each line on its input, it plays one round and answers with a line of JSON."""

import contextlib
import importlib
import json
import os
import sys

from benchmarks.speed.settings import Settings


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # libraries print too
    trial, arguments, tuned, fields = json.loads(sys.argv[1])
    settings = Settings(**fields)
    if tuned:
        from psenet.launcher.runtime.placement import Placement

        threads = settings.cores if settings.device == "cpu" else 1
        Placement(settings.device, ranks=1, local_ranks=1, threads=threads).activate()
    module, function = trial.split(".")
    play = getattr(importlib.import_module(f"benchmarks.speed.trials.{module}"), function)
    if cv2 := sys.modules.get("cv2"):  # importing it would add to the memory of those that do without
        cv2.setNumThreads(0)
    with contextlib.closing(play(settings, **arguments)) as rounds:
        print("{}", file=answers, flush=True)
        for _ in sys.stdin:
            print(json.dumps(next(rounds)), file=answers, flush=True)


if __name__ == "__main__":
    main()
