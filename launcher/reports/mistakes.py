"""Where the latest evaluation went wrong: recall by text size, and the lowest-scoring images."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from psenet.launcher.detection.review import COLOURS, Kind, Mark, Picture, Review, SizeBand
from psenet.launcher.reports.history import Run
from psenet.launcher.reports.markup import Html, join, note, swatch, table, tag, void

_NOUNS: dict[Kind, tuple[str, str]] = {
    "hit": ("hit", "hits"),
    "miss": ("miss", "misses"),
    "false_alarm": ("false alarm", "false alarms"),
    "ignored": ("ignored label", "ignored labels"),
}
_SPLITS = {"val": "validation", "test": "test"}
_CLOSE_UPS = 6


def recall_by_size(runs: Sequence[Run]) -> Html | None:
    reviewed = [(run, run.review) for run in runs if run.review]
    cells = [{band.least: _recall(band, run) for band in review.sizes if band.words} for run, review in reviewed]
    if not any(cells):
        return None
    edges = sorted({band.least for _, review in reviewed for band in review.sizes})
    names = [f"{low} to {high}" if high else f"{low} or more" for low, high in zip(edges, [*edges[1:], 0], strict=True)]
    rows = [
        (name, *(column.get(low) for column in cells))
        for low, name in zip(edges, names, strict=True)
        if any(low in column for column in cells)
    ]
    head = [
        join(run.name, tag("small", f"{_source(review)}, at short_size={review.short_size}"))
        for run, review in reviewed
    ]
    return tag(
        "section",
        tag("h2", "Recall by text size"),
        note("Heights are in pixels as the network sees them. If only small text is missed, raise short_size."),
        table(["Text height", *head], rows, "sizes"),
    )


def worst_images(runs: Sequence[Run]) -> Html:
    switches = [
        tag("label", void("input", type="checkbox", checked="", id=kind), swatch(_colour(kind), plural.capitalize()))
        for kind, (_, plural) in _NOUNS.items()
    ]
    hint = tag("span", "Point at an outline for its word. Click an image to enlarge it.", class_="note")
    shown = any(run.review and run.review.worst for run in runs)
    galleries = (
        join(tag("h3", swatch(run.colour, run.name)) if len(runs) > 1 else None, _gallery(run.review, f"run{number}"))
        for number, run in enumerate(runs)
    )
    controls = tag("div", switches, hint, class_="switches") if shown else None
    return tag("section", tag("h2", "Lowest-scoring images"), controls, galleries)


def _recall(band: SizeBand, run: Run) -> Html:
    recall = band.found / band.words
    bar = tag("span", tag("i", style=f"width:{recall:.1%};background:{run.colour}"), class_="bar")
    return tag("div", bar, tag("b", f"{recall:.0%}"), tag("small", f"{band.found:,} of {band.words:,}"))


def _source(review: Review) -> str:
    return f"{review.images:,} {_SPLITS.get(review.split, review.split)} images after step {review.step:,}"


def _gallery(review: Review | None, anchor: str) -> Html:
    if not review:
        return note("There are none yet. Training keeps them at each evaluation on data.val, or else on data.test.")
    if not review.worst:
        return note(f"There was no mistake in {_source(review)}.")
    caveat = " This run has no validation split, so don't tune it on these." if review.split == "test" else ""
    figures = (_figure(picture, f"{anchor}-{number}") for number, picture in enumerate(review.worst))
    return join(note(f"From {_source(review)}.{caveat}"), tag("div", figures, class_="gallery"))


def _figure(picture: Picture, anchor: str) -> Html:
    width, height = picture.width, picture.height
    source = f"data:image/jpeg;base64,{picture.thumbnail}"
    photograph = tag("image", id=anchor, href=source, width=width, height=height, preserveAspectRatio="none")
    outlines = map(_outline, picture.marks)
    drawing = tag("svg", photograph, outlines, viewBox=f"0 0 {width} {height}", role="img", aria_label=picture.name)
    counts = Counter(mark.kind for mark in picture.marks if mark.kind != "ignored")
    tally = (swatch(_colour(kind), f"{count} {_NOUNS[kind][count != 1]}") for kind, count in counts.items())
    mistakes = [mark for mark in picture.marks if mark.kind in ("miss", "false_alarm") and mark.polygon]
    caption = tag(
        "figcaption",
        tag("h4", tag("bdi", picture.name), tag("span", f"hmean {picture.hmean:.2f}")),
        tag("p", tally, class_="legend"),
        tag("ul", (_close_up(mark, anchor) for mark in mistakes[:_CLOSE_UPS])),
    )
    return tag("figure", tag("label", void("input", type="checkbox"), drawing), caption, class_="card")


def _close_up(mark: Mark, anchor: str) -> Html:
    """A window on the photograph that the figure already holds, twice as wide as high."""
    low, high = np.min(mark.polygon, axis=0), np.max(mark.polygon, axis=0)
    size = max(*(high - low) * (1.3, 2.6), 32) * np.array([1, 0.5])
    view = " ".join(f"{number:.1f}" for number in (*(low + high - size) / 2, *size))
    label = tag("bdi", mark.text) if mark.text else tag("small", _NOUNS[mark.kind][0])
    return tag("li", tag("svg", tag("use", href=f"#{anchor}"), _outline(mark), viewBox=view), label)


def _outline(mark: Mark) -> Html:
    title = tag("title", _NOUNS[mark.kind][0].capitalize(), f": {mark.text}" if mark.text else None)
    points = " ".join(f"{x:g},{y:g}" for x, y in mark.polygon)
    return tag("polygon", title, points=points, class_=mark.kind, color=_colour(mark.kind))


def _colour(kind: Kind) -> str:
    return "#" + bytes(COLOURS[kind]).hex()
