"""Start a script of your own as supervised ranks."""

import argparse

from psenet.commands import options


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module, as for python -m")
    options.add_nprocs(parser)
    options.add_device(parser)
    kernels = parser.add_mutually_exclusive_group().add_argument
    kernels(
        "--fast-cpu",
        action="store_const",
        const=True,
        help="use the fast CPU kernels for all layers and optimizers; default: only for the states of a Run",
    )
    kernels("--no-fast-cpu", dest="fast_cpu", action="store_const", const=False, help="use only Paddle's own kernels")
    add(
        "--amp",
        metavar="TYPE",
        choices=("bfloat16", "float32", "auto"),
        help="what the fast CPU kernels compute in: bfloat16, float32, or auto for the faster one; default: float32",
    )
    options.add_run_folder(parser, "script", resume_takes_folder=False)
    options.add_limits(parser)
    add(
        "--restart-args",
        metavar="ARGS",
        default="",
        help='added to the script\'s arguments at a restart, such as --restart-args="--resume last"',
    )
    options.add_nodes(parser)
    add("script", metavar="SCRIPT", help="a Python script; what follows it is passed on to it")
    add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="the script's own arguments")


def run(arguments: argparse.Namespace) -> None:
    from psenet.launcher.engine.session import FolderOptions, Limits
    from psenet.launcher.engine.tuning import Tuning
    from psenet.launcher.runtime.launchers import find_cluster
    from psenet.launcher.script import Script, run_script

    tuning = Tuning(arguments.fast_cpu, arguments.amp)
    script = Script(arguments.script, arguments.arguments, arguments.is_module, arguments.restart_args, tuning)
    folder = FolderOptions(arguments.checkpoint, arguments.resume, arguments.overwrite, arguments.reload_data)
    limits = Limits(
        stop_after=arguments.stop_after,
        time_limit=arguments.time_limit,
        max_restarts=arguments.max_restarts,
        stall_timeout=arguments.stall_timeout,
        node_timeout=arguments.node_timeout,
        debug=arguments.debug,
    )
    cluster = find_cluster(arguments.nnodes, arguments.node_rank, arguments.master)
    run_script(script, folder, limits, cluster, arguments.device, arguments.nprocs, arguments.verify)
