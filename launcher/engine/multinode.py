"""A run under `python -m paddle.distributed.launch`, where this process is already a rank.

Rank 0 does the parent's work on the folder. Then the ranks compare what they see, before the first step.
"""

import contextlib
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import psutil

from psenet import errors
from psenet.errors import CheckpointError, InputError, PSENetError
from psenet.launcher.engine.display import Display
from psenet.launcher.engine.events import Outcome
from psenet.launcher.engine.fit import choose_values, with_values
from psenet.launcher.engine.job import MEMORY_ADVICE, Job, Request
from psenet.launcher.engine.origin import check_resume_option
from psenet.launcher.engine.preflight import Notify, inspect_data, plan_for
from psenet.launcher.engine.start import idle_outcome, open_job
from psenet.launcher.runs.checkpoint import Checkpoint, json_digest
from psenet.launcher.runs.flat_config import flat_config
from psenet.launcher.runtime.external import SelfWatch
from psenet.launcher.runtime.link import rank_log, write_output_to
from psenet.launcher.runtime.messages import Failure, Phase
from psenet.launcher.runtime.placement import Placement, count_gpus, place, use_device
from psenet.system import files
from psenet.system.locks import locked

T = TypeVar("T")
_PLACES = (".root", ".path", ".images", ".sources", ".pretrain", ".pretrained", ".result_path", ".num_workers")


def run_as_rank(request: Request, device: str, nprocs: int | None, display: Display) -> Outcome:
    placement = place(device, nprocs, count_gpus())
    use_device(placement)
    with (
        SelfWatch(display.show, request.stall_timeout, MEMORY_ADVICE) as watch,
        contextlib.ExitStack() as held,
    ):
        link = watch.link
        link.stop_on_signals()
        try:
            from psenet.launcher.runtime.group import Group

            group = Group(link, placement)
            notify = display.say if link.rank == 0 else lambda text: None
            link.enter(Phase("checking the data and the run folder", starting=True))
            if request.config.auto:
                request = _fitted_by_rank_0(request, placement, group, notify)
                display.expect(request.config.train_cfg)
            job = _agree_on_job(request, placement, group, held, notify)
            outcome = _train(job, watch, group) if isinstance(job, Job) else job
            group.leave()
        except Exception as error:
            raise watch.explain(Failure.of(link.rank, link.phase, error)) from None
    return outcome


def _train(job: Job, watch: SelfWatch, group: Any) -> Outcome:
    from psenet.launcher.engine.loop import train_rank

    logs = job.request.folder.logs
    with files.writing_to(logs):
        logs.mkdir(parents=True, exist_ok=True)
    watch.log = rank_log(logs, watch.link.rank)
    write_output_to(watch.log, descriptors=(2,))  # the launcher collects standard output
    return train_rank(job, watch.link, group)


def _fitted_by_rank_0(request: Request, placement: Placement, group: Any, notify: Notify) -> Request:
    """Nodes may differ in their cores, and only rank 0 needs the pretrained weights."""
    meant = _resuming_if_restarted(request)
    values = _on_all(group, lambda: choose_values(meant, placement, notify) if group.rank == 0 else None)
    return with_values(request, group.gather(values)[0])


def _agree_on_job(
    request: Request, placement: Placement, group: Any, held: contextlib.ExitStack, notify: Notify
) -> Job | Outcome:
    """The job that all ranks will do, or how the run stands if there is nothing to do."""
    data = _on_all(group, lambda: inspect_data(request.config, notify))
    loading = _on_all(group, lambda: plan_for(request.config, placement, notify))
    _require_same(group, "data", {split: digest[:12] for split, digest in data.fingerprints.items()})
    _require_same(group, "configs", _training_digest(request))

    def lead() -> Job | Outcome:
        check_resume_option(request)
        held.enter_context(locked(request.folder.path))
        job = open_job(_resuming_if_restarted(request), data, loading, notify)
        if idle := idle_outcome(job):
            return idle
        files.save_text(request.folder.logs / "launcher.id", _launcher_id())
        return job

    led = _on_all(group, lambda: lead() if group.rank == 0 else None)
    if shared := group.gather([led.step, led.reason] if isinstance(led, Outcome) else None)[0]:
        return Outcome(*shared)

    def follow() -> Job:
        newest = request.folder.newest()
        checkpoint = newest if isinstance(newest, Checkpoint) else None
        return Job(request=request, data=data, loading=loading, lineage=[], checkpoint=checkpoint)

    job = _on_all(group, lambda: led if isinstance(led, Job) else follow())
    manifest = job.checkpoint.manifest if job.checkpoint else None
    seen = f"step {manifest.step} ({json_digest(manifest.checksums)[:12]})" if manifest else "none"
    _require_same(group, "checkpoints", seen)
    return job


def _on_all(group: Any, action: Callable[[], T]) -> T:
    """Run `action` here, and fail on every rank if it fails on any, so that none is left waiting."""
    failure = None
    try:
        result = action()
    except PSENetError as error:
        failure = [type(error).__name__, f"On {socket.gethostname()} (rank {group.rank}): {error}"]
    for kind, message in filter(None, group.gather(failure)):
        group.leave()
        raise getattr(errors, kind)(message)
    return result


def _require_same(group: Any, what: str, view: object) -> None:
    views = group.gather([socket.gethostname(), view])
    if any(other != views[0][1] for _, other in views):
        group.leave()
        seen = "".join(f"\n  rank {rank} on {host}: {other}" for rank, (host, other) in enumerate(views))
        raise (CheckpointError if what == "checkpoints" else InputError)(
            f"The nodes see different {what}:{seen}\nPut the config, the data and the save folder on a "
            "file system that all nodes share, or give each node the same copy."
        )


def _training_digest(request: Request) -> str:
    """Of what must be equal everywhere. Paths may differ between nodes; the data's fingerprint covers those."""
    settings = [(key, value) for key, value in flat_config(request.config) if not key.endswith(_PLACES)]
    return json_digest([settings, request.stop_after])[:12]


def _launcher_id() -> str:
    launcher = psutil.Process(psutil.Process().ppid())
    return f"{socket.gethostname()} {launcher.pid} {launcher.create_time():.0f}"


def _resuming_if_restarted(request: Request) -> Request:
    """Paddle's launcher restarts ranks with the same arguments. That must continue the run, not overwrite it."""
    with contextlib.suppress(OSError):
        if (request.folder.logs / "launcher.id").read_text(encoding="utf-8") == _launcher_id():
            return replace(request, resume=True, overwrite=False)
    return request
