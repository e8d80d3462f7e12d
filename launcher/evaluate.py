"""Scores the saved weights of a user's task on its validation set, in this process."""

import collections
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from psenet.configs.loader import ConfigLike, Overrides, load_config
from psenet.configs.schema import TaskConfig
from psenet.errors import CheckpointError, ConfigError, DataError
from psenet.launcher.engine.task import Task, asking, build_task, model_shapes
from psenet.launcher.runs.saved_model import SavedModel, open_model
from psenet.launcher.runs.stores import Need, naming_addresses, store_at
from psenet.launcher.runtime.placement import place
from psenet.system.user_code import blaming


@naming_addresses()
def evaluate_task(
    location: str | Path, config: ConfigLike | None, overrides: Overrides, device: str
) -> dict[str, float]:
    """The means of `Task.evaluate`, in which each item counts once. Without `config`, the run's own serves."""
    saved = open_model(store_at(location).fetch(Need.MODEL))
    loaded = load_config(config or saved.config, overrides)
    assert isinstance(loaded, TaskConfig)
    placement = place(device, 1)
    placement.activate()
    with asking("Building the task and its validation set"):
        task = build_task(loaded.task)
        dataset = task.build_dataset("val")
    call = f'{type(task).__name__}.build_dataset("val")'
    if dataset is None:
        raise ConfigError(f"{call} returned None, so there is nothing to evaluate on. Return a validation set.")
    model = placement.accelerator.tune(_load_model(task, saved), loaded.train_cfg.fast_cpu)
    means = _average(task, model, _batches(dataset, loaded.data.batch_size))
    if not means:
        raise DataError(f"{call} returned an empty data set. Check where it looks for its data.")
    return means


def _load_model(task: Task, saved: SavedModel) -> Any:
    shapes = model_shapes(task)
    for key in shapes | saved.weights:
        if key not in saved.weights or saved.weights[key].shape != shapes.get(key):
            raise CheckpointError(
                f"{saved.source}: {key} does not fit the model that {type(task).__name__} builds. "
                "Give the task the class and the arguments that it was trained with."
            )
    model = task.build_model()
    for key, tensor in model.state_dict().items():
        tensor.set_value(saved.weights[key])
    model.eval()
    return model


def _batches(dataset: Any, batch_size: int) -> Iterator[list[Any]]:
    is_stream = not hasattr(dataset, "__len__")
    with blaming("Reading the validation set"):
        items = iter(dataset) if is_stream else (dataset[index] for index in range(len(dataset)))
        yield from iter(lambda: list(itertools.islice(items, batch_size)), [])


def _average(task: Task, model: Any, batches: Iterator[list[Any]]) -> dict[str, float]:
    import paddle

    sums: dict[str, float] = collections.defaultdict(float)
    counts: dict[str, int] = collections.defaultdict(int)
    for items in batches:
        with paddle.no_grad(), blaming(f"{type(task).__name__}.evaluate"):
            for key, mean in task.evaluate(model, _as_tensors(task.collate(items))).items():
                sums[key] += float(mean) * len(items)
                counts[key] += len(items)
    return {key: total / counts[key] for key, total in sums.items()}


def _as_tensors(batch: Any) -> Any:
    import paddle

    if isinstance(batch, Mapping):
        return {key: _as_tensors(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return [_as_tensors(value) for value in batch]
    return paddle.to_tensor(batch) if isinstance(batch, np.ndarray) else batch
