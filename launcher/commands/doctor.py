"""Check that this machine can train, and say what to do where it cannot."""

import argparse


def configure(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    from psenet.launcher.doctor import examine

    failed = False
    for finding in examine():
        print(f"{finding.level:<8}{finding.subject:<15}{finding.text}", flush=True)
        if finding.remedy:
            print(f"{'':<23}{finding.remedy}", flush=True)
        failed |= finding.level == "FAILED"
    return int(failed)
