"""Faster steps on a CPU for Paddle's own Adam, AdamW, Momentum and SGD.

Paddle goes through the parameters one by one. Here threads take batches of them to its kernels for many tensors at
once, which for Adam are several times as fast even on one large tensor. The state stays where Paddle keeps it, and each
step reads the settings anew, so a program may change either at any time.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from typing import Any

import numpy as np
import paddle
from paddle.optimizer import SGD, Adam, AdamW, Momentum
from paddle.regularizer import L2Decay

from psenet.launcher.engine import in_place
from psenet.launcher.engine.slots import make_slots
from psenet.system.tensors import sharing

Pairs = list[tuple[paddle.Tensor, paddle.Tensor]]

#: Whether Paddle's clipping by the global norm changes the gradients themselves, other than those of scalars.
_CLIPS_IN_PLACE = hasattr(paddle.nn.clip, "_can_inplace_clip_grad")


def quicken(optimizer: paddle.optimizer.Optimizer, threads: int) -> Callable[[], object]:
    """Speed up `step` and `minimize`, and return a function that undoes it.

    Paddle still takes each step that has anything unusual in it, and all those of other optimizers and subclasses.
    """
    if type(optimizer) not in _RULES or "_apply_optimize" in vars(optimizer):
        return lambda: None
    optimizer._apply_optimize = Steps(optimizer, threads)
    return partial(vars(optimizer).pop, "_apply_optimize", None)


def quicken_all(threads: int) -> None:
    """Every optimizer that this process makes from now on."""

    def quickening(construct: Callable[..., None]) -> Callable[..., None]:
        @wraps(construct)
        def construct_quick(optimizer: paddle.optimizer.Optimizer, *arguments: Any, **options: Any) -> None:
            construct(optimizer, *arguments, **options)
            quicken(optimizer, threads)

        return construct_quick

    kind: Any
    for kind in _RULES:
        kind.__init__ = quickening(kind.__init__)


@dataclass(slots=True)
class _Update:
    weights: paddle.Tensor
    gradient: paddle.Tensor
    #: The learning rate, with the parameter's own factor.
    rate: float
    #: So much of the weights is added to the gradient.
    l2: float
    #: The weights lose this share of themselves.
    shrinkage: float = 0
    #: What clipping multiplies the gradient by.
    scale: float = 1


class Steps:
    """Stands in for `_apply_optimize`, which clips, regularises and updates one group of parameters."""

    def __init__(self, optimizer: Any, threads: int) -> None:
        self._optimizer = optimizer
        self._threads = threads
        self._with_slots: set[str] = set()

    def __call__(self, loss: Any, startup_program: Any, params_grads: Pairs | dict, param_group_idx: int = 0) -> Any:
        optimizer = self._optimizer
        if isinstance(params_grads, dict):
            pairs = params_grads["params"]
            clip = params_grads["grad_clip"]
            optimizer._update_param_group(params_grads)  # gives it the group's settings
        else:
            pairs = params_grads
            clip = optimizer._grad_clip
        if not (_is_usual(optimizer) and _are_usual(pairs)):
            return type(optimizer)._apply_optimize(optimizer, loss, startup_program, params_grads, param_group_idx)

        updates = self._updates(pairs, clip)
        new = [update.weights for update in updates if update.weights.name not in self._with_slots]
        if new:
            make_slots(optimizer, new)
            self._with_slots.update(weights.name for weights in new)
        sizes = [math.prod(update.weights.shape) for update in updates]
        in_place.share_out(self._apply, updates, sizes, self._threads)
        return []

    def _apply(self, updates: list[_Update]) -> None:
        """Clipping waits until here, so that the rule finds the gradients in the cache."""
        for update in updates:
            if update.scale == 1:
                continue
            if _CLIPS_IN_PLACE and update.gradient.ndim:
                _multiply(update.gradient, update.scale)
            else:
                update.gradient = _times(update.gradient, update.scale)
        _RULES[type(self._optimizer)](self._optimizer, updates)

    def _updates(self, pairs: Pairs, clip: Any) -> list[_Update]:
        optimizer = self._optimizer
        by_global_norm = type(clip) is paddle.nn.ClipGradByGlobalNorm
        if clip is not None and not by_global_norm:
            pairs = clip(pairs)
        rate = float(optimizer.get_lr())
        updates = [
            _Update(weights, in_place.dense_float32(gradient), rate * _rate_factor(weights), _l2(optimizer, weights))
            for weights, gradient in pairs
        ]
        if by_global_norm:
            _clip([update for update in updates if update.weights.need_clip], clip.clip_norm, self._threads)
        if type(optimizer) is AdamW:
            decays = optimizer._apply_decay_param_fun
            for update in updates:
                if decays is None or decays(update.weights.name):
                    update.shrinkage = update.rate * optimizer._weight_decay
        return updates


def _is_usual(optimizer: Any) -> bool:
    settings = vars(optimizer)
    return (
        paddle.in_dynamic_mode()
        and paddle.get_device() == "cpu"
        and not optimizer._get_auxiliary_var("found_inf")
        and not any(settings.get(name) for name in ("_amsgrad", "_lr_ratio", "_use_multi_tensor"))
        and all(_is_number(settings.get(name, 0)) for name in ("_beta1", "_beta2", "_epsilon", "_momentum"))
        and (type(optimizer) is not AdamW or _is_number(optimizer._weight_decay))
        and settings.get("_rescale_grad", 1) == 1
        and _is_l2(optimizer.regularization)
    )


def _are_usual(pairs: Pairs) -> bool:
    are_usual = all(
        isinstance(weights, paddle.base.framework.EagerParamBase)
        and gradient is not None
        and gradient.is_dense()
        and gradient.shape == weights.shape
        and 0 not in weights.shape
        and in_place.suits(weights)
        and not weights.stop_gradient
        and _is_number(_rate_factor(weights))
        and _is_l2(weights.regularizer)
        for weights, gradient in pairs
    )
    # Two threads must not write to the same memory, as of a parameter that is listed twice.
    return are_usual and len({tensor.data_ptr() for pair in pairs for tensor in pair}) == 2 * len(pairs)


def _is_number(value: object) -> bool:
    return isinstance(value, (int, float))


def _is_l2(regulariser: Any) -> bool:
    return regulariser is None or (type(regulariser) is L2Decay and _is_number(regulariser._coeff))


def _rate_factor(weights: paddle.Tensor) -> float:
    return (weights.optimize_attr or {}).get("learning_rate", 1)


def _l2(optimizer: Any, weights: paddle.Tensor) -> float:
    regulariser = weights.regularizer or optimizer.regularization
    if regulariser is not None:
        return float(regulariser._coeff)
    return optimizer._regularization_coeff if type(optimizer) is Momentum else 0.0


def _clip(updates: list[_Update], largest_norm: float, threads: int) -> None:
    norm = math.sqrt(in_place.squared_norm([update.gradient for update in updates], threads))
    if not norm <= largest_norm:  # which also passes a NaN on
        for update in updates:
            update.scale = largest_norm / norm


# The rules, each for one batch


def _adam(optimizer: Any, updates: list[_Update]) -> None:
    weights = [update.weights for update in updates]
    gradients = [_regularised(update) for update in updates]
    rates = [_tensor(update.rate) for update in updates]
    moment1, moment2, power1, power2 = (
        _slots(optimizer, name, weights) for name in ("moment1", "moment2", "beta1_pow_acc", "beta2_pow_acc")
    )
    for update in updates:
        if update.shrinkage:
            _multiply(update.weights, 1 - update.shrinkage)
    tensors = weights, gradients, rates, moment1, moment2
    settings = power1, power2, None, optimizer._beta1, optimizer._beta2, optimizer._epsilon, False, False
    if hasattr(optimizer, "_amsgrad"):  # from Paddle 3 on, which has two more arguments for it
        paddle._C_ops.merged_adam_(*tensors, None, *settings, False)
    else:
        paddle._C_ops.merged_adam_(*tensors, *settings)


def _momentum(optimizer: Any, updates: list[_Update]) -> None:
    weights = [update.weights for update in updates]
    paddle._C_ops.merged_momentum_(
        weights,
        [update.gradient for update in updates],
        _slots(optimizer, "velocity", weights),
        [_tensor(update.rate) for update in updates],
        None,
        optimizer._momentum,
        optimizer._use_nesterov,
        ["l2_decay" if update.l2 else "" for update in updates],
        [update.l2 for update in updates],
        False,
        1.0,
    )


def _sgd(optimizer: Any, updates: list[_Update]) -> None:
    """Paddle has no kernel for many tensors."""
    for update in updates:
        for weights, gradient in in_place.blocks(in_place.view(update.weights), in_place.view(update.gradient)):
            change = gradient * update.rate
            if update.l2:
                change += weights * (update.rate * update.l2)
            weights -= change


_RULES = {Adam: _adam, AdamW: _adam, Momentum: _momentum, SGD: _sgd}


def _multiply(tensor: paddle.Tensor, factor: float) -> None:
    values = in_place.view(tensor)
    values *= factor


def _times(tensor: paddle.Tensor, factor: float) -> paddle.Tensor:
    return paddle._C_ops.scale(tensor.detach(), factor, 0.0, True)


def _regularised(update: _Update) -> paddle.Tensor:
    if not update.l2:
        return update.gradient
    total = _times(update.weights, update.l2)
    values = in_place.view(total)
    values += in_place.view(update.gradient)
    return total


def _slots(optimizer: Any, name: str, weights: list[paddle.Tensor]) -> list[paddle.Tensor]:
    return [optimizer._get_accumulator(name, one) for one in weights]


@lru_cache(maxsize=256)
def _tensor(rate: float) -> paddle.Tensor:
    return sharing(np.array([rate], np.float32))
