"""The parent's side of a run: it answers the ranks, and passes what they report to the recorder and the display."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from psenet.configs.schema.training import seconds_in
from psenet.errors import ConfigError, Interrupted, NonFiniteError, PSENetError
from psenet.launcher.engine.display import Display, Outline
from psenet.launcher.runs import messages
from psenet.launcher.runs.checkpoint import Checkpoint
from psenet.launcher.runs.deputy import Briefing
from psenet.launcher.runs.destination import Destination, new_run_id
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.heading import Heading
from psenet.launcher.runs.inputs import Inputs, write_inputs
from psenet.launcher.runs.metrics import Row
from psenet.launcher.runs.overwriting import make_room
from psenet.launcher.runs.recorder import Recorder, RowWritten
from psenet.launcher.runtime.cluster import ONE_MACHINE, Cluster
from psenet.launcher.runtime.link import Answer, Output, Request
from psenet.launcher.runtime.placement import Placement, Resources
from psenet.launcher.runtime.supervisor import Listener, StopRequested
from psenet.system import files
from psenet.system.logs import counted

_log = logging.getLogger(__name__)

_SPARES_AFTER_SECONDS = 3


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The options that bound a command. None is each one's default."""

    stop_after: int | None = None
    time_limit: float | str | None = None
    max_restarts: int | None = None
    stall_timeout: float | None = None
    node_timeout: float | None = None
    debug: bool = False
    #: Whether each step's row gets digests of its batch and its states.
    traces: bool = False
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        least = {"stop_after": 1, "max_restarts": 0, "stall_timeout": 0, "node_timeout": 1}
        for name, bound in least.items():
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int | float) and value >= bound):
                raise ConfigError(f"--{name.replace('_', '-')} is {value!r}. Set it to {bound} or more.")
        if self.time_limit is not None and not seconds_in(self.time_limit):
            raise ConfigError(f"--time-limit is {self.time_limit!r}. Give a time such as 45s, 90m, 1h30m or 2d.")

    @property
    def seconds_left(self) -> float | None:
        return None if self.time_limit is None else self.began + seconds_in(self.time_limit) - time.monotonic()


class Session(Listener):
    """It lasts for a whole command, over all of its attempts."""

    def __init__(self, display: Display, limits: Limits, placement: Placement, ranks_are_alike: bool = False) -> None:
        """`ranks_are_alike` says that one rank's own states may stand in for those of another that was lost."""
        self.recorder: Recorder | None = None
        #: Called with each row.
        self.on_row: Callable[[Row], None] = lambda row: None
        #: From when this command's time adds to the run's.
        self.counts_from = limits.began
        #: Called with what the leader's deputies must know.
        self.on_briefing: Callable[[Any], None] = lambda briefing: None
        self._hosts = [socket.gethostname()]
        #: Of each node.
        self._ranks: Sequence[int] = [placement.ranks]
        self._ranks_are_alike = ranks_are_alike
        #: Those that came before there was a recorder to note them.
        self._failures: list[tuple[str, float | None]] = []
        self._display = display
        self._limits = limits
        self._placement = placement
        self._stack = contextlib.ExitStack()
        self._is_recording = False

    @property
    def step(self) -> int:
        """That of the newest checkpoint."""
        return self.recorder.saved_step if self.recorder else 0

    @property
    def stopped_by(self) -> str | None:
        ended = self.recorder and self.recorder.ended
        return ended.reason if ended else None

    def open(
        self,
        folder: RunFolder,
        heading: Heading,
        outline: Outline,
        start_from: Callable[[Checkpoint | None], messages.Start],
        checkpoint: Checkpoint | None,
    ) -> None:
        self._start_from = start_from
        self._start = start_from(checkpoint)
        self._seconds_before = self._start.seconds
        self._display.begin(folder, outline)
        self.folder = folder
        lasting = RunFolder(folder.path.absolute())  # a rank in this process may change the working folder
        self.recorder = Recorder(lasting, heading, self._show)
        self.recorder.saved_step = self._start.position.step

    def seat(self, hosts: list[str], ranks: Sequence[int]) -> None:
        """The nodes of the next attempt, and the ranks of each."""
        self._hosts = hosts
        self._ranks = ranks

    def begin(self, tell: Callable[[Request | Answer], None]) -> None:
        self._tell = tell
        self._is_recording = False

    def hear(self, event: Any) -> None:
        if isinstance(event, messages.Open):
            self._tell(Answer(self._answer(event)))
        elif isinstance(event, Output | StopRequested):
            self._display.show(event)
        elif self.recorder:
            self.recorder.hear(event)

    def has_progressed(self) -> bool:
        return bool(self.recorder and self.recorder.has_progressed())

    def wants_spares(self) -> bool:
        """Their imports take a core for a moment, which a run of a few steps would feel."""
        if not (self.recorder and self._is_recording) or self._limits.max_restarts == 0:
            return False
        return self.recorder.seconds_in_attempt > _SPARES_AFTER_SECONDS

    def can_regroup(self) -> bool:
        return self.recorder is not None

    def has_stepped(self) -> bool:
        return bool(self.recorder and self._is_recording and self.recorder.has_stepped)

    def has_unsaved_work(self, error: BaseException) -> bool:
        if not (self.recorder and self._is_recording):
            return False
        return self.recorder.has_unsaved_work(may_have_diverged=isinstance(error, NonFiniteError))

    def choose_donor(self) -> int | None:
        return self.recorder.choose_donor(self._ranks_are_alike) if self.recorder else None

    def flush(self) -> None:
        if self.recorder:
            self.recorder.flush()

    def prepare_restart(self) -> None:
        """The next attempt goes on from the newest checkpoint that is intact."""
        recorder = self.recorder
        if recorder:
            folder = recorder.folder
            newest = files.retrying(folder.path, folder.newest)
            self._start = self._start_from(newest and files.retrying(folder.path, lambda: folder.restore(newest)))
            recorder.saved_step = self._start.position.step
            recorder.ended = None

    def note_restart(self, failure: str, since: float | None = None) -> None:
        """`since` is when the steps ceased, if that was under another leader."""
        self._failures.append((failure, since))
        self._count_restarts()

    def describe_failures(self) -> str:
        """To follow a run's last line."""
        status = self.recorder and self.recorder.status
        if not (status and status.restarts):
            return ""
        repeated = counted(status.repeated_steps, "repeated step")
        return f" It had {counted(status.restarts, 'restart')}, {repeated}, and a goodput of {status.goodput:.1%}."

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, _: type | None, error: BaseException | None, __: object) -> None:
        self.close(error)

    def close(self, error: BaseException | None) -> None:
        try:
            if self.recorder:
                was_stopped = self.stopped_by or isinstance(error, Interrupted | KeyboardInterrupt)
                state = "stopped" if was_stopped else "failed" if error else "finished"
                self.recorder.close(state, str(error) if state == "failed" else None)
        finally:
            self._stack.__exit__(type(error) if error else None, error, None)

    def _answer(self, question: messages.Open) -> Any:
        assert self.recorder
        limits = self._limits
        start = replace(
            self._start,
            stop_after=limits.stop_after,
            seconds_left=limits.seconds_left,
            seconds=self._seconds_before + time.monotonic() - self.counts_from,
            loads_serially=limits.debug,
            traces=limits.traces,
        )
        self._is_recording = True
        self._count_restarts()
        self.recorder.status.nodes = self._hosts
        self.recorder.status.ranks = sum(self._ranks)
        self.recorder.begin(start, sum(self._ranks), self._tell)
        return start

    def _count_restarts(self) -> None:
        while self.recorder and self._failures:
            self.recorder.note_restart(*self._failures.pop(0))

    def _show(self, event: Any) -> None:
        if isinstance(event, Briefing):
            self.on_briefing(event.to_plain())
            return
        self._display.show(event)
        if isinstance(event, RowWritten):
            self.on_row(event.row)
            self.on_briefing({"row": event.row})
            assert self.recorder
            self.recorder.status.seconds_left = self._display.seconds_left


@dataclass(frozen=True)
class FolderOptions:
    """Those of `psenet run`, which win over the keywords of `Run`."""

    checkpoint: str | None = None
    resume: str | bool = False
    overwrite: bool = False
    reload_data: bool = False

    def destination(self, name: str, keywords: messages.Open | None = None) -> Destination:
        keywords = keywords or messages.Open(None, False, False)
        chosen = self if self.resume or self.overwrite else keywords
        checkpoint = self.checkpoint or (None if isinstance(self.resume, str) else keywords.checkpoint)
        return Destination.of(name, checkpoint, chosen.resume, chosen.overwrite)


class ScriptSession(Session):
    """A script's run is opened only when the script asks for that, if it ever does."""

    def __init__(
        self,
        display: Display,
        limits: Limits,
        placement: Placement,
        command: Sequence[str],
        name: str,
        options: FolderOptions = FolderOptions(),
        cluster: Cluster = ONE_MACHINE,
    ) -> None:
        super().__init__(display, limits, placement, cluster.is_elastic)
        self.claim: Callable[[Destination], contextlib.AbstractContextManager[Destination]]
        self.claim = lambda destination: destination.claimed(cluster)
        #: Called with the run's id and its location.
        self.on_open: Callable[[str, str], None] = lambda run_id, location: None
        self._command = list(command)
        self._name = name
        self._options = options
        self._cluster = cluster
        self._checks_data = not options.reload_data

    def ends_a_stall(self) -> bool:
        """A script without a run would start over."""
        return self.recorder is not None or self._limits.stall_timeout is not None

    def _answer(self, question: messages.Open) -> Any:
        try:
            if self.recorder is None:
                self._open_folder(self._options.destination(self._name, question))
        except PSENetError as error:
            return error
        return super()._answer(question)

    def _open_folder(self, destination: Destination) -> None:
        destination.check()
        destination = self._stack.enter_context(self.claim(destination))
        folder = destination.folder
        origin = destination.find_origin()
        checkpoint = origin and destination.take_up(origin)
        if checkpoint:
            _log.info(f"Resuming after step {checkpoint.manifest.step}, in {folder}.")
        else:
            make_room(folder)
        destination.note_launch(self._cluster)
        config = {"script": self._command}
        write_inputs(
            folder.path,
            Inputs(values=config, home=str(Path.cwd()), resources=Resources.of(self._placement, by_node=self._ranks)),
            Path.cwd(),
        )
        lineage = checkpoint.manifest.lineage if checkpoint else [new_run_id()]
        self.on_open(lineage[-1], str(folder))

        def start_from(checkpoint: Checkpoint | None) -> messages.Start:
            return messages.Start.at(
                folder.path.absolute(),
                checkpoint,
                checks_states=True,
                takes_digests=True,
                checks_data=self._checks_data,
            )

        heading = Heading(lineage=lineage, config=config, dashboards=("tensorboard", "visualdl"))
        self.open(folder, heading, Outline(), start_from, checkpoint)
