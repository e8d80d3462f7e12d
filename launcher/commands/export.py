"""Write a model for Paddle Inference or ONNX Runtime, with its settings, and check it against the original."""

import argparse

from psenet.launcher.commands import options
from psenet.launcher.commands.output import notify


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    add("out", metavar="OUT_DIR", type=options.path, help="a new or empty folder")
    add("--format", choices=("paddle", "onnx"), default="paddle", help="default: paddle")
    add("--overwrite", action="store_true", help="replace an export that is already there")
    options.add_overrides(parser)


def run(arguments: argparse.Namespace) -> None:
    from psenet.launcher.inference.export import CHECKED_SIZES, export_model
    from psenet.launcher.inference.loading import load_model

    out = arguments.out
    model = load_model(arguments.model, config=arguments.config, overrides=arguments.overrides)
    notify(f"Exporting {model.source}.")
    difference = export_model(model, out, arguments.format, arguments.overwrite)
    sizes = " and ".join(f"{width}x{height}" for height, width in CHECKED_SIZES)
    notify(f"Wrote {out}. At {sizes} its logits match the model's to {difference:.0e} of the largest.")
