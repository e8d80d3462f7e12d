"""The rows against another checkout of psenet, which plays the same trials from its own benchmark."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.speed.contest import Contender, alternate, once
from benchmarks.speed.report import Row, describe_threads
from benchmarks.speed.settings import BUILD, NETWORKS, Settings, precisions


def steps(settings: Settings) -> Iterator[Row]:
    own = NETWORKS["resnet50"]
    for precision in precisions(once(settings.on_cpu(), Contender("training.processor"))):
        ours = Contender("training.our_step", {"batch_size": own.batch_size, "crop": own.crop, "precision": precision})
        work = f"One step, {own.name}, {own.batch_size} x {own.crop}², {precision}"
        yield from _rows(settings, f"other_step_{precision}", work, ours, warm_up=True)


def prediction(settings: Settings) -> Iterator[Row]:
    work = "Image to polygons, ResNet-50, 736x1312"
    yield from _rows(settings, "other_predict", work, Contender("prediction.ours"), warm_up=False)


def _rows(settings: Settings, key: str, work: str, contender: Contender, *, warm_up: bool) -> Iterator[Row]:
    assert settings.other
    other = Path(settings.other)
    with _in_checkout(contender, other) as rival:
        for threads in settings.threads:
            ours, theirs = alternate(settings.on_cpu(), 2, contender, rival, warm_up=warm_up, threads=threads)
            label = f"{work}, {describe_threads(threads)}"
            yield Row(f"{key}_{threads}", label, "ms", ours["seconds"], other.name, theirs["seconds"], 1)
            if "memory" in ours:
                used, rivals = ours["memory"][-1:], theirs["memory"][-1:]
                yield Row(f"memory_{key}_{threads}", "Its peak memory", "MB", used, other.name, rivals)


@contextlib.contextmanager
def _in_checkout(contender: Contender, checkout: Path) -> Iterator[Contender]:
    """A benchmark writes beside itself, so a copy of it runs, and the checkout stays as it is."""
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        shutil.copytree(checkout / "benchmarks", Path(folder, "benchmarks"))
        Path(folder, "build").mkdir()
        environment = {"PYTHONPATH": str(checkout), "PYTHONDONTWRITEBYTECODE": "1"}
        yield replace(contender, root=Path(folder), environment=environment)
