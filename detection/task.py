"""Text detection as a `Task`. Only `data.val` chooses weights and thresholds; `data.test` is for information."""

import hashlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from psenet.configs.loader.auto import scale_of
from psenet.configs.schema import Config, Section, TestConfig
from psenet.configs.schema.data import HOLDOUT
from psenet.datasets.checking import check_quickly
from psenet.datasets.checking.overlap import mispairing
from psenet.datasets.loading.order import Draw
from psenet.datasets.problems import grouped, way_out
from psenet.datasets.records import MODEL_LABELLED, Records
from psenet.datasets.scoring import Counts, score_image
from psenet.datasets.sources import Reader, Split, open_split
from psenet.datasets.sources.combined import unseen
from psenet.datasets.sources.skipping import Failures
from psenet.datasets.sources.with_generated import with_generated
from psenet.detection.comparison import CountsByImage, measure_gain
from psenet.detection.evaluate import is_test_data
from psenet.detection.explanation import explain
from psenet.detection.inference.builtin import is_builtin
from psenet.detection.inference.predictor import Predictor
from psenet.detection.inference.saved_detector import open_detector
from psenet.detection.inference.thresholds import TUNED_KEYS, encode_thresholds, read_thresholds
from psenet.detection.review import Reviewer, draw_marks, encode_review
from psenet.detection.samples import TrainingSamples, collate, sample_bytes
from psenet.detection.start import keep_start, network_with, open_start, verdict
from psenet.detection.sweep import Thresholds, best_setting, edge_notice, grid_around
from psenet.detection.tally import Observer, Tally, tally_share
from psenet.errors import ConfigError, DataError, InputError
from psenet.launcher.engine.evaluation import Evaluation
from psenet.launcher.engine.fingerprint import digest_of_sample
from psenet.launcher.engine.task import Plan, Task
from psenet.launcher.runs import best
from psenet.launcher.runs.checkpoint import Arrays
from psenet.launcher.runs.folder import REVIEW, THRESHOLDS
from psenet.launcher.runs.metrics import Row
from psenet.launcher.runs.saved_model import SavedModel
from psenet.launcher.runs.stores import Need, store_at
from psenet.models.families import family_of
from psenet.models.preprocess import normalise
from psenet.models.weights.fitting import Shape, fit_weights
from psenet.models.weights.imagenet import fit_backbone
from psenet.system.logs import counted
from psenet.system.outages import patiently

if TYPE_CHECKING:
    import paddle

_log = logging.getLogger(__name__)

_EVALUATED: dict[Split, str] = {"val": "Validating", "test": "Testing"}
#: Of each kind, the first.
_WARNINGS_TO_SHOW = 6
#: Tuning decodes and matches an image at many settings, which takes about as long as this many matchings.
_TUNING_MATCHES = 40
#: On fewer images, the best of many thresholds suits only those images.
_FEWEST_TO_TUNE_ON = 5
#: Scoring the start, which may be larger and pick its own scale, takes about as long as this many validations.
_START_VALIDATIONS = 2
#: Loading a sample and updating the weights take about as long as a crop of this side does in the network.
_FIXED_WORK = 128
_SCORES = ("precision", "recall", "hmean")


class TextDetection(Task):
    def __init__(self, config: Config, read: Reader | None = None) -> None:
        self._config, self._read, self._family = config, read, family_of(config.model)
        self._records: dict[Split, Records] = {}
        self._skipped, self._loaded = Failures("data.train"), 0
        #: The counts of the run's start on each validation image, once it has been scored. Empty if there is no start.
        self._start_counts: list[Counts] | None = None
        #: The thresholds of the best weights, whose file may still be on its way to the disk.
        self._tuned: dict[str, float] = {}

    def build_model(self) -> "paddle.nn.Layer":
        from psenet.models.backbones import freeze_stages

        model = self._family.build(self._config.model)
        freeze_stages(model, self._config.train_cfg.freeze_stages)
        return model

    def build_dataset(self, split: Any) -> Any:
        return TrainingSamples(self._config, self._read) if split == "train" else self._open(split)

    def sample(self, dataset: TrainingSamples, draw: Draw, rng: np.random.Generator) -> dict[str, Any]:
        return dataset[draw]

    def compare_nodes_by(self) -> dict[str, str]:
        train = self._open("train")
        return {"samples": digest_of_sample(lambda index: train[index].image, len(train))}

    def collate(self, items: list[dict[str, Any]]) -> dict[str, Any]:
        return collate(items)

    def loss(self, model: "paddle.nn.Layer", batch: dict[str, Any]) -> dict[str, "paddle.Tensor"]:
        import paddle

        self.note_skips(batch)
        logits = model(normalise(batch["images"]))
        with paddle.amp.auto_cast(enable=False):
            return self._family.loss(logits, batch["masks"], self._config.model)

    def note_skips(self, batch: dict[str, Any]) -> None:
        """Tell of each bad record once, and give up at too many. A loader sees only some, so the rank counts."""
        self._loaded += len(batch["names"]) + len(batch["skipped"])
        for index, fault, records in batch["skipped"]:
            self._skipped.add(index, fault, among=records, reads=self._loaded)

    def prepare(self) -> Plan:
        """Read the labels of every split that the run will use, and run the quick part of `psenet check` on them."""
        config, train = self._config, self._open("train")
        _log.info(f"Training on {train.describe()}.")
        _check(train, config.data.train, "data.train")
        samples = with_generated(train, config.data.train)
        if samples is not train:
            _log.info(f"{samples.describe()}.")
        splits: list[Split] = [split for split in _EVALUATED if getattr(config.data, split)]
        fingerprints = {split: self._check_split(split) for split in splits if config.train_cfg.evaluates}
        tunes = config.train_cfg.tune_thresholds and "val" in fingerprints
        if tunes and is_test_data(config.data, "val", config.data.test, self._read):
            raise ConfigError(
                "train_cfg.tune_thresholds is True, but data.val is the same data as data.test, or shares images "
                "with it, which would flatter the test score. Validate on other images, "
                "or add -o train_cfg.tune_thresholds=False."
            )
        return Plan(
            length=len(samples),
            fingerprint=train.fingerprint(),
            weights=samples.weights(),
            val_fingerprint=self._val_fingerprint(fingerprints["val"]) if "val" in fingerprints else None,
            facts={f"{split} data": fingerprint for split, fingerprint in fingerprints.items()},
            evaluations=tuple(splits[:1]),
            final_evaluations=(*splits[:1], *["tune"] * tunes, *splits[1:]),
            best="hmean",
            sample_bytes=sample_bytes(config),
            noun="images",
            size_keys=("data.train.img_size", "data.train.final_img_size"),
            final_work=_work(config.data.train.final_crop) / _work(config.data.train.img_size),
        )

    def open_pretrained(self, name: str) -> SavedModel:
        path = store_at(Path(name).expanduser()).fetch(Need.MODEL)
        return open_detector(path) if is_builtin(path) or path.exists() else super().open_pretrained(name)

    def initial_weights(self, shapes: Mapping[str, Shape], pretrained: SavedModel | None) -> Arrays:
        """What `train_cfg.pretrain` lacks of the backbone comes from ImageNet. Only the parent downloads."""
        arrays: Arrays = {}
        other_backbone, backbone = False, self._config.model.backbone
        if pretrained:
            fit = fit_weights(shapes, pretrained.weights, pretrained.name)
            _log.info(fit.report())
            # Neither the stem nor the last stage bears on the second, so a misfit there means another kind of block.
            arrays, other_backbone = fit.arrays, any(key.startswith("backbone.layer2.") for key, _, _ in fit.mismatched)
        if backbone.pretrained and any(key.startswith("backbone.") and key not in arrays for key in shapes):
            try:
                fit = fit_backbone(backbone, shapes)
            except InputError as error:
                if not pretrained or isinstance(backbone.pretrained, str):
                    raise
                _log.warning(f"{error}\nGoing on without ImageNet weights: what train_cfg.pretrain lacks starts fresh.")
                return arrays
            if other_backbone:  # the few layers of it that fit by chance would spoil those around them
                _log.warning(
                    "train_cfg.pretrain has another backbone, which is not used. Set model.backbone.type to match it."
                )
                arrays = {key: array for key, array in arrays.items() if not key.startswith("backbone.")}
            _log.info(fit.report())
            arrays = fit.arrays | arrays
        if (frozen := self._config.train_cfg.freeze_stages) and next(iter(shapes)) not in arrays:
            _log.warning(
                f"Warning: train_cfg.freeze_stages is {frozen}, but the backbone's first layer starts fresh, and would "
                "stay random. Set it to 0."
            )
        return arrays

    def keep_start(self, folder: Path, shapes: Mapping[str, Shape], pretrained: SavedModel) -> None:
        config = self._config
        if not config.train_cfg.forget_start:
            images = len(self._open("val")) if config.data.val and config.train_cfg.evaluates else 0
            keep_start(folder, pretrained, config, shapes, images)

    def validate(self, evaluation: Evaluation) -> Row | None:
        if evaluation.is_trial:
            return Counts().summary()
        return self._tune(evaluation) if evaluation.name == "tune" else self._score(evaluation, evaluation.name)

    def evaluation_seconds(self, name: str, measure: Callable[[str], float], ranks: int) -> float:
        """Tuning takes its time over the words that were found. So far there are none, and the labels stand in."""
        if name != "tune":
            return measure(name)
        records, seconds = self._open("val"), []
        for index in range(0, len(records), -(-len(records) // 4)):
            words, began = patiently(partial(records.instances, index)), time.perf_counter()
            score_image([word.polygon for word in words], words, self._config.test_cfg.protocol)
            seconds.append(time.perf_counter() - began)
        validations = 1 + _START_VALIDATIONS if self._may_have_start else 1  # like tuning, that is done once in a run
        return validations * measure("val") + _TUNING_MATCHES * float(np.median(seconds)) * len(records) / ranks

    def describe(self, row: Row) -> str:
        if row["event"] == "train":
            return self._family.log_format.format(**row)
        text = ", ".join(f"{name} {row[name]:.4f}" for name in _SCORES)
        if thresholds := " and ".join(f"{key}={row[key]:g}" for key in TUNED_KEYS if key in row):
            text += f", at {thresholds}"
        if "start_hmean" in row and row["weights_step"] > 0:  # else these are the start's own
            text += "; before training: " + ", ".join(f"{name} {row[f'start_{name}']:.4f}" for name in _SCORES)
        return text

    @property
    def _may_have_start(self) -> bool:
        return bool(self._config.train_cfg.pretrain) and not self._config.train_cfg.forget_start

    @cached_property
    def _plain_model(self) -> "paddle.nn.Layer":
        """For evaluations, which fold and tune a copy of it in their own way."""
        return self._family.build(self._config.model)

    def _open(self, split: Split) -> Records:
        if split not in self._records:
            data, seed = self._config.data, self._config.train_cfg.seed
            records = patiently(lambda: open_split(data, split, seed, self._read))
            if split == "val" and records.twins():
                records = unseen(records, self._open("train"))
            self._records[split] = records
        return self._records[split]

    def _check_split(self, split: Split) -> str:
        """Returns its fingerprint."""
        key, section = f"data.{split}", getattr(self._config.data, split)
        try:
            records = self._open(split)
            _log.info(f"{_EVALUATED[split]} on {records.describe()}.")
            if section.type != HOLDOUT and (problem := mispairing(records, self._open("train"), key)):
                raise DataError(str(problem))
            _check(records, section, key)
            _warn_of_unchecked(records, key)
        except DataError as error:
            setting = "data.train.holdout=0" if section.type == HOLDOUT else f"{key}=None"
            raise DataError(f"{error}\nTo train without this split, add -o {setting}.") from error
        return records.fingerprint()

    def _val_fingerprint(self, of_records: str) -> str:
        val, test = self._config.data.val, self._config.test_cfg
        assert val is not None
        thresholds = float(test.min_score), float(test.min_area), test.kernel_num, test.bbox_type
        # The fingerprint of a user's class knows only its length.
        terms = f"{of_records} {val.short_size} {thresholds}{val.arguments or ''}{self._open('val').revision()}"
        for key in ("protocol", "pixel_score", "unclip_ratio", "seed_score", "score_seeds", "score_inside"):
            # A default goes unsaid, so that the scores of runs without the key still compare.
            if getattr(test, key) != getattr(TestConfig, key):
                terms += f" {getattr(test, key)}"
        if self._config.train_cfg.forget_start:
            terms += " forget_start"
        return hashlib.sha256(terms.encode()).hexdigest()

    def _score(self, evaluation: Evaluation, split: Any) -> Row:
        """Best weights are scored with the thresholds that were stored for them."""
        config, records, leads = self._config, self._open(split), evaluation.group.rank == 0
        kept = evaluation.best if leads else None
        stored = evaluation.gather(self._tuned or read_thresholds(evaluation.folder, kept.checksum) if kept else {})[0]
        predictor = self._predictor(evaluation, split)
        predictor = replace(predictor, config=replace(predictor.config, **stored))
        reviewer = Reviewer(getattr(config.data, split).short_size)
        by_image = CountsByImage()
        tally = self._tally(evaluation, split, predictor, observers=(reviewer.see, by_image.see))
        shares = evaluation.gather(reviewer.share())
        if leads and (split == "val" or not config.data.val):
            evaluation.store(REVIEW, encode_review(reviewer.review(shares, records, split, evaluation.run.step)))
            evaluation.show(map(draw_marks, reviewer.samples(shares, records)))
        row: Row = {**tally.counts.summary(), **stored}
        explanations = [explain(tally, predictor.config, predictor.family)]
        if split == "val" and (before := self._score_start(evaluation)):
            row |= _start_scores(before)
            after = CountsByImage.join(evaluation.gather(by_image.share))
            if not evaluation.best_step:
                gain = measure_gain(before, after, config.train_cfg.best or "hmean")
                row["best"] = gain.is_clear
                explanations.append(verdict(gain, config))
        if explanation := "\n".join(filter(None, explanations)):
            row["explanation"] = explanation
        return row

    def _score_start(self, evaluation: Evaluation) -> list[Counts]:
        if self._start_counts is None:
            by_image = CountsByImage()
            if self._may_have_start and (start := open_start(evaluation, self._config)):
                self._tally(evaluation, "val", start, observers=[by_image.see])
            self._start_counts = CountsByImage.join(evaluation.gather(by_image.share))
        return self._start_counts

    def _tune(self, evaluation: Evaluation) -> Row | None:
        if evaluation.best is None:
            _log.warning(f"The thresholds are not tuned, since {best.WEIGHTS} is missing or damaged.")
            return None
        before = self._score_start(evaluation)
        predictor = self._predictor(evaluation, "val")
        key = predictor.family.tuned_key
        chosen = Thresholds(predictor.config.min_score, getattr(predictor.config, key), key)
        if evaluation.best.step == 0:  # the start keeps its own
            counts = sum(before, Counts())
        elif len(self._open("val")) < _FEWEST_TO_TUNE_ON:
            counts = self._tally(evaluation, "val", predictor).counts
            if evaluation.group.rank == 0:
                _log.info(f"The thresholds stay as they are: tuning them takes {_FEWEST_TO_TUNE_ON} validation images.")
        else:
            swept = self._tally(evaluation, "val", predictor, sweep=grid_around(chosen)).swept
            chosen = best_setting(swept, chosen)
            counts = swept[chosen]
            self._tuned = dict(chosen.by_key)
            if evaluation.group.rank == 0:
                tuned_on = self._open("val").describe()
                evaluation.store(THRESHOLDS, encode_thresholds(evaluation.best.checksum, chosen.by_key, tuned_on))
                if notice := edge_notice(swept, chosen):
                    _log.warning(notice)
        return {"event": "tune", "split": "val", **counts.summary(), **chosen.by_key, **_start_scores(before)}

    def _predictor(self, evaluation: Evaluation, split: Split) -> Predictor:
        config = self._config
        if evaluation.best and evaluation.best.step == 0 and (start := open_start(evaluation, config)):
            return start
        network = network_with(self._plain_model, evaluation.weights(), evaluation, config)
        return Predictor.of(network, scale_of(config, split), config)

    def _tally(
        self,
        evaluation: Evaluation,
        split: Split,
        predictor: Predictor,
        sweep: Sequence[Thresholds] = (),
        observers: Sequence[Observer] = (),
    ) -> Tally:
        """The sum over all ranks."""
        records, group = self._open(split), evaluation.group
        share = tally_share(
            predictor,
            records,
            rank=group.rank,
            ranks=group.size,
            sweep=sweep,
            observers=observers,
            go_on=lambda index: evaluation.go_on(index, len(records), patiently(partial(records.name, index))),
        )
        return sum(map(Tally.from_json, evaluation.gather(share.to_json())), Tally())


def _work(crop: int) -> int:
    return crop**2 + _FIXED_WORK**2


def _start_scores(images: Sequence[Counts]) -> Row:
    total = sum(images, Counts())
    return {f"start_{name}": getattr(total, name) for name in _SCORES} if images else {}


def _warn_of_unchecked(records: Records, key: str) -> None:
    if unchecked := int(records.unchecked().sum()):
        _log.warning(
            f"Warning: {key} has {counted(unchecked, 'image')} with the flag {MODEL_LABELLED}, where a score only "
            "tells how well two models agree. Check some images, and untick their flag."
        )


def _check(records: Records, section: Section, key: str) -> None:
    on_opening = () if section.type == HOLDOUT else records.problems  # a holdout's are the training split's
    for problem in on_opening:
        if problem.fatal:
            _log.warning(f"Skipped in {key}: {problem}")
    problems = [*on_opening, *check_quickly(records, section, key)]
    if error := next((problem for problem in problems if problem.fatal and problem.file == key), None):
        raise DataError(str(error))
    # With on_error=skip, an unreadable image is reported when a rank meets it.
    if section.on_error == "raise" and (error := next((problem for problem in problems if problem.fatal), None)):
        raise DataError(f"{error} {way_out(key)}")
    # Those about the whole split come first, since they matter most.
    warnings = sorted((problem for problem in problems if not problem.fatal), key=lambda problem: problem.file != key)
    kinds = grouped(warnings)[:_WARNINGS_TO_SHOW]
    for first, *_ in kinds:
        _log.warning(f"Warning: {first}")
    if len(warnings) > len(kinds):
        _log.warning(f"{key} has at least {len(warnings):,} warnings. `psenet check` lists them all.")
