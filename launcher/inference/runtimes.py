"""What can run a network. Each is plain data until it is opened, so it can be sent to another process."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from psenet.configs.schema import ModelConfig
from psenet.errors import CheckpointError
from psenet.launcher.checkpoints.checkpoint import Arrays
from psenet.launcher.inference.tiling import Network
from psenet.launcher.processes.placement import Placement
from psenet.models.weights.fitting import fit_weights

if TYPE_CHECKING:
    from psenet.launcher.inference.network import EagerNetwork


class Runtime(Protocol):
    @property
    def needs_paddle(self) -> bool: ...

    def open(self, placement: Placement) -> Network:
        """If it needs Paddle, that must be imported and set to the placement's device."""


@dataclass(frozen=True)
class Eager:
    """Trained weights in the network's own layers."""

    config: ModelConfig
    weights: Arrays
    source: Path
    needs_paddle = True

    def open(self, placement: Placement) -> "EagerNetwork":
        from psenet.launcher.inference.network import EagerNetwork

        network = EagerNetwork(self.config)
        shapes = {key: tuple(tensor.shape) for key, tensor in network.tensors().items()}
        fit = fit_weights(shapes, self.weights, str(self.source))
        if fit.missing or fit.mismatched:
            raise CheckpointError(f"{fit.report()}\nThese weights do not fill the model. Give their own --config.")
        network.load(fit.arrays)
        return network
