"""The checks on data, device and weights that come before any rank starts."""

from collections.abc import Callable
from pathlib import Path

from psenet.configs.loader.files import recipe_names
from psenet.configs.schema import Config, ModelConfig, Section
from psenet.configs.schema.data import HOLDOUT
from psenet.datasets.checking import batch_shortfall, check_quickly
from psenet.datasets.checking.overlap import mispairing
from psenet.datasets.loading.order import SampleOrder
from psenet.datasets.loading.plan import LoaderPlan, Machine, plan_loading
from psenet.datasets.problems import way_out
from psenet.datasets.records import Records
from psenet.datasets.sources import SPLITS, open_split
from psenet.errors import CheckpointError, ConfigError, DataError, InputError
from psenet.launcher.detection.samples import sample_bytes
from psenet.launcher.detection.splits import is_test_data
from psenet.launcher.engine.job import DataFacts
from psenet.launcher.inference.loading import open_model
from psenet.launcher.runs.checkpoint import Arrays
from psenet.launcher.runtime.placement import Placement, gpu_capability
from psenet.models.weights.fitting import Shape, fit_weights
from psenet.models.weights.imagenet import fit_backbone

Notify = Callable[[str], None]

_WARNINGS_TO_SHOW = 2


def inspect_data(config: Config, notify: Notify) -> DataFacts:
    """Read the labels of every split that the run will use, and run the quick part of `psenet check` on them."""
    data, seed = config.data, config.train_cfg.seed
    train = open_split(data, "train", seed)
    notify(f"Training on {train.describe()}.")
    _check(train, data.train, "data.train", notify)
    order = SampleOrder(len(train), data.batch_size, seed, train.weights())
    if shortfall := batch_shortfall(order):
        raise DataError(shortfall)
    fingerprints = {"train": train.fingerprint()}
    for split, verb in zip(SPLITS[1:], ("Validating", "Testing"), strict=True):
        if config.train_cfg.eval_every and (section := getattr(data, split)):
            key = f"data.{split}"
            try:
                records = open_split(data, split, seed)
                notify(f"{verb} on {records.describe()}.")
                if section.type != HOLDOUT and (problem := mispairing(records, train, key)):
                    raise DataError(str(problem))
                _check(records, section, key, notify)
            except DataError as error:
                setting = "data.train.holdout=0" if section.type == HOLDOUT else f"{key}=None"
                raise DataError(f"{error}\nTo train without this split, add -o {setting}.") from error
            fingerprints[split] = records.fingerprint()
    if config.train_cfg.tune_thresholds and "val" in fingerprints and is_test_data(data, "val", data.test):
        raise ConfigError(
            "train_cfg.tune_thresholds is True, but data.val is the same data as data.test, or shares images "
            "with it, which would flatter the test score. Validate on other images, "
            "or add -o train_cfg.tune_thresholds=False."
        )
    return DataFacts(order, fingerprints)


def _check(records: Records, section: Section, key: str, notify: Notify) -> None:
    on_opening = () if section.type == HOLDOUT else records.problems  # a holdout's are the training split's
    for problem in on_opening:
        if problem.fatal:
            notify(f"Skipped in {key}: {problem}")
    problems = [*on_opening, *check_quickly(records, section, key)]
    # With on_error=skip, an unreadable image is reported when a rank meets it.
    if section.on_error == "raise" and (error := next((problem for problem in problems if problem.fatal), None)):
        raise DataError(f"{error} {way_out(key)}")
    # Those about the whole split come first, since they matter most.
    warnings = sorted((problem for problem in problems if not problem.fatal), key=lambda problem: problem.file != key)
    for problem in warnings[:_WARNINGS_TO_SHOW]:
        notify(f"Warning: {problem}")
    if len(warnings) > _WARNINGS_TO_SHOW:
        notify(f"{key} has at least {len(warnings):,} warnings. `psenet check` lists them all.")


def check_batch(batch_size: int, ranks: int) -> None:
    if batch_size < ranks:
        raise ConfigError(
            f"data.batch_size is {batch_size}, which leaves some of the {ranks} ranks without a sample. It is "
            f"the batch of all ranks together: set it to {ranks} or more, or lower --nprocs."
        )


def check_precision(amp: bool | str, capability: int | None) -> None:
    """Paddle itself would warn, and go on in float32. `capability` is the GPU's major compute capability."""
    needed = 8 if amp == "bfloat16" else 7
    if capability is None or capability < needed:
        here = "this run is on the CPU" if capability is None else f"this one has {capability}"
        raise ConfigError(
            f"train_cfg.amp is {amp!r}, which works only on GPUs of compute capability {needed} or more, and {here}. "
            f"Set -o train_cfg.amp={'float16' if capability == 7 else False}."
        )


def plan_for(config: Config, placement: Placement, notify: Notify) -> LoaderPlan:
    """Check the config against the devices, and choose how to load."""
    options, on_gpu = config.train_cfg, placement.device == "gpu"
    check_batch(config.data.batch_size, placement.ranks)
    if options.amp:
        check_precision(options.amp, gpu_capability() if on_gpu else None)
    if options.sync_bn and not on_gpu and placement.ranks > 1:
        notify(
            "train_cfg.sync_bn has no effect, since Paddle has it only for GPUs. Each rank keeps its own statistics."
        )
    share = -(-config.data.batch_size // placement.ranks)
    plan = plan_loading(
        config.data.num_workers,
        Machine.here(),
        ranks=placement.local_ranks,
        on_gpu=on_gpu,
        batch_bytes=share * sample_bytes(config.data.train),
    )
    notify(f"Using {placement}.")
    notify(str(plan))
    return plan


def model_shapes(config: ModelConfig) -> dict[str, Shape]:
    import paddle

    from psenet.models.pse.network import PSENet

    with paddle.LazyGuard():  # no memory, and no CUDA context in the parent
        return {key: tuple(tensor.shape) for key, tensor in PSENet(config).state_dict().items()}


def initial_weights(config: Config, shapes: dict[str, Shape], notify: Notify) -> Arrays:
    """What a fresh run starts from. Only the parent downloads, as ranks lose the proxy settings."""
    arrays: Arrays = {}
    other_backbone = False
    if pretrain := config.train_cfg.pretrain:
        if not (path := Path(pretrain).expanduser()).exists():
            recipe = f"Run `psenet train {path.name}` first, or set" if path.name in recipe_names() else "Set"
            raise CheckpointError(
                f"train_cfg.pretrain is {pretrain}, which does not exist. "
                f"{recipe} it to a run folder or a .pdparams file."
            )
        model = open_model(path)
        fit = fit_weights(shapes, model.weights, str(model.source))
        notify(fit.report())
        arrays = fit.arrays
        # Neither the stem nor the last stage bears on the second, so a misfit there means another kind of block.
        other_backbone = any(key.startswith("backbone.layer2.") for key, _, _ in fit.mismatched)
    backbone = config.model.backbone
    if backbone.pretrained and any(key.startswith("backbone.") and key not in arrays for key in shapes):
        try:
            fit = fit_backbone(backbone, shapes)
        except InputError as error:
            if not pretrain or isinstance(backbone.pretrained, str):
                raise
            notify(f"{error}\nGoing on without ImageNet weights: what train_cfg.pretrain lacks starts fresh.")
            return arrays
        if other_backbone:  # the few layers of it that fit by chance would spoil those around them
            notify("train_cfg.pretrain has another backbone, which is not used. Set model.backbone.type to match it.")
            arrays = {key: array for key, array in arrays.items() if not key.startswith("backbone.")}
        notify(fit.report())
        arrays = fit.arrays | arrays
    return arrays
