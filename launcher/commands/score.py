"""Score any detector's result files against ground truth."""

import argparse
from pathlib import Path

from psenet.launcher.commands import options
from psenet.launcher.commands.output import notify, print_scores


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results", metavar="RESULTS", type=Path, help="a folder or zip of res_<image>.txt files")
    parser.add_argument("ground_truth", metavar="GROUND_TRUTH", type=Path, help="a folder or zip of labels")
    options.add_protocol(parser)
    options.add_label_options(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from psenet.datasets.scoring import score_results
    from psenet.launcher.inference.evaluation import summary

    scores = score_results(
        arguments.results, arguments.ground_truth, arguments.protocol, arguments.format, arguments.images
    )
    for notice in scores.notices:
        notify(notice)
    print_scores(summary(scores.total), arguments.json)
