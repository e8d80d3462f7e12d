"""`inputs.json` and `records/`: what a run was asked and what it read, so that a resume needs only the folder."""

import contextlib
import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from psenet.launcher.runs import migrations
from psenet.launcher.runs.checkpoint import Damaged, json_digest, read_versioned_json
from psenet.launcher.runtime.placement import Resources
from psenet.system import copies, files

INPUTS = "inputs.json"
_INPUTS_VERSION = 2
_SOURCES, _INDEXES = "sources.json", f"{'?' * 16}-{'?' * 8}.index"
_SIZES = f"{'?' * 24}.sizes"
#: Version 2 added the sizes of the images. A source of version 1 has none, and gets them at its next resume.
SOURCES_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Inputs:
    #: The config with its recipes merged in and every option so far applied. What follows from other keys is not
    #: filled in, and `auto` still stands: the checkpoint has what was chosen.
    values: dict[str, Any]
    #: The user's layer of CONFIG as it was last given, by which edits to it are told. None if that is not known.
    layer: dict[str, Any] | None = None
    #: The bundled recipes that it builds on.
    recipes: list[str] = field(default_factory=list)
    #: The evaluation splits that an option has set, which `--data` leaves alone.
    chosen_splits: list[str] = field(default_factory=list)
    #: The folder that the run began in: as an absolute path, and as seen from the run folder.
    home: str = "."
    home_from_run: str | None = None
    #: What it last trained on.
    resources: Resources | None = None

    def find_home(self, run: Path) -> Path:
        """Where `home` is now. The run may have been moved together with its project."""
        candidates = [Path(self.home).resolve()]
        if self.home_from_run:
            candidates.append((run / self.home_from_run).resolve())
        if Path.cwd() in candidates:
            return Path.cwd()
        return next(filter(Path.is_dir, candidates), Path.cwd())


def read_inputs(folder: Path) -> Inputs | None:
    """Raises `Damaged` if there is a file that cannot be trusted."""
    content = _read(folder / INPUTS, _INPUTS_VERSION)
    if content is None:
        return None
    if content.pop("format_version") == 1:
        content = migrations.inputs_of_version_1(content)
    resources = content.pop("resources", None)
    return Inputs(**content, resources=resources and Resources(**resources))


def write_inputs(folder: Path, inputs: Inputs, home: Path) -> None:
    """`home` is where the folder that the run began in is now."""
    may_move_together = home.anchor == folder.resolve().anchor and not copies.address_of(folder)
    inputs = replace(inputs, home_from_run=os.path.relpath(home, folder.resolve()) if may_move_together else None)
    _write(folder / INPUTS, asdict(inputs), _INPUTS_VERSION)


def records_folder(run: Path, node_rank: int = 0) -> Path:
    """Each node has its own, since nodes that share a save folder may still have the data in different places."""
    return run / "records" / f"node-{node_rank}" if node_rank else run / "records"


def read_sources(records: Path) -> dict[str, Any]:
    """What a records folder holds, by the source's key. Raises `Damaged`."""
    return (_read(records / _SOURCES, SOURCES_VERSION) or {}).get("sources", {})


def write_sources(records: Path, sources: dict[str, Any]) -> None:
    """The indexes and sizes that these name are in the folder by now. Any others go."""
    _write(records / _SOURCES, {"sources": sources}, SOURCES_VERSION)
    named = {source[kind] for source in sources.values() for kind in ("index", "sizes")}
    _remove(path for pattern in (_INDEXES, _SIZES) for path in records.glob(pattern) if path.name not in named)


def copy_inputs(run: Path, target: Path) -> None:
    """With links to the records."""
    with contextlib.suppress(Damaged):
        if inputs := read_inputs(run):
            write_inputs(target, inputs, inputs.find_home(run))
    for path in record_files(run):
        (copy := target / path.relative_to(run)).parent.mkdir(parents=True, exist_ok=True)
        files.link_or_copy(path, copy)


def as_stored(value: Any) -> Any:
    """What JSON makes of a value. A class or a function becomes its `module:name`."""

    def name(other: Any) -> str:
        return f"{other.__module__}:{other.__qualname__}" if hasattr(other, "__qualname__") else str(other)

    return json.loads(json.dumps(value, default=name))


def _read(path: Path, newest: int) -> dict[str, Any] | None:
    if not path.exists():
        return None
    content = read_versioned_json(path, newest)
    values = {name: value for name, value in content.items() if name not in ("format_version", "checksum")}
    if content.get("checksum") != _checksum(values, content.get("format_version")):
        raise Damaged(f"{path} is damaged: it does not match its checksum")
    return values | {"format_version": content["format_version"]}


def _write(path: Path, values: dict[str, Any], version: int) -> None:
    values = as_stored(values)
    content = {"format_version": version, **values, "checksum": _checksum(values, version)}
    with files.writing_to(path.parent):
        files.save_text(path, json.dumps(content, indent=1) + "\n")


def _checksum(values: dict[str, Any], version: Any) -> str:
    """From version 2 on, it covers the version too."""
    return json_digest(values if version == 1 else {"format_version": version, **values})


def _records_folders(run: Path) -> list[Path]:
    return [records_folder(run), *records_folder(run).glob("node-*")]


def record_files(run: Path) -> list[Path]:
    patterns = _INDEXES, _SIZES, _SOURCES
    return [path for folder in _records_folders(run) for pattern in patterns for path in folder.glob(pattern)]


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with contextlib.suppress(OSError):  # Windows holds on to a file that is mapped
            path.unlink()
