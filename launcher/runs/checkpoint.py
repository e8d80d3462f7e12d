"""One checkpoint: three files in a folder, of which `checkpoint.json` vouches for the other two."""

import contextlib
import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from psenet.errors import CheckpointError
from psenet.launcher.runs import migrations
from psenet.launcher.runs.position import Position, Stage
from psenet.models.weights.files import read_weights, write_arrays
from psenet.system import files

#: That of the small JSON files in a run folder, and that of a checkpoint.
FORMAT_VERSION = 1
CHECKPOINT_VERSION = 2
WEIGHTS, OPTIMIZER, MANIFEST = FILES = ("checkpoint.pdparams", "checkpoint.pdopt", "checkpoint.json")

Arrays = dict[str, np.ndarray]


class Damaged(Exception):
    """A checkpoint cannot be trusted. The message names the file."""


@dataclass(frozen=True)
class State:
    """The arrays of the two files. `snapshot` says what they mean."""

    weights: Arrays
    optimizer: Arrays
    #: The keys that are not trained, and so may be infinite on purpose, as an attention mask is.
    buffers: frozenset[str] = frozenset()

    @property
    def size(self) -> int:
        return sum(array.nbytes for array in (*self.weights.values(), *self.optimizer.values()))

    def first_not_finite(self) -> str | None:
        arrays = (*self.weights.items(), *self.optimizer.items())
        return next((key for key, array in arrays if key not in self.buffers and not np.isfinite(array).all()), None)

    def for_inference(self) -> Arrays:
        """The moving average where there is one."""
        return {key: self.optimizer.get(f"{key}/ema", array) for key, array in self.weights.items()}


@dataclass(frozen=True, kw_only=True)
class Manifest:
    #: Finished epochs, and finished batches of the next one: the original's two keys.
    epoch: int
    iter: int
    #: Finished steps.
    step: int
    steps_per_epoch: int
    #: As in a `Position`.
    part: int = 0
    stage: Stage = "batch"
    #: The run's length, as far as it is known, and how long it has taken.
    steps: int | None = None
    epochs: int | None = None
    seconds: float | None = None
    #: The ids of the runs that this one was copied from, oldest first, and last its own.
    lineage: list[str]
    data_fingerprint: str
    config: dict[str, Any]
    #: How much of `metrics.jsonl` leads up to it. Version 1 did not say.
    metrics_size: int | None = None
    checksums: dict[str, str] | None = None

    @staticmethod
    def at(position: Position, **rest: Any) -> "Manifest":
        fields = position._asdict()
        if position.is_after_loop and position.iter == position.steps_per_epoch:
            fields |= {"epoch": position.epoch + 1, "iter": 0}
        return Manifest(**fields, **rest)

    @property
    def position(self) -> Position:
        position = Position(self.step, self.epoch, self.iter, self.steps_per_epoch, self.part, self.stage)
        if position.is_after_loop and not self.iter:
            return position._replace(epoch=self.epoch - 1, iter=self.steps_per_epoch)
        return position

    def to_json(self) -> str:
        content = json.loads(json.dumps(asdict(self), default=str))  # a user's class may take any arguments
        content = {"format_version": CHECKPOINT_VERSION, **content}
        return json.dumps({**content, "checksum": json_digest(content)}, indent=1) + "\n"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest
    #: Where it was read along with the checksums, since a live run may prune the files at any time.
    state: State | None = field(default=None, compare=False, repr=False)

    @property
    def run_id(self) -> str:
        return self.manifest.lineage[-1]

    @property
    def is_originals(self) -> bool:
        """Whether its files are still those that the original PSENet wrote."""
        return self.manifest.checksums is None

    def verify(self, load: bool = False) -> "Checkpoint":
        """With `load`, the result holds the very state that was verified."""
        path = self.folder
        with contextlib.ExitStack() as stack:
            try:
                opened = {}
                for name in (WEIGHTS, OPTIMIZER):  # both at once, before the slow part
                    opened[name] = stack.enter_context((path := self.folder / name).open("rb"))
                for name, file in opened.items():
                    path = self.folder / name
                    if self.manifest.checksums and files.checksum_of(file) != self.manifest.checksums.get(name):
                        raise Damaged(f"{path} is damaged: it does not match its checksum")
            except OSError as error:
                raise Damaged(f"{path} cannot be read ({error.strerror})") from error
            if not load:
                return self
            weights, optimizer = (read_weights(self.folder / name, opened[name]) for name in opened)
            return replace(self, state=State(weights, optimizer))

    def read(self) -> State:
        return self.state or State(read_weights(self.folder / WEIGHTS), read_weights(self.folder / OPTIMIZER))


class _Hashing:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.digest = file, hashlib.sha256()

    def write(self, data: bytes) -> int:
        self.digest.update(data)
        return self.file.write(data)


def save_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> str:
    """Returns the checksum of the bytes as they left memory."""
    with files.replacing(path) as file:
        hashing = _Hashing(file)
        write_arrays(cast(BinaryIO, hashing), arrays)
    return hashing.digest.hexdigest()


def write_checkpoint(folder: Path, manifest: Manifest, state: State) -> Manifest:
    """Returns the manifest with its checksums."""
    checksums = {
        WEIGHTS: save_arrays(folder / WEIGHTS, state.weights),
        OPTIMIZER: save_arrays(folder / OPTIMIZER, state.optimizer),
    }
    manifest = replace(manifest, checksums=checksums)
    files.save_text(folder / MANIFEST, manifest.to_json())
    return manifest


def read_versioned_json(path: Path, newest: int = FORMAT_VERSION) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise Damaged(f"{path} cannot be read ({error.strerror})") from error
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise Damaged(f"{path} is damaged: it is not a JSON object")
    version = content.get("format_version")
    if isinstance(version, int) and version > newest:
        for known in range(1, newest + 1):
            if (version ^ known) in (1, 2, 4, 8) and _is_intact(content | {"format_version": known}):
                raise Damaged(f"{path} is damaged: a bit of its format_version has flipped")
        raise CheckpointError(
            f"{path}: format_version is {version}, and this psenet reads up to {newest}. "
            "A newer release wrote it: upgrade psenet."
        )
    return content


def read_manifest(folder: Path) -> dict[str, Any]:
    return read_versioned_json(folder / MANIFEST, CHECKPOINT_VERSION)


def parse_manifest(content: dict[str, Any], path: Path) -> Manifest:
    if not _is_intact(content):
        raise Damaged(f"{path} is damaged: it does not match its checksum")
    values = {key: value for key, value in content.items() if key not in ("format_version", "checksum")}
    if not isinstance(values.get("config"), dict):  # text would be taken for the path of a config, which is code
        raise Damaged(f"{path} is damaged: its config is not a JSON object")
    return Manifest(**migrations.manifest_of_version_1(values) if content["format_version"] == 1 else values)


def _is_intact(content: dict[str, Any]) -> bool:
    """The checksum covers all else that is stored, which from version 2 on includes the version."""
    uncovered = ("checksum", "format_version") if content.get("format_version") == 1 else ("checksum",)
    return content.get("checksum") == json_digest({key: content[key] for key in content if key not in uncovered})


def json_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def flat_config(config: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Dotted keys, with their values as `checkpoint.json` holds them, so that two configs can be compared."""

    def walk(values: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for name, value in values.items():
            yield from (walk(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)])

    return walk(json.loads(json.dumps(config, default=str)), "")
