"""The `psenet` command. Each subcommand's module has `configure` and `run`, and imports the rest in `run`."""

import argparse
import os
import sys
from collections.abc import Sequence

import psenet
from psenet.errors import PSENetError
from psenet.launcher.commands import check, doctor, evaluate, export, pack, predict, report, score, train

COMMANDS = {
    "train": train,
    "check": check,
    "pack": pack,
    "evaluate": evaluate,
    "score": score,
    "predict": predict,
    "export": export,
    "report": report,
    "doctor": doctor,
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="psenet", description="Train PSENet text detectors with PaddlePaddle.")
    parser.add_argument("--version", action="version", version=psenet.__version__)
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, module in COMMANDS.items():
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit code."""
    # NumPy's idle threads would compete with Paddle's, and would catch the signals that we hold back.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a file name may not fit the locale
    arguments = build_parser().parse_args(argv)
    try:
        return int(arguments.run(arguments) or 0)
    except PSENetError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        print("Quit at once. Any earlier checkpoint is kept.", file=sys.stderr)
        return 130
