"""Makes the environments in which the rivals run, so that none of them becomes a dependency of psenet."""

import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.speed.settings import BUILD

TORCH, ONNXRUNTIME, OPENVINO = "torch==2.13.0", "onnxruntime==1.32.0", "openvino==2026.5.1"


def paddleocr_python() -> str:
    """What its PSE operators need, and then the wheel without its many other dependencies."""
    return _python("paddleocr", ["albumentations==2.0.8", "cython"], ["--no-deps", "paddleocr==2.10.0"])


def peers_python() -> str:
    """OpenVINO goes without its dependencies, since one of them reports each import to its makers."""
    return _python("peers", [ONNXRUNTIME], ["--no-deps", OPENVINO])


def torch_python() -> str:
    return _python("torch", [TORCH])


def _python(name: str, *installs: list[str]) -> str:
    """It sees this environment's packages behind its own, so both sides use the same Paddle, NumPy and OpenCV."""
    folder = BUILD / name
    python, stamp, wanted = str(folder / "bin/python"), folder / "ready", repr((sys.prefix, installs))
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing rivals in {folder}.", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
        (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
        for arguments in installs:
            subprocess.run(
                [python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *arguments], check=True
            )
        stamp.write_text(wanted)
    return python
