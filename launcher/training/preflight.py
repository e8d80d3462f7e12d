"""The checks on data, device and weights that come before any rank starts."""

from collections.abc import Callable
from pathlib import Path

from psenet.configs.schema import Config, ModelConfig
from psenet.datasets.loading.order import SampleOrder
from psenet.datasets.loading.plan import LoaderPlan, Machine, plan_loading
from psenet.datasets.loading.training import sample_bytes
from psenet.datasets.sources import open_split
from psenet.errors import ConfigError, DataError
from psenet.launcher.checkpoints.checkpoint import Arrays
from psenet.launcher.inference.saved_model import open_model
from psenet.launcher.processes.placement import Placement
from psenet.launcher.training.job import DataFacts
from psenet.models.weights.fitting import Shape, fit_weights
from psenet.models.weights.imagenet import fit_backbone

Notify = Callable[[str], None]


def inspect_data(config: Config, notify: Notify) -> DataFacts:
    """Read and check the labels of every split that the run will use."""
    data, seed = config.data, config.train_cfg.seed
    train = open_split(data, "train", seed)
    notify(f"Training on {train.describe()}.")
    if len(train) < data.batch_size:
        raise DataError(
            f"data.batch_size is {data.batch_size}, but data.train has only {len(train)} images, which is less "
            f"than one batch. Add images, or set -o data.batch_size={len(train)}."
        )
    fingerprints = {"train": train.fingerprint()}
    for split, verb in (("val", "Validating"), ("test", "Testing")):
        if config.train_cfg.eval_every and getattr(data, split):
            try:
                records = open_split(data, "val" if split == "val" else "test", seed)
            except DataError as error:
                raise DataError(f"{error}\nTo train without this split, add -o data.{split}=None.") from error
            notify(f"{verb} on {records.describe()}.")
            fingerprints[split] = records.fingerprint()
    return DataFacts(SampleOrder(len(train), data.batch_size, seed), fingerprints)


def check_batch(batch_size: int, ranks: int) -> None:
    if batch_size < ranks:
        raise ConfigError(
            f"data.batch_size is {batch_size}, which leaves some of the {ranks} ranks without a sample. It is "
            f"the batch of all ranks together: set it to {ranks} or more, or lower --nprocs."
        )


def plan_for(config: Config, placement: Placement, notify: Notify) -> LoaderPlan:
    """Check the config against the devices, and choose how to load."""
    options, on_gpu = config.train_cfg, placement.device == "gpu"
    check_batch(config.data.batch_size, placement.ranks)
    if options.amp and not on_gpu:
        raise ConfigError(
            f"train_cfg.amp is {options.amp!r}, but Paddle trains in mixed precision only on GPUs. "
            "Set -o train_cfg.amp=False."
        )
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

    from psenet.models.network import PSENet

    with paddle.LazyGuard():  # no memory, and no CUDA context in the parent
        return {key: tuple(tensor.shape) for key, tensor in PSENet(config).state_dict().items()}


def initial_weights(config: Config, shapes: dict[str, Shape], notify: Notify) -> Arrays:
    """What a fresh run starts from. Only the parent downloads, as ranks lose the proxy settings."""
    arrays: Arrays = {}
    if pretrain := config.train_cfg.pretrain:
        model = open_model(Path(pretrain).expanduser(), notify)
        fit = fit_weights(shapes, model.weights, str(model.source))
        notify(fit.report())
        arrays = fit.arrays
    backbone = config.model.backbone
    if backbone.pretrained and any(key.startswith("backbone.") and key not in arrays for key in shapes):
        fit = fit_backbone(backbone, shapes)
        notify(fit.report())
        arrays = fit.arrays | arrays
    return arrays
