"""`psenet run`: starts any script as ranks. If it makes a `Run`, that is recorded as a config's run is."""

import functools
import hashlib
import importlib.util
import logging
import os
import runpy
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from psenet.errors import ConfigError, RunError
from psenet.launcher.engine.session import FolderOptions, Limits, ScriptSession
from psenet.launcher.engine.tuning import Tuning
from psenet.launcher.parent import Outcome, Parent, Program
from psenet.launcher.runs.checkpoint import json_digest
from psenet.launcher.runs.destination import Destination
from psenet.launcher.runs.stores import Store, store_at
from psenet.launcher.runtime.cluster import Cluster
from psenet.launcher.runtime.launch import as_plain_program
from psenet.launcher.runtime.link import Link, Phase, Stopped
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.placement import Placement, Resources
from psenet.launcher.runtime.rendezvous.follower import Follower
from psenet.launcher.runtime.rendezvous.leader import Leader
from psenet.launcher.runtime.rendezvous.terms import Attempt, Facts, Identity
from psenet.launcher.runtime.supervisor import Supervisor
from psenet.system.logs import counted

_log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS = 0.2
#: For a script's exit handlers and its threads.
_EXIT_SECONDS = 30


@dataclass(frozen=True)
class Script:
    #: A file, or with `is_module` the name of a module.
    target: str
    arguments: Sequence[str] = ()
    is_module: bool = False
    #: Added to the arguments at each restart.
    restart_arguments: str = ""
    tuning: Tuning = Tuning()
    #: Whether its first weights must be the same each time, although it may not seed them itself.
    is_seeded: bool = False

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2] if self.is_module else Path(self.target).stem

    def fingerprint(self) -> str:
        """Of its source, which is only found and not run."""
        if not self.is_module:
            return _digest(Path(self.target), "Give the path of a Python script, or a module's name with -m.")
        package = self.target.partition(".")[0]
        is_here = any(Path(package + suffix).exists() for suffix in ("", ".py"))
        if not (is_here or (package.isidentifier() and importlib.util.find_spec(package))):
            raise ConfigError(f"-m {self.target}: no such module can be imported from {Path.cwd()}. Check its name.")
        return self.target

    def for_attempt(self, attempts: int) -> "Script":
        added = shlex.split(self.restart_arguments) if attempts else []
        return replace(self, arguments=[*self.arguments, *added])


def run_script(
    script: Script,
    options: FolderOptions,
    limits: Limits,
    cluster: Cluster,
    device: str,
    nprocs: int | None,
    verify: bool,
) -> None:
    with Parent.started(cluster, limits, device, nprocs) as parent:
        program = _Scripting(parent, script, options)

        def try_out(trial: Parent, scratch: Destination) -> Program:
            return _Scripting(trial, replace(script, is_seeded=True), FolderOptions(str(scratch.folder.path), True))

        if verify:
            parent.verify(try_out, program.destination)
        else:
            parent.conclude(parent.take_part(program))


class _Scripting(Program):
    def __init__(self, parent: Parent, script: Script, options: FolderOptions) -> None:
        self._facts = {"script": script.fingerprint()}
        super().__init__(parent, options.destination(script.name), script.tuning.settings())
        self._script = script
        self._options = options

    @property
    def digest(self) -> str:
        return json_digest({**self._facts, "arguments": list(self._script.arguments)})

    def introduce(self, before: Resources | None) -> tuple[Identity, Placement]:
        identity, placement = super().introduce(before)
        self._script.tuning.check(placement.accelerator)
        return identity, placement

    def lead(self, leader: Leader, placement: Placement) -> Outcome:
        parent = self.parent
        script = self._script
        command = [script.target, *script.arguments]
        leader.roster.share(None)
        leader.roster.expect(self._facts)
        run_ids = leader.run_ids()
        session = ScriptSession(
            parent.display, parent.limits, placement, command, script.name, self._options, leader.cluster
        )
        session.claim = lambda destination: parent.claimed(destination, leader, run_ids)
        session.on_open = leader.roster.name_run
        supervisor = Supervisor(placement=placement, signals=parent.signals, exit_seconds=_EXIT_SECONDS)
        _log.info(f"Using {placement.own_share()}. Each rank's output goes to {self.destination.folder.logs}.")
        with session:
            parent.run(self, session, leader, supervisor)
        if session.recorder is None:
            script.tuning.explain_without_run()
        return _outcome(parent, session, self._options)

    def set_up(self, follower: Follower, setup: Any, number: int) -> Facts:
        return self._facts

    def store_for(self, location: str) -> Store:
        """Without the option, it is the script that names the folder."""
        return self.destination.store if self._options.checkpoint else store_at(location)

    def work(self, attempt: Attempt) -> Work:
        return Work(functools.partial(_run_in_rank, self._script.for_attempt(attempt.number)), self.make_log_folder())


def _outcome(parent: Parent, session: ScriptSession, options: FolderOptions) -> Outcome:
    if session.recorder is None:
        limits = parent.limits
        if options.resume or options.overwrite or limits.stop_after or limits.time_limit:
            _log.warning("The script made no psenet.Run, so the options for saving, stopping and resuming did nothing.")
        if parent.signals.received:
            return Outcome(0, "signal", f"Stopped by {parent.signals.received}.", {})
        return Outcome(0, None, "", {})
    folder = session.folder
    summary = f"Finished after {counted(session.step, 'step')}. The run is in {folder}."
    if session.stopped_by:
        summary = parent.describe_stop(session.stopped_by, session.step, folder)
    return Outcome(session.step, session.stopped_by, summary + session.describe_failures(), {})


def _run_in_rank(script: Script, group: Any) -> None:
    import paddle

    from psenet.launcher.engine.hosts import closing_run

    if script.is_seeded:
        paddle.seed(0)
    as_plain_program(group.link)
    _count_progress(group.link)
    script.tuning.apply_to_process(group)
    sys.argv = [script.target, *script.arguments]
    sys.path.insert(0, os.getcwd() if script.is_module else str(Path(script.target).resolve().parent))
    group.link.enter(Phase(f"running {script.target}"))
    with closing_run(group, script.tuning):
        try:
            if script.is_module:
                runpy.run_module(script.target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(script.target, run_name="__main__")
        except Stopped:
            raise
        except SystemExit as request:
            if request.code:
                raise RunError(
                    f"{script.target} exited with {request.code!r}. What it printed is in its log."
                ) from None


def _count_progress(link: Link) -> None:
    """An optimizer's step or a loaded batch shows that a script is not stuck."""
    from paddle.io.dataloader import dataloader_iter
    from paddle.optimizer import Optimizer

    from psenet.launcher.engine.quickening import Steps

    last = 0.0

    def counting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def counted_method(*arguments: Any, **options: Any) -> Any:
            nonlocal last
            result = method(*arguments, **options)
            if time.monotonic() > last + _HEARTBEAT_SECONDS:
                last = time.monotonic()
                link.enter(link.phase)
            return result

        return counted_method

    Optimizer._apply_optimize = counting(Optimizer._apply_optimize)
    Steps.__call__ = counting(Steps.__call__)  # type: ignore[method-assign]
    for kind in (dataloader_iter._DataLoaderIterSingleProcess, dataloader_iter._DataLoaderIterMultiProcess):
        kind.__next__ = counting(kind.__next__)


def _digest(path: Path, remedy: str) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it ({error.strerror}). {remedy}") from None
