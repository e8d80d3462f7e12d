"""Options that several commands share."""

import argparse
from pathlib import Path


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", type=Path, help="a run or export folder, or a .pdparams file")
    parser.add_argument("--config", metavar="CONFIG", help="the model's config; default: the one saved with it")


def add_label_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", metavar="NAME", help="the labels' format, where detection is not enough")
    parser.add_argument("--images", metavar="DIR", help="the images' folder, where detection is not enough")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--cfg-options",
        dest="overrides",
        metavar="KEY=VALUE",
        nargs="+",
        action="extend",
        default=[],
        help="change config keys, such as -o train_cfg.lr=1e-4 data.num_workers=2",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", choices=("auto", "cpu", "gpu"), default="auto", help="default: a GPU if there is one"
    )


def add_protocol(parser: argparse.ArgumentParser, default: str | None = "iou") -> None:
    meaning = f"iou is ICDAR 2015's, and deteval is Total-Text's; default: {default or 'test_cfg.protocol'}"
    parser.add_argument("--protocol", choices=("iou", "deteval"), default=default, help=meaning)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else, to standard output")
