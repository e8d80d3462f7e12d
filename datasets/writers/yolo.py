"""YOLO, as Ultralytics reads it: `data.yaml`, and `labels/<image>.txt` with a polygon a line, in shares of the size."""

import logging
import posixpath
from collections.abc import Iterable, Iterator

import yaml

from psenet.datasets.writers.pages import Changes, Files, Page, Writer

_log = logging.getLogger(__name__)


def _labels(pages: Iterable[Page], changes: Changes) -> Files:
    return ((f"labels/{page.stem}.txt", "".join(_lines(page, changes))) for page in pages)


def _lines(page: Page, changes: Changes) -> Iterator[str]:
    for word in page.words:
        if word.ignore:
            changes.add("YOLO cannot ignore a word, so it is left out and counts as background", page.image)
            continue
        if word.text:
            changes.add("YOLO holds no text, so only the outline is kept", page.image)
        shares = word.polygon / (page.width, page.height)
        if shares.min() < 0 or shares.max() > 1:
            changes.add("Points outside the image move to its border", page.image)
        yield "0 " + " ".join(f"{share:.6f}" for share in shares.clip(0, 1).flat) + "\n"


def _index(folders: dict[str, str]) -> Files:
    """Ultralytics wants both train and val. With no `path`, they start at this file's folder."""
    images = {split: posixpath.join(folder, "images") for split, folder in folders.items()}
    first = next(iter(images.values()))
    stand_ins = {split: first for split in ("train", "val") if split not in images}
    if stand_ins:
        _log.warning("Note: data.yaml has the same images for train and val. To split them, add --val or a holdout.")
    yield "data.yaml", yaml.safe_dump({**images, **stand_ins, "names": {0: "text"}}, sort_keys=False)


WRITER = Writer(
    title="YOLO", labels=_labels, upright=True, index=_index, advice="Give Ultralytics the data.yaml in {out}."
)
