"""The command line, and its table."""

import argparse
import contextlib
import sys
import traceback

from benchmarks import agreement
from psenet.launcher.runtime.placement import place

_COLUMNS = ("Network", "Loss", "Gradient norm", "Whole gradient", "Worst parameter", "Plain", "Tuned", "Agrees")
_HEADER = f"| {' | '.join(_COLUMNS)} |\n|{'---|' * len(_COLUMNS)}"


def main() -> None:
    place("cpu", 1).activate()  # before anything else imports Paddle
    from benchmarks.agreement.comparison import compare
    from benchmarks.agreement.networks import NETWORKS, PADDLESEG, SEGMENTERS

    description = str(agreement.__doc__).splitlines()[0]
    parser = argparse.ArgumentParser("python -m benchmarks.agreement", description=description)
    choices = f"of: {', '.join(NETWORKS)}"
    parser.add_argument("--only", nargs="+", metavar="NAME", choices=NETWORKS, default=list(NETWORKS), help=choices)
    names = parser.parse_args().only
    if SEGMENTERS.keys() & names and not PADDLESEG.is_dir():
        parser.error(f"PaddleSeg is not in {PADDLESEG}. Run `make agreement`, which installs it.")

    print(f"Relative differences from plain Paddle, each with its limit.\n\n{_HEADER}", flush=True)
    failed = []
    for name in names:
        try:
            with contextlib.redirect_stdout(sys.stderr):  # PaddleSeg logs there
                result = compare(*NETWORKS[name])
        except Exception:  # the other networks still have something to tell
            traceback.print_exc()
            print(f"| {name} | | | | | | | no, it raised |", flush=True)
            failed.append(name)
            continue
        cells = [f"{getattr(result.found, key):.1e} ({limit:.1e})" for key, limit in vars(result.limit).items()]
        cells += [f"{1000 * seconds:,.0f} ms" for seconds in (result.plain_seconds, result.tuned_seconds)]
        print(f"| {name} | {' | '.join(cells)} | {'yes' if result.agrees else 'no'} |", flush=True)
        if not result.agrees:
            failed.append(name)
    if failed:
        sys.exit(f"\nThese disagree with plain Paddle: {' '.join(failed)}")


if __name__ == "__main__":
    main()
