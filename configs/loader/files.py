"""Finds config files, reads them with the line of each key, and merges each over its `_base_`."""

import ast
import difflib
import re
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from psenet.configs.loader.draft import Draft, plain_copy
from psenet.configs.loader.families import FAMILY, family_name, leave_family
from psenet.errors import ConfigError
from psenet.system.encoding import detect_encoding

RECIPES = Path(__file__).resolve().parents[1]
SECTIONS = ("model", "task", "data", "train_cfg", "test_cfg")
SUFFIXES = (".py", ".yaml", ".yml", ".json")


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
    draft = Draft({}, str(path))
    for file in _with_bases(path, children=()):
        if file.get(FAMILY) not in (None, family_name(draft)):
            leave_family(draft, family_name(draft))
        draft.values = merge(draft.values, file.values)
        draft.own = merge(draft.own, file.own)
        draft.recipes += file.recipes
        draft.places |= file.places
    return draft


def merge(base: Any, child: Any) -> Any:
    """A section of `child` is merged into that of `base`, unless it says `_delete_`. Any other value replaces."""
    if not isinstance(child, dict):
        return child
    if not isinstance(base, dict) or child.get("_delete_"):
        base = {}
    return base | {name: merge(base.get(name), value) for name, value in child.items() if name != "_delete_"}


def _with_bases(path: Path, children: tuple[Path, ...]) -> Iterator[Draft]:
    """A draft of each file by itself, bases first."""
    if path.resolve() in children:
        raise ConfigError(f"{path}: it is its own `_base_`. Remove one link of that circle.")
    read = _read_python if path.suffix.lower() == ".py" else _read_yaml
    values, lines = read(path, _read_text(path))
    file = Draft(values, str(path), {key: f"{path}:{line}" for key, line in lines.items()})
    bases = values.pop("_base_", [])
    if isinstance(bases, str):
        bases = [bases]
    if not isinstance(bases, list | tuple) or not all(isinstance(name, str) for name in bases):
        raise file.error("_base_", "`_base_` must be a quoted path or recipe name, or a list of them.")
    for name in bases:
        base = find_config(name, path.parent, f"{file.place_of('_base_')}: ")
        yield from _with_bases(base, (*children, path.resolve()))
    if path.resolve().parent != RECIPES:
        file.own = values
    elif not children or children[-1].parent != RECIPES:  # a recipe's own bases may change between releases
        file.recipes = [path.stem]
    yield file


def draft_of_object(config: Any) -> Draft:
    """The draft of a dict, or of an mmcv or mmengine `Config`."""
    if not hasattr(config, "items"):
        raise ConfigError(f"config: got {config!r}. Give a path, a recipe name, a dict or a Config.")
    values = plain_copy(dict(config.items()))
    if not isinstance(config, Mapping):  # it came from a file, whose variables it carries along
        values = {key: value for key, value in values.items() if key in SECTIONS or _near_section(key)}
    return Draft(values, "config", own=plain_copy(values))


def _near_section(key: str) -> bool:
    return bool(difflib.get_close_matches(key, SECTIONS, cutoff=0.85))


class _YamlLoader(yaml.SafeLoader):
    """YAML 1.1 reads `1e-3` as a string. This reads it as YAML 1.2 does."""


_YamlLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def parse_yaml(text: str) -> Any:
    return yaml.load(text, _YamlLoader)


def _read_yaml(path: Path, text: str) -> tuple[dict[str, Any], dict[str, int]]:
    """The values, and the line of each dotted key."""
    try:
        text = _without_tabs(path, text)
        values = parse_yaml(text)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        line = mark.line + 1 if mark else 1
        reason = getattr(error, "problem", error)
        raise ConfigError(f"{path}:{line}: this is not valid YAML: {reason}. Fix the line.") from None
    if not isinstance(values, dict):
        raise ConfigError(f"{path}:1: found {values!r}. Write the sections {', '.join(SECTIONS)}.")
    try:
        values = plain_copy(values)
    except RecursionError:
        raise ConfigError(f"{path}: an alias holds itself. Remove it.") from None
    values = {key: value for key, value in values.items() if key == "_base_" or not str(key).startswith("_")}
    return values, dict(_yaml_keys(yaml.compose(text, _YamlLoader), ""))


def _read_python(path: Path, text: str) -> tuple[dict[str, Any], dict[str, int]]:
    """The values, and the line of each dotted key. Variables are left out, but for unused ones, which are errors."""
    text = _with_file_names(path, text)
    try:
        tree = ast.parse(re.sub(r"\{\{\s*\$.*?\}\}", "0", text))  # mmengine's {{$VARIABLE:default}}
    except (SyntaxError, ValueError) as error:
        line = getattr(error, "lineno", 1)
        reason = getattr(error, "msg", error)
        raise ConfigError(f"{path}:{line}: this is not valid Python: {reason}. Fix the line.") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("psenet.Run", "Run"):  # reading it would train
            raise ConfigError(
                f"{path}:{node.lineno}: this makes a Run, so it is a script, not a config. Start it with `psenet run`."
            )
    lines = {}
    for statement in tree.body:
        if isinstance(statement, ast.Assign):
            name = ast.unparse(statement.targets[0])
            lines[name] = statement.lineno
            lines.update(_python_keys(statement.value, name))
    used = {node.id: node.lineno for node in ast.walk(tree) if isinstance(node, ast.Name) and _is_read(node)}
    if "_base_" in used:
        raise ConfigError(
            f"{path}:{used['_base_']}: `_base_` only names the bases. To change a key of theirs, write it in its "
            "section, as in train_cfg = dict(epoch=5)."
        )
    # Under another name, mmengine leaves the bases to us.
    variables = _evaluate(path, re.sub(r"^_base_\b", "_bases_", text, flags=re.MULTILINE))
    unused = {name for name in lines if name not in used and not name.startswith("_")}
    values = {name: value for name, value in variables.items() if name in SECTIONS or name in unused}
    return values | {"_base_": variables.get("_bases_", [])}, lines


def _is_read(node: ast.Name) -> bool:
    return isinstance(node.ctx, ast.Load)


def _with_file_names(path: Path, text: str) -> str:
    """mmengine would fill in those of the copy that it reads."""
    names = {
        "fileDirname": path.resolve().parent.as_posix(),
        "fileBasename": path.name,
        "fileBasenameNoExtension": path.stem,
        "fileExtname": path.suffix,
    }
    return re.sub(r"\{\{\s*(file\w+)\s*\}\}", lambda match: names.get(match[1], match[0]), text)


def _evaluate(path: Path, text: str) -> dict[str, Any]:
    """mmengine reads only files, and only UTF-8, so it gets a copy."""
    from mmengine.config import Config as MMConfig  # slow to import

    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, "psenet_config.py")
        copy.write_text(text, encoding="utf-8")
        try:
            return plain_copy(MMConfig.fromfile(str(copy), lazy_import=False).to_dict())
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            places = [f"{path}:{frame.lineno}" for frame in frames if Path(frame.filename).name == copy.name]
            place = places[-1] if places else path
            raise ConfigError(f"{place}: {type(error).__name__}: {error}. Fix the config there.") from None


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
        yield from _yaml_keys(value, f"{prefix}{name}.")
