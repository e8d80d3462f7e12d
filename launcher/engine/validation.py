"""Evaluation during training. Only `data.val` chooses weights and thresholds; `data.test` is for information."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from typing import Any

import paddle

from psenet.configs.schema import TestConfig
from psenet.datasets.records import Records
from psenet.datasets.sources import open_split
from psenet.launcher.detection.explanation import explain
from psenet.launcher.detection.review import Reviewer
from psenet.launcher.detection.sweep import Thresholds, best_setting, edge_notice, grid_around
from psenet.launcher.detection.tally import Observer, Tally, tally_share
from psenet.launcher.engine.events import Evaluating, Notice
from psenet.launcher.engine.job import Job
from psenet.launcher.engine.recorder import Recorder
from psenet.launcher.engine.schedule import Due, Position, Split
from psenet.launcher.inference.predictor import Predictor
from psenet.launcher.inference.runtimes import EagerNetwork
from psenet.launcher.runs import best
from psenet.launcher.runs.checkpoint import Arrays
from psenet.launcher.runs.thresholds import read_thresholds, write_thresholds
from psenet.launcher.runtime.group import Group
from psenet.launcher.runtime.link import Link
from psenet.launcher.runtime.messages import Phase
from psenet.models.families import family_of
from psenet.models.weights.files import read_weights

Stop = Callable[[], bool]


class Validator:
    def __init__(self, job: Job, link: Link, group: Group, recorder: Recorder, weights: Callable[[], Arrays]) -> None:
        self._job, self._link, self._group, self._recorder = job, link, group, recorder
        self._folder, self._leads = job.request.folder.path, group.rank == 0
        self._current_weights = weights
        self._records: dict[Split, Records] = {}

    @functools.cached_property
    def _model(self) -> Any:
        """A model of its own, so that evaluating cannot disturb training."""
        return family_of(self._job.config.model).build(self._job.config.model)

    def run(self, due: list[Due], position: Position, stop: Stop) -> bool:
        """Returns False if `stop` cut it short on any rank."""
        return all(
            self._tune(position, stop) if task == "tune" else self._evaluate(task, position, stop) for task in due
        )

    def _evaluate(self, split: Split, position: Position, stop: Stop) -> bool:
        config, records = self._job.config, self._open(split)
        # The test split scores what the run hands on: the best weights where it keeps such, with their thresholds.
        kept, stored = self._best() if split == "test" and config.data.val else (None, {})
        weights, test_cfg = self._load(kept), replace(config.test_cfg, **stored)
        reviewer = Reviewer(getattr(config.data, split).short_size)
        tally = self._tally(split, test_cfg, stop, observe=reviewer.see)
        if tally is None:
            return False
        shares = self._group.gather(reviewer.share())
        if not self._leads:
            return True
        if split == "val" or not config.data.val:
            review = reviewer.review(shares, records, split, position.step)
            self._recorder.review(review, reviewer.samples(shares, records))
        values = {"split": split, **tally.counts.summary(), "weights_step": (kept or position).step, **stored}
        if explanation := explain(tally, test_cfg):
            values["explanation"] = explanation
        if split == "val" and (fingerprint := self._job.val_fingerprint):
            self._recorder.finish_saving()  # best weights never lie in a folder that has no checkpoint
            values["best"] = best.offer(self._folder, weights, position.step, tally.counts.hmean, fingerprint)
        self._recorder.evaluation(position, values)
        return True

    def _tune(self, position: Position, stop: Stop) -> bool:
        records, test_cfg = self._open("val"), self._job.config.test_cfg
        kept, _ = self._best()
        if kept is None:
            self._link.send(Notice(f"The thresholds are not tuned, since {best.WEIGHTS} is missing or damaged."))
            return True
        self._load(kept)
        present = Thresholds.of(test_cfg)
        tally = self._tally("val", test_cfg, stop, sweep=grid_around(present))
        if tally and self._leads:
            chosen = best_setting(tally.swept, present)
            write_thresholds(self._folder, kept.checksum, chosen._asdict(), records.describe())
            # The row comes last: until it is there, a resume tunes again.
            values = {"split": "val", **tally.swept[chosen].summary(), "weights_step": kept.step, **chosen._asdict()}
            self._recorder.evaluation(position, values, event="tune")
            if notice := edge_notice(tally.swept, chosen):
                self._link.send(Notice(notice))
        return tally is not None

    def _open(self, split: Split) -> Records:
        self._link.enter(Phase(f"preparing to evaluate on data.{split}"))
        if split not in self._records:
            config = self._job.config
            self._records[split] = open_split(config.data, split, config.train_cfg.seed)
        return self._records[split]

    def _best(self) -> tuple[best.Best | None, dict[str, Any]]:
        """The record of the best weights and the thresholds stored for them, as rank 0 finds them."""
        kept = best.read_best(self._folder) if self._leads else None
        found = self._group.gather(kept and (astuple(kept), read_thresholds(self._folder, kept.checksum)))[0]
        return (best.Best(*found[0]), found[1]) if found else (None, {})

    def _load(self, kept: best.Best | None) -> Arrays:
        """Give every rank the best weights, or else the present ones. Rank 0 also returns them."""
        weights: Arrays = {}
        if self._leads:
            weights = read_weights(self._folder / best.WEIGHTS) if kept else self._current_weights()
        tensors = self._model.state_dict()
        for key, array in weights.items():
            tensors[key].set_value(array)
        self._group.broadcast(tensors.values())  # each rank's BatchNorm statistics are its own
        self._network = EagerNetwork(self._model, paddle.get_device().partition(":")[0])
        return weights

    def _tally(
        self,
        split: Split,
        test_cfg: TestConfig,
        stop: Stop,
        sweep: Sequence[Thresholds] = (),
        observe: Observer | None = None,
    ) -> Tally | None:
        """The sum over all ranks, or None if any of them stopped short."""
        records, group = self._records[split], self._group

        def go_on(index: int) -> bool:
            self._link.enter(Phase(f"evaluating {records.name(index)}"))
            group.note_progress()
            if self._leads:
                self._link.send(Evaluating(split, index, len(records)))
            return not stop()

        predictor = Predictor(self._network, getattr(self._job.config.data, split).short_size, test_cfg)
        share = tally_share(
            predictor, records, rank=group.rank, ranks=group.size, sweep=sweep, observe=observe, go_on=go_on
        )
        total = sum(map(Tally.from_json, group.gather(share.to_json())), Tally())
        return total if total.counts.images == len(records) else None
