"""Measure a detector's precision, recall and hmean (F1), or score the run of your own task."""

import argparse
import contextlib
import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from psenet.commands import options
from psenet.commands.output import describe_scores, notify, show, with_progress
from psenet.errors import ConfigError, InputError
from psenet.system.copies import as_addressed
from psenet.system.user_code import StoredCodeError

if TYPE_CHECKING:
    from collections.abc import Sequence

    from numpy.typing import NDArray

    from psenet.configs.schema import DataConfig
    from psenet.datasets.records import Records
    from psenet.datasets.sources import Reader, Split
    from psenet.detection.evaluate import ModelEvaluation
    from psenet.detection.inference.loading import Model
    from psenet.detection.tally import Tally

_DETECTOR_OPTIONS = ("data", "protocol", "short_size", "sweep", "nprocs", "lines", "text")
_NAMES_A_TEST_CLASS = re.compile(r"data\.test\.(sources\.\d+\.)?type=.*:")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_model(parser)
    source = parser.add_mutually_exclusive_group().add_argument
    source("--data", metavar="PATH", help="the labels to evaluate on; default: those in the model's config")
    source(
        "--split", choices=("val", "test"), help="the config's split to evaluate on; default: test, or val with --sweep"
    )
    options.add_label_options(parser)
    options.add_protocol(parser, default=None)
    options.add_short_size(parser)
    add("--lines", action="store_true", help="score lines of text instead of words, for labels that outline lines")
    add(
        "--text",
        action="store_true",
        help="also score boxes and their texts together, beside RapidOCR's own; needs the extra `text`",
    )
    add(
        "--sweep",
        action="store_true",
        help="find the best thresholds: min_score, and min_area or DBNet's unclip_ratio",
    )
    add(
        "--store",
        action="store_true",
        help="with --sweep: save the best thresholds in the run folder; not allowed on the test split",
    )
    options.add_nprocs(parser)
    options.add_device(parser)
    options.add_overrides(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from psenet.configs.loader import NotADetectorError

    try:
        model = _load(arguments)
    except NotADetectorError:
        _evaluate_task(arguments)
    else:
        _evaluate_detector(arguments, model)


def _evaluate_task(arguments: argparse.Namespace) -> None:
    from psenet.launcher.evaluate import evaluate_task

    unused = [f"--{name.replace('_', '-')}" for name in _DETECTOR_OPTIONS if getattr(arguments, name)]
    if arguments.split == "test":
        unused.append("--split test")
    if unused:
        raise ConfigError(
            f"{unused[0]} is for a text detector, and {arguments.model} is the model of a task. Leave it out, "
            "and give a task its settings with -o task.KEY=VALUE."
        )
    with contextlib.redirect_stdout(sys.stderr):  # the task's own prints
        means = evaluate_task(arguments.model, arguments.config, arguments.overrides, arguments.device)
    show(json.dumps(means) if arguments.json else ", ".join(f"{key} {mean:.4f}" for key, mean in means.items()))


def _evaluate_detector(arguments: argparse.Namespace, model: "Model") -> None:
    from psenet.detection.evaluate import ModelEvaluation
    from psenet.detection.explanation import explain
    from psenet.detection.inference.thresholds import write_thresholds
    from psenet.detection.sweep import Thresholds, best_setting, edge_notice, format_table, grid_around
    from psenet.models.families import family_of

    split, config = _choose_split(arguments, model.config.data), model.config.test_cfg
    read = _reader(arguments, model, split)
    store_in = _folder_to_store_in(arguments, model, split) if arguments.store else None
    present = Thresholds.of(model.config)
    sweep = grid_around(present) if arguments.sweep else []
    placement = model.place(arguments.device, arguments.nprocs)
    evaluation = ModelEvaluation(
        model, split, placement, sweep, arguments.short_size, read, arguments.lines, arguments.text
    )
    records = evaluation.open_records()
    if arguments.text:
        _check_texts(records)
    notify(f"Evaluating {model.name} on {records.describe()}, by {config.protocol}, with {present}.")
    if not arguments.lines:
        _mention_lines(model, records)
    tally = _tally(evaluation, records, _result_path(arguments, split, config.result_path))

    report: dict[str, Any] = tally.counts.summary()
    lines = [describe_scores(report)]
    if tally.others:
        report |= _text_scores(tally)
        lines += _describe_text_scores(report)
    if explanation := explain(tally, config, family_of(model.config.model)):
        report["explanation"] = explanation
        lines.append(explanation)
    if sweep:
        best = best_setting(tally.swept, present)
        rows = {setting: setting.by_key | counts.summary() for setting, counts in tally.swept.items()}
        report |= {"sweep": list(rows.values()), "best": rows[best]}
        lines += ["", format_table(tally.swept, best), "", f"Best: {best}, on {describe_scores(rows[best])}"]
    show(json.dumps(report) if arguments.json else "\n".join(lines))
    if sweep and (notice := edge_notice(tally.swept, best)):
        notify(notice)
    if store_in:
        write_thresholds(store_in, model.checksum, best.by_key, records.describe())
        notify(f"Stored {best} in {as_addressed(store_in)}. Every command now uses them with these weights.")


def _mention_lines(model: "Model", records: "Records") -> None:
    from psenet.detection.units import unit_of

    config = model.config.model
    if config.detection_head.layout is True and config.unit == "words" and unit_of(records) == "lines":
        notify("These labels outline lines, but the model's words are scored. To score its lines, add --lines.")


def _check_texts(records: "Records") -> None:
    from psenet.detection.inference.recognition import check_installed

    check_installed()
    if not any(label.text and not label.ignore for index in range(len(records)) for label in records.instances(index)):
        raise ConfigError(f"--text: there is no text to compare with in {records.describe()}. Leave it out.")


def _text_scores(tally: "Tally") -> dict[str, Any]:
    from psenet.detection.page_scores import STOCK, STOCK_TEXT, TEXT

    ours = {f"text_{name}": getattr(tally.others[TEXT], name) for name in ("precision", "recall", "hmean")}
    return ours | {"rapidocr": {"hmean": tally.others[STOCK].hmean, "text_hmean": tally.others[STOCK_TEXT].hmean}}


def _describe_text_scores(report: dict[str, Any]) -> list[str]:
    return [
        "Box and text: precision {text_precision:.4f}, recall {text_recall:.4f}, hmean {text_hmean:.4f}".format(
            **report
        ),
        "RapidOCR with its own detector: hmean {hmean:.4f}, and {text_hmean:.4f} for box and text".format(
            **report["rapidocr"]
        ),
    ]


def _load(arguments: argparse.Namespace) -> "Model":
    from psenet.configs.loader import DataOptions
    from psenet.detection.inference.loading import load_model
    from psenet.detection.inference.predictor import check_short_size

    if arguments.short_size is not None:
        check_short_size(arguments.short_size, "--short-size")
    if arguments.store and not arguments.sweep:
        raise ConfigError("--store keeps the best setting of a sweep. Add --sweep.")
    if arguments.sweep and (arguments.lines or arguments.text):
        raise ConfigError("--sweep tunes on what the model was trained to find. Leave out --lines and --text.")
    if (arguments.format or arguments.images or arguments.categories) and not arguments.data:
        raise ConfigError("--format, --images and --categories describe the labels of --data. Add --data PATH.")
    data = DataOptions(
        test=arguments.data, format=arguments.format, images=arguments.images, categories=arguments.categories
    )
    model = load_model(arguments.model, config=arguments.config, overrides=arguments.overrides, data=data)
    test_cfg = replace(model.config.test_cfg, protocol=arguments.protocol or model.config.test_cfg.protocol)
    return replace(model, config=replace(model.config, test_cfg=test_cfg))


def _choose_split(arguments: argparse.Namespace, data: "DataConfig") -> "Split":
    wanted: list[Split] = ["val", "test"] if arguments.sweep else ["test", "val"]
    if arguments.data or arguments.split:
        wanted = [arguments.split or "test"]  # --data takes the place of data.test
    for split in wanted:
        if getattr(data, split):
            return split
    missing = " or ".join(f"data.{split}" for split in wanted)
    raise ConfigError(f"{arguments.model}: its config has no {missing}. Give labels with --data.")


def _result_path(arguments: argparse.Namespace, split: "Split", path: str | None) -> str | None:
    """Where to write the detections. The config's path is the test submission, which validation may not replace."""
    if not path or arguments.sweep:
        return None
    if _overrides_result_path(arguments.overrides):
        return path
    if split != "test":
        return None
    if not arguments.config and not Path(os.path.realpath(os.path.expanduser(path))).is_relative_to(Path.cwd()):
        notify(
            f"The model's stored config would write the detections to {path}, outside the working folder. "
            "To have them, add -o test_cfg.result_path=PATH."
        )
        return None
    return path


def _overrides_result_path(overrides: "Sequence[str]") -> bool:
    pairs = (override.partition("=")[::2] for override in overrides)
    return any(key.strip().startswith("test_cfg") and "result_path" in key + value for key, value in pairs)


def _reader(arguments: argparse.Namespace, model: "Model", split: "Split") -> "Reader | None":
    """A holdout of changed data may have images that were trained on, so the run's own takes its place."""
    from psenet.detection.evaluate import holdout_has_moved, own_holdout

    if not holdout_has_moved(model, split):
        return None
    change = f"The training data or its holdout has changed since {arguments.model} was trained"
    if read := own_holdout(model, split):
        notify(f"{change}. Using the images that it held out, with the labels that it stored.")
        return read
    raise ConfigError(
        f"{change}, so data.val may have images that it was trained on. "
        "Put the data back, or give other labels with --data."
    )


def _folder_to_store_in(arguments: argparse.Namespace, model: "Model", split: "Split") -> Path:
    from psenet.detection.evaluate import is_test_data
    from psenet.detection.inference.loading import load_model

    if model.run_folder is None:
        raise ConfigError(f"--store: {arguments.model} is not part of a run. Give the run's folder, or use -o.")
    # As it was before --data and -o replaced it. An option that names its class only allows that to run.
    naming = [override for override in arguments.overrides if _NAMES_A_TEST_CLASS.match(override)]
    test = load_model(arguments.model, config=arguments.config, overrides=naming).config.data.test
    try:
        on_test = (split == "test" and not arguments.data) or is_test_data(model.config.data, split, test)
    except StoredCodeError:
        raise
    except InputError:  # a test split that is not at hand cannot be compared; bad --data is reported next
        on_test = False
    if on_test:
        raise ConfigError(
            f"--store: {arguments.data or f'data.{split}'} is the config's test split, or shares images "
            "with it, and thresholds chosen there would flatter its score. Tune on other images with --data, "
            "or leave out --store."
        )
    return model.run_folder


def _tally(evaluation: "ModelEvaluation", records: "Records", result_path: str | None) -> "Tally":
    from psenet.detection.submission import writing_results

    with contextlib.ExitStack() as stack:
        write = stack.enter_context(writing_results(Path(result_path).expanduser(), records)) if result_path else None
        bar = stack.enter_context(contextlib.closing(with_progress(range(len(records)), "Evaluating")))

        def on_result(index: int, polygons: "Sequence[NDArray]") -> None:
            if write:
                write(index, polygons)
            next(bar)

        tally = evaluation.run(on_result)
    if result_path:
        notify(f"Wrote the detections to {result_path}.")
    return tally
