"""Evaluation during training. Only `data.val` chooses the best weights; `data.test` is for information."""

import functools
from collections.abc import Callable

from psenet.datasets.records import Records
from psenet.datasets.sources import open_split
from psenet.launcher.checkpoints import best
from psenet.launcher.checkpoints.checkpoint import Arrays
from psenet.launcher.inference.evaluation import evaluate_among, summary
from psenet.launcher.inference.network import EagerNetwork
from psenet.launcher.inference.predictor import Predictor
from psenet.launcher.processes.group import Group
from psenet.launcher.processes.link import Link
from psenet.launcher.processes.messages import Phase
from psenet.launcher.training.events import Evaluating, Notice
from psenet.launcher.training.job import Job
from psenet.launcher.training.recorder import Recorder
from psenet.launcher.training.schedule import Position, Split
from psenet.launcher.watching.reviewer import Reviewer
from psenet.models.weights.files import read_weights


class Validator:
    def __init__(self, job: Job, link: Link, group: Group, recorder: Recorder, weights: Callable[[], Arrays]) -> None:
        self._job, self._link, self._group, self._recorder = job, link, group, recorder
        self._current_weights = weights
        self._records: dict[Split, Records] = {}

    @functools.cached_property
    def _network(self) -> EagerNetwork:
        """A model of its own, so that evaluating cannot disturb training."""
        return EagerNetwork(self._job.config.model)

    def run(self, splits: list[Split], position: Position, stop: Callable[[], bool]) -> bool:
        """Returns False if `stop` cut it short on any rank."""
        return all(self._evaluate(split, position, stop) for split in splits)

    def _evaluate(self, split: Split, position: Position, stop: Callable[[], bool]) -> bool:
        config, folder, leads = self._job.config, self._job.request.folder.path, self._group.rank == 0
        self._link.enter(Phase(f"preparing to evaluate on data.{split}"))
        if split not in self._records:
            self._records[split] = open_split(
                config.data, split, config.train_cfg.seed, lambda text: self._link.send(Notice(text))
            )
        records, section = self._records[split], getattr(config.data, split)
        # The test split scores the weights that the run hands on, which are the best where it keeps such.
        kept = best.read_best(folder) if leads and split == "test" and config.data.val else None
        weights = (read_weights(folder / best.WEIGHTS) if kept else self._current_weights()) if leads else {}
        self._network.load(weights)
        self._group.broadcast(self._network.tensors().values())  # each rank's BatchNorm statistics are its own

        def go_on(index: int) -> bool:
            self._link.enter(Phase(f"evaluating {records.name(index)}"))
            if leads:
                self._link.send(Evaluating(split, index, len(records)))
            return not stop()

        predictor = Predictor(self._network, section.short_size, config.test_cfg)
        reviewer = Reviewer(section.short_size)
        counts = evaluate_among(self._group, predictor, records, go_on, reviewer.see)
        if counts is None:
            return False
        shares = self._group.gather(reviewer.share())
        if leads and (split == "val" or not config.data.val):
            review = reviewer.review(shares, records, split, position.step)
            self._recorder.review(review, reviewer.samples(shares, records))
        values = {"split": split, **summary(counts), "weights_step": kept.step if kept else position.step}
        if leads and split == "val" and (fingerprint := self._job.val_fingerprint):
            self._recorder.finish_saving()  # best weights never lie in a folder that has no checkpoint
            values["best"] = best.offer(folder, weights, position.step, counts.hmean, fingerprint)
        self._recorder.evaluation(position, values)
        return True
