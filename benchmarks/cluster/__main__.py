"""Tries elastic jobs on hosts of their own. It needs Linux, root, iproute2, etcd and MinIO.

    python -m benchmarks.cluster faults [--faults 100] [--seed 0]
    python -m benchmarks.cluster times [--nodes 2 4 8] [--turns 3]
    python -m benchmarks.cluster load [--nodes 256]

`faults` checks that a job which meets seeded faults ends with the bits of one unbroken rank, and never had two writers.
`times` gives the seconds from a node's loss to the next step, and how long a newcomer holds the job up.
`load` has simulated nodes report to a real leader, and gives its processor time. It needs none of the above.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.cluster import faults, load, times
from benchmarks.cluster.site import Site

_IS_APART = "PSENET_BENCHMARK_HAS_ITS_OWN_NETWORK"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=("faults", "times", "load"))
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nodes", type=int, nargs="+")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.part == "load":
        return load.report(arguments.nodes or [256])
    if not os.environ.get(_IS_APART):  # so the machine's own network never changes
        command = ["unshare", "--net", sys.executable, "-m", "benchmarks.cluster", *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {_IS_APART: "1"})
    folder = Path(tempfile.mkdtemp(prefix="psenet-cluster-"))
    print(f"The hosts' output is in {folder}.", flush=True)
    with Site(folder) as site:
        if arguments.part == "times":
            return times.report(site, arguments.nodes or [2, 4, 8], arguments.turns)
        sys.exit(0 if faults.check(site, arguments.faults, arguments.seed) else 1)


if __name__ == "__main__":
    main()
