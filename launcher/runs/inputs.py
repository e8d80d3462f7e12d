"""`inputs.json`: what the user has asked of a run, so that a resume needs nothing but the folder."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from psenet.launcher.runs.checkpoint import FORMAT_VERSION, Damaged, json_digest, read_versioned_json
from psenet.system import files

INPUTS = "inputs.json"


@dataclass(frozen=True, kw_only=True)
class Inputs:
    #: The config with every option so far applied. Defaults are not filled in, and `auto` still stands.
    values: dict[str, Any]
    #: CONFIG as it was last given, by which edits to it are told. None for a run that stored only its checkpoints.
    given: dict[str, Any] | None = None
    #: The bundled recipes that CONFIG builds on, and the dotted keys that it sets itself.
    recipes: list[str] = field(default_factory=list)
    own_keys: list[str] = field(default_factory=list)
    #: The evaluation splits that an option has set, which `--data` leaves alone.
    chosen_splits: list[str] = field(default_factory=list)
    #: Where relative paths start: as an absolute path, and as seen from the run folder.
    working_folder: list[str] = field(default_factory=list)

    def find_working_folder(self, run: Path) -> Path:
        """The second serves if the run was moved together with its project."""
        candidates = [(run / path).resolve() for path in self.working_folder]
        return Path.cwd() if Path.cwd() in candidates else next(filter(Path.is_dir, candidates), Path.cwd())


def read_inputs(folder: Path) -> Inputs | None:
    """Raises `Damaged` if there is a file that cannot be trusted."""
    if not (path := folder / INPUTS).exists():
        return None
    content = read_versioned_json(path)
    values = {name: content.get(name) for name in Inputs.__dataclass_fields__}
    if content.get("checksum") != json_digest(values):
        raise Damaged(f"{path} is damaged: it does not match its checksum")
    return Inputs(**values)  # type: ignore[arg-type]


def write_inputs(folder: Path, inputs: Inputs) -> None:
    places = [os.getcwd()]
    if Path.cwd().anchor == folder.resolve().anchor:
        places.append(os.path.relpath(Path.cwd(), folder.resolve()))
    values = as_stored(vars(inputs) | {"working_folder": places})
    content = {"format_version": FORMAT_VERSION, **values, "checksum": json_digest(values)}
    with files.writing_to(folder):
        files.save_text(folder / INPUTS, json.dumps(content, indent=1) + "\n")


def as_stored(value: Any) -> Any:
    """What JSON makes of a value. A class or a function becomes its `module:name`."""

    def name(other: Any) -> str:
        return f"{other.__module__}:{other.__qualname__}" if hasattr(other, "__qualname__") else str(other)

    return json.loads(json.dumps(value, default=name))
