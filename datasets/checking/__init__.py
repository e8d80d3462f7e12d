"""Finds what is wrong with a run's data before the run does."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from psenet.configs.schema.data import HOLDOUT, DataConfig, Section
from psenet.datasets.checking.duplicates import Duplicates
from psenet.datasets.checking.overlap import mispairing
from psenet.datasets.checking.report import Findings, SplitReport, examine
from psenet.datasets.formats import FORMATS
from psenet.datasets.problems import Problem, bad_share, too_many
from psenet.datasets.records import Records
from psenet.datasets.sources import SPLITS, Split, open_source, select_split
from psenet.errors import InputError
from psenet.system.machine import usable_cores

Progress = Callable[[Sequence[int], str], Iterable[int]]

#: How many images of a split the quick check looks at.
QUICK_SAMPLE = 1000
_MAX_THREADS = 8
_CHUNK = 64


def check_quickly(records: Records, section: Section, key: str) -> list[Problem]:
    """What the labels and image headers of an even sample show. Nothing is decoded."""
    report = SplitReport(key, section.short_size, records)
    if records.stored:
        for index in range(0, len(records), -(-len(records) // QUICK_SAMPLE)):
            report.add(examine(records, index, decode=False))
    return [*report.problems, *report.size_warnings()]


def check_fully(data: DataConfig, seed: int, progress: Progress) -> list[SplitReport]:
    """A report for each split, training first. Every image is decoded."""
    sections = {split: section for split in SPLITS if (section := getattr(data, split))}
    reports = {split: SplitReport(f"data.{split}", section.short_size) for split, section in sections.items()}
    for split, section in sections.items():
        if section.type != HOLDOUT:
            _open(data, split, seed, reports)
    train = reports["train"].records
    duplicates = {
        split: Duplicates(report.records, train)
        for split, report in reports.items()
        if split != "train" and report.records and train
    }
    for split, report in reversed(reports.items()):  # training images are compared with those before them
        for index, findings in enumerate(_examine_all(report, progress)):
            report.add(findings)
            if findings.thumbnail is None:
                continue
            if split in duplicates:
                duplicates[split].remember(index, findings.thumbnail)
            for finder in duplicates.values() if split == "train" else ():
                finder.compare(index, findings.thumbnail)
        if sections[split].on_error == "skip":
            _allow_skipping(report)
        report.problems += report.size_warnings()
        own_source = split != "train" and sections[split].type != HOLDOUT
        if own_source and report.records and train and (problem := mispairing(report.records, train, report.key)):
            report.problems.append(problem)
    for split, finder in duplicates.items():
        reports[split].problems += finder.confirm()
    return list(reports.values())


def _open(data: DataConfig, split: Split, seed: int, reports: dict[Split, SplitReport]) -> None:
    report = reports[split]
    try:
        whole = open_source(getattr(data, split), report.key, "list")
        report.problems += whole.problems
        report.records = select_split(whole, data, split, seed)
        if split == "train" and data.train.holdout:
            reports["val"].records = select_split(whole, data, "val", seed)
    except InputError as error:
        report.problems.append(Problem(report.key, None, str(error).removeprefix(f"{report.key}: ")))


def _examine_all(report: SplitReport, progress: Progress) -> Iterator[Findings]:
    if (records := report.records) is None:
        return
    indices = range(len(records))
    with ThreadPoolExecutor(min(usable_cores(), _MAX_THREADS)) as pool:
        for start in progress(indices[::_CHUNK], f"Checking {report.key}"):
            yield from pool.map(partial(examine, records, decode=True), indices[start : start + _CHUNK])


def _allow_skipping(report: SplitReport) -> None:
    """Bad records do not stop a run with `on_error=skip`, unless there are too many."""
    bad = [problem for problem in report.problems if problem.fatal]
    if report.records is None or not bad:
        return
    per_image = report.records.format in FORMATS and FORMATS[report.records.format].per_image
    count = len({problem.record(per_image) for problem in bad})
    total = max(report.images, count)
    if too_many(count, total) or not report.images:
        message = f"{bad_share(count, total)}, which is too many to skip. Fix them."
        report.problems.append(Problem(report.key, None, message))
    else:
        report.problems = [replace(problem, fatal=False) for problem in report.problems]
