"""Finds and reads config files.

mmengine evaluates and merges them, but it gets staged copies. That lets a file have any common encoding,
name a bundled recipe as its `_base_`, and write `1e-3` in YAML, and it lets us note each key's line.
"""

import ast
import difflib
import re
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from psenet.configs.loader.draft import Draft, plain_copy
from psenet.configs.loader.families import FAMILY, family_name, leave_family
from psenet.configs.schema import ModelConfig
from psenet.errors import ConfigError
from psenet.system.encoding import detect_encoding

RECIPES = Path(__file__).resolve().parents[1]
SECTIONS = ("model", "task", "data", "train_cfg", "test_cfg")
SUFFIXES = (".py", ".yaml", ".yml", ".json")


def is_from_recipe(draft: Draft, key: str) -> bool:
    """Whether a key has its value from a bundled recipe, and not from the user."""
    return Path(draft.place_of(key).rpartition(":")[0]).resolve().parent == RECIPES


def recipe_names() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("[!_]*.py"))


def find_config(name: str, folder: Path = Path(), place: str = "") -> Path:
    """The file that `name` means: a path from `folder`, or else a bundled recipe."""
    path = folder / Path(name).expanduser()
    if path.is_file():
        if path.suffix.lower() not in SUFFIXES:
            raise ConfigError(f"{place}{path}: a config's name must end in .py or .yaml. Rename the file.")
        return path
    if name.removesuffix(".py") in recipe_names():
        return RECIPES / f"{name.removesuffix('.py')}.py"
    close = difflib.get_close_matches(path.stem, recipe_names(), n=1)
    hint = f" Did you mean the recipe {close[0]}?" if close else ""
    raise ConfigError(
        f"{place}{name}: no such config file or recipe.{hint} "
        f"Give the path of a .py or .yaml file, or one of: {', '.join(recipe_names())}."
    )


def read_draft(name: str) -> Draft:
    path = find_config(name)
    with tempfile.TemporaryDirectory() as folder:
        stage = _Stage(Path(folder))
        draft = stage.evaluate(stage.add(path))
        stage.follow_families(draft)
    return draft


def draft_of_object(config: Any) -> Draft:
    """The draft of a dict, or of an mmcv or mmengine `Config`."""
    if not hasattr(config, "items"):
        raise ConfigError(f"config: got {config!r}. Give a path, a recipe name, a dict or a Config.")
    values = plain_copy(dict(config.items()))
    if not isinstance(config, Mapping):  # it came from a file, whose variables it carries along
        values = {key: value for key, value in values.items() if key in SECTIONS or _near_section(key)}
    return Draft(values, "config")


def _near_section(key: str) -> bool:
    return bool(difflib.get_close_matches(key, SECTIONS, cutoff=0.85))


class _YamlLoader(yaml.SafeLoader):
    """YAML 1.1 reads `1e-3` as a string. This reads it as YAML 1.2 does."""


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _YamlLoader)


class _Stage:
    """UTF-8 Python copies of a config and its bases, line for line, with `_base_` pointing at the copies."""

    def __init__(self, folder: Path) -> None:
        self.places: dict[str, str] = {}
        self._folder = folder
        self._originals: dict[str, Path] = {}
        self._variables: set[str] = set()
        #: The copies that name a family, bases first, each with the files that come before it.
        self._naming_family: list[tuple[Path, tuple[str, ...]]] = []

    def add(self, path: Path, children: tuple[Path, ...] = ()) -> Path:
        if path.resolve() in children:
            raise ConfigError(f"{path}: it is its own `_base_`. Remove one link of that circle.")
        convert = self._python if path.suffix.lower() == ".py" else self._yaml
        text = convert(path, _read_text(path), (*children, path.resolve()))
        copy = self._folder / f"config_{len(self._originals)}.py"
        copy.write_text(text, encoding="utf-8")
        if self.places.get(FAMILY, "").startswith(f"{path}:"):
            self._naming_family.append((copy, tuple(f"{base}:" for base in self._originals.values())))
        self._originals[copy.name] = path
        return copy

    def evaluate(self, copy: Path) -> Draft:
        from mmengine.config import Config as MMConfig  # slow to import, and only files need it

        path = self._originals[copy.name]
        try:
            values = MMConfig.fromfile(str(copy), lazy_import=False).to_dict()
        except Exception as error:
            place = self.place_of(error) or path
            raise ConfigError(f"{place}: {type(error).__name__}: {error}. Fix the config there.") from None
        return Draft(self.without_variables(plain_copy(values)), str(path), self.places)

    def follow_families(self, draft: Draft) -> None:
        """Where a file changes the family of its bases, drop what they say about theirs."""
        family: str = ModelConfig.type
        for copy, bases in self._naming_family:
            before, family = family, family_name(draft if copy == self._naming_family[-1][0] else self.evaluate(copy))
            if family != before:
                leave_family(draft, before, partial(_is_written_in, bases, draft))

    def place_of(self, error: Exception) -> str | None:
        """The innermost line of a config that `error` passed through."""
        for frame in reversed(traceback.extract_tb(error.__traceback__)):
            if original := self._originals.get(Path(frame.filename).name):
                return f"{original}:{frame.lineno}"
        return None

    def without_variables(self, values: dict[str, Any]) -> dict[str, Any]:
        """Drop the top-level names that only serve the rest of the file. Unused ones stay, as errors."""
        return {
            key: value
            for key, value in values.items()
            if key in SECTIONS or (key in self.places and key not in self._variables and key[0] != "_")
        }

    def _bases(self, names: Any, path: Path, place: str, children: tuple[Path, ...]) -> list[str]:
        names = [names] if isinstance(names, str) else names
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise ConfigError(f"{place}: `_base_` must be a quoted path or recipe name, or a list of them.")
        return [self.add(find_config(name, path.parent, f"{place}: "), children).name for name in names]

    def _python(self, path: Path, text: str, children: tuple[Path, ...]) -> str:
        predefined = {
            "fileDirname": path.resolve().parent.as_posix(),
            "fileBasename": path.name,
            "fileBasenameNoExtension": path.stem,
            "fileExtname": path.suffix,
        }
        text = re.sub(r"\{\{\s*(file\w+)\s*\}\}", lambda match: predefined.get(match[1], match[0]), text)
        try:
            tree = ast.parse(re.sub(r"\{\{\s*\$.*?\}\}", "0", text))  # mmengine's {{$VARIABLE:default}}
        except (SyntaxError, ValueError) as error:
            line, reason = getattr(error, "lineno", 1), getattr(error, "msg", error)
            raise ConfigError(f"{path}:{line}: this is not valid Python: {reason}. Fix the line.") from None
        lines = text.split("\n")
        assignments = [node for node in tree.body if isinstance(node, ast.Assign)]
        for node in assignments:
            if ast.unparse(node.targets[0]) == "_base_":
                try:
                    names = ast.literal_eval(node.value)
                except ValueError:
                    names = None
                bases = self._bases(names, path, f"{path}:{node.lineno}", children)
                first, last = node.lineno - 1, node.end_lineno or node.lineno
                lines[first:last] = [f"_base_ = {bases!r}"] + [""] * (last - first - 1)
        for node in assignments:
            name = ast.unparse(node.targets[0]).removeprefix("_base_.")
            self.places[name] = f"{path}:{node.lineno}"
            self.places.update((key, f"{path}:{line}") for key, line in _python_keys(node.value, name))
        for part in ast.walk(tree):
            if isinstance(part, ast.Name | ast.Attribute) and isinstance(part.ctx, ast.Load):
                self._variables.add(part.id if isinstance(part, ast.Name) else part.attr)
        return "\n".join(lines)

    def _yaml(self, path: Path, text: str, children: tuple[Path, ...]) -> str:
        try:
            text = _without_tabs(path, text)
            values, tree = parse_yaml(text), yaml.compose(text, _YamlLoader)
        except yaml.YAMLError as error:
            mark, reason = getattr(error, "problem_mark", None), getattr(error, "problem", error)
            line = mark.line + 1 if mark else 1
            raise ConfigError(f"{path}:{line}: this is not valid YAML: {reason}. Fix the line.") from None
        if not isinstance(values, dict):
            raise ConfigError(f"{path}:1: found {values!r}. Write the sections {', '.join(SECTIONS)}.")
        places = {key: f"{path}:{line}" for key, line in _yaml_keys(tree, "")}
        bases = self._bases(values.pop("_base_", []), path, places.get("_base_", str(path)), children)
        self.places.update(places)
        return f"import datetime\nfrom math import inf, nan\n_base_ = {bases!r}\nglobals().update({values!r})"


def _without_tabs(path: Path, text: str) -> str:
    """Editors indent and align with tabs, which PyYAML refuses. Those in quotes stay."""
    with suppress(yaml.YAMLError):
        if "\t" not in text or parse_yaml(text):
            return text
    tabbed, spaced = (re.search(rf"^{start}[ \t]*[^\s#]", text, re.MULTILINE) for start in (r" *\t", " "))
    if tabbed and spaced and path.suffix.lower() != ".json":
        line = text.count("\n", 0, tabbed.start()) + 1
        raise ConfigError(
            f"{path}:{line}: this line is indented with a tab in a file that is indented with spaces, "
            "so its depth is unclear. Replace the tab with spaces."
        )
    return re.sub(r"""("[^"\n]*"|'[^'\n]*')|\t""", lambda match: match[1] or "  ", text)


def _is_written_in(files: tuple[str, ...], draft: Draft, key: str) -> bool:
    return draft.place_of(key).startswith(files)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{path}: cannot read it: {error.strerror}. Check its permissions.") from None
    if (encoding := detect_encoding(data)) is None:
        raise ConfigError(f"{path}: its text is not UTF-8, UTF-16, GBK or Windows-1252. Save it as UTF-8.")
    return data.decode(encoding).removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _python_keys(node: ast.expr, prefix: str) -> Iterator[tuple[str, int]]:
    """The dotted keys written inside a `dict(...)`, a `{...}` or a list, with their lines."""
    items: list[tuple[Any, ast.expr]] = []
    if isinstance(node, ast.Call):
        items = [(keyword.arg, keyword.value) for keyword in node.keywords]
    elif isinstance(node, ast.Dict):
        items = [(getattr(key, "value", None), item) for key, item in zip(node.keys, node.values, strict=True)]
    elif isinstance(node, ast.List | ast.Tuple):
        items = list(enumerate(node.elts))
    for name, value in items:
        yield f"{prefix}.{name}", value.lineno
        yield from _python_keys(value, f"{prefix}.{name}")


def _yaml_keys(node: yaml.Node | None, prefix: str) -> Iterator[tuple[str, int]]:
    items = []
    if isinstance(node, yaml.MappingNode):
        items = [(key.value, key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        items = [(index, value, value) for index, value in enumerate(node.value)]
    for name, start, value in items:
        yield f"{prefix}{name}", start.start_mark.line + 1
        if prefix.count(".") < 6:  # an alias may hold itself
            yield from _yaml_keys(value, f"{prefix}{name}.")
