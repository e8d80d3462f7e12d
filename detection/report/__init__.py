"""A detector's part of the report: its names for the curves, and where its latest evaluation went wrong."""

import jinja2
import numpy as np

from psenet.detection.review import COLOURS, Mark, read_review
from psenet.launcher.runs.folder import RunFolder
from psenet.launcher.runs.report.history import Run, Subject


class DetectorSubject(Subject):
    metric = "hmean"
    noun = "Images"
    names = (
        ("loss_kernel", "kernels"),
        ("loss_up", "directions"),
        ("iou_text", "Text IoU"),
        ("iou_kernel", "Kernel IoU"),
    )
    details = (("P", "precision"), ("R", "recall"))
    has_test = True

    def covers(self, run: Run, folder: RunFolder) -> bool:
        if run.config:
            return "model.type" in run.config
        return "loss_kernel" in run.training or folder.review.exists()

    def read_review(self, folder: RunFolder) -> object:
        return read_review(folder.review)

    def evaluation_charts(self, run: Run) -> dict[str, list[tuple[str, str]]]:
        main = "val" if run.scores("val", "hmean") else "test"
        lines = [(main, "hmean"), (main, "precision"), (main, "recall"), ("test", "hmean")]
        return {"Hmean": list(dict.fromkeys(lines))}

    def section(self, templates: jinja2.Environment) -> jinja2.Template:
        templates.filters["window"] = _window
        templates.globals["colours"] = {kind: "#" + bytes(colour).hex() for kind, colour in COLOURS.items()}
        return jinja2.PackageLoader(__package__, ".").load(templates, "mistakes.html.jinja", templates.globals)


def _window(mark: Mark) -> str:
    """The `viewBox` of a close-up, twice as wide as high."""
    low = np.min(mark.polygon, axis=0)
    high = np.max(mark.polygon, axis=0)
    size = max(*(high - low) * (1.3, 2.6), 32) * np.array([1, 0.5])
    return " ".join(f"{number:.1f}" for number in (*(low + high - size) / 2, *size))
