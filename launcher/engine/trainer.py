"""A rank's model and optimizer, and one step of them."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

import paddle

from psenet.configs.schema import Config
from psenet.datasets.loading.order import rank_share
from psenet.errors import NonFiniteError
from psenet.launcher.engine.extras import LossScaler, MovingAverage
from psenet.launcher.engine.optimizer import Optimizer
from psenet.launcher.engine.schedule import Position, learning_rate
from psenet.launcher.runs.checkpoint import State
from psenet.launcher.runtime.group import Group
from psenet.models.backbones import freeze_stages
from psenet.models.ops import tune
from psenet.models.ops.batch_norm import freeze_batch_norm, synchronise_batch_norm
from psenet.models.preprocess import normalise
from psenet.models.pse.loss import pse_loss
from psenet.models.pse.network import PSENet

_METERS = ("loss_text", "loss_kernel", "iou_text", "iou_kernel")


@dataclass(frozen=True)
class StepResult:
    #: The rate, the gradient's norm, and means over the global batch.
    values: dict[str, float]
    #: Whether any rank wants to stop.
    stop: bool


class Trainer:
    def __init__(self, config: Config, group: Group, start: State | None, *, overlap: bool) -> None:
        """`overlap` lets `DataParallel` exchange gradients during `backward`, which suits NCCL. Gloo would
        abort there whenever a peer is 30 s behind, so without it they are exchanged afterwards."""
        options = config.train_cfg
        self._config, self._group, self._overlap = config, group, overlap
        paddle.seed(options.seed)
        self.model = tune(PSENet(config.model), paddle.get_device().partition(":")[0])
        freeze_stages(self.model, options.freeze_stages)
        if options.freeze_bn:
            freeze_batch_norm(self.model)
        if options.sync_bn and paddle.get_device() != "cpu" and group.size > 1:
            synchronise_batch_norm(self.model)
        weights = self.model.state_dict()
        for key, array in (start.weights if start else {}).items():
            weights[key].set_value(array)
        self._replica = group.replicate(self.model)
        trained = {name: tensor for name, tensor in self.model.named_parameters() if not tensor.stop_gradient}
        self._parameters = list(trained.values())
        self._optimizer = Optimizer(trained, options)
        self._precision = "float16" if options.amp is True else options.amp
        self._scaler = LossScaler() if self._precision == "float16" else None
        self._average = MovingAverage(weights, options.ema) if options.ema else None
        self._stateful = [part for part in (self._optimizer, self._scaler, self._average) if part]
        if start and start.optimizer:
            for holder in self._stateful:
                holder.restore(start.optimizer)

    def state(self) -> State:
        return State(
            {key: tensor.numpy() for key, tensor in self.model.state_dict().items()},
            {key: array for part in self._stateful for key, array in part.state().items()},
        )

    def step(self, batch: dict[str, Any], position: Position, stop: bool) -> StepResult:
        """Take the step that starts at `position`. The ranks agree on `stop` in the same exchange."""
        options = self._config.train_cfg
        scale = self._scaler.scale if self._scaler else 1.0
        meters = self._backward(batch, scale)
        shared = paddle.concat([meters, paddle.full([1], float(stop))])
        shared = self._group.sum(shared, gradients_of=() if self._overlap else self._parameters)
        gradients = [parameter.grad.detach() for parameter in self._parameters]
        squares = paddle.concat([paddle._C_ops.squared_l2_norm(g).reshape([1]) for g in gradients])
        # The step's only transfer from the device.
        *totals, stops, square = self._group.read(paddle.concat([shared, squares.sum(keepdim=True)]))

        values = dict(zip(_METERS, totals, strict=True))
        loss, norm = values["loss_text"] + values["loss_kernel"], math.sqrt(square) / scale
        overflowed = not math.isfinite(norm)
        if not math.isfinite(loss) or (overflowed and scale <= 1):
            raise self._non_finite("gradient" if math.isfinite(loss) else "loss", batch, position)
        rate = learning_rate(options, position)
        if not overflowed:
            factor = min(1.0, (options.clip_grad or math.inf) / max(norm, 1e-12)) / scale
            if factor != 1:
                for gradient in gradients:
                    gradient.scale_(factor)
            self._optimizer.step(rate)
            values["grad_norm"] = norm
        self._optimizer.clear_gradients()
        if self._scaler:
            self._scaler.update(overflowed)
        if self._average:
            self._average.update(position.step)
        return StepResult({"lr": rate, "loss": loss, **values}, stops > 0)

    def _backward(self, batch: dict[str, Any], scale: float) -> paddle.Tensor:
        """Accumulate this rank's gradients. Returns its part of the global batch's mean meters."""
        count, batch_size = len(batch["names"]), self._config.data.batch_size
        # The same number on every rank, or SyncBatchNorm's collectives would not pair up.
        passes = min(batch_size // self._group.size, self._config.train_cfg.accumulate)
        meters = []
        for index in range(passes):
            part = rank_share(count, index, passes)
            images, masks = (batch[key][part.start : part.stop] for key in ("images", "masks"))
            exchange = self._group.size == 1 or (self._overlap and index == passes - 1)
            with contextlib.nullcontext() if exchange else self._replica.no_sync():
                inputs = normalise(images)
                with paddle.amp.auto_cast(dtype=self._precision) if self._precision else contextlib.nullcontext():
                    logits = self._replica(inputs)
                losses = pse_loss(logits, masks, self._config.model.detection_head)
                # Gradients are averaged over ranks, so this weighs every sample alike even if shares differ.
                ((losses.text + losses.kernels).sum() * (scale * self._group.size / batch_size)).backward()
            meters.append(paddle.stack([meter.detach() for meter in losses]))
        return paddle.concat(meters, axis=1).sum(axis=1) / batch_size

    def _non_finite(self, what: str, batch: dict[str, Any], position: Position) -> NonFiniteError:
        names = [name for share in self._group.gather(batch["names"]) for name in share]
        return NonFiniteError(
            f"The {what} is not finite at step {position.step + 1}, whose images are: {', '.join(names)}.\n"
            "Nothing of that step was saved. Check those images and any pretrained weights, lower "
            "train_cfg.lr, or set train_cfg.clip_grad or train_cfg.warmup_steps."
        )
