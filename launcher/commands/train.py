"""Train a model, or continue training one."""

import argparse

from psenet.launcher.commands import options


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "config",
        metavar="CONFIG",
        nargs="?",
        help="a .py or .yaml file, or a bundled recipe's name; --resume DIR needs none",
    )
    options.add_nprocs(parser)
    options.add_device(parser)
    add("--checkpoint", metavar="DIR", help="where to save; default: checkpoints/<config name>")
    add(
        "--resume",
        metavar="DIR",
        nargs="?",
        const=True,
        default=False,
        help="continue from DIR, and save there unless --checkpoint is given; "
        "without DIR, continue in the save folder, or start if it has no checkpoint",
    )
    add(
        "--reload-data",
        action="store_true",
        help="at a resume, take up the labels as they are now, in place of those that the run stored",
    )
    add("--overwrite", action="store_true", help="delete a run that is already in the save folder")
    add("--data", metavar="PATH", help="train on these labels, and drop the config's own val and test sets")
    add("--val", metavar="PATH", help="validate on these labels")
    options.add_label_options(parser)
    options.add_overrides(parser)
    add(
        "--stop-after",
        metavar="STEP",
        type=int,
        help="save and stop at this step, leaving the schedule as it is",
    )
    add("--time-limit", metavar="TIME", help="save and stop within this time, such as 90m or 1h30m")
    add(
        "--max-restarts",
        metavar="N",
        type=int,
        default=3,
        help="restarts since the last saved progress; default: 3",
    )
    add(
        "--stall-timeout",
        metavar="SECONDS",
        type=float,
        default=900,
        help="end an attempt in which no rank makes progress for this long; default: 900, and 0 for never",
    )
    add = parser.add_argument_group(
        "several machines", "Under srun or Paddle's launcher, leave these out."
    ).add_argument
    add("--nnodes", metavar="N", type=int, help="how many machines run this command")
    add("--node-rank", metavar="R", type=int, help="which of them this one is, from 0")
    add("--master", metavar="HOST:PORT", help="node 0's name or address, and a free port there")
    add(
        "--node-timeout",
        metavar="SECONDS",
        type=float,
        help="how long to wait for a missing node; default: 300, or 30 more than --stall-timeout if that is less",
    )


def run(arguments: argparse.Namespace) -> None:
    from psenet.launcher.train import train

    train(**{name: value for name, value in vars(arguments).items() if name != "run"})
