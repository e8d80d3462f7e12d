"""Check that this machine can train, and say how to fix any problem."""

import argparse
import itertools

from psenet.commands import options
from psenet.commands.output import show
from psenet.errors import ConfigError


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", nargs="?", help="also say what is fast in a step of this config's model on a CPU")
    options.add_device(parser)
    options.add_nprocs(parser)
    add("--data", metavar="PATH", help="with a CONFIG: use these labels instead of its training data")
    options.add_label_options(parser)
    options.add_overrides(parser)


def run(arguments: argparse.Namespace) -> int:
    from psenet.commands.checkup import examine
    from psenet.configs.loader import DataOptions
    from psenet.launcher.setup import Command

    findings = [examine(arguments.device, arguments.nprocs)]
    data = DataOptions(arguments.data, None, None, arguments.format, arguments.images, arguments.categories)
    if arguments.config:
        from psenet.commands.step_profile import examine_steps

        command = Command(arguments.config, arguments.overrides, data, reload_data=False)
        command.check(continues_a_run=False)
        findings.append(examine_steps(command))
    elif arguments.overrides or data != DataOptions():
        raise ConfigError("-o and the options for data change a config. Give one, as in `psenet doctor finetune`.")

    failed = False
    for finding in itertools.chain(*findings):
        show(f"{finding.level:<8}{finding.subject:<15}{finding.text}")
        if finding.remedy:
            show(f"{'':<23}{finding.remedy}")
        failed |= finding.level == "FAILED"
    return int(failed)
