import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.runs import ROOT

#: What each source folder may import, besides itself and `psenet.errors`.
LAYERS = {
    "configs": set(),
    "datasets": {"configs"},
    "models": {"configs"},
    "launcher": {"configs", "datasets", "models"},
}


def sources(folder, pattern="*.py"):
    return sorted(path.relative_to(ROOT) for path in (ROOT / folder).rglob(pattern))


@pytest.mark.parametrize("folder", LAYERS)
def test_imports_run_one_way(folder):
    for path in sources(folder):
        for node in ast.walk(ast.parse((ROOT / path).read_bytes())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [(prefix + alias.name).split(".") for alias in node.names]
                used = {name[1] for name in names if name[0] == "psenet" and name[1:]}
                assert used <= {folder, "errors", "__version__", *LAYERS[folder]}, f"{path}:{node.lineno}"


@pytest.fixture
def checkout(tmp_path):
    """As git leaves it on Windows, with small text files where the links would be."""
    target = tmp_path / "checkout"
    (target / "psenet").mkdir(parents=True)
    for folder in LAYERS:
        shutil.copytree(ROOT / folder, target / folder, ignore=shutil.ignore_patterns("__pycache__"))
        (target / "psenet" / folder).write_text(f"../{folder}")
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE", "dist_train.py", "psenet/py.typed"):
        shutil.copy(ROOT / name, target / name)
    for path in (ROOT / "psenet").glob("*.py"):
        shutil.copy(path, target / "psenet")
    return target


def test_a_checkout_without_links_runs(checkout, python):
    output = python(checkout / "dist_train.py", "quickstart", "-o", "data.train.limit=1", env={"PYTHONPATH": ""})
    assert "only 1 images" in output.finish(2)


def test_the_wheel_holds_every_source_file_and_trains(checkout, python, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", checkout], check=True, capture_output=True
    )
    (wheel,) = (checkout / "dist").glob("paddle_psenet-*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "site")
        names = {Path(name) for name in archive.namelist()}
    assert {"psenet" / path for folder in LAYERS for path in sources(folder)} <= names
    assert {"psenet" / path for path in sources("launcher", "*.css")} <= names
    assert {name.parts[0] for name in names if "dist-info" not in name.parts[0]} == {"psenet"}
    command = python(
        "-m", "psenet", "train", "quickstart", "--stop-after", "1", env={"PYTHONPATH": str(tmp_path / "site")}
    )
    assert "Stopped by --stop-after at step 1" in command.finish()
