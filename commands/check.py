"""Check labels and images before training, and list every problem."""

import argparse
import contextlib
import json
from dataclasses import replace
from typing import TYPE_CHECKING

from psenet.commands import options
from psenet.commands.output import notify, show, with_progress
from psenet.errors import ConfigError, InputError
from psenet.system.logs import counted

if TYPE_CHECKING:
    from psenet.configs.schema import Config
    from psenet.datasets.checking.report import SplitReport

_PLACES_TO_SHOW = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_source(parser)
    add("--val", metavar="PATH", help="validation labels to check too, and to compare with the training images")
    add("--draw", metavar="DIR", type=options.path, help="save pictures of the labels, and of what training sees")
    add("--samples", metavar="N", type=int, default=16, help="how many pictures to save; default: 16")
    add("--all", action="store_true", help=f"list every problem; default: the first {_PLACES_TO_SHOW} of each kind")
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> int:
    from psenet.datasets.checking import check_fully
    from psenet.datasets.loading.order import SampleOrder
    from psenet.datasets.problems import Problem
    from psenet.datasets.transforms import prepare
    from psenet.detection.drawing import draw_samples

    if arguments.samples < 1:
        raise ConfigError(f"--samples is {arguments.samples}. Set it to 1 or more.")
    config = _as_a_cpu_would_train(options.load_source(arguments, arguments.val))
    data, seed = config.data, config.train_cfg.seed
    reports = check_fully(data, seed, with_progress)
    if train := reports[0].records:
        if shortfall := SampleOrder(len(train), data.batch_size, seed, train.weights()).shortfall("images"):
            reports[0].problems.append(Problem(arguments.source, None, shortfall))
        section = prepare(data.train)
        if arguments.draw:
            drawn = draw_samples(
                train, replace(config, data=replace(data, train=section)), arguments.draw, arguments.samples
            )
            notify(f"Drew {counted(drawn, 'sample')} in {arguments.draw}: words are green, and ignored text is red.")
    if arguments.json:
        _print_json(reports)
    else:
        _print_text(reports, None if arguments.all else _PLACES_TO_SHOW)
    return InputError.exit_code if any(problem.fatal for report in reports for problem in report.problems) else 0


def _as_a_cpu_would_train(config: "Config") -> "Config":
    """With sizes fitted to the labels that can be read."""
    from psenet.configs.loader.auto import auto_keys
    from psenet.datasets.sources import open_source

    if not auto_keys(config):
        return config

    from psenet.detection.auto import fit_sizes, fit_to
    from psenet.launcher.runtime.placement import Placement

    placement = Placement("cpu", 1, 1, 1)
    with contextlib.suppress(InputError):  # the check itself lists every fault
        return fit_to(config, open_source(config.data.train, "data.train", "list"), placement)
    return fit_sizes(config, None, placement)


def _print_json(reports: "list[SplitReport]") -> None:
    problems = [
        {"file": item.file, "line": item.line, "message": item.message, "severity": _severity(item.fatal)}
        for report in reports
        for item in report.problems
    ]
    splits = {report.key.removeprefix("data."): report.summary() for report in reports}
    show(json.dumps({**splits["train"], "problems": problems, "splits": splits}))


def _print_text(reports: "list[SplitReport]", limit: int | None) -> None:
    """Errors come after the warnings, and the counts last, so that what matters most stays on the screen."""
    from psenet.datasets.problems import grouped
    from psenet.datasets.records import MODEL_LABELLED

    problems = sorted((problem for report in reports for problem in report.problems), key=lambda item: item.fatal)
    for group in grouped(problems):
        severity, first = _severity(group[0].fatal), group[:limit]
        for problem in first:
            show(f"{severity}: {problem.printable()}")
        if more := len(group) - len(first):
            show(f"  ... and {more:,} more like these: {counted(len(group), severity)} in all. --all lists them.")
    for report in reports:
        if report.records is None:
            continue
        summary = report.summary()
        show(f"{report.key}: {report.records.describe()}")
        words = f"{counted(report.instances, 'word')}, {report.ignored:,} of them ignored"
        show(f"  {words}; images with none usable: {report.without_text:,}")
        if unchecked := summary["images_unchecked"]:
            show(f"  {counted(unchecked, 'unchecked image')}, with the flag {MODEL_LABELLED} still ticked")
        if summary["text_height"]:
            own, scaled = (" / ".join(map(str, summary[key] or ())) for key in ("text_height", "scaled_text_height"))
            as_seen = f", or {scaled} at short_size={report.short_size}" if scaled else ""
            show(f"  text height (5% / median / 95%): {own} pixels{as_seen}")
    errors = sum(problem.fatal for problem in problems)
    verdict = "Fix the errors before training." if errors else "Nothing here stops training."
    show(f"Errors: {errors:,}. Warnings: {len(problems) - errors:,}. {verdict}")


def _severity(fatal: bool) -> str:
    return "error" if fatal else "warning"
