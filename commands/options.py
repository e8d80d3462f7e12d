"""Options that several commands share."""

import argparse
import os
from pathlib import Path
from typing import TYPE_CHECKING

from psenet.errors import ConfigError
from psenet.system.addresses import is_url, without_credentials

if TYPE_CHECKING:
    from psenet.configs.schema import Config

#: Gives the sizes for labels that come without a config.
_DEFAULT_RECIPE = "psenet_r50_ic15_736"


def path(text: str) -> Path:
    """Shells leave a ~ as it is in quotes and after an equals sign, and on Windows always."""
    if is_url(text):
        raise argparse.ArgumentTypeError(f"{without_credentials(text)} is an address. Give a path on this machine.")
    return Path(os.path.expanduser(text))


def location(text: str) -> str:
    """A path, or the address of a run or a model."""
    return text if is_url(text) else str(path(text))


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        type=location,
        help="'builtin', a run folder, an export folder or a .pdparams file, here or at s3://",
    )
    parser.add_argument("--config", metavar="CONFIG", help="the model's config; default: the one saved with it")


def add_short_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--short-size",
        metavar="PIXELS",
        type=lambda text: int(text) if text.isdecimal() else text,
        help="resize each image's short side to this; 'native' keeps the size, and 'auto' chooses one for each image; "
        "default: the model's own setting",
    )


def add_label_options(
    parser: argparse.ArgumentParser, images_help: str = "the folder with the images; default: found automatically"
) -> None:
    parser.add_argument("--format", metavar="NAME", help="the label format, such as labelme or coco; default: detected")
    parser.add_argument("--images", metavar="DIR", help=images_help)
    parser.add_argument(
        "--categories",
        metavar="NAME",
        nargs="+",
        action="extend",
        help="the label categories that count as text; default: all",
    )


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


def add_nprocs(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nprocs",
        metavar="N",
        type=int,
        help="how many processes (ranks) to run on this machine; default: one for each GPU, or 1 on a CPU",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        default="auto",
        help="cpu, gpu, xpu, or a Paddle plug-in device such as npu; default: auto, a device if there is one",
    )


def add_protocol(parser: argparse.ArgumentParser, default: str | None = "iou") -> None:
    meaning = "how to match detections to labels: iou as in ICDAR 2015, or deteval as in Total-Text"
    parser.add_argument(
        "--protocol",
        choices=("iou", "deteval"),
        default=default,
        help=f"{meaning}; default: {default or 'test_cfg.protocol'}",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON; all else goes to standard error")


def add_source(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="PATH|CONFIG",
        help="labels (a folder, a file or an .lmdb pack), or a config or recipe that names them",
    )
    parser.add_argument("--data", metavar="PATH", help="with a CONFIG: use these labels instead of its training data")
    add_label_options(parser)
    add_overrides(parser)


def load_source(arguments: argparse.Namespace, val: str | None = None) -> "Config":
    """The config that the arguments of `add_source` stand for."""
    from psenet.configs.loader import DataOptions, apply_options, read_config, validate_detector
    from psenet.datasets.sources import read_source
    from psenet.detection.own_splits import adopt_own_splits

    config, data, overrides = arguments.source, arguments.data, arguments.overrides
    if not _is_config(config):
        if data:
            raise ConfigError(f"--data {data}: {config} is data too. Give one of them, or a config with --data.")
        config, data, overrides = _DEFAULT_RECIPE, config, ["data.batch_size=1", *overrides]
    labels = DataOptions(data, val, None, arguments.format, arguments.images, arguments.categories)
    draft = apply_options(read_config(config), overrides, labels)
    adopt_own_splits(draft, lambda source, key, _: read_source(source, key, "list"))
    return validate_detector(draft)


def _is_config(source: str) -> bool:
    from psenet.configs.loader.files import recipe_names
    from psenet.datasets.formats.yolo_description import is_description

    path = Path(source)
    if is_description(path):
        return False
    return path.suffix.lower() in (".py", ".yaml", ".yml") or (source in recipe_names() and not path.exists())


def add_run_folder(parser: argparse.ArgumentParser, noun: str, resume_takes_folder: bool) -> None:
    """After `psenet run --resume` comes the script, which could be taken for a folder."""
    add = parser.add_argument
    add(
        "--checkpoint",
        metavar="DIR",
        help=f"the run folder to save in, or s3://BUCKET/PATH; default: checkpoints/<{noun} name>",
    )
    in_place = "continue in the run folder, or start a new run if it has no checkpoint"
    if resume_takes_folder:
        elsewhere = "continue the run in DIR, and save there unless --checkpoint is given"
        add(
            "--resume",
            metavar="DIR",
            nargs="?",
            const=True,
            default=False,
            help=f"{elsewhere}; without DIR, {in_place}",
        )
    else:
        add("--resume", action="store_true", help=in_place)
    add(
        "--reload-data",
        action="store_true",
        help="with --resume: go on with the data as it is now, even if it has changed",
    )
    add(
        "--overwrite",
        action="store_true",
        help="start again; the folder's run is deleted once the new one has a checkpoint",
    )


def add_limits(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--stop-after", metavar="STEP", type=int, help="save and stop at this step; --resume continues from it")
    add("--time-limit", metavar="TIME", help="save and stop within this time, such as 90m or 1h30m")
    add(
        "--max-restarts",
        metavar="N",
        type=int,
        help="how often to restart after a failure without a new step; default: 3, or 0 for a script without a Run",
    )
    add(
        "--stall-timeout",
        metavar="SECONDS",
        type=float,
        help="restart if no process makes progress for this long; 0 turns this off; default: 900",
    )
    add(
        "--debug", action="store_true", help="run one rank in this process, without workers, so that breakpoint() works"
    )
    add("--verify", action="store_true", help="only check that a resume is exact, on a few steps in a scratch folder")


def add_nodes(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "several machines", "Under srun, Paddle's launcher or a PaddleJob, leave these out."
    ).add_argument
    add("--nnodes", metavar="N|MIN:MAX", help="how many machines run this command; with a range, they may come and go")
    add(
        "--node-rank",
        metavar="R",
        type=int,
        help="this machine's number, from 0; with a range, only machine 0 needs it, and with etcd none",
    )
    add(
        "--master",
        metavar="HOST:PORT",
        help="the name or address of machine 0 and a free port on it, or etcd://HOST:PORT/JOB to elect machine 0",
    )
    add(
        "--node-timeout",
        metavar="SECONDS",
        type=float,
        help="how long to wait for a missing machine; default: 300, or --stall-timeout plus 30 if that is less",
    )
