"""The one writer of a run's folder. It lives in the parent of node 0, so it outlasts any rank.

The ranks send it their commits, and it turns those into rows and checkpoints. After a failure it picks the survivor
that holds the newest commit, and saves that. Where none does, it saves its backup: a commit that it keeps in its
memory, and renews far more often than a disk should be written.
"""

import collections
import contextlib
import logging
import shlex
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from psenet.errors import NonFiniteError, PSENetError
from psenet.launcher.runs import best, messages, snapshot
from psenet.launcher.runs.best_keeper import BestKeeper
from psenet.launcher.runs.checkpoint import Checkpoint, Manifest, State, flat_config
from psenet.launcher.runs.commits import Commits, Joint
from psenet.launcher.runs.dashboards import Dashboards
from psenet.launcher.runs.deputy import Briefing
from psenet.launcher.runs.folder import RunFolder, keeps_weights
from psenet.launcher.runs.heading import Heading
from psenet.launcher.runs.metrics import MetricsLog, Row
from psenet.launcher.runs.position import Position
from psenet.launcher.runs.saver import Saver
from psenet.launcher.runs.status import Status, read_status, write_status
from psenet.launcher.runtime.link import Answer, Request
from psenet.system import files

_log = logging.getLogger(__name__)

#: Backups take this share of the time, and so does writing some of them. That is no more than a disk bears for years.
_SAVING_SHARE = 0.01
_BYTES_A_SECOND = 2 * 2**20
#: The least and the most time between two writes, and between two backups.
SAVE_SECONDS = (3.0, 600.0)
_BACKUP_SECONDS = (0.1, 600.0)
#: The states are copied in the rank, which times that, and then twice on their way here.
_COPIES = 3
_STATUS_SECONDS = 1.0


@dataclass(frozen=True)
class RowWritten:
    position: Position
    row: Row
    #: The run's length, as far as it is known.
    steps: int | None
    epochs: int | None


class Recorder:
    def __init__(self, folder: RunFolder, heading: Heading, show: Callable[[Any], None]) -> None:
        """`show` gets what is for others to see, and each `Briefing`."""
        self.folder = folder
        self.status = replace(read_status(folder.path) or Status(), state="running")
        #: Rank 0's last word in this attempt.
        self.ended: messages.Ended | None = None
        #: That of the newest checkpoint, which may still be on its way to the disk.
        self.saved_step = 0
        self._saves_aside = False
        self._heading = heading
        self._landmark: int | None = None
        self._show = show
        self._saver = Saver()
        self._dashboards: Dashboards | None = None
        self._unshown: collections.deque[Row] = collections.deque()
        self._disk_operations = 0
        self._status_written_at = 0.0
        self._save_interval = SAVE_SECONDS[0]
        self._backup: Joint | None = None
        self._backup_interval = _BACKUP_SECONDS[0]
        #: When the last commit of all ranks was made, and the last one that was saved.
        self._committed_at: float | None = None
        self._kept_at: float | None = None
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(files.guarded(folder.path, self._count_disk_operation))

    def begin(self, start: messages.Start, ranks: int, tell: Callable[[Request | Answer], None]) -> None:
        """For each attempt. The folder stays as it is until the ranks have something to record."""
        self.ended = None
        self._start = start
        self._ranks = ranks
        self._tell = tell
        self._commits = Commits(self._ranks)
        #: What rank 0 has sent, from the first commit on that another rank has yet to make.
        self._in_order: collections.deque[Any] = collections.deque()
        self._last: messages.Commit | None = None
        self._metrics: MetricsLog | None = None
        self._best = BestKeeper(self.folder, self._saver)
        self._began = time.time()
        self._first_step_at: float | None = None
        self._saved_at = time.monotonic()
        self._backup_due_at = time.monotonic() + self._backup_interval
        self._is_backup_asked = False
        saved = start.checkpoint
        self.saved_step = saved.manifest.step if saved else 0
        #: The last checkpoint that the clock did not ask for stays, so that frequent saves never push a good one out.
        self._milestones = [saved.folder] if saved else []
        self._milestone_at = time.monotonic()
        self._has_checkpoint = saved is not None
        self._brief()

    def hear(self, event: Any) -> None:
        self._saver.raise_error()
        if isinstance(event, messages.Commit | messages.Own | messages.Saving | messages.Shared):
            self._commits.add(event)
            if isinstance(event, messages.Commit) and event.rank == 0:
                self._in_order.append(event)
        else:
            self._in_order.append(event)
        self._catch_up()

    @property
    def has_stepped(self) -> bool:
        """In this attempt."""
        return self._first_step_at is not None

    @property
    def seconds_in_attempt(self) -> float:
        """Since its first step."""
        return time.monotonic() - (self._first_step_at or time.monotonic())

    def note_restart(self, failure: str, since: float | None) -> None:
        self.status.restarts += 1
        self.status.last_failure = failure
        self._committed_at = self._committed_at or since
        self._kept_at = self._kept_at or since

    def has_progressed(self) -> bool:
        self._saver.raise_error()
        count, self._disk_operations = self._disk_operations, 0
        return count > 0

    def has_unsaved_work(self, may_have_diverged: bool) -> bool:
        """Without a new step, there may still be what came after an epoch's last."""
        self._saves_aside = may_have_diverged
        if self._last is None:
            return False
        return self.status.step > self.saved_step or (self._has_checkpoint and not may_have_diverged)

    def choose_donor(self, ranks_are_alike: bool) -> int | None:
        if ranks_are_alike:
            self._commits.do_without_the_lost()
            self._catch_up()
        return self._commits.choose_donor()

    def flush(self) -> None:
        if self._backup:
            self._save(self._backup)
        self._saver.wait()

    def close(self, state: str, failure: str | None = None) -> None:
        with self._stack:
            self._saver.close()
            with contextlib.suppress(PSENetError):  # the loss of the folder is reported by its lock
                if self._dashboards:
                    self._dashboards.close(finished=state == "finished")
                self.status.state = state
                self.status.last_failure = failure or self.status.last_failure
                self.status.seconds_left = 0 if state == "finished" else self.status.seconds_left
                write_status(self.folder.path, self.status)

    def _catch_up(self) -> None:
        while self._in_order and self._take(self._in_order[0]):
            self._in_order.popleft()
        if joint := self._commits.take_whole():
            self._keep(joint)

    def _brief(self) -> None:
        seconds = self._start.seconds + time.time() - self._began
        best_step = self._best.record.step if self._best.record else None
        self._show(Briefing(self._heading, seconds, self._landmark, best_step))

    def _take(self, event: Any) -> bool:
        """False if it must wait for other ranks."""
        if isinstance(event, messages.Scored | messages.File | messages.Images):
            self._landmark = self._last.position[0] if self._last else self._start.position.step
            self._brief()
        match event:
            case messages.Commit():
                joint = self._commits.joined(event.number)
                if joint is None:
                    return False
                self._record(joint)
            case messages.Scored():
                self._tell(Answer(self._score(event)))
            case messages.BestWeights(weights):
                self._best.keep(weights)
                self._brief()
            case messages.WhichIsBest(once_written=False):
                self._tell_best(self._best.record)
            case messages.WhichIsBest():
                self._saver.add("answer", self._tell_written_best, replaceable=False)
                self._saver.hurry()
            case messages.Settle():
                self._saver.when_settled(partial(self._tell, Answer(None)))
            case messages.File(name, content):
                self._saver.add(name, partial(_write_file, self.folder.path / name, content))
            case messages.Images(split, step, jpegs):
                self._open_logs()
                self._saver.add("images", partial(self._keep_images, split, step, jpegs), replaceable=False)
            case messages.Ended():
                self.ended = event
            case _:
                self._show(event)
        return True

    def _record(self, joint: Joint) -> None:
        commit = joint.commits[0]
        is_first = self._last is None
        self._last = commit
        metrics = self._open_logs()
        self._keep_time(joint, is_first)
        if commit.items is not None:
            self._first_step_at = self._first_step_at or time.monotonic()
            if "val" in self._heading.fingerprints:
                self._best.compare_by(self._heading.fingerprints["val"])
            self._append(joint.row())
        joint.metrics_size = metrics.size
        if not self._is_backup_asked and (self._needs_save or time.monotonic() > self._backup_due_at):
            self._is_backup_asked = True
            self._tell(Request.SAVE)
        if time.monotonic() > self._status_written_at + _STATUS_SECONDS:
            self._status_written_at = time.monotonic()
            self._saver.add("status", partial(write_status, self.folder.path, replace(self.status)))

    def _keep_time(self, joint: Joint, is_first: bool) -> None:
        status = self.status
        step = joint.position.step
        if is_first:
            status.repeated_steps += max(0, status.step - step)
            status.lost_seconds += joint.time - (self._kept_at or joint.time)
            self._kept_at = joint.time
        status.seconds += joint.time - (self._committed_at or joint.time)
        self._committed_at = joint.time
        status.step = step
        status.steps = joint.commits[0].steps

    @property
    def _needs_save(self) -> bool:
        return self._best.needs_checkpoint or time.monotonic() > self._milestone_at + SAVE_SECONDS[1]

    def _keep(self, joint: Joint) -> None:
        self._backup = joint
        self._is_backup_asked = False
        if joint.saving:
            seconds = joint.saving.seconds * _COPIES
            self._backup_interval = float(np.clip(seconds / _SAVING_SHARE, *_BACKUP_SECONDS))
        is_large = joint.shared_bytes > messages.LARGE_BYTES
        if is_large:
            self._backup_interval = min(joint.shared_bytes / _BYTES_A_SECOND, SAVE_SECONDS[1])
        self._backup_due_at = time.monotonic() + self._backup_interval
        # An overwritten run is deleted with the first checkpoint, which should therefore be worth having.
        is_paced = not joint.commits[0].save_every and not self.folder.replaced.path.exists()
        is_due = is_paced and (is_large or time.monotonic() > self._saved_at + self._save_interval)
        if is_due or self._needs_save or not (joint.saving and joint.saving.is_paced):
            self._save(joint)

    def _score(self, scored: messages.Scored) -> bool:
        values = dict(scored.values)
        if scored.metric:
            fingerprint = self._heading.fingerprints.get("val") or f"{scored.fingerprint} {scored.metric}"
            values["best"] = self._best.judge(values, scored.step, scored.metric, fingerprint)
        self._open_logs()
        place = {"event": "eval", "step": scored.step, "epoch": scored.epoch, "split": scored.split}
        self._append({**place, "weights_step": scored.step, **values})
        return bool(values.get("best"))

    def _tell_written_best(self) -> None:
        with files.writing_to(self.folder.path):
            self._tell_best(best.read_best(self.folder.path))

    def _tell_best(self, record: best.Best | None) -> None:
        is_present = record and record.val_fingerprint == self._heading.fingerprints.get("val", record.val_fingerprint)
        self._tell(Answer(record if is_present else None))

    def _open_logs(self) -> MetricsLog:
        if self._metrics is None:
            saved = self._start.checkpoint
            step, size = (saved.manifest.step, saved.manifest.metrics_size) if saved else (0, 0)
            self._metrics = files.retrying(self.folder.path, lambda: MetricsLog(self.folder.metrics, step, size))
            if self._dashboards is None or self._metrics.has_dropped_rows:
                self._saver.add("dashboards", self._open_dashboards, replaceable=False)
            if saved:
                self._append({"event": "resume", "step": step, "ranks": self._ranks})
        return self._metrics

    def _append(self, row: Row) -> None:
        assert self._metrics
        row["time"] = time.time()
        self._metrics.append(row)
        self._unshown.append(row)
        self._saver.add("rows", partial(self._write_rows, self._metrics))
        last = self._last
        if last:
            self._show(RowWritten(Position(*last.position), row, last.steps, last.epochs))
        else:
            self._show(RowWritten(self._start.position, row, None, None))

    def _save(self, joint: Joint) -> None:
        assert joint.shared is not None
        assert self._metrics
        self._backup = None
        state = snapshot.pack(joint.shared, joint.own_of(self._ranks))
        seconds = self._start.seconds + joint.time - self._began
        manifest = self._heading.manifest(joint.commits[0], joint.metrics_size, seconds)
        if self._saves_aside:
            self._saver.add("aside", partial(self._save_aside, self._metrics, manifest, state), replaceable=False)
            return
        is_overdue = time.monotonic() > self._milestone_at + SAVE_SECONDS[1]
        is_milestone = is_overdue or not (joint.saving and joint.saving.is_paced)
        if is_milestone:
            self._milestone_at = time.monotonic()
        write = partial(self._write_checkpoint, self._metrics, manifest, state, is_milestone)
        # The first stays in its place, since best weights may come after it.
        self._saver.add("checkpoint", write, replaceable=self._has_checkpoint and not keeps_weights(manifest))
        self._has_checkpoint = True
        self._best.note_checkpoint()
        self.saved_step = manifest.step
        self._kept_at = joint.time
        self._saved_at = time.monotonic()

    # The saver's thread runs the rest.

    def _count_disk_operation(self) -> None:
        self._disk_operations += 1

    def _open_dashboards(self) -> None:
        if self._dashboards:
            self._dashboards.close(finished=False)
        heading = self._heading
        settings = dict(flat_config(heading.config))
        self._dashboards = Dashboards(
            self.folder, heading.dashboards, self.status.steps or 0, heading.lineage[-1], settings
        )

    def _write_rows(self, metrics: MetricsLog) -> None:
        count = len(self._unshown)
        metrics.flush()
        for _ in range(count):
            row = self._unshown.popleft()
            if self._dashboards:
                self._dashboards.add(row)

    def _keep_images(self, split: str, step: int, jpegs: list[bytes]) -> None:
        if self._dashboards:
            self._dashboards.keep_samples(split, step, jpegs)

    def _write_checkpoint(self, metrics: MetricsLog, manifest: Manifest, state: State, is_milestone: bool) -> None:
        began = time.thread_time()
        _require_finite(manifest, state)
        metrics.sync()
        saved: Checkpoint = self.folder.save(manifest, state, self._milestones)
        if (is_milestone or not self._milestones) and saved.folder not in self._milestones:
            self._milestones = [*self._milestones[-1:], saved.folder]
        seconds = time.thread_time() - began
        interval = max(seconds / _SAVING_SHARE, state.size / _BYTES_A_SECOND)
        self._save_interval = float(np.clip(interval, *SAVE_SECONDS))

    def _save_aside(self, metrics: MetricsLog, manifest: Manifest, state: State) -> None:
        metrics.sync()
        folder = shlex.quote(str(RunFolder(self.folder.save_aside(manifest, state))))
        _log.warning(
            f"Step {manifest.step} is saved apart from the run's checkpoints, since its weights may have diverged "
            f"already. To go on from it, use --resume {folder} --checkpoint NEW."
        )


def _write_file(path: Path, content: bytes) -> None:
    with files.writing_to(path.parent), files.replacing(path) as file:
        file.write(content)


def _require_finite(manifest: Manifest, state: State) -> None:
    if key := state.first_not_finite():
        raise NonFiniteError(
            f"After step {manifest.step}, {key} is not finite, so it was not saved. Any earlier "
            "checkpoint is kept. Lower the learning rate, warm it up, or clip the gradients."
        )
