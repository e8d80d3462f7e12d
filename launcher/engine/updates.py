"""Hooks the optimizers among a run's states: each averages its gradients over the ranks, and tells when it steps."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import paddle

from psenet.launcher.engine.clipping import before_clipping
from psenet.launcher.engine.gradients import Exchange
from psenet.launcher.engine.slots import parameters_of
from psenet.launcher.engine.states import NamedStates, OptimizerState
from psenet.launcher.runtime.process_group import ProcessGroup

_COMPARING = "starting a step"


@dataclass
class _Followed:
    optimizer: paddle.optimizer.Optimizer
    state: OptimizerState
    #: None if it has no gradients to average.
    exchange: Exchange | None
    #: In the present batch.
    has_stepped: bool = False
    #: Since its last step.
    is_averaged: bool = False


class Updates:
    def __init__(
        self,
        states: Mapping[str, Any],
        named: NamedStates,
        group: ProcessGroup,
        before_update: Callable[[], None],
    ) -> None:
        #: This rank's part of the present batch.
        self.share = 1 / group.size
        #: That of the first optimizer to step in the present batch.
        self.rate: float | None = None
        self._group = group
        self._before_update = before_update
        self._undoings: list[Callable[[], object]] = []
        self._followed: dict[int, _Followed] = {}
        averaged_by_paddle = _in_data_parallel(states)
        for name, value in states.items():
            adapter = named.adapters[name]
            if isinstance(adapter, OptimizerState):
                parameters = [one for one in parameters_of(value) if id(one) not in averaged_by_paddle]
                exchange = Exchange(parameters, group) if group.size > 1 and parameters else None
                self._followed[id(value)] = _Followed(value, adapter, exchange)
                self._hook(value, "step", functools.partial(self._step, value))
                self._hook(value, "minimize", functools.partial(self._step, value))
            elif isinstance(value, paddle.amp.GradScaler):
                self._hook(value, "_unscale", self._average)  # before it looks for an overflow, so that all ranks agree
            elif hasattr(value, "own_keys") and hasattr(value, "step"):
                self._hook(value, "step", lambda *_, **__: before_update())
        if any(one.exchange for one in self._followed.values()):
            before_clipping(self._average_those_of)

    def begin_step(self, share: float) -> None:
        """Gradients that are adding up are averaged first if the shares change, as at an epoch's last batch."""
        self.share = share
        for one in self._followed.values():
            if one.exchange and one.state.is_accumulating:
                changes = self._group.gather(one.state.weight != share * self._group.size, _COMPARING)
                if any(changes):
                    one.exchange.average(one.state.weight / self._group.size)

    def end_step(self) -> None:
        for one in self._followed.values():
            one.state.weight = self.share * self._group.size
            one.state.is_accumulating = not one.has_stepped
            one.has_stepped = False
            one.is_averaged = False
        self.rate = None

    def unhook(self) -> None:
        for one in self._followed.values():
            one.exchange = None
        for undo in self._undoings:
            undo()

    def _hook(self, owner: Any, name: str, before: Callable[..., None]) -> None:
        method = getattr(owner, name)

        @functools.wraps(method)
        def hooked(*arguments: Any, **options: Any) -> Any:
            before(*arguments, **options)
            return method(*arguments, **options)

        setattr(owner, name, hooked)
        self._undoings.append(functools.partial(vars(owner).pop, name, None))

    def _average(self, optimizer: Any) -> None:
        followed = self._followed.get(id(optimizer))
        if followed and followed.exchange and not followed.is_averaged:
            followed.exchange.average(self.share)
            followed.is_averaged = True

    def _average_those_of(self, parameters: list[paddle.Tensor]) -> None:
        given = set(map(id, parameters))
        for one in self._followed.values():
            if not given.isdisjoint(map(id, parameters_of(one.optimizer))):
                self._average(one.optimizer)

    def _step(self, optimizer: Any, *_: Any, **__: Any) -> None:
        self._average(optimizer)
        followed = self._followed[id(optimizer)]
        followed.is_averaged = False
        self._before_update()
        followed.has_stepped = True
        followed.state.is_accumulating = False
        if self.rate is None:
            self.rate = float(optimizer.get_lr())


def _in_data_parallel(states: Mapping[str, Any]) -> set[int]:
    layers = [value for value in states.values() if isinstance(value, paddle.nn.Layer)]
    wrappers = [one for layer in layers for one in layer.sublayers(True) if isinstance(one, paddle.DataParallel)]
    return {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
