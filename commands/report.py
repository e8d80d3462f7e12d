"""Write an HTML page with a run's curves and mistakes, or one that compares runs."""

import argparse
from pathlib import Path

from psenet.commands import options
from psenet.commands.output import notify, show
from psenet.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs", metavar="RUN_DIR", type=options.location, nargs="+", help="a run folder, finished or not"
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        type=options.path,
        help="the file to write; default: report.html in the run folder, or for several runs in the working folder",
    )


def run(arguments: argparse.Namespace) -> None:
    from psenet.detection.report import DetectorSubject
    from psenet.launcher.runs.folder import RunFolder
    from psenet.launcher.runs.overwriting import is_our_report
    from psenet.launcher.runs.report import read_runs, render_page
    from psenet.launcher.runs.stores import Need, naming_addresses, store_at
    from psenet.system import files
    from psenet.system.copies import as_addressed

    folders = [store_at(location).fetch(Need.HISTORY) for location in arguments.runs]
    with naming_addresses():
        runs = read_runs(folders, [DetectorSubject()])
    out = arguments.out or (folders[0] if len(runs) == 1 else Path())
    if out.is_dir():
        out = RunFolder(out).report
        if out.exists() and not is_our_report(out):
            raise ConfigError(
                f"{as_addressed(out)} is not a report of psenet's, and would be replaced. Name a file with --out."
            )
    elif out.suffix.lower() not in (".html", ".htm"):  # a slip must not overwrite a checkpoint or labels
        raise ConfigError(f"--out is {out}. Give a file name that ends in .html, or a folder that exists.")
    for fault in (fault for run in runs for fault in run.faults):
        notify(as_addressed(fault))
    page = render_page(runs).encode(errors="backslashreplace")  # a file name need not be valid Unicode
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with files.replacing(out, contested=True) as file:
            file.write(page)
    except OSError as error:
        raise ConfigError(f"{out}: cannot write there ({error.strerror}). Choose another place with --out.") from error
    store_at(out.parent).send(out)
    show(as_addressed(out))
