"""Feeds damaged label files to every reader. Any outcome but records or a clear error stops it, with its seed.

python -m benchmarks.fuzz_labels --seconds 180
"""

import argparse
import itertools
import time
import warnings
from collections import Counter

from tests.label_files import read_damaged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=180, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0, help="of the first file")
    arguments = parser.parse_args()
    warnings.simplefilter("error", RuntimeWarning)
    outcomes: Counter[str] = Counter()
    for seed in itertools.count(arguments.seed):
        if time.process_time() > arguments.seconds:
            break
        try:
            outcomes[read_damaged(seed)] += 1
        except Exception as error:
            raise SystemExit(f"Seed {seed} raised {error!r}") from error
    print(f"{outcomes.total():,} files: {dict(outcomes)}")


if __name__ == "__main__":
    main()
