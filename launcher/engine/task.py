"""`psenet.Task`: all that the engine knows of a model, its data, its loss and its validation."""

import abc
import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from psenet.configs.schema.training import TaskSection
from psenet.datasets.loading.handles import intercept_in, sharing_lmdb
from psenet.datasets.loading.order import Draw
from psenet.datasets.loading.seeding import same_everywhere
from psenet.errors import CheckpointError, ConfigError, DataError
from psenet.launcher.engine.evaluation import Evaluation
from psenet.launcher.engine.fingerprint import fingerprint_of, is_stream
from psenet.launcher.runs.checkpoint import Arrays
from psenet.launcher.runs.inputs import as_stored
from psenet.launcher.runs.metrics import Row, describe_values
from psenet.launcher.runs.saved_model import SavedModel, open_model
from psenet.launcher.runs.stores import Need, store_at
from psenet.models.weights.fitting import Shape, fit_weights
from psenet.system.logs import counted
from psenet.system.user_code import blaming, check_arguments, import_subclass

if TYPE_CHECKING:
    import paddle

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What the parent learns from a task before any rank starts."""

    #: The length of the training set, or None for a stream, and a digest that changes when that set does.
    length: int | None
    fingerprint: str
    #: Consecutive runs of its items: how long each is, and how often its items appear in an epoch.
    weights: tuple[tuple[int, float], ...] = ()
    #: Of all that a validation score depends on besides the weights. None if there is no validation.
    val_fingerprint: str | None = None
    #: The length of the validation set, where the engine loads it.
    val_length: int | None = None
    val_is_stream: bool = False
    #: Further digests by name, which must be equal on all nodes.
    facts: Mapping[str, str] = field(default_factory=dict)
    #: The evaluations to make every few epochs, and those at the end. The one named `val` chooses the best weights.
    evaluations: tuple[str, ...] = ()
    final_evaluations: tuple[str, ...] = ()
    #: The default of `train_cfg.best`.
    best: str = "-loss"
    #: How large a sample is, what to call several, and the config keys that make one smaller.
    sample_bytes: int = 2**20
    noun: str = "samples"
    size_keys: tuple[str, ...] = ()
    #: About how many times as much work a step is in the last tenth of a run.
    final_work: float = 1


class Task(abc.ABC):
    """A model with its data and its loss. The config's `task` section names the class and gives its arguments.

    Each process builds an instance of its own, and each loader thread too, so an instance and its data sets may hold
    open files. The global generators are seeded alike for each of them, so a random split is the same everywhere.
    A rank's `loss` and `evaluate` run on one instance, which is saved if it has `state_dict` and `set_state_dict`.
    """

    @abc.abstractmethod
    def build_model(self) -> "paddle.nn.Layer":
        """Return the network. Paddle's generator is already seeded, so its first weights follow from the seed."""

    @abc.abstractmethod
    def build_dataset(self, split: str) -> Any:
        """For "train" or "val": a data set, or a stream. None if there is no validation."""

    @abc.abstractmethod
    def loss(self, model: "paddle.nn.Layer", batch: Any) -> Any:
        """The batch's mean loss as a tensor, or a dict of means in which that has the key "loss"."""

    def transform(self, item: Any, rng: np.random.Generator) -> Any:
        """Augment a training item. `rng` is this sample's own, so a resumed run draws the same numbers."""
        return item

    def evaluate(self, model: "paddle.nn.Layer", batch: Any) -> Mapping[str, Any]:
        """A dict of the batch's means. They are joined over batches and ranks so that each item counts once."""
        values = self.loss(model, batch)
        return values if isinstance(values, Mapping) else {"loss": values}

    def collate(self, items: list[Any]) -> Any:
        """Join items into a batch. Its NumPy arrays reach `loss` and `evaluate` as tensors."""
        from psenet.datasets.loading.paddle_internals import default_collate_fn

        return default_collate_fn(items)

    def build_optimizer(self, model: "paddle.nn.Layer", learning_rate: float) -> "paddle.optimizer.Optimizer | None":
        """Return an optimizer, or None for the one in `train_cfg`.

        `train_cfg.schedule` sets its learning rate, unless you give it one of Paddle's schedulers. That then steps
        after each step, or a `ReduceOnPlateau` after each validation.
        """
        return None

    # The methods below are the engine's side of those above. Override one to take over a whole stage.

    def prepare(self) -> Plan:
        """Check the data, in the parent."""
        (train, fingerprint), (val, val_fingerprint) = self._inspect("train"), self._inspect("val")
        if not fingerprint:
            raise ConfigError(f'{type(self).__name__}.build_dataset("train") returned None. Return the training set.')
        trained = counted(train, "sample") if train else "a stream"
        validated = f", and validating on {format(val, ',') if val else 'a stream'}" if val_fingerprint else ""
        _log.info(f"Training on {trained}{validated}.")
        evaluations = ("val",) if val_fingerprint else ()
        return Plan(
            length=train,
            fingerprint=fingerprint,
            val_fingerprint=val_fingerprint or None,
            facts={"val data": val_fingerprint},
            val_length=val,
            val_is_stream=bool(val_fingerprint) and not val,
            evaluations=evaluations,
            final_evaluations=evaluations,
        )

    def compare_nodes_by(self) -> dict[str, str]:
        """More of `Plan.facts`, which are worth their time only with several nodes."""
        return {}

    def open_pretrained(self, name: str) -> SavedModel:
        """The model that `train_cfg.pretrain` names."""
        path = store_at(Path(name).expanduser()).fetch(Need.MODEL)
        if path.exists():
            return open_model(path)
        remedy = f"Run `psenet train {path.name}` first, or set" if path.parent.name == "checkpoints" else "Set"
        raise CheckpointError(
            f"train_cfg.pretrain is {name}, which does not exist. {remedy} it to a run folder or a .pdparams file."
        )

    def initial_weights(self, shapes: Mapping[str, Shape], pretrained: SavedModel | None) -> Arrays:
        """What a fresh run loads over the model's own first weights. `pretrained` is `train_cfg.pretrain`."""
        if pretrained is None:
            return {}
        fit = fit_weights(shapes, pretrained.weights, pretrained.name)
        _log.info(fit.report())
        return fit.arrays

    def keep_start(self, folder: Path, shapes: Mapping[str, Shape], pretrained: SavedModel) -> None:
        """In the parent. A task that compares its runs with `pretrained` stores it here, by `save_start`."""
        return

    def sample(self, dataset: Any, draw: Draw, rng: np.random.Generator) -> Any:
        """One training item, in a loader."""
        return self.transform(_copy_of(dataset[draw.record]), rng)

    def validate(self, evaluation: Evaluation) -> Row | None:
        """Do this rank's share of an evaluation. Rank 0 returns the values for `metrics.jsonl`.

        While a start that it has kept is unbeaten, they have `best` as False, and its score as `start_<metric>`.
        """
        return evaluation.average(self.evaluate)

    def evaluation_seconds(self, name: str, measure: Callable[[str], float], ranks: int) -> float:
        """What an evaluation will take, for a budget. `measure` times one with a model that has hardly trained."""
        return measure(name)

    def describe(self, row: Row) -> str:
        """The task's part of the log line about a row of `metrics.jsonl`."""
        return describe_values(row)

    def _inspect(self, split: str) -> tuple[int | None, str]:
        """The length of a data set unless it is a stream, and its fingerprint, which is empty if there is none."""
        from paddle.io import DataLoader

        with same_everywhere():
            dataset = self.build_dataset(split)
        if dataset is None:
            return None, ""
        call = f'{type(self).__name__}.build_dataset("{split}")'
        if isinstance(dataset, DataLoader):
            raise ConfigError(f"{call} returned a DataLoader. Return its data set, and psenet makes the batches.")
        if is_stream(dataset) and hasattr(dataset, "__iter__"):
            return None, "a stream"
        if is_stream(dataset) or not hasattr(dataset, "__len__"):
            raise ConfigError(
                f"{call} returned a {type(dataset).__name__}. Give it __len__ and __getitem__, or __iter__."
            )
        if not len(dataset):
            raise DataError(f"{call} returned an empty data set. Check where it looks for its data.")
        return len(dataset), fingerprint_of(dataset)


def _copy_of(item: Any) -> Any:
    """A transform may work in place, and a data set may hand out the very arrays that it holds."""
    if type(item) is dict:
        return {key: _copy_of(value) for key, value in item.items()}
    if type(item) in (list, tuple):
        return type(item)(map(_copy_of, item))
    return np.array(item) if isinstance(item, np.ndarray) else item


def build_task(section: TaskSection) -> Task:
    """An instance of the class that a config names."""
    with sharing_lmdb():
        maker = import_subclass(section.type, "task.type", Task, "psenet.Task")
        if missing := sorted(getattr(maker, "__abstractmethods__", ())):
            raise ConfigError(f"task.type is {section.type}, which lacks {', '.join(missing)}. Define what it lacks.")
        check_arguments(maker, dict(section.arguments), section.type, "task")
        for base in maker.__mro__:
            intercept_in(base.__module__)
        return maker(**as_stored(dict(section.arguments)))  # the same at a resume, and on every node


def model_shapes(task: Task) -> dict[str, Shape]:
    return {key: tuple(tensor.shape) for key, tensor in model_to_inspect(task).state_dict().items()}


def model_to_inspect(task: Task) -> "paddle.nn.Layer":
    """It is built on the CPU, so the parent takes no device's memory. A calling program notices nothing."""
    import paddle

    with asking(f"{type(task).__name__}.build_model"):
        model = task.build_model()
    if not isinstance(model, paddle.nn.Layer) or all(parameter.stop_gradient for parameter in model.parameters()):
        raise ConfigError(
            f"{type(task).__name__}.build_model returned a {type(model).__name__} with nothing to train. "
            "Return a paddle.nn.Layer that has parameters."
        )
    return model


@contextlib.contextmanager
def asking(what: str) -> Iterator[None]:
    """Runs a task's code in the parent, where a failure is the input's and no restart would help."""
    with blaming(what), sharing_lmdb(), same_everywhere():
        yield
