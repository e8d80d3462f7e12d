"""Makes the environment in which PaddleOCR runs."""

import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from benchmarks.speed.settings import BUILD

#: What its PSE operators need, and then the wheel without its many other dependencies.
_INSTALLS = (["albumentations==2.0.8", "cython"], ["--no-deps", "paddleocr==2.10.0"])


def paddleocr_python() -> str:
    """It sees this environment's packages behind its own, so both sides use the same Paddle, NumPy and OpenCV."""
    folder = BUILD / "paddleocr"
    python, stamp, wanted = str(folder / "bin/python"), folder / "ready", repr((sys.prefix, _INSTALLS))
    if not stamp.exists() or stamp.read_text() != wanted:
        print(f"Installing PaddleOCR in {folder}.", file=sys.stderr)
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
        (packages / "outer.pth").write_text("\n".join(site.getsitepackages()))
        for arguments in _INSTALLS:
            subprocess.run(
                [python, "-m", "pip", "install", "-q", "--disable-pip-version-check", *arguments], check=True
            )
        stamp.write_text(wanted)
    return python
