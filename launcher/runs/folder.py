"""The layout of a run folder, and its generations of checkpoints."""

import contextlib
import errno
import logging
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from psenet.errors import CheckpointError
from psenet.launcher.runs import best, original, start_model
from psenet.launcher.runs.checkpoint import (
    FILES,
    MANIFEST,
    WEIGHTS,
    Arrays,
    Checkpoint,
    Damaged,
    Manifest,
    State,
    parse_manifest,
    read_manifest,
    save_arrays,
    write_checkpoint,
)
from psenet.launcher.runs.inputs import copy_inputs, read_inputs
from psenet.launcher.runs.metrics import copy_rows, read_rows
from psenet.launcher.runtime.placement import Resources
from psenet.system import files
from psenet.system.copies import as_addressed

_log = logging.getLogger(__name__)

#: A file that cannot be read for one of these reasons may well be whole.
_PASSING_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN)

THRESHOLDS = "thresholds.json"
REVIEW = "review.json"
BEFORE_NAN = "before-nan"
#: While one more is being written, there are three.
KEPT_GENERATIONS = 2
#: Of so many epochs at a run's end, every tenth keeps its weights, as in the original.
LAST_EPOCHS = 100


def keeps_weights_of(epoch: int, epochs: float) -> bool:
    return epoch % 10 == 0 and epoch > max(0, epochs - LAST_EPOCHS)


def keeps_weights(manifest: Manifest) -> bool:
    return manifest.iter == 0 and keeps_weights_of(manifest.epoch, manifest.epochs or math.inf)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    def __str__(self) -> str:
        """What the user calls it, which for a working copy is its address."""
        return as_addressed(self.path)

    @property
    def generations(self) -> Path:
        return self.path / "generations"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def review(self) -> Path:
        return self.path / REVIEW

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def dashboards(self) -> Path:
        return self.path / "dashboards"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @property
    def launches(self) -> Path:
        """Names each launcher that last started the run, on a line of its own."""
        return self.path / ".launcher"

    @property
    def replaced(self) -> "RunFolder":
        """Where an overwritten run waits until the new one has a checkpoint."""
        return RunFolder(self.generations / "replaced")

    @property
    def initial_weights(self) -> Path:
        """Pretrained weights on their way from the parent to rank 0. They stay until the first checkpoint."""
        return self.generations / "initial.pdparams"

    def steps(self) -> list[Path]:
        """The generations that psenet wrote, oldest first."""
        return sorted(path for path in self.generations.glob("step-*") if path.name[5:].isdecimal())

    def kept_weights(self) -> Iterator[Path]:
        for pattern in (best.WEIGHTS, best.RECORD, "checkpoint_*ep.pdparams"):
            yield from self.path.glob(pattern)

    def owns(self, checkpoint_folder: Path) -> bool:
        return checkpoint_folder == self.path or checkpoint_folder.parent == self.generations

    def holds_checkpoint(self) -> bool:
        """Intact or not."""
        return bool(self.checkpoint_folders())

    def holds_run(self) -> bool:
        """A start that failed before its first step does not count."""
        return (
            self.holds_checkpoint()
            or any(self.kept_weights())
            or any(row.get("event") == "train" for row in read_rows(self.metrics))
        )

    def run_id(self) -> str | None:
        """As the published checkpoint has it, with no look at the weights."""
        with contextlib.suppress(Damaged):
            return parse_manifest(read_manifest(self.path), self.path).lineage[-1]
        return None

    def resources(self) -> Resources | None:
        """What the run last trained on. One of version 1 did not store that, but shows how many ranks it had."""
        with contextlib.suppress(Damaged):
            inputs = read_inputs(self.path)
            if inputs and inputs.resources:
                return inputs.resources
        resumes = [row["ranks"] for row in read_rows(self.metrics) if "ranks" in row]
        ranks = resumes[-1] if resumes else len(list(self.logs.glob("rank*.log")))
        return Resources("auto", ranks, threads=0, cores=0) if ranks else None

    def newest(self, load: bool = False) -> Checkpoint | None:
        """The newest intact checkpoint, or None if there never was one. Nothing is changed.

        Whoever wants the state of a run that may be live must `load` it here, since its files will be pruned.
        """
        deadline = time.monotonic() + files.WAIT_SECONDS
        while True:
            before = self._version()
            found, faults = self._search(load)
            disk_fails = any(getattr(fault.__cause__, "errno", None) in _PASSING_ERRORS for fault in faults)
            if disk_fails and time.monotonic() < deadline:
                time.sleep(0.25)
            elif not faults or self._version() == before:  # else a save got in the way, which is no damage
                break
        report = "".join(f"{fault}.\n" for fault in faults)
        if disk_fails and not found:
            raise CheckpointError(f"{report}Nothing was deleted. Check the disk or its mount, and try again.")
        if faults and not found:
            raise CheckpointError(
                f"{report}{self.path}: no intact checkpoint is left. "
                "Nothing was deleted. Restore the files from a copy, or start again with --overwrite."
            )
        if faults and found:
            _log.warning(as_addressed(f"{report}Using {found.folder} instead."))
        return found and (self._twin(found) or found)

    def _version(self) -> list[tuple[Path, int, int]]:
        """It changes with each rename of a save."""
        version = []
        for path in (*(self.path / name for name in FILES), *self.steps()):
            with contextlib.suppress(OSError):
                status = path.stat()
                version.append((path, status.st_ino, status.st_mtime_ns))
        return version

    def _search(self, load: bool) -> tuple[Checkpoint | None, list[Damaged]]:
        """The newest intact checkpoint, and the faults that were met on the way to it."""
        candidates: list[Checkpoint] = []
        originals: dict[Path, dict[str, Any]] = {}
        faults: list[Damaged] = []
        for folder in self.checkpoint_folders():
            try:
                content = read_manifest(folder)
                if original.is_originals(content):
                    originals[folder] = content
                else:
                    candidates.append(Checkpoint(folder, parse_manifest(content, folder / MANIFEST)))
            except Damaged as fault:
                if folder != self.path or (folder / MANIFEST).exists() or not self.steps():
                    faults.append(fault)  # else the first publishing was cut short, which harms nothing
        if len({candidate.run_id for candidate in candidates}) > 1:
            raise CheckpointError(
                f"{self.path} holds checkpoints of more than one run. If you copied {MANIFEST} and its two files "
                "there, put them in an empty folder instead."
            )
        openers = [partial(candidate.verify, load) for candidate in sorted(candidates, key=self._age, reverse=True)]
        # The original's files on top come last, since they may be half replaced by ours.
        openers += [partial(original.convert, *pair) for pair in reversed(originals.items())]
        for opener in openers:
            try:
                return opener(), faults
            except Damaged as fault:
                faults.append(fault)
        return None, faults

    def save(self, manifest: Manifest, state: State, good: Sequence[Path] = ()) -> Checkpoint:
        """Add a generation and publish it. Of the others only the last that is known to be `good` stays."""
        target = self._generation(manifest)
        kept = [target, *[generation for generation in good if generation != target][-1:]]
        with files.writing_to(self.path):
            files.require_space(self.path, state.size)
            with self._building(target) as unfinished:
                manifest = write_checkpoint(unfinished, manifest, state)
            checkpoint = Checkpoint(target, manifest)
            self._publish(checkpoint)
            files.remove(self.initial_weights)
            for generation in (*self.steps(), *self.generations.glob(self.replaced.path.name)):
                if generation not in kept:
                    self.discard(generation)
        return checkpoint

    def restore(self, checkpoint: Checkpoint) -> Checkpoint:
        """Make one of this folder's checkpoints both a generation and the published one. Returns the former."""
        target = self._generation(checkpoint.manifest)
        if checkpoint.folder != target:
            with files.writing_to(self.path), self._building(target) as unfinished:
                for name in FILES:
                    files.link_or_copy(checkpoint.folder / name, unfinished / name)
        generation = Checkpoint(target, checkpoint.manifest)
        self._publish(generation)
        return generation

    def keep_initial_weights(self, weights: Arrays) -> None:
        if weights:
            with files.writing_to(self.path):
                self.generations.mkdir(exist_ok=True)
                save_arrays(self.initial_weights, weights)

    def keep_original(self, checkpoint: Checkpoint) -> None:
        """Copy the original's own files to a generation that is never pruned."""
        target = self.generations / "original"
        if checkpoint.folder != target:
            with files.writing_to(self.path), self._building(target) as unfinished:
                for name in FILES:
                    files.copy(checkpoint.folder / name, unfinished / name)

    def keep(self, checkpoint: Checkpoint) -> Path:
        """Link a checkpoint, with all that a branch needs, into a folder that is neither pruned nor resumed from."""
        target = self.generations / f"kept-{checkpoint.manifest.step:09d}"
        if not target.exists():  # else the run's inputs may have changed since
            with files.writing_to(self.path), self._building(target) as unfinished:
                for name in FILES:
                    files.link_or_copy(checkpoint.folder / name, unfinished / name)
                self._copy_history(unfinished, checkpoint.manifest.step)
        return target

    def save_aside(self, manifest: Manifest, state: State) -> Path:
        """Like `keep`, for a state that must not become the newest checkpoint."""
        target = self.generations / BEFORE_NAN
        with files.writing_to(self.path), self._building(target) as unfinished:
            write_checkpoint(unfinished, manifest, state)
            self._copy_history(unfinished, manifest.step)
        return target

    def _copy_history(self, target: Path, step: int) -> None:
        for path in self.path.glob("best.*"):
            files.link_or_copy(path, target / path.name)
        copy_rows(self.metrics, RunFolder(target).metrics, step)
        copy_inputs(self.path, target)
        start_model.copy_start(self.path, target)

    def _publish(self, checkpoint: Checkpoint) -> None:
        manifest = checkpoint.manifest
        with files.writing_to(self.path):
            if keeps_weights(manifest):
                files.link_or_copy(checkpoint.folder / WEIGHTS, self.path / f"checkpoint_{manifest.epoch}ep.pdparams")
            for name in FILES:  # the JSON comes last
                files.link_or_copy(checkpoint.folder / name, self.path / name)
            files.sync_folder(self.path)

    def checkpoint_folders(self) -> list[Path]:
        top = [self.path] if any((self.path / name).exists() for name in FILES) else []
        return [*top, *self.steps(), *self.generations.glob("original")]

    def _age(self, checkpoint: Checkpoint) -> tuple[float, ...]:
        """Of equals, the published files come first, so that damage to them is noticed."""
        return checkpoint.manifest.step, checkpoint.manifest.seconds or 0, checkpoint.folder == self.path

    def _generation(self, manifest: Manifest) -> Path:
        return self.generations / f"step-{manifest.step:09d}"

    def _twin(self, published: Checkpoint) -> Checkpoint | None:
        """The generation that equals the published files. Unlike them, it stays as it is while a run goes on."""
        if published.is_originals or published.folder != self.path:
            return None
        twin = replace(published, folder=self._generation(published.manifest))
        try:
            if not all((twin.folder / name).samefile(self.path / name) for name in FILES):
                twin.verify()
            saved = parse_manifest(read_manifest(twin.folder), twin.folder / MANIFEST)
        except (OSError, Damaged):
            return None
        return twin if saved == twin.manifest else None

    @contextlib.contextmanager
    def _building(self, target: Path) -> Iterator[Path]:
        """A folder that takes the place of `target` once it is whole."""
        unfinished = self.generations / f"new{files.PARTIAL}"
        files.remove_folder(unfinished)
        self.generations.mkdir(exist_ok=True)
        unfinished.mkdir()
        try:
            yield unfinished
            files.sync_folder(unfinished)
            if target.exists():
                self.discard(target)
            files.rename(unfinished, target)
            files.sync_folder(self.generations)
        finally:
            files.remove_folder(unfinished)

    def discard(self, generation: Path) -> None:
        """Rename first, so that a kill cannot leave half a generation to be reported as damage."""
        doomed = self.generations / f"old{files.PARTIAL}"
        files.remove_folder(doomed)
        files.rename(generation, doomed)
        files.remove_folder(doomed)
