"""Export a model for Paddle Inference, ONNX Runtime, PaddleOCR or RapidOCR."""

import argparse

from psenet.commands import options
from psenet.commands.output import notify, show
from psenet.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    add("out", metavar="OUT_DIR", type=options.path, help="a new or empty folder")
    add("--format", choices=("paddle", "onnx"), default="paddle", help="the file format; default: paddle")
    add(
        "--for",
        dest="target",
        choices=("paddleocr",),
        help="make a detector for PaddleOCR, or with --format onnx for RapidOCR",
    )
    add("--short-size", metavar="PIXELS", type=int, help="with --for: resize each image's short side to this")
    add("--overwrite", action="store_true", help="replace an export that is already there")
    options.add_overrides(parser)


def run(arguments: argparse.Namespace) -> None:
    from psenet.detection.inference.export import CHECKED_SIZES, export_for_paddleocr, export_model
    from psenet.detection.inference.export_paddleocr import as_code
    from psenet.detection.inference.loading import load_model
    from psenet.models.preprocess import GRID

    out, short_size = arguments.out, arguments.short_size
    if short_size is not None and not arguments.target:
        raise ConfigError("--short-size goes with --for. Give it to predict, or edit the export's export.json.")
    if short_size is not None and short_size < GRID:
        raise ConfigError(f"--short-size is {short_size}. Set it to {GRID} pixels or more.")
    model = load_model(arguments.model, config=arguments.config, overrides=arguments.overrides)
    notify(f"Exporting {model.name}.")
    if arguments.target:
        settings = export_for_paddleocr(model, out, arguments.format, arguments.overwrite, short_size)
        notify(f"Wrote {out}. It needs these settings:")
        show(as_code(settings))
        return
    difference = export_model(model, out, arguments.format, arguments.overwrite)
    sizes = " and ".join(f"{width}x{height}" for height, width in CHECKED_SIZES)
    notify(f"Wrote {out}. At {sizes} its logits match the model's to {difference:.0e} of the largest.")
