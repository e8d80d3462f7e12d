"""The keys of every run, whatever it trains. Types carry their allowed range, which the loader enforces."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Final, Literal

#: A value that is still to be chosen. Among the annotations of a number, it says that the key may hold this until
#: training starts.
AUTO: Final = "auto"


@dataclass(frozen=True)
class Range:
    #: None for values that are accepted, but that no message suggests.
    wording: str | None
    holds: Callable[[Any], bool]


def seconds_in(duration: float | str) -> float:
    """Of a number of seconds, or of text such as `90m`, `1.5h` or `1h30m`. 0 for anything else."""
    text, part = str(duration).lower().replace(" ", ""), r"(\d+\.?\d*)([dhms]|$)"
    units = {"d": 86400, "h": 3600, "m": 60, "s": 1, "": 1}
    parts = re.findall(part, text) if re.fullmatch(f"(?:{part})+", text) else ()
    return sum(float(number) * units[unit] for number, unit in parts)


Count = Annotated[int, Range("of 0 or more", lambda value: value >= 0)]
PositiveInt = Annotated[int, Range("of 1 or more", lambda value: value >= 1)]
Seed = Annotated[int, Range("from 0 to 4294967295", lambda value: 0 <= value < 2**32)]
NonNegative = Annotated[float, Range("of 0 or more", lambda value: value >= 0)]
Positive = Annotated[float, Range("above 0", lambda value: value > 0)]
Fraction = Annotated[float, Range("from 0 to 1", lambda value: 0 <= value <= 1)]
BelowOne = Annotated[float, Range("from 0 to below 1", lambda value: 0 <= value < 1)]
Duration = Annotated[str, Range("such as 90s, 10m or 1h30m", lambda value: seconds_in(value) > 0)]
_Seconds = Annotated[float, Range(None, lambda value: seconds_in(value) > 0)]
_PartEpochs = Annotated[float, Range(None, lambda value: value > 0)]
#: Something of the user's. In Python the class or the function itself will do.
ImportName = Annotated[str, Range("of the form module:name", lambda value: ":" in value)]
#: The keys of a section that are not ours, for the user's class that the section names.
Arguments = tuple[tuple[str, Any], ...]


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    #: With a fraction, the run ends within its last epoch. It stays `auto` while a budget sets the length.
    epoch: PositiveInt | _PartEpochs | Literal["auto"] | None = None
    #: The length in steps. With `epoch` too, the run ends at whichever comes first.
    max_steps: PositiveInt | None = None
    #: The time that the whole run may take. It sets the length if `epoch` is `auto`.
    budget: Duration | _Seconds | None = None
    lr: Positive = 1e-3
    #: A name, or the epochs at which the learning rate falls to a tenth.
    schedule: Literal["polylr", "cosine", "constant"] | tuple[Count, ...] = "polylr"
    warmup_steps: Count = 0
    optimizer: Literal["Adam", "AdamW", "SGD", "Muon"] = "Adam"
    #: SGD only.
    momentum: BelowOne = 0.0
    #: None gives 0 for Adam and Muon, 0.01 for AdamW and 5e-4 for SGD.
    weight_decay: NonNegative | None = None
    #: Weights to fine-tune: a file or a run folder, here or at s3://.
    pretrain: str | None = None
    seed: Seed = 0
    freeze_bn: bool = False
    #: BatchNorm statistics over the global batch.
    sync_bn: bool = False
    #: Mixed precision; True means float16. `auto` becomes the model's fastest type when a run starts.
    amp: bool | Literal["float16", "bfloat16", "auto"] = False
    #: On a CPU, whether the layers and the optimizer take psenet's kernels, or Paddle's own.
    fast_cpu: bool = True
    #: Split each rank's share into this many passes. The global batch stays the same.
    accumulate: PositiveInt = 1
    #: The largest norm of the whole gradient. 0 or None does not clip.
    clip_grad: NonNegative | None = None
    #: The decay of a moving average of the weights, which is then what gets evaluated. 0 or None keeps none.
    ema: BelowOne | None = None
    #: Whether the average forgets the initial weights quickly. Without that, a short run stays close to them.
    ema_warmup: bool | Literal["auto"] = True
    log_every: PositiveInt = 20
    #: In steps. 0 leaves the saves at each epoch's end and on the timer.
    save_every: Count = 0
    #: In epochs. 0 turns evaluation off.
    eval_every: Count | Literal["auto"] = 10
    #: In steps, in place of `eval_every`.
    eval_steps: PositiveInt | None = None
    #: The validation metric that chooses the best weights, with a minus if it should fall. None is the task's own.
    best: str | None = None
    #: Finish after this many validations with no new best.
    patience: PositiveInt | None = None
    #: Functions that are called with each row of `metrics.jsonl`.
    callbacks: tuple[ImportName, ...] = ()
    #: Each gets the metrics and sample predictions, if its library is installed.
    dashboards: tuple[Literal["tensorboard", "visualdl", "mlflow"], ...] = ("tensorboard", "visualdl")

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_steps or self.eval_every)

    @property
    def budget_seconds(self) -> float:
        """0 if there is no budget."""
        return seconds_in(self.budget or 0)

    @property
    def precision(self) -> str | None:
        """The type that `amp` computes in. None is float32, which also stands in for `auto`."""
        if self.amp == "auto":
            return None
        return "float16" if self.amp is True else self.amp or None


@dataclass(frozen=True, kw_only=True)
class LoaderConfig:
    """The `data` section, as far as every run has it."""

    #: The global batch, over all ranks.
    batch_size: PositiveInt = 16
    #: Compute each batch as this many fixed parts, so that any number of ranks up to it gives the same bits.
    shards: PositiveInt | None = None
    #: For each rank.
    num_workers: Count | Literal["auto"] = "auto"


@dataclass(frozen=True, kw_only=True)
class TaskSection:
    type: ImportName
    arguments: Arguments = ()


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """What every validated config has. Make one with `psenet.load_config`."""

    data: LoaderConfig = LoaderConfig()
    train_cfg: TrainConfig


@dataclass(frozen=True, kw_only=True)
class TaskConfig(RunConfig):
    """That of a user's own `psenet.Task`."""

    task: TaskSection
