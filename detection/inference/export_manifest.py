"""`export.json`: what an export folder holds, and how to turn images into its input and its output into polygons."""

import json
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import psenet
from psenet.configs.loader import load_detector_config, to_plain
from psenet.configs.schema import Config, TestConfig
from psenet.errors import CheckpointError
from psenet.models.families import family_of
from psenet.models.preprocess import GRID, IMAGENET_MEAN, IMAGENET_STD
from psenet.system import files
from psenet.system.user_code import as_data

#: In version 2 the layout's maps may follow the kernels, and the settings have further keys.
FORMAT_VERSION = 2
MANIFEST = "export.json"
ONNX_GRAPH, PADDLE_GRAPH, PADDLE_2_GRAPH = "model.onnx", "model.json", "model.pdmodel"
PADDLE_WEIGHTS = "model.pdiparams"
#: The files that each format may consist of: the graph first, and the weights last.
LAYOUTS: dict[str, list[tuple[str, ...]]] = {
    "onnx": [(ONNX_GRAPH,)],
    "paddle": [(PADDLE_GRAPH, PADDLE_WEIGHTS), (PADDLE_2_GRAPH, PADDLE_WEIGHTS)],
}
#: An export for PaddleOCR has this in place of the manifest.
PADDLEOCR_SETTINGS = "paddleocr.json"
#: Unless PaddleOCR 2 finds these very names, it downloads its own model into the folder.
PADDLEOCR_LAYOUTS = {"onnx": (ONNX_GRAPH,), "paddle": ("inference.pdmodel", "inference.pdiparams")}

#: For programs that run the graph without psenet, which itself knows no other values.
_PREPROCESS = {"channels": "RGB", "mean": [*IMAGENET_MEAN], "std": [*IMAGENET_STD], "size_multiple": GRID}
#: The keys of `test_cfg` that bear on the polygons. An export has those of its family.
_DECODING = [field.name for field in fields(TestConfig) if field.name not in ("float32", "protocol", "result_path")]
_AGAIN = "Copy the whole folder again, or export again."


@dataclass(frozen=True)
class Export:
    format: str
    files: tuple[Path, ...]
    #: Of the last file, which holds the weights.
    checksum: str
    #: Plain values, with the manifest's `preprocess` and `postprocess` in their places.
    config: dict[str, Any]


def write_manifest(folder: Path, format: str, config: Config, short_size: int | str) -> None:
    """Describe the graph that is already in `folder`."""
    names = next(layout for layout in LAYOUTS[format] if (folder / layout[0]).exists())
    plain = shipped_config(config, short_size)
    decoding = {key: plain["test_cfg"].pop(key) for key in _DECODING if key in plain["test_cfg"]}
    content = {
        "format_version": FORMAT_VERSION,
        "psenet_version": psenet.__version__,
        "format": format,
        "files": {name: files.checksum(folder / name) for name in names},
        "preprocess": {"short_size": short_size, **_PREPROCESS},
        "postprocess": {**decoding, "stride": _stride(config)},
        "config": plain,
    }
    files.save_text(folder / MANIFEST, json.dumps(content, indent=1) + "\n")


def shipped_config(config: Config, short_size: int | str) -> dict[str, Any]:
    """The model and its settings, with nothing of the machine or the data.

    A graph needs no arguments of a user's backbone, which may be paths. A config must have training data and a
    length, so those are dummies.
    """
    backbone = replace(config.model.backbone, pretrained=False, arguments=())
    plain = to_plain(replace(config, model=replace(config.model, backbone=backbone)))
    return {
        "model": plain["model"],
        "data": {"train": {"type": "GeneratedText", "short_size": short_size}},
        "train_cfg": {"epoch": 1},
        "test_cfg": plain["test_cfg"] | {"result_path": None},
    }


def _stride(config: Config) -> int:
    return family_of(config.model).stride(config.model)


def is_export(path: Path) -> bool:
    return (path / MANIFEST).is_file() or (path / PADDLEOCR_SETTINGS).is_file()


def read_export(folder: Path) -> Export:
    path = folder / MANIFEST
    if not path.exists() and (folder / PADDLEOCR_SETTINGS).exists():
        raise CheckpointError(
            f"{folder} was exported for PaddleOCR, and psenet cannot run it. "
            "Give the run folder that it came from, or export that without --for."
        )
    try:
        return _parse(json.loads(path.read_bytes()), path)
    except OSError as error:
        raise CheckpointError(f"{error.filename}: cannot read it ({error.strerror}). {_AGAIN}") from error
    except KeyError as error:
        raise CheckpointError(f"{path}: {error} is missing. {_AGAIN}") from error
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path}: this is not the JSON that psenet writes ({error}). {_AGAIN}") from error


def _parse(content: Any, path: Path) -> Export:
    if (version := content["format_version"]) > FORMAT_VERSION:
        raise CheckpointError(
            f"{path}: format_version is {version}, and this psenet reads up to {FORMAT_VERSION}. "
            "Upgrade psenet, or export the run again with this one."
        )
    config = as_data({**content["config"]})
    fixed: dict[str, dict[str, Any]] = {
        "preprocess": _PREPROCESS,
        "postprocess": {"stride": _stride(load_detector_config(config))},
    }
    for section, values in fixed.items():
        for key, value in values.items():
            if (found := content[section][key]) != value:
                raise CheckpointError(f"{path}: {section}.{key} is {found!r}, which cannot change. Set it to {value}.")
    format, checksums = content["format"], content["files"]
    names = next((layout for layout in LAYOUTS.get(format, ()) if set(layout) == set(checksums)), None)
    if names is None:
        raise CheckpointError(f"{path}: psenet has no format {format!r} with the files {list(checksums)}. {_AGAIN}")
    for name in names:
        if files.checksum(path.parent / name) != checksums[name]:
            raise CheckpointError(
                f"{path.parent / name} does not match its checksum. {_AGAIN} "
                f"If you changed the file on purpose, put its SHA-256 into {MANIFEST}."
            )

    config["test_cfg"] |= {key: value for key, value in content["postprocess"].items() if key in _DECODING}
    data = config["data"]
    (data.get("test") or data.get("val") or data["train"])["short_size"] = content["preprocess"]["short_size"]
    return Export(format, tuple(path.parent / name for name in names), checksums[names[-1]], config)
