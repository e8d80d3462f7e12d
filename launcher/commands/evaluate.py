"""Measure a model's precision, recall and hmean on labelled images."""

import argparse
from pathlib import Path

from psenet.errors import CheckpointError, ConfigError
from psenet.launcher.commands import options
from psenet.launcher.commands.output import notify, print_scores, with_progress


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", type=Path, help="a run folder, or a .pdparams file with --config")
    add("--config", metavar="CONFIG", help="the model's config; default: the one saved with the run")
    add("--data", metavar="PATH", help="the labels to score against; default: data.test, or else data.val")
    options.add_label_options(parser)
    options.add_protocol(parser)
    options.add_device(parser)
    options.add_overrides(parser)
    options.add_json(parser)


def run(arguments: argparse.Namespace) -> None:
    from psenet.configs.loader import DataOptions, load_with_data
    from psenet.datasets.scoring import Counts
    from psenet.datasets.sources import open_split
    from psenet.launcher.inference.evaluation import evaluate_image, summary
    from psenet.launcher.inference.predictor import Predictor
    from psenet.launcher.inference.saved_model import open_model
    from psenet.launcher.processes.placement import count_gpus, place, use_device
    from psenet.models.weights.fitting import fit_weights

    model = open_model(arguments.model, notify)
    if not (arguments.config or model.config):
        raise ConfigError(f"{arguments.model}: no config is saved with these weights. Give theirs with --config.")
    data = DataOptions(test=arguments.data, format=arguments.format, images=arguments.images)
    config = load_with_data(arguments.config or model.config, arguments.overrides, data)
    section = config.data.test or config.data.val
    if section is None:
        raise ConfigError(f"{arguments.model}: its config has no data.test or data.val. Give labels with --data.")
    records = open_split(config.data, "test" if config.data.test else "val", config.train_cfg.seed, notify)
    notify(f"Evaluating {model.source} on {records.describe()}.")

    use_device(place(arguments.device, 1, count_gpus()))
    from psenet.launcher.inference.network import EagerNetwork

    network = EagerNetwork(config.model)
    shapes = {key: tuple(tensor.shape) for key, tensor in network.tensors().items()}
    fit = fit_weights(shapes, model.weights, str(model.source))
    if fit.missing or fit.mismatched:
        raise CheckpointError(f"{fit.report()}\nThese weights do not fill the model. Give their own --config.")
    network.load(fit.arrays)
    predictor = Predictor(network, section.short_size, config.test_cfg)
    indices = with_progress(range(len(records)), "Evaluating")
    counts = sum((evaluate_image(predictor, records, index, arguments.protocol) for index in indices), Counts())
    print_scores(summary(counts), arguments.json)
