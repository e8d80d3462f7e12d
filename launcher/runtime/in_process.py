"""One rank in the parent's own process, for a debugger or a notebook. There is no watchdog, and no restart."""

import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

from psenet.launcher.runtime.link import Link, Obeyed, Phase, Request
from psenet.launcher.runtime.node import Work
from psenet.launcher.runtime.placement import Placement
from psenet.launcher.runtime.supervisor import Listener, Supervisor
from psenet.system.user_code import working_in

if TYPE_CHECKING:
    from psenet.launcher.runtime.process_group import ProcessGroup


def group_here(placement: Placement, listener: Listener) -> "ProcessGroup":
    from psenet.launcher.runtime.process_group import ProcessGroup

    hearing = threading.RLock()

    def send(message: Any) -> None:
        if not isinstance(message, Phase | Obeyed):
            with hearing:
                listener.hear(message)

    link = Link(0, send)
    listener.begin(link.obey)
    return ProcessGroup(link, placement)


def run_here(supervisor: Supervisor, work: Work, *_: object) -> list[Any]:
    """In the place of `Supervisor.run`."""
    supervisor.placement.activate()
    group = group_here(supervisor.placement, supervisor.listener)
    supervisor.signals.on_stop = group.link.request_stop
    supervisor.signals.defer()
    type(group).current = group
    try:
        with working_in(work.home or Path.cwd()):
            return [work.function(group)]
    except Exception as error:
        rescue(group, supervisor.listener, error)
        raise
    finally:
        type(group).current = None


def rescue(group: "ProcessGroup", listener: Listener, error: BaseException) -> None:
    if listener.has_unsaved_work(error):
        group.link.obey(Request.HOLD)
        if listener.choose_donor() is not None:
            group.link.obey(Request.DONATE)
