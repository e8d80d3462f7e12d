"""How a script of the user's gets the fast CPU kernels. A task gets them from its `Trainer`."""

import contextlib
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from psenet.errors import ConfigError
from psenet.launcher.runtime.accelerators import Accelerator

if TYPE_CHECKING:
    from psenet.launcher.runtime.process_group import ProcessGroup

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tuning:
    """The options of `psenet run`. None stands for one that was left out."""

    #: True is for all of a process's layers and optimizers, and None for those among the states of a `Run`.
    fast_cpu: bool | None = None
    #: "bfloat16", "float32" or "auto".
    amp: str | None = None

    def settings(self) -> dict[str, Any]:
        """What the commands of all nodes must agree on."""
        return {"--fast-cpu": self.fast_cpu, "--amp": self.amp or "float32"}

    def check(self, accelerator: Accelerator) -> None:
        """Refuse or explain an `--amp` that can do nothing."""
        if self.amp and not accelerator.is_host:
            raise ConfigError(
                f"--amp {self.amp} is for a CPU, and the device is {accelerator.name}. Leave it out, and use "
                "paddle.amp.auto_cast in the script."
            )
        if self.amp in (None, "float32"):
            return
        obstacle = None
        if self.fast_cpu is False:
            obstacle = "--no-fast-cpu turns them off"
        elif not accelerator.precisions():
            obstacle = "this Paddle has no oneDNN for them"
        if self.amp == "auto":
            if obstacle:
                _log.info(f"--amp auto is float32: only the fast CPU kernels have bfloat16, and {obstacle}.")
        elif obstacle:
            raise ConfigError(f"--amp {self.amp} needs the fast CPU kernels, and {obstacle}. Leave out --amp.")
        elif accelerator.emulates("bfloat16"):
            _log.warning(
                "Warning: --amp asks for bfloat16, which this CPU only emulates, slowly. "
                "To use float32, leave out --amp."
            )

    def explain_without_run(self) -> None:
        if self.fast_cpu is not False and self.amp == "auto":
            remedy = "Give --amp bfloat16 to choose it" if self.fast_cpu else "Add --fast-cpu for the fast kernels"
            _log.warning(
                f"The script made no psenet.Run, so --amp auto had no model to judge, and did nothing. {remedy}."
            )
        elif not self.fast_cpu and self.amp == "bfloat16":
            _log.warning("The script made no psenet.Run, so --amp did nothing. Add --fast-cpu.")

    def apply_to_process(self, group: "ProcessGroup") -> None:
        if not (self.fast_cpu and group.accelerator.is_host):
            return
        from psenet.launcher.engine.quickening import quicken_all
        from psenet.models import ops

        ops.tune_all("bfloat16" if self.amp == "bfloat16" else None)
        quicken_all(group.threads)

    def apply_to_states(self, states: Iterable[Any], group: "ProcessGroup") -> contextlib.ExitStack:
        """Closing the result undoes it."""
        import paddle

        from psenet.launcher.engine.quickening import quicken
        from psenet.models import ops

        undoings = contextlib.ExitStack()
        if self.fast_cpu is False or not group.accelerator.is_host:
            return undoings
        for state in states:
            if isinstance(state, paddle.nn.Layer):
                ops.tune(state, "cpu", precision=self._precision_for(state, group))
                undoings.callback(ops.untune, state)
            elif isinstance(state, paddle.optimizer.Optimizer):
                undoings.callback(quicken(state, group.threads))
        return undoings

    def _precision_for(self, model: Any, group: "ProcessGroup") -> str | None:
        if self.amp != "auto":
            return self.amp
        choices = group.gather(group.accelerator.precision_for(lambda: model), "choosing a type for --amp auto")
        precision = choices[0] if all(choices) else None  # the nodes' processors may differ
        if group.rank == 0:
            _log.info(f"Computing {type(model).__name__} in {precision or 'float32'}, the fastest type for it here.")
        return precision
